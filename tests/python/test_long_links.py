"""A link on which one TCP connection cannot keep enough under way."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thresher
from bench.exchange import long_link
from ranks import need_namespaces
from testbed import launch
from testbed.hosts import hosts
from testbed.processes import Shard

pytestmark = pytest.mark.slow
SIZE = 6_000_000


@pytest.fixture
def link():
    """The shard, and its host and the worker's."""
    need_namespaces()
    with hosts(2, round_trip_ms=60) as made:
        shard = Shard(f"{made[0].address}:7470", ["--insecure"], made[0].prefix)
        yield shard, made
        shard.kill()


def connections(host):
    command = [*host.prefix, "ss", "-Htn", "state", "established"]
    return [line.split()[2] for line in subprocess.check_output(command, text=True).splitlines()]


def test_a_worker_opens_lanes_and_loses_no_bit_when_one_dies_or_the_shard_does(link):
    shard, (_, host) = link
    random = np.random.default_rng(0)

    def work():
        launch.enter(host)
        options = {"density": 1, "wire": "fp32", "timeout": 120}
        with thresher.Client(servers=shard.address, tensors={"v": SIZE}, **options) as client:

            def exchange(meanwhile=lambda: None):
                sent = random.standard_normal(SIZE, np.float32)
                client.start(values := sent.copy())
                meanwhile()
                client.wait()
                assert np.array_equal(values, sent)

            def widen():
                for _ in range(20):
                    exchange()
                    if len(connections(host)) == 17:  # One is for heartbeats.
                        return exchange()
                pytest.fail(f"the worker has only the connections {connections(host)}")

            def drop_a_lane():
                port = lanes.pop().split(":")[1]
                rule = f"rule add sport {port} blackhole"
                subprocess.run(["ip", "-n", host.namespace, *rule.split()], check=True)

            exchange()
            widen()
            lanes = connections(host)
            for _ in range(2):  # One of the two may be that of the heartbeats.
                drop_a_lane()
            exchange()
            widen()
            exchange(lambda: (shard.kill(), shard.start()))
            widen()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def test_a_sync_whose_rounds_grow_gives_the_mean(link):
    shard, made = link
    long_link.sync({"servers": shard.address}, 3 * SIZE, made)  # It checks the weights.
