"""Replicas that no longer hold the same weights."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher
import thresher.torch
from models import Net, assert_same_on_all_ranks, batch, hooked
from thresher.torch._fingerprints import Fingerprinter, of_data


def train(model, steps, after_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(dist.get_rank(), step)).backward()
        optimizer.step()
        after_step(step)


def nudge(parameter):
    """Changes the lowest bit of one value."""
    parameter.detach().view(-1)[-1:].view(torch.int32).bitwise_xor_(1)


def thawed(rank):
    module = Net()
    module.body.requires_grad_(False)
    model, _ = hooked(module, job="thawed")
    module.body.requires_grad_(True)
    with pytest.raises(thresher.Error) as caught:
        train(model, 3)
    assert (caught.value.cause, caught.value.rank) == ("mismatch", 1)
    return str(caught.value)


def test_a_layer_that_nothing_averages_is_named():
    first, second = ranks.run(thawed, 2)
    assert first == second
    assert first.startswith("job 'thawed', step 2: the replicas have drifted apart")
    assert "of rank 1 differ from those of rank 0 in 'body.weight' and 1 more" in first
    assert "it was frozen" in first


def one_bit(rank, by_node):
    os.environ["GROUP_RANK"] = str(rank // 2)
    model, hook = hooked(Net(), by_node=by_node)
    model.module.head.bias.register_hook(torch.zeros_like)  # No update rounds the bit away.

    def after_step(step):
        if (rank, step) == (2, 1):  # The worst moment: the weights have just been read.
            nudge(model.module.head.bias)

    with pytest.raises(thresher.Error, match=r"rank 2 differ .* ranks 0, 1, 3 in 'head.bias'\. "):
        train(model, 110, after_step)
    return hook.stats.step


@pytest.mark.parametrize("by_node", [False, True])
def test_one_bit_on_one_rank_stops_every_rank_within_100_steps(by_node):
    assert ranks.run(one_bit, 4, by_node) == [101] * 4


def unequal_start(rank):
    group = dist.new_group([1, 2])
    if rank > 0:
        model, _ = hooked(Net(), {"process_group": group})
        model.module.head.bias.detach().add_(rank)
        with pytest.raises(thresher.Error, match="of rank 2 differ from those of rank 1 in 'head"):
            train(model, 3)


def test_an_unequal_start_shows_at_once_under_the_global_ranks():
    ranks.run(unequal_start, 3)


def meant(rank):
    with pytest.raises(ValueError, match=r"check_replicas differs .* \(True, False\)"):
        hooked(Net(), check_replicas=rank == 0)
    model, hook = hooked(Net(), check_replicas=False)
    model.module.head.bias.detach().add_(rank)
    train(model, 5)

    module = Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["head.bias"])
    ignoring, other_hook = hooked(module)
    module.head.bias.detach().add_(rank)
    train(ignoring, 5)
    return hook.stats.step, other_hook.stats.step


def test_weights_may_differ_if_that_is_meant():
    assert ranks.run(meant, 2) == [(4, 4)] * 2


def uneven(rank):
    model, hook = hooked(Net())
    for steps in (3 if rank == 0 else 105, 105):
        with model.join():
            train(model, steps)
    assert_same_on_all_ranks(model.state_dict())
    return hook.stats.step


def test_a_rank_that_has_joined_is_not_taken_for_adrift():
    assert ranks.run(uneven, 2) == [209] * 2


def work_done(rank):
    model, _ = hooked(Net())
    read, sent = [], []
    hash_each, gather = Fingerprinter.of_each, dist.all_gather

    def counting_reads(self, tensors):
        read.append(sum(each.numel() for each in tensors))
        return hash_each(self, tensors)

    def counting_bytes(outputs, tensor, **options):
        sent.append((tensor.nbytes, options["async_op"]))
        return gather(outputs, tensor, **options)

    Fingerprinter.of_each, dist.all_gather = counting_reads, counting_bytes
    train(model, 199)
    return read, sent


def test_equal_replicas_cost_one_pass_and_16_bytes_in_99_steps():
    assert ranks.run(work_done, 2) == [([5060] * 2, [(16, True)] * 2)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
def test_a_fingerprint_sees_any_one_bit(dtype):
    fingerprinter = Fingerprinter(torch.device("cpu"))
    for size in (1, 1020, 1021, 1022, 5000):
        values = (100 * torch.rand(size)).to(dtype)
        expected = fingerprinter.of(values)
        assert fingerprinter.of(nn.Parameter(values.clone(), requires_grad=False)) == expected
        for place, bit in itertools.product({0, size // 2, size - 1}, range(8 * dtype.itemsize)):
            changed = values.clone()
            changed.view(torch.uint8)[place * dtype.itemsize + bit // 8] ^= 1 << bit % 8
            assert fingerprinter.of(changed) != expected, (size, place, bit)


def test_a_fingerprint_takes_scalars_gaps_and_nothing():
    fingerprinter = Fingerprinter(torch.device("cpu"))
    values = torch.randn(8, 6)
    mixed = [values, values.bfloat16(), values.double(), values > 0, torch.randn(3000)[1:]]
    assert fingerprinter.of_each(mixed).tolist() == [fingerprinter.of(m.clone()) for m in mixed]
    assert fingerprinter.of(values[:, ::2]) == fingerprinter.of(values[:, ::2].contiguous())
    assert fingerprinter.of(values[3, 3]) == fingerprinter.of(values[3, 3:4])
    assert fingerprinter.of(values[:0]) == fingerprinter.of(fingerprinter.of_each([])) == 0


def test_a_fingerprint_of_data_sees_values_and_their_order_in_its_low_bits_too():
    def items():
        ones, text = torch.ones(3), {"text": "a", "label": 1}
        others = [text, text | {"label": 2}, text | {"text": "b"}, ["a", 1.5], [1.5, "a"], None]
        return [ones, 2 * ones, (3 * ones).numpy(), ones.numpy()[:0], object(), *others]

    fingerprints = [of_data(each) % 2**20 for each in items()]
    assert len(set(fingerprints)) == len(fingerprints)
    assert [of_data(each) % 2**20 for each in items()] == fingerprints
