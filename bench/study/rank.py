"""One rank's part in run.py: trains once, or times a method's steps."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from bench.exchange.rank import repeat
from bench.rivals.worker import scheduled
from bench.study.methods import Access, method_named
from bench.study.tasks import TASKS
from testbed.hosts import Host, interface_bytes

# The step, the bytes through a rank's interface so far, and the scores on held-out data.
Point = dict[str, float]


@dataclass(frozen=True)
class Run:
    task: str
    method: str
    rate: float
    momentum: float
    steps: int
    seed: int = 0

    def __str__(self) -> str:
        setting = f"{self.momentum:g}_{self.rate:.3g}"
        return f"{self.task}_{self.method}_{setting}_{self.steps}_{self.seed}"


class Trainer:
    def __init__(self, run: Run, data: Path, access: Access) -> None:
        self.run, self.task = run, TASKS[run.task]
        self.training, self.held_out = torch.load(data, mmap=True)
        torch.manual_seed(run.seed)
        self.module = self.task.make_model().train()
        make_method = method_named(run.method)
        self.method = make_method(self.task, self.module, run.rate, run.momentum, **access)
        self.peak = self.method.optimizer.param_groups[0]["lr"]
        # Every method sees the same batches.
        self.batches = torch.Generator().manual_seed(1000 * run.seed + dist.get_rank())
        torch.manual_seed(self.batches.initial_seed())
        self.steps = 0

    def step(self) -> None:
        rate = scheduled(self.peak, self.steps, self.run.steps)
        self.method.optimizer.param_groups[0]["lr"] = rate
        self.method.step(self.steps, self._loss)
        self.steps += 1

    def _loss(self, model: nn.Module) -> torch.Tensor:
        rows = torch.randint(len(self.training[0]), (self.task.batch_size,), generator=self.batches)
        return self.task.score(model, tuple(each[rows] for each in self.training))["loss"]

    @torch.no_grad()
    def score(self) -> dict[str, float]:
        """The ranks hold the same weights, so each scores a share of the held-out data."""
        own = [each[dist.get_rank() :: dist.get_world_size()] for each in self.held_out]
        sums: dict[str, float] = {}
        self.module.eval()
        for batch in zip(*(each.split(64) for each in own), strict=True):
            for name, mean in self.task.score(self.module, batch).items():
                sums[name] = sums.get(name, 0) + float(mean) * len(batch[0])
        self.module.train()
        totals = torch.tensor(list(sums.values()))
        dist.all_reduce(totals)
        return dict(zip(sums, (totals / len(self.held_out[0])).tolist(), strict=True))


def train(rank: int, run: Run, data: Path, access: Access) -> list[Point]:
    trainer = Trainer(run, data, access)
    points, total = [], 0
    for mark in trainer.task.marks:
        before = interface_bytes("eth0")
        while trainer.steps < 8 * round(mark * run.steps / 8):  # Where every method has exchanged.
            trainer.step()
        dist.barrier()
        total += interface_bytes("eth0") - before
        points.append({"step": trainer.steps, "bytes": total, **trainer.score()})
    trainer.method.close()
    return points


def time_steps(
    rank: int,
    run: Run,
    data: Path,
    access: Access,
    made: Sequence[Host],
    links: Sequence[int],
    seconds: float,
) -> dict[int, float]:
    """The seconds that a whole step takes on each link."""
    trainer = Trainer(run, data, access)
    # Several exchanges at a time, so that ranks run ahead of each other as they do in training.
    steps = max(trainer.method.period, 8 if run.steps >= 100 else 1)

    def some_steps() -> float:
        start = time.perf_counter()
        for _ in range(steps):
            trainer.step()
        return time.perf_counter() - start

    # DDP lays its buckets out anew after the first exchange, and PowerSGD starts with the third.
    while trainer.steps < 3:
        some_steps()
    times = {}
    for megabits in links:
        for host in made[rank :: trainer.task.ranks]:
            host.shape(megabits)
        times[megabits] = repeat(some_steps, seconds, "eth0").milliseconds / 1e3 / steps
    trainer.method.close()
    return times
