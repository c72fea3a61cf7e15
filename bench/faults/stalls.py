"""What a kill, a join and a freeze cost the surviving workers, beside torchft. Needs root.

See docs/results/fleets.md.
"""

import argparse
import contextlib
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from bench.faults import stalls_worker
from bench.faults.stalls_worker import WIDTH, Job
from testbed import launch
from testbed.hosts import Host, hosts
from testbed.processes import Shard

SYSTEMS = ["thresher-updates", "thresher-gradients", "torchft-diloco", "torchft-ddp"]
WORKERS = 3
PATIENCE = 180


class Report(NamedTuple):
    time: float
    step: int
    size_bytes: int


class Worker:
    def __init__(self, job: Job, host: Host, cleanup: contextlib.ExitStack) -> None:
        self.reports: list[Report] = []
        self._receiver, sender = launch.CONTEXT.Pipe(duplex=False)
        self._process = launch.CONTEXT.Process(target=stalls_worker.train, args=(job, host, sender))
        self._process.start()
        sender.close()
        cleanup.callback(self._process.kill)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self.reports.append(Report(*self._receiver.recv()))

    def signal(self, number: int) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, number)

    def reach(self, step: int) -> Report:
        """Waits for its first report of that step or a later one."""
        deadline = time.monotonic() + PATIENCE
        while not (found := [each for each in self.reports if each.step >= step]):
            if time.monotonic() > deadline or not self._process.is_alive():
                raise RuntimeError(f"a worker has not reached step {step}")
            time.sleep(0.005)
        return found[0]


class Timeline:
    """Times one worker over whole periods, which begin just after an exchange."""

    def __init__(self, witness: Worker, period: int) -> None:
        self._witness, self._period = witness, period
        self.at = witness.reach(period)
        self._seconds = 0.0

    def advance(self, periods: int = 1) -> tuple[float, int]:
        """The seconds that those take, and the witness's bytes."""
        before, self.at = self.at, self._witness.reach(self.at.step + periods * self._period)
        self._seconds = (self.at.time - before.time) / periods
        return self.at.time - before.time, self.at.size_bytes - before.size_bytes

    def cost(self, event: Callable[[], object], phase: float) -> float:
        """The seconds that a loss costs, against the pace of those who are left."""
        start = self._strike(event, phase)
        self.advance(2)
        return self._lost_since(start, 0)

    def cost_of_join(self, join: Callable[[], Worker], phase: float) -> tuple[float, Worker]:
        """The same, against the slower of the paces before and after it."""
        made: list[Worker] = []
        before = self.advance()[0]
        start = self._strike(lambda: made.append(join()), phase)
        while sum(each.step > start.step for each in made[0].reports) <= 2:
            self.advance()
        self.advance()
        return self._lost_since(start, before), made[0]

    def _strike(self, event: Callable[[], object], phase: float) -> Report:
        time.sleep(max(0, self.at.time + phase * self._seconds - time.monotonic()))
        event()
        return self.at

    def _lost_since(self, start: Report, other_pace: float) -> float:
        end = self.at
        pace = max(other_pace, self.advance()[0]) / self._period
        return end.time - start.time - pace * (end.step - start.step)


def cycle(
    line: Timeline, victim: Worker, start: Callable[[], Worker], phase: float
) -> dict[str, float]:
    """A kill, a join and a freeze, each that far into a period."""
    figures = {"lost to a kill, s": line.cost(lambda: victim.signal(signal.SIGKILL), phase)}
    step = line.at.step
    figures["lost to a join, s"], newcomer = line.cost_of_join(start, phase)
    began, *later = newcomer.reports
    joined = next(each for each in later if each.step > step)
    figures["the join, s"] = joined.time - began.time
    figures["the join, MB"] = (joined.size_bytes - began.size_bytes) / 1e6
    figures["lost to a freeze, s"] = line.cost(lambda: newcomer.signal(signal.SIGSTOP), phase)
    newcomer.signal(signal.SIGKILL)
    return figures


def measure(system: str, args: argparse.Namespace) -> dict[str, float]:
    with hosts(WORKERS + 1) as made, contextlib.ExitStack() as cleanup:
        *places, hub = made
        for host in places:
            host.shape(args.megabits)
        server = hub.address
        if system.startswith("thresher"):
            shard = Shard(f"{hub.address}:0", ["--insecure"], hub.prefix)
            cleanup.callback(shard.kill)
            server = shard.address
        layers = round(args.parameters / WIDTH**2)
        job = Job(system, server, WORKERS, layers, args.step_seconds, args.silence, args.period)
        if system.startswith("torchft"):
            lighthouse = launch.CONTEXT.Process(target=stalls_worker.lighthouse, args=(job, hub))
            lighthouse.start()
            cleanup.callback(lighthouse.kill)
        workers = [Worker(job, host, cleanup) for host in places]
        period = args.period if system == "torchft-diloco" else args.short_period
        for each in workers:
            each.reach(period)
        line = Timeline(workers[0], period)
        seconds, size_bytes = line.advance()
        first, victim, cycles = line.at, workers[-1], []

        def start() -> Worker:
            return Worker(job, places[-1], cleanup)

        for number in range(args.cycles):
            if number > 0:
                _, victim = line.cost_of_join(start, 0)
            cycles.append(cycle(line, victim, start, (number + 0.5) / args.cycles))
        return {
            "steps a second": period / seconds,
            "kB a step": size_bytes / period / 1e3,
            **{name: statistics.mean(each[name] for each in cycles) for name in cycles[0]},
            "steps a second in all": (line.at.step - first.step) / (line.at.time - first.time),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add("--parameters", type=float, default=1e6)
    add("--step-seconds", type=float, default=0.1, help="for which a step sleeps")
    add("--megabits", type=int, default=100, help="of each worker's link")
    add(
        "--silence",
        type=float,
        help="seconds after which a worker is dead; default: each one's own",
    )
    add("--period", type=int, default=10, help="steps between DiLoCo's exchanges")
    add("--short-period", type=int, default=4, help="steps in a timing of the others")
    add("--cycles", type=int, default=3, help="of a kill, a join and a freeze")
    args = parser.parse_args()
    for system in args.systems:
        figures = measure(system, args)
        print(system, *(f"  {name:24}{value:10.2f}" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
