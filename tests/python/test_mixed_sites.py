"""Jobs whose sites differ in size and layout."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ranks
import thresher.torch
from layouts import make
from models import assert_same_bits
from replicas import EXACT, Mlp, adamw, assert_near, attach, in_threads, train, weights

SINGLE = [("plain", 1)] * 3
MIXED = [("plain", 1), ("ddp", 2), ("fsdp", 3)]


@pytest.fixture
def shard():
    with thresher.Server(metrics_listen=None) as server:
        yield server.address


def run_job(function, sites, shard, **options):
    """Returns what each site's first rank has returned, once all ranks have given the same."""
    place = {
        "servers": shard,
        "world_size": len(sites),
        "job": "-".join(kind for kind, _ in sites),
        **options,
    }

    def run(site):
        kind, size = sites[site]
        return ranks.run(function, size, kind, {"rank": site, **place})

    ends = in_threads(run, len(sites))
    for each in (end for site in ends for end in site):
        assert_same_bits(each, ends[0][0])
    return ends[0][0]


def trains(rank, kind, options):
    model, rows = make(kind, seed=options["rank"])
    optimizer = adamw(model)
    replica = attach(model, optimizer, **options)
    train(model, optimizer, replica.member, 13, rows)
    replica.finish()
    return weights(model)


@pytest.mark.parametrize(
    ("sites", "options"),
    [
        (MIXED, {"trend": 0.5}),
        (MIXED, {"send": "gradients"}),
        ([("tp", 3), ("hsdp", 4), ("plain", 1)], {"outer_momentum": 0.5}),
        ([("plain", 1), ("fsdp and tp", 4), ("tp", 2)], {"outer_momentum": 0.5}),
    ],
    ids=["updates", "gradients", "two axes", "with tensor parallelism"],
)
def test_sites_of_any_layout_equal_single_processes(sites, options, shard):
    options = options | EXACT
    expected = run_job(trains, SINGLE, shard, **options)
    assert_near(run_job(trains, sites, shard, **options), expected)


def resumes(rank, kind, options, directory):
    """The first run saves at step 7, and the second goes on from what all ranks have saved."""
    model, rows = make(kind)
    optimizer = adamw(model)
    replica = attach(model, optimizer, **options)
    own = directory / f"{options['rank']}-{rank}"
    if own.exists():
        optimizer.load_state_dict(torch.load(own.with_suffix(".adam"), weights_only=False))
        replica.load_state_dicts([torch.load(each) for each in sorted(directory.glob("?-?"))])
    else:
        train(model, optimizer, replica.member, 7, rows)
        torch.save(optimizer.state_dict(), own.with_suffix(".adam"))
        torch.save(replica.state_dict(), own)
    train(model, optimizer, replica.member, range(replica.step, 13), rows)
    replica.finish()
    return weights(model)


def test_sites_of_any_layout_resume_bit_for_bit(shard, tmp_path):
    function = functools.partial(resumes, directory=tmp_path)
    expected = run_job(function, MIXED, shard, run="first")
    assert_same_bits(run_job(function, MIXED, shard, run="second"), expected)


def has_frozen_weights_and_buffers(rank, kind, options):
    site = options["rank"]
    model = Mlp(seed=site)
    model.layers[2].requires_grad_(False)
    model.register_buffer("mask", torch.full((5,), site + 1))
    model.norm = nn.BatchNorm1d(3, affine=False)
    module, (model, rows) = model, make(kind, model=model)
    optimizer = adamw(model)
    replica = attach(model, optimizer, **options)
    assert_same_bits(weights(model)["layers.2.weight"], Mlp(seed=0).layers[2].weight.detach())
    assert module.mask.tolist() == [1] * 5
    for step in range(6):
        module.norm.running_mean.fill_(3 * site)
        train(model, optimizer, site, [step], rows)
    with replica.shared_weights():
        assert module.norm.running_mean.tolist() == [3] * 3
    module.norm.running_var.fill_(6 * site)
    replica.finish()
    assert module.norm.running_var.tolist() == [6] * 3
    return weights(model)


def test_frozen_weights_and_buffers_travel_whole(shard):
    run_job(has_frozen_weights_and_buffers, [("tp", 2), ("ddp", 2), ("fsdp", 2)], shard)


def keeps_its_own_pace(rank, kind, options):
    model, _ = make(kind)
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    replica = attach(model, optimizer, state={"scheduler": scheduler}, **options)
    data = torch.randn(10_000, 7, generator=torch.Generator().manual_seed(0))
    sampler = thresher.torch.BatchSampler(replica, len(data), batch_size=4)
    assert (replica.pace, replica.samples) == ("own", 8 if kind == "fsdp" else 4)
    read = []
    for rows in sampler:
        optimizer.zero_grad()
        model(data[rows]).backward()
        optimizer.step()
        scheduler.step()
        read.append(rows)
        time.sleep(0.02 if kind == "plain" else 0.3)
        if replica.step >= 150:
            break
    assert scheduler.last_epoch == replica.step
    assert (len(read) < 75) == (kind != "plain")
    replica.finish()
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, read)
    assert (everyone[0] == everyone[-1]) == (kind != "fsdp")
    return weights(model)


def test_slow_sites_skip_steps_with_all_their_ranks(shard):
    end = run_job(keeps_its_own_pace, [("plain", 1), ("fsdp", 2), ("tp", 2)], shard, elastic=True)
    trained = Mlp()
    trained.load_state_dict(end)
    inputs = torch.randn(200, 7)
    assert trained(inputs) < 0.1 * Mlp()(inputs)
