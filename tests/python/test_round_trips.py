"""Exchanges that take one round trip."""

import threading
import time

import numpy as np
import pytest

import thresher
from replicas import in_threads
from testbed.relay import relay

SIZE = 100_000
VALUE_BYTES = 4 * SIZE // 10
FORMAT = {"density": 0.1, "wire": "fp32", "grain": 16}


@pytest.fixture
def server():
    with thresher.Server(metrics_listen=None) as server:
        yield server.address


def train(replica, weights, steps):
    for step in range(replica.step, steps):
        weights += np.random.default_rng([replica.member, step]).standard_normal(len(weights), "f")
        replica.after_step()


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({}, False),
        ({"every": 4, "delay": 1}, False),
        ({"every": 4, "delay": 2}, True),
        ({"every": 4, "delay": 2, "round_trips": 1}, False),
        ({"round_trips": 2}, True),
    ],
)
def test_values_wait_for_a_reply_only_where_there_is_time(server, options, waits):
    replies = threading.Event()
    sent = []

    def passes(data):
        if data.is_reply:
            return replies.wait()
        sent.append(data.size)
        return True

    replies.set()
    weights = np.zeros(SIZE, "f")
    every = options.get("every", 2)
    with (
        relay(server, passes) as link,
        thresher.Replica(weights, servers=link.address, **FORMAT, **options) as replica,
    ):
        train(replica, weights, 2 * every - 1)
        before = sum(sent)
        replies.clear()
        train(replica, weights, 2 * every)
        deadline = time.monotonic() + (0.3 if waits else 30)
        while sum(sent) - before < VALUE_BYTES and time.monotonic() < deadline:
            time.sleep(0.01)
        unanswered = sum(sent) - before
        replies.set()
    assert (unanswered < VALUE_BYTES) == waits


def test_early_picks_pass_over_what_is_being_sent(server):
    weights = np.zeros(4, "f")
    options = {"density": 0.25, "every": 1, "delay": 0, "outer_lr": 1, "wire": "fp32"}
    with thresher.Replica(weights, servers=server, **options) as replica:
        seen = []
        for _ in range(5):
            weights += [8, 7, 1, 1]
            replica.after_step()
            with replica.shared_weights():
                seen.append(weights[:2].round(3).tolist())
    # The first selection is used twice. From then on the two largest take turns.
    assert seen == [[8, 0], [16, 0], [16, 21], [32, 21], [32, 35]]


def test_workers_that_hold_different_selections_agree_on_a_new_one(server):
    def work(rank):
        weights = np.zeros(1000, "f")
        place = {"servers": server, "rank": rank, "world_size": 2}
        with thresher.Replica(weights, **place, density=0.1, delay=0) as replica:
            train(replica, weights, 6)
            state = replica.state_dict()
            if rank == 1:
                del state["selection"]
            replica.load_state_dict(state)
            skipped = []
            for step in (8, 10, 12):
                train(replica, weights, step)
                skipped.append(replica.stats.skipped)
            with replica.shared_weights():
                return skipped, weights.tobytes()

    first, second = in_threads(work, 2)
    assert first == second
    assert first[0] == [True, False, False]
