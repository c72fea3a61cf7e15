"""What newcomers on slow links receive, and what they cost the members.

See docs/results/fleets.md.
"""

import argparse
import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import thresher

MEMBERS = 2
CONNECTIONS = 2  # Of one worker: for its messages, and for its heartbeats.


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Direction:
    """One direction of a link, which all of a worker's connections share."""

    def __init__(self, megabits: float, delay: float) -> None:
        self._seconds_per_byte, self._delay = 8e-6 / megabits, delay
        self._lock = threading.Lock()
        self._free_at = 0.0

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        line: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        in_background(self._deliver, line, sink)
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                with self._lock:
                    start = max(self._free_at, time.monotonic())
                    sent_at = self._free_at = start + len(data) * self._seconds_per_byte
                time.sleep(max(0, sent_at - time.monotonic()))
                line.put((sent_at + self._delay, data))

    @staticmethod
    def _deliver(line: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                due, data = line.get()
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)


class Gateway:
    """All workers must name the shard by one address. Each gets the link that is next in turn."""

    def __init__(self, shard: str) -> None:
        host, port = shard.split(":")
        self._shard = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def connect_next_worker(self, megabits: float, round_trip: float) -> None:
        up, down = (Direction(megabits, round_trip / 2) for _ in range(2))
        for _ in range(CONNECTIONS):
            near, far = self._listener.accept()[0], socket.create_connection(self._shard)
            in_background(up.carry, near, far)
            in_background(down.carry, far, near)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--newcomers", type=int, default=8)
    parser.add_argument("--parameters", type=int, default=250_000)
    parser.add_argument("--megabits", type=float, default=1)
    parser.add_argument("--round-trip-ms", type=float, default=300)
    parser.add_argument("--step-seconds", type=float, default=0.5)
    args = parser.parse_args()
    under_way, over = threading.Event(), threading.Event()
    stalls: list[float] = []
    joins: list[tuple[float, int]] = []

    def work(number: int) -> None:
        weights, random = np.zeros(args.parameters, np.float32), np.random.default_rng(number)
        began = time.monotonic()
        options: dict[str, Any] = {"servers": gateway.address, "job": "slow", "world_size": MEMBERS}
        with thresher.Replica(weights, elastic=True, **options) as replica:
            if number >= MEMBERS:
                joins.append((time.monotonic() - began, replica.received_bytes))
            steps_together = 0
            while not over.is_set():
                weights += 1e-3 * random.standard_normal(len(weights), np.float32)
                time.sleep(args.step_seconds)
                before = time.monotonic()
                replica.after_step()
                if number < MEMBERS and under_way.is_set() and not over.is_set():
                    stalls.append(time.monotonic() - before)
                if replica.step == 8:
                    under_way.set()
                steps_together += replica.workers == MEMBERS + args.newcomers
                if steps_together == 8:
                    over.set()

    workers = MEMBERS + args.newcomers
    with thresher.Server(metrics_listen=None) as shard, ThreadPoolExecutor(workers) as pool:
        gateway = Gateway(shard.address)
        runs = []
        for number in range(workers):
            slow = number >= MEMBERS
            if slow and not under_way.wait(60):
                raise RuntimeError("the members have not begun to train")
            runs.append(pool.submit(work, number))
            link = (args.megabits, args.round_trip_ms / 1e3) if slow else (100, 0)
            gateway.connect_next_worker(*link)
        for each in runs:
            each.result()

    state_bytes = 5 * args.parameters  # The shared weights in fp32, and a byte of trend.
    most_bytes = max(size for _, size in joins)
    print(f"a join takes up to {max(joins)[0]:.1f} s, for {state_bytes / 1e6:.1f} MB of state")
    print(f"with the results, a newcomer gets {most_bytes / state_bytes:.2f} times that")
    longest = ", ".join(f"{each:.2f}" for each in sorted(stalls, reverse=True)[:6])
    print(f"the longest waits of a member within a step, in seconds: {longest}")


if __name__ == "__main__":
    main()
