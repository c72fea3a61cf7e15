"""An elastic job of the C++ example's processes, on two shard processes or at a hub."""

import contextlib
import json
import os
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from testbed.processes import BIN, Hub, Shard

JOB = "fleet"
PATIENCE = 120


class Report(NamedTuple):
    """Of one step of one worker."""

    seconds: float
    step: int
    loss: float
    workers: int


class Worker:
    def __init__(self, command: Sequence[str], variables: dict[str, str], fleet: "Fleet") -> None:
        self.step = 0  # Until it has the job's state.
        self.outcome: dict[str, Any] = {}
        self.log: list[str] = []
        self.process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.listener = threading.Thread(target=self._listen, args=[fleet], daemon=True)
        self.listener.start()

    def _listen(self, fleet: "Fleet") -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith('{"step"') and line.endswith("\n"):
                    report = Report(fleet.seconds(), **json.loads(line))
                    fleet.note(report, self.step)
                    self.step = report.step
                elif line.startswith('{"accuracy"'):
                    self.outcome = json.loads(line)
                else:
                    self.log.append(line)


class Fleet(contextlib.ExitStack):
    """Leaving it kills what is left."""

    def __init__(
        self, workers: int, flags: Sequence[str], programs: Path = BIN, hub: Hub | None = None
    ) -> None:
        super().__init__()
        self.reports: list[Report] = []
        self.step = 0
        self.setback = 0  # The furthest that a worker's step has ever gone back.
        self.workers: list[Worker] = []
        self._began = time.monotonic()
        # Not 127.0.0.1, from which a worker that is reconnecting could take a dead shard's port.
        hosts = [] if hub else ["127.0.0.2", "127.0.0.3"]
        self.shards = [Shard(f"{host}:0", programs=programs) for host in hosts]
        for shard in self.shards:
            self.callback(shard.kill)
        self._command = [str(programs / "train_replica"), "--elastic", "--report", *flags]
        self._variables = {
            "THRESHER_URL": hub.url if hub else "",
            "THRESHER_SERVERS": ",".join(each.address for each in self.shards),
            "THRESHER_JOB": JOB,
            "THRESHER_WORLD_SIZE": str(workers),
        }
        for _ in range(workers):
            self.add()

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def note(self, report: Report, step_before: int) -> None:
        self.reports.append(report)
        self.setback = max(self.setback, step_before - report.step)
        self.step = max(self.step, report.step)

    def add(self) -> None:
        self.workers.append(Worker(self._command, self._variables, self))
        self.callback(self.workers[-1].process.kill)

    def kill(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.process.kill()
        worker.process.wait()

    def kill_all(self) -> None:
        """`step` is then 0, until a new worker has taken a step."""
        for each in self.workers:
            each.process.kill()
        while self.workers:
            self.workers[0].listener.join()
            self.kill(self.workers[0])
        self.step = 0

    def wait_for(self, step: int) -> None:
        last, deadline = self.step, time.monotonic() + PATIENCE
        while self.step < step:
            if failed := [each for each in self.workers if each.process.poll()]:
                raise RuntimeError(f"a worker has failed:\n{''.join(failed[0].log)}")
            if self.step > last:
                last, deadline = self.step, time.monotonic() + PATIENCE
            if time.monotonic() > deadline:
                logs = "".join(line for each in self.workers for line in each.log[-3:])
                raise RuntimeError(f"the job has stopped at step {self.step}:\n{logs}")
            time.sleep(0.005)

    def finish(self) -> dict[str, Any]:
        """The outcome that all share. Those that have yet to join are killed first."""
        for late in [each for each in self.workers if each.step == 0]:
            self.kill(late)
        for each in self.workers:
            each.listener.join()
            if each.process.wait() != 0:
                raise RuntimeError(f"a worker has failed:\n{''.join(each.log)}")
        if len({each.outcome["weights"] for each in self.workers}) != 1:
            raise RuntimeError("the workers have ended with different weights")
        return self.workers[0].outcome
