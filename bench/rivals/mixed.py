"""Trains on fleets of unequal machines, each at its own pace. See docs/results/fleets.md.

Steps are padded to fixed durations, so that the cores of this machine do not decide the speeds. It
needs root, for network namespaces, and an otherwise idle machine.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import thresher.torch
from bench.rivals.runner import hosts_and_shard
from bench.rivals.tables import Table, markdown
from bench.rivals.tasks import TASKS
from bench.rivals.worker import scheduled
from testbed import launch
from testbed.hosts import Host
from thresher.torch._sampler import _order

_PHASE_SECONDS = 30.0  # For which the links keep one rate.


@dataclass(frozen=True)
class Fleet:
    task: str
    rate: float
    momentum: float
    steps: int  # Of the job, and so of its fastest worker.
    speeds: Sequence[float] = (1, 1 / 2, 1 / 4, 1 / 4)
    batch_sizes: Sequence[int] = ()  # By default, the task's.
    step_seconds: float = 0.1  # At a speed of 1.
    round_trip_ms: float = 50
    # From which second on the links have which rate, up and down.
    megabits: Mapping[float, tuple[float, float]] = field(default_factory=lambda: {0: (100, 100)})
    pause_seconds: float = 0  # Of the second worker, after its 20th step.
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    def batch_size(self, rank: int) -> int:
        return self.batch_sizes[rank] if self.batch_sizes else TASKS[self.task].batch_size


class Moment(NamedTuple):
    """The end of one of a worker's steps."""

    seconds: float
    round: int
    density: float  # That the lead shard has chosen.


class Outcome(NamedTuple):
    loss: float
    moments: list[Moment]

    def speed(self, step_seconds: float) -> float:
        return step_seconds * (len(self.moments) - 1) / (self.moments[-1][0] - self.moments[0][0])


class Learner:
    def __init__(self, fleet: Fleet, data: Path) -> None:
        self._task = task = TASKS[fleet.task]
        self.rows, self._held_out = torch.load(data, mmap=True)
        torch.set_flush_denormal(True)
        torch.manual_seed(fleet.seed)
        self.model: nn.Module = task.make_model().train()
        self.optimizers = task.make_optimizers(self.model, fleet.rate, fleet.momentum)
        self.schedulers = {
            str(number): LambdaLR(each, lambda taken: scheduled(1, taken, fleet.steps))
            for number, each in enumerate(self.optimizers)
        }

    def step(self, batch: Sequence[int]) -> None:
        bf16 = self._task.autocast and torch.cpu._is_avx512_bf16_supported()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = self._task.loss(self.model, self.rows[batch])
        loss.backward()
        if self._task.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(
                self.model.parameters(), self._task.max_grad_norm, foreach=True
            )
        for optimizer, scheduler in zip(self.optimizers, self.schedulers.values(), strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    @torch.no_grad()
    def loss(self) -> float:
        self.model.eval()
        parts = self._held_out.split(64)
        total = sum(len(rows) * float(self._task.loss(self.model, rows)) for rows in parts)
        return total / len(self._held_out)


def train(
    rank: int, fleet: Fleet, data: Path, access: Mapping[str, str], made: Sequence[Host]
) -> Outcome:
    learner = Learner(fleet, data)
    torch.manual_seed(1000 * fleet.seed + rank)
    # This hook runs before thresher's, so all of thresher's time is added to the padded step.
    padded_until = 0.0
    learner.optimizers[-1].register_step_post_hook(
        lambda *_: time.sleep(max(0, padded_until - time.monotonic()))
    )
    place: dict[str, Any] = {"rank": rank, "world_size": len(fleet.speeds), **access}
    replica = thresher.torch.attach(
        learner.model,
        learner.optimizers,
        elastic=True,
        job="mixed",
        state=learner.schedulers,
        **place,
        **fleet.options,
    )
    sampler = thresher.torch.BatchSampler(
        replica, len(learner.rows), fleet.batch_size(rank), fleet.seed
    )
    changes = sorted(fleet.megabits.items())[1:] if rank == 0 else []
    size = sum(each.numel() for each in learner.model.parameters())
    moments: list[Moment] = []
    began = time.monotonic()
    while replica.step < fleet.steps:
        for batch in sampler:
            padded_until = time.monotonic() + fleet.step_seconds / fleet.speeds[rank]
            if changes and time.monotonic() - began >= changes[0][0]:
                shape(made, *changes.pop(0)[1])
            learner.step(batch)
            stats = replica.stats
            figures = (stats.step, stats.target / size) if stats else (0, 0)
            moments.append(Moment(time.monotonic() - began, *figures))
            if rank == 1 and len(moments) == 20:
                time.sleep(fleet.pause_seconds)
            if replica.step >= fleet.steps:
                break
    replica.finish()
    return Outcome(learner.loss() if rank == 0 else 0, moments)


def train_alone(rank: int, fleet: Fleet, data: Path, batch_size: int) -> float:
    learner = Learner(fleet, data)
    epochs = range(fleet.steps * batch_size // len(learner.rows) + 1)
    order = torch.cat([torch.tensor(_order(len(learner.rows), fleet.seed, n)) for n in epochs])
    for step in range(fleet.steps):
        learner.step(order[step * batch_size :][:batch_size].tolist())
    return learner.loss()


def shape(made: Sequence[Host], up: float, down: float) -> None:
    """The shard is last, and sends each worker as much as its link takes."""
    for host in made[:-1]:
        host.shape(up)
    made[-1].shape(down * (len(made) - 1))


class Bench:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def run(self, fleet: Fleet) -> list[Outcome]:
        with hosts_and_shard(len(fleet.speeds), True, fleet.round_trip_ms) as (made, access):
            if fleet.megabits:
                shape(made, *fleet.megabits[0])
            return launch.run(train, made[:-1], fleet, self._data(fleet), access, made)

    def alone(self, fleet: Fleet) -> float:
        """The loss of the first worker without thresher."""
        return launch.run(train_alone, [None], fleet, self._data(fleet), fleet.batch_size(0))[0]

    def dense(self, fleet: Fleet) -> float:
        """The loss of one optimizer that has all of the fleet's samples."""
        samples = sum(speed * fleet.batch_size(rank) for rank, speed in enumerate(fleet.speeds))
        return launch.run(train_alone, [None], fleet, self._data(fleet), round(samples))[0]

    def _data(self, fleet: Fleet) -> Path:
        if not (path := self._directory / fleet.task).exists():
            torch.save(TASKS[fleet.task].load(), path)
        return path


# The rates are dense training's best with four workers: see bench/rivals/results.jsonl.
MEDIUM = Fleet("medium", rate=0.00283, momentum=0.6, steps=3000)


def speeds(bench: Bench) -> Table:
    yield "Fleet", "Of the sum of its speeds", "The others' longest step, beyond its padding"
    fleets = {
        "Speeds of 1, 1/2, 1/4 and 1/4": replace(MEDIUM, steps=600),
        "The second pauses for 60 s": replace(MEDIUM, steps=800, pause_seconds=60),
    }
    for name, fleet in fleets.items():
        outcomes = bench.run(fleet)
        ranks = [0, 2, 3] if fleet.pause_seconds else range(4)
        kept = sum(outcomes[rank].speed(fleet.step_seconds) for rank in ranks)
        longest = max(
            later.seconds - earlier.seconds - fleet.step_seconds / fleet.speeds[rank]
            for rank in ranks
            for earlier, later in pairwise(outcomes[rank].moments)
        )
        yield name, f"{kept / sum(fleet.speeds[rank] for rank in ranks):.1%}", f"{longest:.3f} s"


def quality(bench: Bench) -> Table:
    yield "Optimizer", "The fleet", "Dense on the same samples", "The fastest alone"
    fleets = {
        "AdamW, β1 0.6": MEDIUM,
        "AdamW, β1 0.9": replace(MEDIUM, momentum=0.9),
        "Muon": replace(MEDIUM, task="medium-muon", rate=0.008, momentum=0.9),
    }
    for name, fleet in fleets.items():
        loss, dense = bench.run(fleet)[0].loss, bench.dense(fleet)
        yield (
            name,
            f"{loss:.3f} ({loss / dense - 1:+.1%})",
            f"{dense:.3f}",
            f"{bench.alone(fleet):.3f}",
        )


def promise(bench: Bench) -> Table:
    """The rules for weak workers were chosen on the first task, and not on the second."""
    yield "Task", "Beside the fastest", "Seed", "Loss", "The fastest alone"
    for (task, rate), seed in product([("transformer", 0.01), ("trial", 0.004)], range(3)):
        usual = Fleet(task, rate, 0.9, 1000, step_seconds=0.04, batch_sizes=[16] * 4, seed=seed)
        fleets = {
            "Three at a tenth of its speed": replace(usual, speeds=(1, 0.1, 0.1, 0.1)),
            "One with a sixteenth of its batch": replace(usual, speeds=(1, 1), batch_sizes=(16, 1)),
            "That one at four times its speed": replace(usual, speeds=(1, 4), batch_sizes=(16, 1)),
        }
        alone = bench.alone(usual)
        for name, fleet in fleets.items():
            loss = bench.run(fleet)[0].loss
            yield task, name, str(seed), f"{loss:.3f} ({loss / alone - 1:+.1%})", f"{alone:.3f}"


def links(bench: Bench) -> Table:
    yield "Mbit/s up and down", "Density", "Rounds to settle", "Range after that", "Speed kept"
    rates = [(100, 100), (10, 10), (100, 100), (10, 100)]
    changes = {_PHASE_SECONDS * number: each for number, each in enumerate(rates)}
    fleet = replace(MEDIUM, task="large", rate=0.002, steps=600, step_seconds=0.2, megabits=changes)
    outcomes = bench.run(fleet)
    for began, (up, down) in changes.items():
        phases = [
            Outcome(0, [m for m in each.moments if began <= m.seconds < began + _PHASE_SECONDS])
            for each in outcomes
        ]
        densities = list({m.round: m.density for m in phases[0].moments if m.density}.values())
        usual = statistics.median(densities[len(densities) // 2 :])
        # It has settled once it stays within a quarter of that.
        odd = [n for n, each in enumerate(densities) if not 0.75 * usual <= each <= 1.25 * usual]
        settled = densities[odd[-1] + 1 :] if odd else densities
        speed = sum(each.speed(fleet.step_seconds) for each in phases) / sum(fleet.speeds)
        spread = f"{min(settled, default=0):.3f} to {max(settled, default=0):.3f}"
        yield (
            f"{up} and {down}",
            f"{usual:.3f}",
            str(len(densities) - len(settled)),
            spread,
            f"{speed:.1%}",
        )


PARTS = {each.__name__: each for each in (speeds, quality, promise, links)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    with tempfile.TemporaryDirectory() as directory:
        for part in parser.parse_args().parts:
            print(f"\n## {part}\n")
            for line in markdown(PARTS[part](Bench(Path(directory)))):
                print(line, flush=True)


if __name__ == "__main__":
    main()
