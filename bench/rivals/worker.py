"""One worker's part in a run: trains once, or times a method's steps."""

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.rivals.method import Setup, flatten
from bench.rivals.methods import METHODS
from bench.rivals.tasks import TASKS
from testbed.hosts import Host, interface_bytes

RATE_WARMUP = 0.05  # The fraction of a run over which the rate rises. Then it falls to 0.
_WARM_UP_STEPS = 20  # Before steps are timed.


@dataclass(frozen=True)
class Run:
    task: str
    method: str
    fewer: int  # The budget: how many times fewer bytes than dense training's.
    knobs: Mapping[str, float]
    steps: int
    seed: int = 0

    def __str__(self) -> str:
        knobs = self.describe_knobs()
        return (
            f"{self.task} {self.method} x{self.fewer} {knobs} steps={self.steps} seed={self.seed}"
        )

    def describe_knobs(self) -> str:
        return " ".join(f"{name}={value:.3g}" for name, value in sorted(self.knobs.items()))


@dataclass(frozen=True)
class Place:
    """Where a run's workers find what they need."""

    data: Path
    access: Mapping[str, Any]
    interface: str = "eth0"
    device: str = "cpu"


def scheduled(peak: float, taken: int, steps: int) -> float:
    """The rate for the next step, once `taken` of a run's `steps` are done."""
    rising = (taken + 1) / (RATE_WARMUP * steps)
    falling = (steps - taken) / (steps - RATE_WARMUP * steps)
    return peak * max(0, min(1, rising, falling))


class Trainer:
    def __init__(self, run: Run, place: Place) -> None:
        self.run, self.task, self.device = run, TASKS[run.task], place.device
        self.training, self.held_out = torch.load(place.data, mmap=True)
        # A CPU that has to emulate bf16 takes up to three times as long with it.
        fast = self.device != "cpu" or torch.cpu._is_avx512_bf16_supported()
        self.bf16 = self.task.autocast and fast
        torch.set_flush_denormal(True)
        torch.manual_seed(run.seed)
        self.module = self.task.make_model().to(self.device).train()
        setup = Setup(self.task, self.module, run.fewer, run.knobs, place.access)
        self.method = METHODS[run.method].make(setup)
        # Every method sees the same batches.
        order = torch.Generator().manual_seed(run.seed)
        self.share = self.task.share(dist.get_rank(), len(self.training), order)
        torch.manual_seed(1000 * run.seed + dist.get_rank())
        self.steps = 0

    def step(self) -> None:
        rate = scheduled(self.run.knobs["rate"], self.steps, self.run.steps)
        for optimizer in self.method.optimizers:
            optimizer.param_groups[0]["lr"] = rate
        self.method.step(self.steps + 1, self._loss)
        self.steps += 1

    def _loss(self, model: nn.Module) -> torch.Tensor:
        places = self.steps * self.task.batch_size + torch.arange(self.task.batch_size)
        rows = self.training[self.share[places % len(self.share)]]
        with torch.autocast(self.device, torch.bfloat16, enabled=self.bf16):
            return self.task.loss(model, rows.to(self.device))

    @torch.no_grad()
    def scores(self) -> dict[str, float]:
        """Each worker scores a share of the held-out rows, so their weights must be equal."""
        marks = [0] * dist.get_world_size()
        dist.all_gather_object(
            marks, zlib.crc32(flatten(self.method.parameters).cpu().numpy().data)
        )
        if len(set(marks)) > 1:
            raise RuntimeError(f"{self.run} has left its workers with different weights")
        self.module.eval()
        totals: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
        for rows in self.held_out[dist.get_rank() :: dist.get_world_size()].split(8):
            for name, mean in self.task.scores(self.module, rows.to(self.device)).items():
                totals[name] += len(rows) * mean.cpu()
        for total in totals.values():
            dist.all_reduce(total)
        return {name: float(total) / len(self.held_out) for name, total in totals.items()}


def train(rank: int, run: Run, place: Place) -> dict[str, float]:
    """The final scores, this worker's bytes in a step, and how often a value was sent."""
    before, start = interface_bytes(place.interface), time.perf_counter()
    trainer = Trainer(run, place)
    while trainer.steps < run.steps:
        trainer.step()
    density = trainer.method.density()
    trainer.method.finish(run.steps)
    dist.barrier()
    result = {
        "bytes": (interface_bytes(place.interface) - before) / run.steps,
        "seconds": time.perf_counter() - start,
        **trainer.scores(),
        "bf16": trainer.bf16,
    }
    return result | ({"sends": density * run.steps} if density else {})


def time_steps(rank: int, run: Run, place: Place, made: Sequence[Host], megabits: float) -> float:
    """The seconds that a step takes on links of that speed, as a mean over whole periods."""
    trainer = Trainer(run, place)
    for host in made[rank :: trainer.task.workers]:
        host.shape(megabits)
    period = trainer.method.period
    steps = 20 if period == 1 else period * max(2, 200 // period)
    # Nothing else passes between the workers, since a pause would give late results time to arrive.
    for _ in range(period * math.ceil(_WARM_UP_STEPS / period)):
        trainer.step()
    start = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    seconds = time.perf_counter() - start
    trainer.method.finish(trainer.steps)
    return seconds / steps
