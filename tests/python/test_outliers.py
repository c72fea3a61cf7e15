"""Edits of the weights and broken workers, and healthy training that looks like either."""

import copy
import re
import urllib.request

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher
import thresher.torch
from replicas import in_threads

DRAW = torch.Generator().manual_seed(0)
TEACHER = torch.randn(32, 6, generator=DRAW)
MODEL = nn.Sequential(nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 6))
for each in MODEL.parameters():
    each.data.uniform_(-0.15, 0.15, generator=DRAW)
TIMINGS = [{}, {"delay": 0}, {"every": 2, "delay": 2}, {"elastic": True, "pace": "lockstep"}]


@pytest.fixture
def server():
    with thresher.Server() as started:
        yield started


def metrics_of_job(server):
    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as page:
        found = re.findall(r"^thresher_job_(\w+){.*} (.*)$", page.read().decode(), re.M)
    return {name: float(value) for name, value in found}


def loss(model, seed, rows=32, classes=range(6)):
    inputs = torch.randn(rows, 32, generator=torch.Generator().manual_seed(seed))
    labels = (inputs @ TEACHER).argmax(1)
    kept = torch.isin(labels, torch.tensor(classes))
    return nn.functional.cross_entropy(model(inputs[kept]), labels[kept], reduction="sum") / rows


def adamw(model, rank):
    return torch.optim.AdamW(model.parameters(), 2e-3)


def train(server, workers, steps, act, make=adamw, classes=lambda _: range(6), **options):
    """Calls act(rank, step, model, optimizer) before each step. Returns a model and metrics."""

    def work(rank):
        model = copy.deepcopy(MODEL)
        optimizer = make(model, rank)
        place = {"servers": server.address, "rank": rank, "world_size": workers, "job": "outliers"}
        replica = thresher.torch.attach(model, optimizer, compression=50, **place, **options)
        while (step := replica.step) < steps:
            optimizer.zero_grad()
            loss(model, workers * step + rank, classes=classes(rank)).backward()
            act(rank, step, model, optimizer)
            optimizer.step()
        replica.sync()
        metrics = metrics_of_job(server)  # They end with the job.
        replica.finish()
        return model, metrics

    return in_threads(work, workers)[0]


def score(model):
    return loss(model, 9999, 2000).item()


def flip_a_bit(model):
    model[0].weight.data.view(torch.int32)[3, 5] ^= 1 << 30


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize(("workers", "when"), [(2, 1), (2, 41), (3, 40), (2, 79), (3, 80)])
def test_one_flipped_bit_reaches_no_other_worker(server, workers, when, timing):
    def act(rank, step, model, _):
        if (rank, step) == (1, when):
            flip_a_bit(model)

    model, metrics = train(server, workers, 81, act, **timing)
    assert model[0].weight.abs().max() < 1
    assert score(model) < 0.5 * score(MODEL)
    assert metrics["broken_changes_total"] > 0
    assert metrics["broken_rank"] == 1 or timing.get("elastic")


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_worker_with_a_wrong_rate_is_left_out_throughout(server, workers, kind):
    def make(model, rank):
        rate = 2e-3 if kind is torch.optim.AdamW else 0.2
        return kind(model.parameters(), rate * (100 if rank == 0 else 1))

    model, metrics = train(server, workers, 80, lambda *_: None, make)
    assert score(model) < 0.55 * score(MODEL)
    assert metrics["broken_changes_total"] >= 35
    assert metrics["skipped_steps_total"] <= 6


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("when", [10, 11])
def test_an_edit_that_all_make_takes_effect_once(server, when, timing):
    def act(rank, step, model, _):
        model[2].weight.grad = None
        if step == when:
            model[2].weight.data[:, ::2] = 0

    model, metrics = train(server, 2, 60, act, **timing)
    assert not model[2].weight[:, ::2].any()
    assert torch.equal(model[2].weight[:, 1::2], MODEL[2].weight[:, 1::2])
    assert metrics["broken_changes_total"] == 0


def test_an_edit_of_plain_arrays_takes_effect_once_also_just_after_a_resume(server):
    def work(rank):
        weights = np.ones(2000, np.float32)
        place = {"servers": server.address, "rank": rank, "world_size": 2}
        with thresher.Replica(weights, **place) as replica:
            for _ in range(6):
                weights[1000:] += 0.001 * (1 + rank)
                replica.after_step()
            weights[:500] = 0
            for _ in range(2):
                replica.after_step()
            state = replica.state_dict()  # The edit is under way.
        with thresher.Replica(weights, job="resumed", **place) as replica:
            replica.load_state_dict(state)
            for step in range(40):
                weights[500:1000] = 2 if step == 2 else weights[500:1000]
                replica.after_step()
            replica.finish(exact=False)
        return weights[:1000].tolist()

    assert in_threads(work, 2) == [[0] * 500 + [2] * 500] * 2


@pytest.mark.parametrize("when", [20, 21, 38])
def test_a_broken_worker_spoils_no_running_statistics(server, when):
    def work(rank):
        model = copy.deepcopy(MODEL).insert(1, nn.BatchNorm1d(96))
        optimizer = adamw(model, rank)
        place = {"servers": server.address, "rank": rank, "world_size": 2}
        replica = thresher.torch.attach(model, optimizer, compression=50, **place)
        for step in range(39):
            if (rank, step) == (1, when):
                model[0].weight.data[3, 5] = 1e6
            optimizer.zero_grad()
            loss(model, 2 * step + rank).backward()
            optimizer.step()
        replica.finish()
        return model[1].running_var.max()

    assert max(in_threads(work, 2)) < 2


@pytest.mark.parametrize("timing", [{}, {"every": 2, "delay": 2}])
def test_edits_in_two_exchanges_in_a_row_each_take_effect_once(server, timing):
    def act(rank, step, model, _):
        model[2].weight.grad = None
        if step in (10, 12, 30):
            model[2].weight.data[step % 7] = 0

    model, _ = train(server, 2, 50, act, **timing)
    assert model[2].weight.any(1).tolist() == [True, True, False, False, True, False]


def site_with_an_edit_and_a_flip(rank, site, address, elastic):
    model = copy.deepcopy(MODEL)
    model.still = nn.Parameter(torch.full((8,), 3.0))
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = adamw(model, rank)
    place = {"servers": address, "rank": site, "world_size": 2, "job": "sites", "elastic": elastic}
    replica = thresher.torch.attach(wrapped, optimizer, compression=50, **place)
    while (step := replica.step) < 40:
        optimizer.zero_grad()
        loss(wrapped, 4 * step + 2 * site + rank).backward()
        if step == 10:
            model.still.data[0] = 0  # It is in the first rank's slice.
        if (step, site) == (20, 1):
            model.still.data[7] = 1e30  # And this in the second's.
        optimizer.step()
    replica.finish()
    return model.still.tolist()


@pytest.mark.parametrize("elastic", [False, True])
def test_sites_act_together_on_what_only_one_slice_shows(server, elastic):
    def work(site):
        return ranks.run(site_with_an_edit_and_a_flip, 2, site, server.address, elastic)

    assert in_threads(work, 2) == [[[0] + [3] * 7] * 2] * 2


def warm_up_and_restart(rank, step, model, optimizer):
    optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(step / 20, 1 - step % 60 / 60)


def spike(rank, step, model, optimizer):
    for each in model.parameters() if (rank, step) == (1, 50) else ():
        each.grad *= 5 if isinstance(optimizer, torch.optim.SGD) else 1000


@pytest.mark.parametrize("act", [warm_up_and_restart, spike])
@pytest.mark.parametrize("make", [adamw, lambda m, _: torch.optim.SGD(m.parameters(), 0.05, 0.9)])
def test_healthy_training_on_very_unequal_data_is_taken_for_neither(server, make, act):
    _, metrics = train(
        server, 2, 150, act, make, classes=lambda rank: [0] if rank == 0 else range(1, 6)
    )
    assert metrics["broken_changes_total"] == metrics["skipped_steps_total"] == 0


def test_a_frozen_layer_comes_to_rest(server):
    seen = {}

    def freeze(rank, step, model, optimizer):
        if step >= 100:
            model[0].weight.grad = None
        if rank == 0 and step in (100, 250, 300):
            seen[step] = model[0].weight.detach().clone()

    train(server, 2, 301, freeze)
    trained = (seen[100] - MODEL[0].weight).norm()
    assert (seen[250] - seen[100]).norm() < 0.25 * trained
    assert (seen[300] - seen[250]).norm() < 0.005 * trained


def test_a_rate_that_all_raise_for_good_costs_two_syncs(server):
    def act(rank, step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 1e-4 if step < 20 else 3e-3

    _, metrics = train(server, 2, 60, act)
    assert metrics["skipped_steps_total"] == 3  # One exchange of two steps, and one of one.
