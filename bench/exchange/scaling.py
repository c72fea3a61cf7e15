"""How a step grows with its values, workers and shards. See docs/results/speed.md.

`shards` makes network namespaces, and so needs root.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier
from typing import Any

import numpy as np

import thresher
from bench.exchange.forecast import forecast
from testbed.hosts import hosts
from testbed.processes import BIN, Shard, status_megabytes


@contextlib.contextmanager
def serving(listen: str = "127.0.0.1:0", prefix: Sequence[str] = ()) -> Iterator[Shard]:
    shard = Shard(listen, ["--insecure", "--metrics-listen", ""], prefix)
    try:
        yield shard
    finally:
        shard.kill()


def bench(shards: Sequence[Shard], prefix: Sequence[str] = (), **flags: object) -> Any:
    """The row of `thresher bench`, which fails if a result is wrong."""
    flags["servers"] = ",".join(shard.address for shard in shards)
    command = [*prefix, str(BIN / "thresher"), "bench", "--json"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def throughput() -> None:
    """4 workers send all of 8M values to one shard."""
    print("wire  incoming GB for a second of the shard's CPU time")
    for wire, width in (("bf16", 2), ("fp32", 4)):
        with serving() as shard:
            bench([shard], workers=4, sizes=8_000_000, densities=1, wire=wire, steps=10, warmup=0)
            print(f"{wire} {4 * 10 * 8e-3 * width / shard.cpu_seconds():6.2f}")


def workers() -> None:
    """Threads of one process, each with 500,000 values at 1%, and one shard."""
    print("workers  bytes per worker  shard's CPU time per worker and step (us)")
    for count in (2, 4, 16, 64, 256):
        steps = max(15, 1024 // count)
        with serving() as shard:
            before = shard.cpu_seconds()
            row = bench([shard], workers=count, sizes=500_000, densities=0.01, steps=steps)
            each = (shard.cpu_seconds() - before) / count / (steps + 5)
        print(f"{count:7} {row['sent_bytes'] + row['received_bytes']:17} {1e6 * each:8.0f}")


def shards() -> None:
    """4 workers with 4M values at 10%, and shards behind links of 25 Mbit/s."""
    print("shards  step(ms)  forecast(ms)")
    job = {"workers": 4, "parameters": 4_000_000, "density": 0.1}
    for count in (1, 2, 4):
        with hosts(1 + count) as (own, *others), contextlib.ExitStack() as stack:
            for host in others:
                host.shape(25)
            running = [stack.enter_context(serving(f"{h.address}:0", h.prefix)) for h in others]
            flags = {"workers": 4, "sizes": 4_000_000, "densities": 0.1, "steps": 5, "warmup": 3}
            row = bench(running, own.prefix, **flags)
        expected = forecast(compute_ms=0, shards=count, megabits=10_000, shard_megabits=25, **job)
        print(f"{count:6} {row['time_ms']:9.0f} {expected['exchange_ms']:13.0f}")


def _grow(rank: int, size: int, servers: str, together: Barrier) -> tuple[float, float]:
    random = np.random.default_rng(rank)
    noise = random.standard_normal(size + 2**20, np.float32)
    gradient = np.ones(size, np.float32)
    before = status_megabytes("VmRSS")
    client = thresher.Client(servers=servers, rank=rank, world_size=2, tensors={"v": size})
    times = []
    for _ in range(30):
        gradient[:] = noise[random.integers(2**20) :][:size]
        together.wait()
        start = time.perf_counter()
        client.all_reduce(gradient)
        times.append(time.perf_counter() - start)
    client.close()
    return statistics.median(times[15:]), status_megabytes("VmHWM") - before


def values() -> None:
    """2 workers at 1%, and one shard. Memory is the peak, beyond the gradient."""
    print("     values  step(ms)  worker(MB)  shard(MB)")
    for size in (25_600_000, 256_000_000):
        with serving() as shard, multiprocessing.Manager() as kit, ProcessPoolExecutor(2) as pool:
            idle, together = shard.resident_megabytes(), kit.Barrier(2, timeout=300)
            ranks = [pool.submit(_grow, rank, size, shard.address, together) for rank in range(2)]
            seconds, worker = np.max([rank.result() for rank in ranks], axis=0)
            own = status_megabytes("VmHWM", shard.process.pid) - idle
        print(f"{size:11} {1e3 * seconds:9.1f} {worker:11.0f} {own:10.1f}")


def main() -> None:
    parts = {part.__name__: part for part in (throughput, values, workers, shards)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        print(f"# {parts[name].__doc__}")
        parts[name]()


if __name__ == "__main__":
    main()
