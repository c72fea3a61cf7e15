"""How workers end or sync on one model: its weights, its buffers, and who counts."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn

import ranks
import thresher.torch
from models import assert_same_bits, assert_same_on_all_ranks, gather
from replicas import EXACT, Mlp, adamw, attach, batch, in_threads, train, weights


@pytest.fixture
def job():
    with thresher.Server(metrics_listen=None) as shard:
        yield {"servers": shard.address, "job": "test", "timeout": 60}


def place(rank, count, elastic):
    return {"world_size": count} | ({"elastic": True} if elastic else {"rank": rank})


def mean_of(tensors):
    return (sum(each.double() for each in tensors) / len(tensors)).float().to(tensors[0].dtype)


@pytest.mark.parametrize("elastic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sync_and_finish_give_the_exact_mean_with_progress(job, capfd, dtype, elastic):
    def work(rank):
        arrays = {"w": torch.zeros(50_001, dtype=dtype), "b": torch.zeros(7)}
        random, seen = torch.Generator().manual_seed(rank), []
        replica = thresher.Replica(arrays, pace="lockstep", **job, **place(rank, 3, elastic))
        for until, merge in ((6, replica.sync), (13, replica.sync), (20, replica.finish)):
            while replica.step < until:
                for each in arrays.values():
                    each += torch.randn(each.shape, generator=random)
                replica.after_step()
            own = {name: each.clone() for name, each in arrays.items()}
            merge()
            seen.append((own, {name: each.clone() for name, each in arrays.items()}))
        return seen

    for stage in zip(*in_threads(work, 3), strict=True):
        mean = {name: mean_of([own[name] for own, _ in stage]) for name in ("w", "b")}
        for _, merged in stage:
            assert_same_bits(merged, mean)
    assert "averaging the weights of 3 workers: 0.0 of" in capfd.readouterr().err


def test_an_inexact_finish_sends_a_few_rounds_and_not_the_model(job):
    def work(rank, exact):
        values = np.zeros(10**6, "f")
        change = np.random.default_rng(0).standard_normal(values.size, "f")
        replica = thresher.Replica(values, **job | {"job": f"{exact}"}, rank=rank, world_size=2)
        for _ in range(20):
            values += change
            replica.after_step()
        before = replica.sent_bytes
        replica.finish(exact=exact)
        return values, replica.sent_bytes - before, float(values @ change / (change @ change))

    (first, sent, moved), (second, *_) = in_threads(lambda rank: work(rank, False), 2)
    assert first.tobytes() == second.tobytes()
    assert sent < 0.1 * first.nbytes
    assert 13 < moved < 20  # Of a steady change of 20, the rest is dropped.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"elastic": True, "pace": "lockstep"},
        {"method": "spardl"},
        {"method": "topk", "topology": "mesh"},
    ],
    ids=str,
)
@pytest.mark.parametrize("send", ["updates", "gradients"])
def test_one_that_has_finished_does_not_thin_the_others_steps(job, send, options):
    def work(rank):
        values = np.zeros(64, "f")
        where = place(rank, 2, options.get("elastic"))
        density = {"density": 0.999} if "method" in options else {}
        replica = thresher.Replica(
            values, send=send, trend=0, **job, **where | EXACT | options | density
        )
        while replica.step < (4, 40)[rank]:
            change = np.ones(64, "f")
            if send == "gradients":
                replica.before_step(change)
            values += change
            replica.after_step()
        replica.finish()
        return values.mean()

    assert in_threads(work, 2) == [pytest.approx(40, rel=0.02)] * 2


def test_one_that_is_only_a_little_behind_counts(job):
    def work(rank):
        values = np.zeros(10**5, "f")
        replica = thresher.Replica(values, **job, rank=rank, world_size=2)
        for _ in range(38 + 2 * rank):
            values[rank::2] += 1
            replica.after_step()
        own = values.copy()
        replica.finish()
        return own, values

    (first, end), (second, _) = in_threads(work, 2)
    np.testing.assert_allclose(end, (first + second) / 2, rtol=1e-6)


def test_a_dense_exchange_that_is_under_way_is_whole_in_the_final_weights(job):
    values = np.zeros(1000, "f")
    options = {"every": 10, "delay": 5, "look_ahead": 0, "rank": 0, "world_size": 1}
    replica = thresher.Replica(values, **job, **EXACT, **options)
    for _ in range(10):
        values += 1
        replica.after_step()
    replica.finish()
    assert (values == 10).all()


def test_one_that_has_finished_stays_for_the_others_syncs(job):
    def work(rank):
        values = np.zeros(1000, "f")
        replica = thresher.Replica(values, **job, **EXACT, trend=0, rank=rank, world_size=2)
        for step in range((2, 30)[rank]):
            values += 1
            replica.after_step()
            if step % 10 == 9:
                replica.sync()
        replica.finish()
        return values[0]

    assert in_threads(work, 2) == [30, 30]


def test_the_survivors_of_a_death_within_the_last_sync_end_equal(job):
    left = threading.Event()

    def work(rank):
        model = nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, 300))
        optimizer = adamw(model)
        replica = attach(model, optimizer, elastic=True, world_size=3, **job)
        while replica.step < 9:
            model(batch(rank, replica.step)).square().mean().backward()
            optimizer.step()
        if rank == 2:  # It leaves after the weights have been averaged, and before the buffers.
            replica._rest.merge = lambda *_, **__: 1 / 0
            with replica, pytest.raises(ZeroDivisionError):
                replica.finish()
            return left.set()
        replica.finish()
        return weights(model)

    first, second, _ = in_threads(work, 3)
    assert left.is_set()
    assert_same_bits(first, second)


def keeps_zeros_and_bounds(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 30, padding_idx=3), nn.Linear(30, 90))
    mask = torch.rand(90, 30) > 0.8
    model[1].weight.data *= mask
    unused = model[0].weight[40:].detach().clone()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    replica = attach(model, optimizer, density=0.5, grain=4, wire="int2")
    torch.manual_seed(rank)
    for _ in range(31):
        optimizer.zero_grad()
        (model(torch.randint(40, (16,))) + 1).square().mean().backward()
        model[1].weight.grad *= mask  # The pruned weights themselves are never set again.
        optimizer.step()
        model[1].bias.data.clamp_(min=1e-4)
    replica.finish()
    assert not model[0].weight[3].any()
    assert not model[1].weight[~mask].any()
    assert_same_bits(model[0].weight[40:].detach(), unused)
    assert model[1].bias.min() == torch.tensor(1e-4)


def test_what_every_worker_keeps_is_kept():
    ranks.run(keeps_zeros_and_bounds, 3)


def edits(rank):
    model = Mlp()
    optimizer = adamw(model)
    replica = attach(model, optimizer, density=0.2)
    train(model, optimizer, rank, 20)
    model.load_state_dict(Mlp(seed=5).state_dict())
    replica.sync()
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, rank, 10)
    replica.finish()
    assert_same_bits(weights(model), weights(Mlp(seed=5)))


def test_an_edit_before_a_sync_is_not_taken_for_a_trend():
    ranks.run(edits, 2)


class Buffered(Mlp):
    def __init__(self, size):
        super().__init__()
        self.norm = nn.BatchNorm1d(7)
        self.register_buffer("mask", torch.ones(30_001, dtype=torch.bool))
        self.register_buffer("codes", torch.zeros(size))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs):
        self.codes = torch.full_like(self.codes, inputs[0, 0])  # A new tensor each time.
        self.calls += 1
        return super().forward(self.norm(inputs + 10 * torch.distributed.get_rank()))


def keeps_buffers_close(rank, options, size):
    def start():
        model = Buffered(size)
        optimizer = adamw(model, betas=(0.0, 0.99))
        return model, optimizer, attach(model, optimizer, density=0.2, **options)

    model, optimizer, replica = parts = start()
    train(model, optimizer, rank, 100)
    saved = [
        torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, each.state_dict())
        for each in parts
    ]
    train(model, optimizer, rank, range(100, 151))
    own = weights(model)
    assert own["calls"] == own["norm.num_batches_tracked"] == 151
    assert 2 < own["norm.running_mean"].mean() < 8
    with replica.shared_weights():
        shared = weights(model)
    assert_same_on_all_ranks(shared)
    assert 4 < shared["norm.running_mean"].mean() < 6
    assert set(shared["codes"].tolist()) <= {float(batch(0, s)[0, 0]) for s in range(100, 151)}
    assert_same_bits(weights(model), own)
    replica.finish()
    assert_same_bits(model.codes, gather(own["codes"])[0])

    resumed = start()
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    train(*resumed[:2], rank, range(100, 151))
    assert_same_bits(weights(resumed[0]), own)


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 10), ({}, 5000), ({"every": 2, "delay": 2}, 10), ({"send": "gradients"}, 10)],
    ids=str,
)
def test_buffers_stay_close_are_shared_and_resume_bit_for_bit(options, size):
    ranks.run(keeps_buffers_close, 2, options, size)


def has_odd_buffers(rank):
    from torch.nn.utils import prune

    model = Buffered(10)
    model.layers.register_buffer("same_mask", model.mask)
    optimizer = adamw(model)
    replica = attach(model, optimizer, density=0.2)
    train(model, optimizer, rank, 9)
    with replica.shared_weights():
        model.codes = torch.zeros(20)
    prune.l1_unstructured(model.layers[2], "weight", 0.5)
    with torch.inference_mode():
        replica.sync()
    assert set(model.layers[2].weight_mask.unique().tolist()) == {0, 1}
    train(model, optimizer, rank, 9)
    replica.finish()
    assert_same_on_all_ranks(weights(model))


def test_buffers_may_be_tied_grow_or_be_masks():
    ranks.run(has_odd_buffers, 2)


def spoils_its_statistics(rank):
    model = Buffered(10)
    optimizer = adamw(model)
    replica = attach(model, optimizer, density=0.2)
    train(model, optimizer, rank, 5)
    model.norm.running_var.fill_(torch.nan if rank == 0 else 1)
    train(model, optimizer, rank, range(5, 12))
    assert model.norm.running_var.isfinite().all()
    replica.finish()


def test_statistics_that_are_not_finite_reach_nobody():
    ranks.run(spoils_its_statistics, 2)


@pytest.mark.parametrize("same", [False, True])
def test_workers_with_the_same_batches_are_told_even_with_dropout(job, capfd, same):
    models = [nn.Sequential(nn.Dropout(), Mlp()) for _ in range(2)]

    def work(rank):
        optimizer = adamw(models[rank])
        replica = attach(models[rank], optimizer, rank=rank, world_size=2, density=0.2, **job)
        train(models[rank], optimizer, 0 if same else rank, 12)
        replica.finish()

    in_threads(work, 2)
    assert capfd.readouterr().err.count("workers 0 and 1 train on the same batches") == 2 * same


def test_no_compression_sends_everything_and_a_wire_type_as_many_values(job):
    def format_of(**options):
        with thresher.Replica(
            np.zeros(10**6, "f"), **job | {"job": str(options)}, **options
        ) as replica:
            return replica.density, replica.wire

    usual, _ = format_of()
    assert format_of(compression=None) == (1, "fp32")
    assert format_of(compression=None, density=0.1) == (0.1, "bf16")
    for options in ({"wire": "fp32"}, {"grain": 8}):
        assert usual <= format_of(**options)[0] < 1.5 * usual


@pytest.mark.parametrize("behind", [4, None])
def test_workers_that_load_different_steps_go_on_from_the_furthest(job, behind):
    def attached(rank, run):
        model = copy.deepcopy(first)
        optimizer = adamw(model)
        options = {"run": run, "rank": rank, "world_size": 2, "density": 0.2, "delay": 0}
        return model, optimizer, attach(model, optimizer, **job, **options)

    def save(rank):
        model, optimizer, replica = attached(rank, "first")
        states = {}
        with replica:
            while replica.step < 12:
                train(model, optimizer, rank, range(replica.step, replica.step + 1))
                states[replica.step] = replica.state_dict()
        return states

    def resume(rank):
        model, optimizer, replica = attached(rank, "second")
        with replica:
            if step := (behind, 12)[rank]:
                replica.load_state_dict(saved[rank][step])
            train(model, optimizer, rank, 1)
            return replica.step, replica.state_dict()["shared"]

    first = Mlp()
    saved = in_threads(save, 2)
    for step, shared in in_threads(resume, 2):
        assert step == 13
        torch.testing.assert_close(shared, saved[1][12]["shared"], rtol=0, atol=0)
