"""What a keeper, its newcomers and its followers cost, and how long a pull takes. Needs root.

See docs/results/fleets.md.
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import thresher
from bench.faults import stalls_worker
from bench.faults.stalls import Worker
from testbed import launch
from testbed.hosts import Host, hosts
from testbed.processes import BIN, Hub, status_megabytes

WORKERS = 3
FOLLOWERS = 10
WINDOW_SECONDS = 30


@contextlib.contextmanager
def hub_on(host: Host) -> Iterator[Hub]:
    with (
        tempfile.TemporaryDirectory() as name,
        Hub(Path(name, "hub"), listen=f"{host.address}:0", prefix=host.prefix) as hub,
    ):
        yield hub


def kept_step(hub: Hub, job: str) -> int:
    return int((hub.job(job).get("kept") or {}).get("step", 0))


def rates(
    workers: Sequence[Worker], places: Sequence[Host], meanwhile: Callable[[], object]
) -> tuple[float, float, float]:
    """The seconds that `meanwhile` takes, and the workers' steps and sent bytes in a second."""

    def count(worker: Worker) -> tuple[int, float]:
        return len(worker.reports), worker.reports[-1].time

    began, sent = time.monotonic(), sum(each.sent_bytes() for each in places)
    before = [count(each) for each in workers]
    meanwhile()
    seconds, sent = time.monotonic() - began, sum(each.sent_bytes() for each in places) - sent
    speeds = [
        (last[0] - first[0]) / (last[1] - first[1])
        for first, last in zip(before, map(count, workers), strict=True)
    ]
    return seconds, sum(speeds), sent / seconds


def measure_load(args: argparse.Namespace) -> None:
    with hosts(WORKERS + 3) as made, hub_on(made[-1]) as hub, contextlib.ExitStack() as cleanup:
        *places, newcomers, followers, _ = made
        for host in (*places, newcomers):
            host.shape(args.megabits)
        layers = round(args.parameters / stalls_worker.WIDTH**2)
        job = stalls_worker.Job("thresher", hub.url, WORKERS, layers, args.step_seconds, None, 0)
        workers = [Worker(job, host, cleanup) for host in places]
        while kept_step(hub, "stalls") < 40:
            workers[0].reach(workers[0].reports[-1].step + 1 if workers[0].reports else 0)

        def follow() -> None:
            receiver, sender = launch.CONTEXT.Pipe(duplex=False)
            process = launch.CONTEXT.Process(
                target=stalls_worker.follow, args=(job, followers, FOLLOWERS, sender)
            )
            process.start()
            sender.close()
            first = receiver.recv()
            while receiver.recv() < first + WINDOW_SECONDS / args.step_seconds:
                continue
            process.kill()

        def join() -> None:
            newcomer = Worker(job, newcomers, cleanup)
            newcomer.reach(newcomer.reach(1).step + 3)

        for name, act in (f"{FOLLOWERS} followers follow", follow), ("a newcomer joins", join):
            _, usual_speed, usual_bytes = rates(workers, places, lambda: time.sleep(WINDOW_SECONDS))
            seconds, speed, size_bytes = rates(workers, places, act)
            print(
                f"While {name}, for {seconds:.0f} s, the workers keep {speed / usual_speed:.1%} of"
                f" their speed, and send {size_bytes / 1e3:.0f} kB/s; before,"
                f" {usual_bytes / 1e3:.0f} kB/s",
                flush=True,
            )


def train_large(url: str, host: Host, parameters: int) -> None:
    launch.enter(host)
    values = np.random.default_rng(0).random(parameters, np.float32)
    change = np.random.default_rng(1).standard_normal(parameters, np.float32) * np.float32(1e-3)
    with thresher.Replica(values, url=url, job="large", elastic=True) as replica:
        while True:
            values += change
            time.sleep(2)
            replica.after_step()


def time_pull(hub: Hub, puller: Host, megabits: int) -> str:
    puller.shape(megabits)
    out = hub.directory.with_suffix(".safetensors")
    command = [*puller.prefix, str(BIN / "thresher"), "pull", "large", f"--out={out}"]
    began = time.monotonic()
    environment = os.environ | {"THRESHER_URL": hub.url}
    subprocess.run(command, env=environment, check=True, capture_output=True)
    seconds, least = time.monotonic() - began, out.stat().st_size * 8e-6 / megabits
    out.unlink()
    return (
        f"a pull at {megabits} Mbit/s takes {seconds:.1f} s, which is {seconds / least:.3f} times"
        " the link's time for the file's bytes"
    )


def measure_size(args: argparse.Namespace) -> None:
    parameters = round(args.large_parameters)
    with hosts(3) as (place, puller, host), hub_on(host) as hub:
        worker = launch.CONTEXT.Process(target=train_large, args=(hub.url, place, parameters))
        worker.start()
        try:
            while kept_step(hub, "large") < 20 and worker.is_alive():
                time.sleep(1)
            for megabits in args.pull_megabits:
                print("While it trains,", time_pull(hub, puller, megabits), flush=True)
        finally:
            worker.kill()
        for megabits in args.pull_megabits:
            print("Without workers,", time_pull(hub, puller, megabits), flush=True)
        peak = status_megabytes("VmHWM", hub.process.pid) * 1e6 / parameters
        print(f"The hub has taken at most {peak:.2f} bytes of memory a parameter")


def main() -> None:
    parts = {"load": measure_load, "size": measure_size}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts))
    add("--parameters", type=float, default=10e6)
    add("--step-seconds", type=float, default=0.5, help="for which a step sleeps")
    add("--megabits", type=int, default=20, help="of each worker's link")
    add("--large-parameters", type=float, default=250e6)
    add("--pull-megabits", type=int, nargs="+", default=[200, 1000])
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
