"""The outer step that `attach` takes unless told otherwise. docs/quality.md has the evidence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from thresher import _replica

# From this `compression` for each exchange on, an average value waits for 20 of them or more.
_THIN = 125
# What is sent is then fresher if old change is dropped, and a longer step makes up for that.
_WHEN_THIN = {"decay": 0.03, "outer_lr": 1.5, "trend": 0.7}


def defaults(given: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """None apply beside a rate of the user's own, and beside a momentum only the scaling."""
    if "outer_lr" in given:
        return {}
    scaling = {"scale_outer_lr": all(map(_wants_longer_steps, optimizers))}
    if "outer_momentum" in given:
        return scaling
    if "decay" not in given and _replica.compression_of_an_exchange(given) >= _THIN:
        return scaling | _WHEN_THIN
    return scaling | {"trend": 1}


def _wants_longer_steps(optimizer: Optimizer) -> bool:
    """An Adam with little momentum. With much, late results make it swing."""
    is_adam = any("Adam" in base.__name__ for base in type(optimizer).__mro__)
    return is_adam and all(
        0 <= group.get("betas", [1])[0] <= 0.7 for group in optimizer.param_groups
    )
