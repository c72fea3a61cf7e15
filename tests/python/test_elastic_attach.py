"""Models that join a job which is under way."""

import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ranks
import thresher.torch
from layouts import make
from models import assert_same_bits
from replicas import SPARSE, Mlp, adamw, attach, batch, in_threads, train, weights

AFTER = 12  # Steps that the workers take together.


@pytest.fixture
def job():
    with thresher.Server(metrics_listen=None) as server:
        yield {"servers": server.address, "job": "test", "elastic": True, **SPARSE}


def with_rest(seed):
    model = Mlp(seed)
    model.layers[0].requires_grad_(False)
    model.layers.insert(1, nn.BatchNorm1d(33))
    return model


def live(model, rows, options, directory, *, founder, moments=False):
    """The founder trains until the newcomer has come, and both end at the same step."""
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    state = {"scheduler": scheduler} | ({"optimizer": optimizer} if moments else {})
    end, alone = Path(directory, "end"), not dist.is_initialized()
    while not founder and not Path(directory, "begun").exists():
        time.sleep(0.01)
    replica = attach(model, optimizer, state=state, world_size=1, **options)
    first, had_moments = replica.step, bool(optimizer.state)
    if not founder and (alone or dist.get_rank() == 0):
        end.with_suffix(".new").write_text(str(first + AFTER))
        end.with_suffix(".new").replace(end)
    last, most = torch.tensor(10**9 if founder else first + AFTER), 0
    while replica.step < last:
        assert scheduler.last_epoch == replica.step
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.999**replica.step)
        train(model, optimizer, replica.member, [replica.step], rows)
        scheduler.step()
        most = max(most, replica.workers)
        if replica.step == 9:
            Path(directory, "begun").touch()
        if founder and end.exists():
            last.fill_(int(end.read_text()))
        if not alone:
            dist.all_reduce(last, dist.ReduceOp.MIN)
        time.sleep(0.01)
    replica.finish()
    assert most == 2
    return first, had_moments, weights(model)


@pytest.mark.parametrize(
    ("options", "moments"),
    [
        ({}, False),
        ({"every": 3, "delay": 0}, True),
        ({"send": "gradients", "adapt_optimizer": True}, False),
    ],
    ids=["updates", "with the optimizer", "gradients"],
)
def test_a_newcomer_gets_the_model_and_the_schedule(job, tmp_path, options, moments):
    models = [with_rest(seed) for seed in range(2)]

    def run(n):
        return live(
            models[n], slice(None), job | options, tmp_path, founder=n == 0, moments=moments
        )

    with ThreadPoolExecutor(2) as pool:
        founder, newcomer = pool.map(run, range(2))
    assert founder[0] == 0 < newcomer[0]
    assert newcomer[1] == (moments or "send" in options)
    assert_same_bits(newcomer[2], founder[2])


def lives_as_site(rank, kind, options, directory, founder):
    model = Mlp(seed=int(founder))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    model._ddp_params_and_buffers_to_ignore = ["cache"]  # It is each rank's own.
    model, rows = make(kind, model=model)
    return live(model, rows, options, directory, founder=founder, moments=True)


@pytest.mark.parametrize(
    ("first", "second", "send"),
    [
        (("fsdp", 2), ("ddp", 3), "gradients"),
        (("tp", 2), ("fsdp", 3), "updates"),
        (("plain", 1), ("tp", 2), "updates"),
    ],
)
def test_a_site_joins_whole_from_one_of_any_layout(job, tmp_path, first, second, send):
    options = job | {"send": send, "adapt_optimizer": send == "gradients"}

    def run(founder):
        kind, size = first if founder else second
        return ranks.run(lives_as_site, size, kind, options, tmp_path, founder)

    with ThreadPoolExecutor(2) as pool:
        founders, newcomers = pool.map(run, (True, False))
    assert newcomers[0][:2] == newcomers[1][:2] >= (9, True)
    for each in founders[1:] + newcomers:
        assert_same_bits(each[2], founders[0][2])


def trains_until_alone(rank, options, directory, victim):
    model, rows = make("ddp")
    optimizer = adamw(model)
    replica = attach(model, optimizer, world_size=2, **options)
    train(model, optimizer, replica.member, 4, rows)
    if victim:
        if rank == 1:
            Path(directory, "frozen").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()  # The other rank waits here, and its pulses go on.
        return replica.close()
    while replica.workers == 2:
        train(model, optimizer, replica.member, 1, rows)
    train(model, optimizer, replica.member, 4, rows)
    replica.finish()
    if rank == 0:
        os.kill(int(Path(directory, "frozen").read_text()), signal.SIGCONT)
    return replica.stats.workers


def test_a_site_leaves_whole_when_one_of_its_ranks_freezes(job, tmp_path):
    def run(victim):
        return ranks.run(trains_until_alone, 2, job | {"heartbeat_timeout": 3}, tmp_path, victim)

    with ThreadPoolExecutor(2) as pool:
        survivors, _ = pool.map(run, (False, True))
    assert survivors == [1, 1]


def test_what_a_script_loads_after_attaching_does_not_replace_trained_weights(job):
    founder, newcomer = Mlp(0), Mlp(1)
    optimizer, stop = adamw(founder), []
    replica = attach(founder, optimizer, **job)
    train(founder, optimizer, 0, 10)

    def go_on():
        with replica:
            while not stop:
                train(founder, optimizer, 0, 1)

    with ThreadPoolExecutor(1) as pool:
        going = pool.submit(go_on)
        try:
            with attach(newcomer, adamw(newcomer), **job):
                trained = weights(newcomer)
                newcomer.load_state_dict(Mlp(2).state_dict())
                newcomer(batch(0, 0))
                assert_same_bits(weights(newcomer), trained)
                stop.append(True)
        finally:
            stop.append(True)
        going.result()


def test_an_elastic_replica_is_freed_with_its_model(job):
    model = Mlp()
    replica = weakref.ref(attach(model, adamw(model), **job))
    del model
    gc.collect()
    assert replica() is None


def test_what_cannot_be_elastic_is_refused(job, monkeypatch):
    monkeypatch.delenv("THRESHER_SERVERS", raising=False)
    model = Mlp()
    for options, error, named in [
        ({"elastic": True}, ValueError, "needs shards of its own"),
        ({"state": {}}, ValueError, "elastic is off"),
        (job | {"state": {"model": model}}, ValueError, "travel anyway"),
        (job | {"state": {"epoch": 3}}, TypeError, "expected an object with state_dict"),
    ]:
        with pytest.raises(error, match=named):
            attach(model, adamw(model), **options)


def test_the_first_to_call_attach_founds_the_job_however_long_that_call_takes(job):
    def slowly():
        called.set()
        time.sleep(1)
        yield from ()

    def found(number):
        model = Mlp(seed=number)
        optimizer = adamw(model)
        assert number == 0 or called.wait(60)
        will_train = slowly() if number == 0 else ()
        attach(model, optimizer, world_size=2, will_train=will_train, **job).finish()
        return weights(model)

    called = threading.Event()
    assert_same_bits(in_threads(found, 2)[1], weights(Mlp(seed=0)))
