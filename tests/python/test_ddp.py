"""The hook under each of DDP's ways of working."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher.torch
from models import (
    BUCKETS,
    COMPILABLE,
    Books,
    Net,
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    gather,
    gradients,
    hooked,
)

SETUPS = {
    "plain": {},
    "static_graph": {"static_graph": True},
    "bucket_view": {"gradient_as_bucket_view": True},
    "find_unused": {"find_unused_parameters": True},
    "channels_last": {},
    "autocast": {},
}


def make(setup):
    module = Net()
    return module.to(memory_format=torch.channels_last) if setup == "channels_last" else module


def precision(setup):
    return torch.autocast("cpu", enabled=setup == "autocast")


def parity(rank, setup):
    stock = DistributedDataParallel(make(setup), **BUCKETS, **SETUPS[setup])
    model, _ = hooked(make(setup), SETUPS[setup], density=1)
    for step in range(4):
        for each in (stock, model):
            each.zero_grad()
            with precision(setup):
                loss = each(batch(rank, step))
            loss.backward()
        torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-5, atol=1e-7)
        assert_same_on_all_ranks(gradients(model))


@pytest.mark.parametrize("setup", SETUPS)
def test_density_one_equals_stock_ddp(setup):
    ranks.run(parity, 3, setup)


def conservation(rank, setup):
    module = make(setup)
    books = Books(module)
    model, hook = hooked(module, SETUPS[setup], density=0.02)
    for step in range(6):
        model.zero_grad(set_to_none=step % 2 == 0)
        with precision(setup):
            loss = model(batch(rank, step))
            books.feed(batch(rank, step))
        loss.backward()
        books.apply(module)
        assert hook.stats.step == step
        assert hook.stats.selected == hook.stats.target == 101
    books.check(hook)
    assert len(model.reducer._get_zeros_like_grad_buckets()) > 1
    assert model._has_rebuilt_buckets == (setup != "find_unused")


@pytest.mark.parametrize("setup", SETUPS)
def test_conserves_across_the_bucket_rebuild(setup):
    ranks.run(conservation, 2, setup)


def accumulation(rank):
    stock = DistributedDataParallel(Net(), **BUCKETS)
    model, hook = hooked(Net(), density=1)
    for step, group in enumerate([range(4), range(4, 8), range(8, 10)]):
        for each in (stock, model):
            each.zero_grad()
            for micro in group:
                with each.no_sync() if micro != group[-1] else contextlib.nullcontext():
                    each(batch(rank, micro)).backward()
        assert hook.stats.step == step
        torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-5, atol=1e-7)


def test_no_sync_exchanges_once_for_each_group():
    ranks.run(accumulation, 2)


def unused(rank, method, set_to_none):
    module = Net()
    books = Books(module)
    model, hook = hooked(module, SETUPS["find_unused"], density=0.2, method=method, wire="fp32")
    for step, users in enumerate([{0, 1}, {0, 1}, {0}, {1}, set(), set(), set(), {0, 1}]):
        model.zero_grad(set_to_none)
        held = hook.state_dict()["residuals"]["branch.weight"]
        model(batch(rank, step), rank in users).backward()
        books.feed(batch(rank, step), rank in users)
        books.apply(module)
        if not users:
            assert held.any()
            assert_same_bits(hook.state_dict()["residuals"]["branch.weight"], held)
    books.check(hook)


@pytest.mark.parametrize(("method", "set_to_none"), [("trim", True), ("exdyna", False)])
def test_no_residual_is_spent_on_a_parameter_that_nobody_used(method, set_to_none):
    ranks.run(unused, 2, method, set_to_none)


def unused_with_gradient_kept(rank):
    stock = DistributedDataParallel(Net(), **BUCKETS, **SETUPS["find_unused"])
    model, _ = hooked(Net(), SETUPS["find_unused"], density=1)
    for step, users in enumerate([{0, 1}, {0}, set(), {1}]):
        for each in (stock, model):
            each(batch(rank, step), rank in users).backward()
        torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-5, atol=1e-7)


def test_unused_parameter_that_still_has_a_gradient_is_averaged_as_in_stock_ddp():
    ranks.run(unused_with_gradient_kept, 2)


def unused_while_accumulating(rank):
    module = Net().to(memory_format=torch.channels_last)
    books = Books(module)
    model, hook = hooked(module, SETUPS["find_unused"], density=0.1)
    for step in range(4):
        model.zero_grad()
        for micro, branch in enumerate([True, False]):
            model(batch(rank, 2 * step + micro), branch).backward()
            books.feed(batch(rank, 2 * step + micro), branch)
        books.apply(module)
    books.check(hook)


def test_conserves_when_unused_parameters_accumulate_without_no_sync():
    ranks.run(unused_while_accumulating, 2)


def requires_grad_changes(rank):
    module = Net()
    module.body.requires_grad_(False)
    model = DistributedDataParallel(module, find_unused_parameters=True)
    module.body.requires_grad_(True)
    module.branch.requires_grad_(False)
    hook = thresher.torch.register(model, timeout=60)
    model(batch(rank, 0)).backward()
    return hook.stats.step, {name.split(".")[0] for name in hook.state_dict()["residuals"]}


def test_serves_the_parameters_that_ddp_chose_when_it_was_made():
    assert ranks.run(requires_grad_changes, 1) == [(0, {"head", "convolution", "branch"})]


def copies(rank):
    model, hook = hooked(Net())
    torch.optim.swa_utils.AveragedModel(model)
    torch.save(model, io.BytesIO())
    model(batch(rank, 0)).backward()
    return hook.stats.step


def test_model_can_still_be_copied_and_pickled():
    assert ranks.run(copies, 1) == [0]


def uneven(rank, setup):
    module = Net()
    books = Books(module)
    model, hook = hooked(module, SETUPS[setup], density=0.05)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for step in range(3 + 2 * rank):
            optimizer.zero_grad()
            model(batch(rank, step)).backward()
            books.twin.load_state_dict(module.state_dict())
            books.feed(batch(rank, step))
            books.apply(module)
            optimizer.step()
            held = hook.state_dict()["residuals"]
    assert hook.stats.step == 4
    assert_same_on_all_ranks(module.state_dict())
    # The mean stays one over both ranks, and only rank 1 saw every result.
    books.applied = gather(books.applied)[1]
    books.check(hook)
    return all(torch.equal(hook.state_dict()["residuals"][name], held[name]) for name in held)


@pytest.mark.parametrize(("setup", "keeps_residual"), [("plain", False), ("find_unused", True)])
def test_join_with_uneven_inputs(setup, keeps_residual):
    assert ranks.run(uneven, 2, setup)[0] == keeps_residual


def compiled(rank, backend):
    module = Net()
    books = Books(module)
    outer = torch.compile(DistributedDataParallel(copy.deepcopy(module)), backend=backend)
    hook = thresher.torch.register(outer, density=0.05, wire="fp32")
    inner, inner_hook = hooked(torch.compile(module, backend=backend), COMPILABLE, density=0.05)
    for step in range(3):
        for each in (outer, inner):
            each.zero_grad()
            each(batch(rank, step)).backward()
        books.feed(batch(rank, step))
        books.apply(module)
        torch.testing.assert_close(gradients(outer.module), gradients(module))
    books.check(hook)
    books.check(inner_hook)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_inside_and_outside(backend):
    ranks.run(compiled, 2, backend)


def subgroups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    module = Net()
    model, hook = hooked(module, {"process_group": groups[rank % 2]}, density=1)
    twin = Net()
    members = [0, 2] if rank != 1 else [1]
    for member in members:
        (twin(batch(member, 0)) / len(members)).backward()
    model(batch(rank, 0)).backward()
    torch.testing.assert_close(gradients(module), gradients(twin))
    return hook.state_dict()["rank"], hook.state_dict()["world_size"]


def test_rank_and_size_come_from_the_models_own_group():
    assert ranks.run(subgroups, 3) == [(0, 2), (0, 1), (1, 2)]
