"""Replicas at their own pace, with unequal speeds, samples and links."""

import json
import subprocess
import threading
import time

import numpy as np
import pytest
import torch

import thresher
from replicas import EXACT, Mlp, adamw, attach, in_threads, train
from testbed.processes import BIN
from thresher._schedules import Schedules

SIZE = 20_000
PLAIN = EXACT | {"outer_lr": 1}


@pytest.fixture(params=["fixed", "elastic"])
def job(request):
    with thresher.Server(metrics_listen=None) as shard:
        kind = {"elastic": True} if request.param == "elastic" else {"pace": "own"}
        yield {"servers": shard.address, "job": "test", "timeout": 30, **kind}


def each_of(count, job, work, **options):
    """Calls work(rank, replica, weights) for each worker, whose weights begin as ones."""

    def run(rank):
        weights = np.ones(SIZE, np.float32)
        with thresher.Replica(weights, rank=rank, world_size=count, **job, **options) as replica:
            return work(rank, replica, weights)

    return in_threads(run, count)


def step(replica, weights, change=0.0, seconds=0.002):
    time.sleep(seconds)
    weights += change
    return replica.after_step()


def noise(rank, replica):
    return 1e-3 * np.random.default_rng([rank, replica.step]).standard_normal(SIZE, np.float32)


def shared(replica, weights):
    with replica.shared_weights():
        return weights.copy()


def test_the_defaults(job):
    weights = np.ones(SIZE, np.float32)
    place = job | {"rank": 0, "world_size": 1}
    with thresher.Replica(weights, **place) as replica:
        assert (replica.pace, replica.density, replica.wire) == ("own", 0.25, "int2")
    for number, given in enumerate([{"every": 2}, {"delay": 1}, {"send": "gradients"}]):
        options = place | given | {"job": f"other{number}", "pace": None}
        with thresher.Replica(weights, **options) as replica:
            assert replica.pace == "lockstep"
            assert replica.density < 0.1


def test_a_slow_worker_holds_nobody_up_and_keeps_up_with_the_steps(job):

    def work(rank, replica, weights):
        taken = 0
        while replica.step < 300:
            step(replica, weights, noise(rank, replica), seconds=0.05 if rank else 0.002)
            taken += 1
        replica.finish()
        return taken, replica.step, weights

    fast, slow = each_of(2, job, work)
    assert fast[:2] == (300, 300)
    assert slow[0] < 150
    assert slow[1] == 300
    np.testing.assert_array_equal(fast[2], slow[2])


def test_a_lone_worker_trains_as_it_would_without_thresher(job):
    def work(rank, replica, weights):
        for _ in range(100):  # Until the automatic step has faded.
            step(replica, weights)
        expected = weights.copy()
        for _ in range(200):
            expected += (change := noise(rank, replica) + 2e-4)
            step(replica, weights, change)
        return np.linalg.norm(weights - expected) / np.linalg.norm(expected - 1)

    assert each_of(1, job, work)[0] < 0.02


@pytest.mark.parametrize("options", [PLAIN, {}], ids=["plain", "defaults"])
def test_a_paused_worker_stays_a_member_and_keeps_its_change(job, options):
    """The pause is far longer than a worker may run ahead, and than the backlog keeps results."""
    paused, woken, ends = threading.Event(), threading.Event(), []

    def work(rank, replica, weights):
        half = slice(SIZE // 2, None) if rank else slice(SIZE // 2)
        if rank == 0:
            while not paused.is_set():
                step(replica, weights)
            for _ in range(600):
                step(replica, weights[half], 1e-3, seconds=0.001)
            ends.append(replica.step + 200)
            woken.set()
        else:
            for _ in range(10):
                step(replica, weights[half], 1e-3)
            weights[half] += 1e-3
            before = weights.copy()
            paused.set()
            assert woken.wait(30)
            np.testing.assert_array_equal(weights, before)
            step(replica, weights)
            assert replica.step > 500
            assert weights[0] > 1.1
            assert weights[-1] > shared(replica, weights)[-1] + 3e-4
        while replica.step < ends[0]:
            step(replica, weights)
        assert replica.workers == 2
        replica.finish()
        return weights

    first, second = each_of(2, job, work, **options)
    np.testing.assert_array_equal(first, second)


def test_the_job_moves_as_far_in_a_step_as_one_worker_would(job):
    def work(rank, replica, weights):
        while replica.step < 400:
            step(replica, weights, 1e-3, seconds=0.003 * 2**rank)
        replica.finish()
        return weights[0] - 1

    assert each_of(3, job, work, **PLAIN)[0] == pytest.approx(0.4, rel=0.2)


def test_one_that_has_finished_does_not_thin_the_others_steps(job):
    def work(rank, replica, weights):
        while replica.step < (4, 100)[rank]:
            step(replica, weights, 1e-3)
        replica.finish()
        return weights[0] - 1

    assert each_of(2, job, work, **PLAIN)[0] == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("send", ["updates", "gradients"])
def test_samples_weigh_the_workers_in_lockstep(send):
    def work(rank, replica, weights):
        replica.samples = [60, 4][rank]
        change = np.full(SIZE, [2, 10][rank], np.float32)
        if send == "gradients":
            replica.before_step(change)
        step(replica, weights, change)
        after_one = weights[0]
        weights += 16 * rank
        replica.finish()
        return after_one, weights[0]

    with thresher.Server(metrics_listen=None) as shard:
        options = PLAIN | {"every": 1, "delay": 0} if send == "updates" else EXACT
        ends = each_of(2, {"servers": shard.address}, work, send=send, **options)
    assert ends == [(3.5, 4.5), (3.5, 4.5)]


def test_samples_weigh_the_workers_at_their_own_pace(job):
    def work(rank, replica, weights):
        replica.samples = [60, 4][rank]
        while replica.step < 200:
            step(replica, weights, [1e-3, -1e-3][rank], seconds=0.004)
        replica.finish()
        return weights[0] - 1

    assert each_of(2, job, work, **PLAIN)[0] == pytest.approx(0.2 * 56 / 64, rel=0.2)


def test_a_sync_weighs_the_workers_by_the_steps_that_they_have_taken(job):
    def work(rank, replica, weights):
        taken = 0
        while replica.step < 100:
            step(replica, weights, seconds=0.03 if rank else 0.003)
            taken += 1
        weights += rank
        replica.finish()
        return taken, weights[0]

    (fast, end), (slow, _) = each_of(2, job, work)
    assert end == pytest.approx(1 + slow / (fast + slow))


def test_a_slow_worker_does_not_skip_a_step_at_which_the_others_sync(job):
    def work(rank, replica, weights):
        synced = []
        while replica.step < 150:
            step(replica, weights, noise(rank, replica), seconds=0.03 if rank else 0.002)
            if replica.step % 50 == 0:
                replica.sync()
                synced.append((replica.step, weights.tobytes()))
        replica.finish()
        return synced

    fast, slow = each_of(2, job, work)
    assert [each[0] for each in fast] == [50, 100, 150]
    assert fast == slow


@pytest.mark.parametrize("slowness", [1, 10])
def test_an_edit_takes_effect_once_also_if_a_worker_skips_its_step(job, slowness):
    def work(rank, replica, weights):
        while replica.step < 200:
            weights[:10] += 2 * (replica.step == 100)
            step(replica, weights, noise(rank, replica), 0.004 * slowness**rank)
        replica.finish()
        return weights[:10]

    np.testing.assert_allclose(each_of(2, job, work)[0], 3, atol=0.2)


def test_an_edit_leads_to_a_sync_also_while_a_worker_has_paused(job):
    """The others wait for it there, and do not train on with their changes held back."""

    def work(rank, replica, weights):
        reached = []
        while replica.step < 300:
            if rank == 2 and replica.step >= 20 and not reached:
                time.sleep(2)
                reached.append(max(steps))
            weights[:10] += 2 * (replica.step == 100)
            step(replica, weights, noise(rank, replica))
            steps[rank] = replica.step
        replica.finish()
        return weights[:10], reached

    steps = [0, 0, 0]
    edited, reached = each_of(3, job, work)[2]
    np.testing.assert_allclose(edited, 3, atol=0.2)
    assert reached[0] < 250


@pytest.mark.parametrize("broken", [0, 1])
def test_a_flipped_bit_reaches_nobody_whatever_the_speeds(job, broken):
    def work(rank, replica, weights):
        taken = reverted = 0
        while replica.step < 200:
            if (taken := taken + 1) == 5 and rank == broken:
                weights[7] = 1e30
            reverted += not step(replica, weights, noise(rank, replica), 0.003 * 8**rank)
        replica.finish()
        return reverted, np.abs(weights).max()

    for rank, (reverted, largest) in enumerate(each_of(2, job, work)):
        assert reverted == (rank == broken)
        assert largest < 2


@pytest.mark.parametrize(("samples", "strongest"), [(1, 0), (12, 1)])
def test_the_worker_with_the_most_samples_in_a_second_sets_the_pace(job, samples, strongest):
    def work(rank, replica, weights):
        replica.samples, taken = [16, samples][rank], 0
        while replica.step < 200:
            step(replica, weights, noise(rank, replica), [0.02, 0.005][rank])
            taken += 1
        replica.finish()
        return taken

    taken = each_of(2, job, work)
    assert taken[strongest] > 150
    assert (taken[0] < 120) == (strongest == 1)


def test_a_warm_up_does_not_make_a_slow_worker_look_broken(job):
    def work(rank, replica, weights):
        while replica.step < 300:
            rate = (replica.step + 1) / 30
            assert step(replica, weights, rate * noise(rank, replica), 0.1 if rank else 0.002)
        replica.finish()

    each_of(3, job, work)


@pytest.mark.parametrize("options", [{}, PLAIN], ids=["auto", "dense"])
def test_max_megabits_bounds_the_traffic_each_way(job, options):
    """With dense exchanges, the workers run ahead as far as they may, and then wait."""

    def work(rank, replica, weights):
        step(replica, weights)
        began, before = time.monotonic(), (replica.sent_bytes, replica.received_bytes)
        while replica.step < 500:
            step(replica, weights, noise(rank, replica), seconds=0.004)
        sizes = np.subtract((replica.sent_bytes, replica.received_bytes), before)
        figures = 8e-6 * sizes.max() / (time.monotonic() - began), replica.stats.density
        replica.finish()
        return figures

    for megabits, density in each_of(
        2, job, work, max_megabits=1 if not options else 0.5, **options
    ):
        assert 0.3 < megabits < (0.7 if options else 1.05)
        assert options or density < 0.1


def test_the_density_rises_on_a_fast_link_and_status_shows_each_member(job):
    shown, enough = [], threading.Event()

    def look():
        command = [BIN / "thresher", "status", "--servers", job["servers"]]
        for flags in (["--json"], []):
            shown.append(subprocess.run(command + flags, capture_output=True, text=True).stdout)
        enough.set()

    def work(rank, replica, weights):
        while replica.step < 100 or not enough.is_set():
            step(replica, weights, noise(rank, replica), seconds=0.02 * 3**rank)
            if rank == 0 and replica.step == 60:
                threading.Thread(target=look).start()
        replica.finish()

    each_of(2, job, work)
    status = json.loads(shown[0])["jobs"][0]
    assert status["target_density"] == 0.25
    ranks = sorted(status["ranks"], key=lambda each: each["share"])
    assert [each["share"] for each in ranks] == pytest.approx([0.25, 0.75], abs=0.12)
    assert 2 < ranks[1]["steps_per_second"] / ranks[0]["steps_per_second"] < 4
    assert all(each["megabits"] > 0 for each in ranks)
    assert shown[1].count(ranks[0]["host"]) >= 2


def test_a_job_resumes_from_states_that_were_saved_at_different_steps(job):
    def first(rank, replica, weights):
        state = None
        while replica.step < 120:
            step(replica, weights, 1e-3, seconds=0.002 * 4**rank)
            if state is None and replica.step >= [100, 30][rank]:
                state = replica.state_dict()
        replica.finish()
        return state

    def second(rank, replica, weights):
        replica.load_state_dict(states[rank])
        while replica.step < 150:
            step(replica, weights)
        replica.finish()
        return weights[0]

    states = each_of(2, job, first, **PLAIN)
    ends = each_of(2, job | {"job": "again"}, second, **PLAIN)
    assert ends[0] == ends[1] == pytest.approx(1.1, abs=0.03)


def test_schedulers_follow_the_job_unless_they_count_epochs(job):
    def work(rank):
        optimizer = adamw(model := Mlp())
        by_step = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=200)
        by_epoch = torch.optim.lr_scheduler.StepLR(adamw(Mlp()), 1)
        inner = torch.optim.lr_scheduler.ExponentialLR(adamw(Mlp()), 0.99)
        chained = torch.optim.lr_scheduler.ChainedScheduler([inner])
        state = {"by_step": by_step, "by_epoch": by_epoch, "chained": chained}
        seen = []
        with attach(model, optimizer, rank=rank, world_size=2, state=state, **job) as replica:
            while replica.step < 200:
                time.sleep(0.05 if rank else 0.002)
                train(model, optimizer, rank, [replica.step])
                by_step.step()
                inner.optimizer.step()
                chained.step()
                assert inner.last_epoch == replica.step
                seen.append((replica.step, by_step.last_epoch, by_epoch.last_epoch))
            replica.finish()
        return seen

    fast, slow = in_threads(work, 2)
    assert len(slow) < len(fast)
    assert all(step == counted and epochs == 0 for step, counted, epochs in fast + slow)


def test_a_worker_whose_schedule_lags_trains_at_the_jobs_rate(job):
    class Noting(torch.optim.Optimizer):
        def step(self, closure=None):
            self.used = self.param_groups[0]["lr"]

    def work(rank):
        optimizer = Noting((model := Mlp()).parameters(), {"lr": 1.0 + rank})
        unknown = torch.optim.lr_scheduler.StepLR(optimizer, 100, 1 / 64)
        with attach(model, optimizer, rank=rank, world_size=2, **job) as replica:
            while replica.step < 199:
                time.sleep(0.05 if rank else 0.004)
                train(model, optimizer, rank, [replica.step])
                unknown.step()
            replica.finish()
        return optimizer.used, optimizer.param_groups[0]["lr"]

    assert in_threads(work, 2) == [(1 / 64, 1 / 64), (2 / 64, 2)]


def test_counters_that_are_no_schedule_are_not_stepped():
    class Optimizer:
        steps = calls = 0

        def step(self):
            self.steps += 1
            self.calls += 1

        def state_dict(self):
            return {"steps": self.steps, "_growth_tracker": self.calls}

        def load_state_dict(self, state):
            self.steps, self.calls = state["steps"], state["_growth_tracker"]

    schedules = Schedules({"optimizer": (optimizer := Optimizer())})
    for taken in range(1, 11):
        optimizer.step()
        schedules.follow(4 * taken, skipped=3)
    assert (optimizer.steps, optimizer.calls) == (40, 10)


def test_a_schedule_is_found_late_if_its_first_steps_were_left_out():
    class Count:
        def __init__(self):
            self.numbers = {"count": 0, "other": 7}

        def state_dict(self):
            return dict(self.numbers)

        def load_state_dict(self, state):
            self.numbers = state

    schedules, number = Schedules({"count": (count := Count())}), 0
    for taken in range(10):
        schedules.follow(number := number + 4, skipped=3)
        count.numbers["count"] += taken >= 5
    assert count.numbers == {"count": 35, "other": 7}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"pace": "fast"}, "expected own or lockstep"),
        ({"pace": "own", "delay": 1}, "delay is for pace lockstep"),
        ({"pace": "own", "send": "gradients"}, "pace own is for updates"),
        ({"pace": "own", "topology": "mesh"}, "pace own needs topology servers"),
        ({"compression": "auto", "send": "gradients"}, "auto is for a replica that sends updates"),
        ({"compression": "auto", "density": 0.1}, "give only one"),
        ({"max_megabits": 10}, "max_megabits needs pace own or compression auto"),
        ({"pace": "own", "max_megabits": -1}, "max_megabits is -1"),
        ({"samples": 0}, "samples is 0"),
        ({"samples": float("inf")}, "samples is inf"),
    ],
)
def test_options_that_cannot_work_are_refused(options, named):
    place = {"servers": "127.0.0.1:1", "rank": 0, "world_size": 1}
    with pytest.raises((ValueError, thresher.Error), match=named):
        thresher.Replica(np.ones(4, np.float32), **place, **options)
