"""What every way of training in parallel has in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bench.rivals.tasks import Task, trained

# Budgets are set for this many workers, so that a job with more keeps its settings.
WORKERS = 4
# What a worker sends and receives for each value in a ring all-reduce of fp32.
DENSE_BYTES = 16 * (WORKERS - 1) / WORKERS

Loss = Callable[[nn.Module], torch.Tensor]


@dataclass(frozen=True)
class Setup:
    task: Task
    module: nn.Module
    fewer: float  # The budget: how many times fewer bytes than dense training's.
    knobs: Mapping[str, float]
    access: Mapping[str, Any]  # What thresher needs to reach a shard on a host of its own.


class Method:
    """Trains a module on this worker alone. A step takes one batch, whether or not it exchanges."""

    period = 1  # Steps after which the traffic repeats itself.

    def __init__(self, setup: Setup) -> None:
        self.model = setup.module
        self.parameters = trained(setup.module)
        self.max_grad_norm = setup.task.max_grad_norm
        self.optimizers = self.make_optimizers(setup)

    def make_optimizers(self, setup: Setup) -> list[Optimizer]:
        rate, momentum = setup.knobs["rate"], float(setup.knobs["momentum"])
        return setup.task.make_optimizers(self.model, rate, momentum)

    def step(self, number: int, loss: Loss) -> None:
        """`number` counts from 1."""
        loss(self.model).backward()
        self.prepare_gradients()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def prepare_gradients(self) -> None:
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm, foreach=True)

    def finish(self, steps: int) -> None:
        """Leaves all workers with the same weights."""

    def density(self) -> float | None:
        """The share of the values that is sent in an average step, if the method selects them."""
        return None


def flatten(tensors: list[nn.Parameter]) -> torch.Tensor:
    return torch.cat([each.detach().flatten() for each in tensors])


def views(flat: torch.Tensor, like: list[nn.Parameter]) -> list[torch.Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view_as(each) for part, each in zip(parts, like, strict=True)]
