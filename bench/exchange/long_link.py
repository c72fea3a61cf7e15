"""How much of a long, fast link one worker uses, with Linux's default buffers. Needs root.

See docs/results/speed.md.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import thresher
from testbed import launch
from testbed.hosts import Host, hosts


def exchanges(access: dict[str, Any], size: int, steps: int) -> list[float]:
    """The seconds of each dense exchange, all checked."""
    expected = np.random.default_rng(0).standard_normal(size, np.float32)
    seconds = []
    with thresher.Client(tensors={"v": size}, density=1, wire="fp32", **access) as client:
        for _ in range(steps):
            values, began = expected.copy(), time.monotonic()
            client.all_reduce(values)
            seconds.append(time.monotonic() - began)
            if not np.array_equal(values, expected):
                raise RuntimeError("an exchange has given wrong values")
    return seconds


def sync(access: dict[str, Any], size: int, made: list[Host]) -> float:
    """The seconds of a sync between a worker beside the shard and one across the link."""

    def work(rank: int) -> float:
        launch.enter(made[rank])
        weights = np.zeros(size, np.float32)
        place: dict[str, Any] = {"rank": rank, "world_size": 2, "job": "sync"}
        with thresher.Replica(weights, **place, **access) as replica:
            weights += 2 * rank
            began = time.monotonic()
            replica.sync()
            if (weights != 1).any():
                raise RuntimeError("the sync has given wrong weights")
            return time.monotonic() - began

    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(work, range(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=1000)
    parser.add_argument("--round-trip", type=float, default=200, help="in ms")
    parser.add_argument("--congestion", default="cubic", help="the hosts' default for TCP")
    parser.add_argument("--values", type=int, default=25_600_000)
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    public, secret = thresher.generate_keys()
    with hosts(2, args.round_trip) as made:
        for host in made:
            host.shape(args.megabits)
            host.tune_tcp(args.congestion, keep_window=False)
        launch.enter(made[0])
        listen = f"{made[0].address}:7470"
        with thresher.Server(listen, metrics_listen=None, key=secret, allowed_keys=public):
            launch.enter(made[1])
            access = {"servers": listen, "key": secret, "server_keys": public}
            seconds = exchanges(access, args.values, args.steps)
            rates = [32e-6 * args.values / each for each in seconds]
            print("Mbit/s each way, by exchange:", *(f"{each:.0f}" for each in rates))
            print(f"their median: {statistics.median(rates):.0f}")
            size = 8 * args.values
            print(f"a sync of {4e-6 * size:.0f} MB: {sync(access, size, made):.1f} s")
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in access.items()]
            doctor = [sys.executable, "-m", "thresher", "doctor", "--json", *flags]
            began = time.monotonic()
            report = json.loads(subprocess.run(doctor, check=True, stdout=subprocess.PIPE).stdout)
            took = time.monotonic() - began
            print(f"doctor reads {report['megabits_per_second']:.0f} Mbit/s, in {took:.0f} s")


if __name__ == "__main__":
    main()
