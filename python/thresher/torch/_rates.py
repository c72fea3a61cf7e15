"""Keeps a worker whose schedule lags from training at a higher rate than the job does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.optim import Optimizer

import thresher


class RateLimit:
    """A worker that skips steps can miss a decay, if its scheduler counts epochs or is unknown.

    Its rates are then lowered for the length of each step, so its scheduler never sees that. A rate
    that is a tensor is left alone, since reading it would wait for the device.
    """

    def __init__(self, replica: thresher.Replica, optimizers: Sequence[Optimizer]) -> None:
        self._replica = replica
        self._optimizers = optimizers
        self._at_attach = [group["lr"] for group in self._groups()]
        self._replaced: list[tuple[dict[str, Any], float]] = []

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self.after_optimizer(optimizer)  # The last step may have raised.
        groups = self._groups()
        self._at_attach += [group["lr"] for group in groups[len(self._at_attach) :]]
        # Workers may have rates of their own, so they compare shares of the initial ones.
        bases = [
            group.get("initial_lr", first) or 1.0
            for group, first in zip(groups, self._at_attach, strict=False)
        ]
        own = [float(np.float32(g["lr"] / base)) for g, base in zip(groups, bases, strict=True)]
        limits = self._replica._limit_rates(own)
        for group, base, share, limit in zip(groups, bases, own, limits, strict=True):
            if limit < share:
                self._replaced.append((group, group["lr"]))
                group["lr"] = limit * float(base)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        while self._replaced:
            group, rate = self._replaced.pop()
            group["lr"] = rate

    def _groups(self) -> list[dict[str, Any]]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return [group for group in groups if isinstance(group.get("lr"), int | float)]
