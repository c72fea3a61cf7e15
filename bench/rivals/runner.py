"""Carries out runs on hosts of their own, and keeps their results."""

import contextlib
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import thresher
from bench.rivals import worker
from bench.rivals.methods import METHODS
from bench.rivals.tasks import TASKS
from bench.rivals.worker import Place, Run
from testbed import launch
from testbed.hosts import Host, hosts
from testbed.processes import Shard

MEGABITS, ROUND_TRIP_MS = 100, 50  # The link on which steps are timed.
TIMINGS = 3  # Each with fresh processes, whose speed differs by a tenth or more.

Result = dict[str, float]


class NotRunError(Exception):
    """A runner that may only read has been asked for a result that is not there."""


class Runner:
    """Makes a run only if the file `results` has no line for it yet."""

    def __init__(self, results: Path, read_only: bool = False) -> None:
        self._path, self._read_only = results, read_only
        lines = results.read_text().splitlines() if results.exists() else []
        self._results: dict[str, Result] = {
            each.pop("run"): each for each in map(json.loads, lines)
        }
        self._data = tempfile.TemporaryDirectory()

    def result(self, run: Run) -> Result:
        """What `worker.train` gives, as a mean over the workers."""

        def train() -> Result:
            with self._cluster(run) as (made, place):
                results = launch.run(worker.train, made[: TASKS[run.task].workers], run, place)
            return {name: statistics.fmean(each[name] for each in results) for name in results[0]}

        return self._kept(str(run), train)

    def loss(self, run: Run) -> float:
        """Infinite if the run has diverged."""
        loss = self.result(run)["loss"]
        return loss if math.isfinite(loss) else math.inf

    def step_seconds(self, run: Run) -> float:
        """The median of its timings. Needs an otherwise idle machine."""

        def once() -> float:
            with self._cluster(run, ROUND_TRIP_MS) as (made, place):
                for host in made:
                    host.tune_tcp(congestion=None, keep_window=True)
                places = made[: TASKS[run.task].workers]
                times = launch.run(worker.time_steps, places, run, place, made, MEGABITS)
            return statistics.fmean(times)

        def measure() -> Result:
            times = [once() for _ in range(TIMINGS)]
            return {"seconds": statistics.median(times), "least": min(times), "most": max(times)}

        return self._kept(f"a step of {run}", measure)["seconds"]

    def _kept(self, name: str, compute: Callable[[], Result]) -> Result:
        if name not in self._results:
            if self._read_only:
                raise NotRunError(name)
            result = {key: float(f"{value:.6g}") for key, value in compute().items()}
            line = json.dumps({"run": name, **result})
            print(line, file=sys.stderr, flush=True)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                print(line, file=file)
            self._results[name] = result
        return self._results[name]

    @contextlib.contextmanager
    def _cluster(self, run: Run, round_trip_ms: float = 0) -> Iterator[tuple[list[Host], Place]]:
        task, own_shard = TASKS[run.task], METHODS[run.method].own_shard
        data = Path(self._data.name) / run.task
        if not data.exists():  # Prepared once, for all workers of all runs to map.
            torch.save(task.load(), data)
        with hosts_and_shard(task.workers, own_shard, round_trip_ms) as (made, access):
            yield made, Place(data, access)


@contextlib.contextmanager
def hosts_and_shard(
    workers: int, own_shard: bool, round_trip_ms: float = 0
) -> Iterator[tuple[list[Host], dict[str, str]]]:
    """The workers' hosts and then any shard's, and the options with which a client reaches that."""
    with hosts(workers + own_shard, round_trip_ms) as made:
        if not own_shard:
            yield made, {}
            return
        shard_public, shard_secret = thresher.generate_keys()
        public, secret = thresher.generate_keys()
        flags = [f"--key={shard_secret}", f"--allowed-keys={public}"]
        flags += ["--metrics-listen=127.0.0.1:0"]
        shard = Shard(f"{made[-1].address}:0", flags, made[-1].prefix)
        try:
            yield made, {"servers": shard.address, "key": secret, "server_keys": shard_public}
        finally:
            shard.kill()
