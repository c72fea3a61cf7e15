"""The optimizer settings that suit sparse averaging: no momentum, and a higher rate.

docs/quality.md has the measurements behind the factors. <thresher/recipe.h> is the same for C++.
"""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

Group = dict[str, Any]

# Below this, momentum remembers too few steps to matter.
MILD_MOMENTUM = 0.5
# Momentum makes SGD's steps 1 / (1 - momentum) times as long. The rate takes over this share.
_SGD_SHARE = 0.4
_ADAM_FACTOR = 2.0

_log = logging.getLogger("thresher")


def momentum_of(group: Group) -> float:
    return float(group["betas"][0] if "betas" in group else group.get("momentum") or 0)


def rate_factor(group: Group) -> float:
    """What the rate is multiplied by when the group's momentum is dropped."""
    if "betas" in group:
        return _ADAM_FACTOR
    kept = 1 - float(group.get("dampening", 0))
    return kept * max(1.0, _SGD_SHARE / (1 - momentum_of(group)))


def check_adaptable(optimizer: Optimizer | None) -> None:
    if optimizer is None:
        raise ValueError("adapt_optimizer needs optimizer=")
    if not isinstance(optimizer, SGD | Adam | AdamW):
        raise TypeError(
            f"adapt_optimizer knows SGD, Adam and AdamW, and the optimizer is a "
            f"{type(optimizer).__name__}; turn its momentum off and raise its rate yourself"
        )
    if (momentum := max(map(momentum_of, optimizer.param_groups))) >= 1:
        raise ValueError(f"the optimizer's momentum is {momentum:g}; expected less than 1")


class Adapter:
    """Puts the recipe in force for the length of each `optimizer.step()`.

    Between steps the groups hold the user's own settings. So schedulers and checkpoints never see
    the adapted ones, and nothing can be scaled twice. The optimizer keeps this object alive.
    """

    def __init__(self, optimizer: Optimizer, *, announce: bool) -> None:
        self._replaced: list[tuple[Group, str, object, object]] = []
        self._announce = announce
        self._announced: set[int] = set()
        optimizer.register_step_pre_hook(self._apply)
        optimizer.register_step_post_hook(self._restore)
        # A step that raises skips its post-hook.
        optimizer.register_state_dict_pre_hook(self._restore)

    def _apply(self, optimizer: Optimizer, *_: object) -> None:
        self._restore()
        changes: dict[str, None] = {}
        for number, group in enumerate(optimizer.param_groups):
            if (momentum := momentum_of(group)) < MILD_MOMENTUM:
                continue
            factor = rate_factor(group)
            self._replace(group, "lr", group["lr"] * factor)
            if "betas" in group:
                first, second = group["betas"]
                zero = torch.zeros_like(first) if isinstance(first, torch.Tensor) else 0.0
                self._replace(group, "betas", (zero, second))
            else:
                self._replace(group, "momentum", 0.0)
            if number not in self._announced:
                self._announced.add(number)
                name = "beta1" if "betas" in group else "momentum"
                changes[f"{name}=0 in place of {momentum:g}, at {factor:.3g} times its rate"] = None
        for change in changes if self._announce else ():
            _log.warning("thresher: %s steps with %s", type(optimizer).__name__, change)

    def _replace(self, group: Group, key: str, value: object) -> None:
        self._replaced.append((group, key, group[key], value))
        group[key] = value

    def _restore(self, *_: object) -> None:
        while self._replaced:
            group, key, original, value = self._replaced.pop()
            if group[key] is value:  # Otherwise the user has set it since.
                group[key] = original
