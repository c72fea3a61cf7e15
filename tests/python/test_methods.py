"""Changing the method, and nothing else."""

import numpy as np
import pytest
import torch

import ranks
import thresher
from models import (
    Books,
    Net,
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    gradients,
    hooked,
)

METHODS = ("deft", "importance", "spardl", "topk", "threshold", "exdyna", "micro")
VARIANTS = [
    *({"method": m, "topology": t} for m in METHODS for t in ("servers", "mesh")),
    {"method": "spardl", "topology": "mesh", "method_options": {"teams": 2}},
    {"method": "spardl", "topology": "mesh", "method_options": {"teams": 4, "variant": "rsag"}},
]


def backward(model, rank, step):
    model.zero_grad()
    # Each rank leaves the branch out now and then, and in step 3 all do.
    inputs = batch(rank, step), step != 3 and (rank + step) % 3 != 0
    model(*inputs).backward()
    return inputs


def every_method(rank):
    unused = {"find_unused_parameters": True}
    for options in VARIANTS:
        module = Net()
        books = Books(module)
        model, hook = hooked(module, unused, density=0.05, **options)
        for step in range(6):
            books.feed(*backward(model, rank, step))
            books.apply(module)
            assert_same_on_all_ranks(gradients(model))
        books.check(hook)
        assert any(applied.any() for applied in books.applied.values()), options

        resumed, resumed_hook = hooked(Net(), unused, density=0.05, **options)
        resumed_hook.load_state_dict(hook.state_dict())
        for each in (model, resumed):
            backward(each, rank, 7)
        assert_same_bits(gradients(resumed), gradients(model))
        hook.close()
        resumed_hook.close()


def test_the_hook_conserves_and_resumes_with_every_method():
    ranks.run(every_method, 4)


def weights_line_up(rank):
    module = torch.nn.Conv2d(3, 2, 2, bias=False).to(memory_format=torch.channels_last)
    with torch.no_grad():
        module.weight.fill_(1e9)
        module.weight[1, 2, 0, 1] = 1e-3
    model, _ = hooked(module, method="importance", method_options={"mode": "fixed", "tau0": 1})
    model(torch.ones(1, 3, 2, 2)).sum().backward()
    assert module.weight.grad.nonzero().tolist() == [[1, 2, 0, 1]]


def test_the_hook_passes_weights_in_the_order_of_their_gradients():
    ranks.run(weights_line_up, 1)


def test_importance_takes_weights_that_are_read_only_or_parameters():
    fixed = {"method": "importance", "method_options": {"mode": "fixed", "tau0": 1}}
    with (
        thresher.Server(metrics_listen=None) as shard,
        thresher.Client(servers=shard.address, tensors={"w": 2}, **fixed) as client,
    ):
        gradient = np.ones(2, np.float32)
        with pytest.raises(ValueError, match="needs the weights"):
            client.all_reduce(gradient)
        with pytest.raises(ValueError, match=r"weights: .* has 3 values; expected 2"):
            client.all_reduce(gradient, weights=np.ones(3, np.float32))
        frozen = np.array([1e9, 1e-3], np.float32)
        frozen.flags.writeable = False
        for weights in (frozen, {"w": torch.nn.Parameter(torch.tensor([1e9, 1e-3]).bfloat16())}):
            gradient[:] = 1
            client.all_reduce(gradient, weights=weights)
            assert gradient.tolist() == [0, 1]


def test_a_combination_that_makes_no_sense_names_those_that_do():
    with (
        thresher.Server(metrics_listen=None) as shard,
        pytest.raises(ValueError, match="use topology=mesh with variant bsag or rsag"),
    ):
        thresher.Client(
            servers=shard.address,
            tensors={"w": 1},
            method="spardl",
            method_options={"variant": "bsag"},
        )
