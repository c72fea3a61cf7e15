"""Clients and replicas of plain arrays, in jobs whose workers come and go."""

import collections
import contextlib
import json
import multiprocessing
import os
import re
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ranks
import thresher
from replicas import EXACT, SPARSE, in_threads
from testbed.processes import BIN, Shard
from testbed.relay import relay
from thresher import _data

PATIENCE = 60
SIZES = {"w": 70_001, "b": 13}


@pytest.fixture
def shards():
    # Not 127.0.0.1, from which a worker that is reconnecting could take a dead shard's port.
    made = [Shard(f"127.0.0.{2 + n}:0", ["--metrics-listen=127.0.0.1:0"]) for n in range(2)]
    yield made
    for each in made:
        each.kill()


@pytest.fixture
def job(shards):
    servers = [each.address for each in shards]
    return {"servers": servers, "job": "test", "elastic": True, "timeout": PATIENCE}


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)


def status_of(job):
    """What the lead shard shows."""
    command = [BIN / "thresher", "status", "--json", "--servers", ",".join(job["servers"])]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    shown = [each["elastic"] for line in lines for each in json.loads(line)["jobs"]]
    return next(filter(None, shown), {})


def drawn(seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(size, np.float32) for name, size in SIZES.items()}


def flat(weights):
    return np.concatenate(list(weights.values()))


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def descend(replica, weights, send="updates"):
    """A noisy step towards weights that are all 3."""
    noise = drawn(1000 * replica.member + replica.step)
    gradients = {name: each - 3 + 0.1 * noise[name] for name, each in weights.items()}
    if send == "gradients":
        replica.before_step(gradients)
    for name, each in weights.items():
        each -= 0.01 * gradients[name]
    replica.after_step()


def work(options, seed, shown, last, results):
    """Trains until the step in `last`, which the test lowers when it has seen enough."""
    weights, counter = drawn(seed), Counter()
    with thresher.Replica(weights, state={"counter": counter}, **options) as replica:
        first = replica.step
        while replica.step < last.value and multiprocessing.parent_process().is_alive():
            assert counter.count == replica.step
            descend(replica, weights, options.get("send", "updates"))
            counter.count += 1
            shown[:] = replica.step, replica.workers, replica.member
            time.sleep(0.002)
        replica.finish()
        results.send((first, flat(weights)))


class Worker:
    def __init__(self, options, seed, last):
        self._shown = ranks.CONTEXT.Array("q", 3, lock=False)
        self._results, sender = ranks.CONTEXT.Pipe(duplex=False)
        arguments = (options, seed, self._shown, last, sender)
        self.process = ranks.CONTEXT.Process(target=work, args=arguments)
        self.process.start()
        sender.close()

    step = property(lambda self: self._shown[0])
    workers = property(lambda self: self._shown[1])
    member = property(lambda self: self._shown[2])

    def signal(self, number):
        os.kill(self.process.pid, number)

    def result(self):
        assert self._results.poll(PATIENCE)
        return self._results.recv()


class Team:
    def __init__(self, options):
        self.options, self.all = options, []
        self.last = ranks.CONTEXT.Value("q", 10**9, lock=False)

    def add(self, **options):
        self.all.append(Worker(self.options | options, len(self.all), self.last))
        return self.all[-1]

    def train_together(self, *workers, steps=12):
        """Waits until these are the job's workers, and have taken more steps."""
        goal = max(each.step for each in self.all) + steps

        def have_trained():
            assert all(each.process.is_alive() for each in workers)
            return all(each.step >= goal and each.workers == len(workers) for each in workers)

        until(have_trained, f"{len(workers)} workers to reach step {goal}")
        assert len({each.member for each in workers}) == len(workers)

    def finish(self, *workers):
        """Returns the step at which each began, having checked that all end alike."""
        self.last.value = max(each.step for each in workers) + 8
        firsts, weights = zip(*(each.result() for each in workers), strict=True)
        for each in weights[1:]:
            np.testing.assert_array_equal(each, weights[0])
        return firsts


@pytest.fixture
def team(job):
    made = Team(job | SPARSE | {"world_size": 2})
    yield made
    for each in made.all:
        each.process.kill()


KINDS = {
    "updates": {},
    "trend": {"trend": 1, "decay": 0.03},
    "momentum": {"outer_momentum": 0.5, "every": 3, "delay": 3, "scale_outer_lr": True},
    "dense": EXACT | {"grain": 1, "every": 1, "delay": 0},
    "gradients": {"send": "gradients"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_first_worker_and_shard_is_replaced(team, shards, kind):
    team.options |= KINDS[kind]
    first, second = team.add(), team.add()
    team.train_together(first, second)
    first.signal(signal.SIGKILL)
    team.train_together(second)
    third = team.add(world_size=1)
    team.train_together(second, third)
    assert {second.member, third.member} == {0, 1}
    for shard in shards:
        shard.kill()
        shard.start()
    fourth = team.add()
    team.train_together(second, third, fourth)
    second.signal(signal.SIGKILL)
    team.train_together(third, fourth)
    assert min(team.finish(third, fourth)) > 0


@pytest.mark.parametrize("kind", ["updates", "gradients"])
def test_a_frozen_worker_is_dropped_and_comes_back(team, job, kind):
    team.options |= KINDS[kind] | {"heartbeat_timeout": 3}
    first, second = team.add(), team.add()
    team.train_together(first, second)
    first.signal(signal.SIGSTOP)
    team.train_together(second, steps=40)
    assert status_of(job)["drops"] == {"silent": 1}
    first.signal(signal.SIGCONT)
    team.train_together(first, second)
    assert team.finish(first, second) == (0, 0)


def test_below_min_workers_the_job_waits_and_says_for_what(team, job):
    team.options |= {"min_workers": 2}
    first, second = team.add(), team.add()
    team.train_together(first, second)
    first.signal(signal.SIGKILL)
    until(lambda: "min_workers is 2" in status_of(job)["waiting_for"], "the job to wait")
    assert status_of(job)["drops"] == {"disconnected": 1}
    third = team.add()
    team.train_together(second, third)
    assert team.finish(second, third)[1] > 0


def test_a_fresh_worker_at_a_restarted_shard_replaces_nothing(team, shards):
    first, second = team.add(), team.add()
    team.train_together(first, second, steps=300)
    trained = first.step
    for each in first, second:
        each.signal(signal.SIGSTOP)
    for shard in shards:
        shard.kill()
        shard.start()
    fresh = team.add(world_size=1)
    until(lambda: fresh.step > 4, "the fresh worker to train by itself")
    fresh.signal(signal.SIGSTOP)
    for each in first, second, fresh:
        each.signal(signal.SIGCONT)
    until(lambda: fresh.process.exitcode == 1, "the fresh worker to be refused")
    again = team.add()
    team.train_together(first, second, again)
    team.last.value = first.step + 8
    assert first.step > trained
    for each in first, second, again:
        assert each.result()[1].mean() > 0.5  # The fresh one's were still near 0.


def test_a_worker_of_another_job_is_refused(team, job):
    first, second = team.add(), team.add()
    team.train_together(first, second)
    options = team.options | {"state": {"counter": Counter()}}
    for weights, changed, named in [
        (drawn(0) | {"b": np.zeros(5, np.float32)}, {}, r"tensors\[1\].*of 5 values"),
        (drawn(0), {"every": 7}, "every"),
        (drawn(0), {"state": None}, "state of nothing"),
        (drawn(0), {"elastic": False, "state": None}, "it is elastic"),
    ]:
        with pytest.raises(thresher.Error, match=named) as raised:
            thresher.Replica(weights, **options | changed)
        assert raised.value.cause == "mismatch"
    team.train_together(first, second)
    assert status_of(job)["joins"] == 2
    team.finish(first, second)


@pytest.mark.parametrize("kind", ["updates", "gradients"])
def test_a_job_resumes_from_one_members_checkpoint_and_never_from_a_stale_one(job, kind):
    options = job | EXACT | {"outer_lr": 1} | KINDS[kind]
    weights, saved = drawn(0), {}
    with thresher.Replica(weights, **options) as replica:
        for _ in range(21):
            descend(replica, weights, kind)
            copies = {name: each.copy() for name, each in weights.items()}
            saved[replica.step] = copies, replica.state_dict()

    def resume(replica, weights, step):
        for name, each in weights.items():
            each[:] = saved[step][0][name]
        replica.load_state_dict(saved[step][1])

    def run(number):
        weights = drawn(number + 1)
        with thresher.Replica(weights, **options | {"world_size": 3, "min_workers": 3}) as replica:
            if number > 0:
                resume(replica, weights, 21 if number == 1 else 5)
            while replica.step < 30:
                descend(replica, weights, kind)
            replica.finish()
        return flat(weights)

    ends = in_threads(run, 3)
    assert all(np.array_equal(each, ends[0]) for each in ends)
    # Each step goes a hundredth of the way from where the first worker began.
    expected = 3 + (flat(drawn(0)) - 3) * 0.99**30
    assert np.abs(ends[0] - expected).mean() < 0.1


def test_a_newcomer_sets_a_stale_checkpoint_aside(team):
    weights = drawn(9)
    with thresher.Replica(weights, **team.options | {"job": "old", "world_size": 1}) as replica:
        descend(replica, weights)
        stale = replica.state_dict()
    first, second = team.add(), team.add()
    team.train_together(first, second, steps=100)
    counter = Counter()
    with thresher.Replica(weights, state={"counter": counter}, **team.options) as replica:
        step, trained = replica.step, flat(weights)
        counter.count = 1
        replica.load_state_dict(stale)
        assert replica.step == counter.count == step >= 100
        np.testing.assert_array_equal(flat(weights), trained)
        descend(replica, weights)
        with pytest.raises(thresher.Error, match="before the first step"):
            replica.load_state_dict(stale)
        team.last.value = step + 20
        replica.finish()
    np.testing.assert_array_equal(first.result()[1], flat(weights))


def test_a_checkpoint_that_joining_has_partly_replaced_is_refused(team):
    counter, weights = Counter(), drawn(9)
    options = team.options | {"state": {"counter": counter}}
    first, second = team.add(), team.add()
    team.train_together(first, second)
    counter.count = 10**6
    with thresher.Replica(weights, **options) as replica:
        replica.load_state_dict(replica.state_dict() | {"step": 10**6, "due": 0})
        with pytest.raises(thresher.Error, match="load all of a checkpoint after"):
            descend(replica, weights)
    team.train_together(first, second)


def test_a_running_job_takes_no_checkpoint_of_another_run(team):
    weights, options = drawn(9), team.options | {"state": {"counter": Counter()}}
    with thresher.Replica(weights, **options | {"world_size": 1}) as replica:
        while replica.stats is None:  # The job has its id from its first result on.
            descend(replica, weights)
        earlier = replica.state_dict()
    assert earlier["job"] == "test"
    first, second = team.add(), team.add()
    team.train_together(first, second)
    with thresher.Replica(weights, **options) as replica:
        before = flat(weights)
        for saved in (earlier, earlier | {"job": "another", "step": 10**6, "due": 0}):
            with pytest.raises(thresher.Error, match="of another run") as raised:
                replica.load_state_dict(saved)
            assert raised.value.cause == "mismatch"
        np.testing.assert_array_equal(flat(weights), before)
    team.train_together(first, second)


def test_a_finished_job_keeps_its_name_until_it_is_forgotten(job):
    def train(name):
        weights = drawn(0)
        with thresher.Replica(weights, **job | SPARSE | {"job": name}) as replica:
            while replica.step < 6:
                descend(replica, weights)
            replica.finish()

    def forget():
        command = [BIN / "thresher", "forget", "test", "--servers", ",".join(job["servers"])]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert "no job named 'test' has finished" in forget().stderr
    train("test")
    with pytest.raises(thresher.Error, match="has finished at step 6") as raised:
        train(" test\n")
    assert raised.value.cause == "job_finished"
    assert forget().returncode == 0
    train("test")


def test_a_stuck_worker_is_dropped_and_cannot_finish_by_itself(job):
    ended = threading.Event()

    def run(number):
        weights = drawn(number)
        with thresher.Replica(weights, **job | SPARSE | {"world_size": 2, "timeout": 6}) as replica:
            while replica.step < (4 if number else 20):
                descend(replica, weights)
            if number == 0:
                replica.finish()
                return ended.set()
            assert ended.wait(PATIENCE)
            with pytest.raises(thresher.Error, match="has finished at step 20"):
                replica.finish()
        return None

    in_threads(run, 2)


def test_the_job_begins_with_the_lowest_ranks_weights(job):
    def run(rank):
        time.sleep(0.2 * (2 - rank))
        weights = np.full(9, 7 if rank == 0 else 1, np.float32)
        with thresher.Replica(weights, **job | EXACT | {"world_size": 3, "rank": rank}) as replica:
            replica.finish()
        return weights[0]

    assert in_threads(run, 3) == [7, 7, 7]


def test_status_counts_the_optimizers_steps(job):
    weights = drawn(0)
    with thresher.Replica(weights, **job | SPARSE | {"every": 8, "delay": 0}) as replica:
        while replica.step < 80:
            descend(replica, weights)
        command = [BIN / "thresher", "status", "--json", "--servers", ",".join(job["servers"])]
        lines = subprocess.check_output(command, text=True).splitlines()
    assert [json.loads(line)["jobs"][0]["step"] for line in lines] == [80, 80]


def test_a_worker_that_has_finished_makes_no_other_late(job):
    def run(number):
        weights = np.zeros(9, np.float32)
        options = job | EXACT | {"world_size": 2, "grace": 0.3, "every": 1, "delay": 0}
        options |= {"trend": 0}
        with thresher.Replica(weights, **options) as replica:
            for step in range(1 + 2 * number):
                time.sleep(min(step, 1))
                weights += 1
                replica.after_step()
            replica.finish()
        return weights[0]

    assert in_threads(run, 2) == [3, 3]


def test_members_outwait_a_slow_transfer_of_gradients_state(job):
    def narrow(data):
        time.sleep(data.size / 1e6)
        return True

    with relay(job["servers"][0], narrow) as slow:
        options = job | SPARSE | {"servers": slow.address, "send": "gradients", "timeout": 4}
        options |= {"density": 0.001}
        begun, joined = threading.Event(), threading.Event()

        def run(number):
            assert number == 0 or begun.wait(PATIENCE)
            weights = {"w": np.full(1_300_000, number, np.float32)}
            with thresher.Replica(weights, **options) as replica:
                first = replica.step
                while number == 0 and not joined.is_set():
                    replica.before_step({"w": np.ones_like(weights["w"])})
                    replica.after_step()
                    begun.set()
                joined.set()
            return first

        assert in_threads(run, 2)[1] > 0


def test_the_mean_is_over_the_clients_that_are_there(job):
    options = job | EXACT | {"tensors": {"v": 100}, "world_size": 2}
    seen, leave = collections.defaultdict(set), threading.Event()

    def run(value, goes_on):
        with thresher.Client(**options) as client:
            while goes_on():
                gradient = np.full(100, value, np.float32)
                stats = client.all_reduce(gradient)
                seen[stats.step].add((stats.workers, *set(gradient.tolist())))
                time.sleep(0.002)

    def means():
        return set().union(*list(seen.values()))

    with ThreadPoolExecutor(3) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(leave.set)
        runs = [pool.submit(run, 1, lambda: not leave.is_set())]
        runs.append(pool.submit(run, 2, lambda: (3, 3.0) not in means() and not leave.is_set()))
        until(lambda: (2, 1.5) in means(), "two workers")
        runs.append(pool.submit(run, 6, lambda: not leave.is_set()))
        until(lambda: (2, 3.5) in means(), "the second to be replaced")
    for each in runs:
        each.result()
    assert all(len(each) == 1 for each in seen.values())
    assert means() - {(1, 1.0), (1, 6.0)} == {(2, 1.5), (3, 3.0), (2, 3.5)}


def test_a_late_worker_is_dropped_and_rejoins(job):
    with thresher.Server(metrics_listen="127.0.0.1:0") as shard:
        options = job | EXACT | {"servers": shard.address, "world_size": 2, "grace": 1}
        slow, quick = (thresher.Client(tensors={"v": 9}, **options) for _ in range(2))

        def step(client):
            return client.all_reduce(np.ones(9, np.float32))

        with slow, quick:
            assert [each.workers for each in in_threads(lambda n: step((slow, quick)[n]), 2)] == [
                2,
                2,
            ]
            assert [step(quick).workers for _ in range(3)] == [1, 1, 1]
            slow.start(np.ones(9, np.float32))
            until(lambda: step(quick).workers == 2, "the slow worker's return")
            assert slow.wait().step >= 4
            with urllib.request.urlopen(f"http://{shard.metrics_address}/metrics") as page:
                metrics = page.read().decode()
    assert 'thresher_job_drops_total{cause="late",job_name="test"} 1' in metrics
    assert 'thresher_job_joins_total{job_name="test"} 3' in metrics


def test_too_few_workers_end_in_a_timeout_that_says_so(job):
    client = thresher.Client(tensors={"v": 9}, **job | {"world_size": 3, "timeout": 2})
    with client, pytest.raises(thresher.Error, match=r"2 more workers.*world_size is 3") as raised:
        client.all_reduce(np.ones(9, np.float32))
    assert raised.value.cause == "rank_absent"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"job": "default"}, "needs a name"),
        ({"server_ranks": [0]}, "shards of its own"),
        ({"min_workers": 0}, "min_workers is 0"),
        ({"grace": 0}, "grace is 0"),
        ({"topology": "mesh"}, "topology servers"),
        ({"method": "spardl"}, "cannot be elastic"),
        ({"num_slices": 2}, "by the option site"),
        ({"elastic": False, "min_workers": 2}, "elastic is off"),
        ({"elastic": False, "grace": 2}, "elastic is off"),
    ],
)
def test_options_that_cannot_work_are_refused(options, named):
    with pytest.raises(ValueError, match=named):
        thresher.Client(
            servers="127.0.0.1:1", tensors={"v": 9}, **{"elastic": True, "job": "a"} | options
        )


def test_state_travels_as_plain_data():
    state = {
        1: (None, True, -2, float("inf"), "é", b"\0"),
        (2, 3): [collections.Counter({30: 1}), {4}, np.float32(0.1)],
        "array": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "empty": np.zeros((0, 2)),
        "generator": np.random.default_rng(0).bit_generator.state,
        frozenset({-(2**63) - 1}): ["tuple", [], (), {}, 2**63, "\udc80", np.array(7)],
    }
    assert repr(_data.loads(_data.dumps(state))) == repr(state)
    counter = Counter()
    counter.count = [print]
    with pytest.raises(TypeError, match=r"state\['counter'\]\['count'\]\[0\] is a builtin"):
        thresher.Replica(drawn(0), servers="127.0.0.1:1", elastic=True, state={"counter": counter})


def test_a_large_array_travels_in_pieces_and_arrives_writable(monkeypatch):
    monkeypatch.setattr(_data, "_PIECE_BYTES", 7)
    array = _data.loads(_data.dumps(np.arange(10.0)))
    array += 1
    assert array.tolist() == list(range(1, 11))


@pytest.mark.slow
def test_the_demo_replaces_all_its_workers(tmp_path):
    plot = tmp_path / "plot.png"
    root = {"PYTHONPATH": str(BIN.parents[1])}
    said = ranks.launch(
        "-m", "bench.faults.elastic_demo", "--steps=3000", f"--plot={plot}", variables=root
    )
    assert float(re.search(r"same weights, with an accuracy of (\S+)%", said)[1]) > 80
    assert plot.stat().st_size > 10_000
