"""What thresher reads from optimizers. It never changes one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from thresher.torch import _recipe


class MomentumWarning(UserWarning):
    """The optimizer's momentum will harm training at this density."""


def as_list(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The optimizers themselves, without the wrappers that Accelerate and Lightning hand out."""
    if given is None:
        return []
    optimizers: list[Any] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"optimizer {'is' if each is given else 'holds'} a {type(each).__name__}; "
                "expected an Optimizer, or a list of them"
            )
        optimizers.append(getattr(each, "optimizer", each))
    return optimizers


def warn_of_momentum(optimizers: Sequence[Optimizer], density: float, *, adapting: bool) -> None:
    for optimizer in optimizers:
        if _recipe.needs_momentum(optimizer):
            harm = (
                f"{type(optimizer).__name__} cannot do without momentum, and so trains badly on "
                f"the late gradients of density {density:g}; use AdamW or SGD, or density=1"
            )
        elif adapting or not (harm := _harm_of_momentum(optimizer, density)):
            continue
        warnings.warn(harm, MomentumWarning, stacklevel=3)


def _harm_of_momentum(optimizer: Optimizer, density: float) -> str:
    for group in optimizer.param_groups:
        momentum, change = _recipe.momentum_of(group), _recipe.change_for(group, density)
        # A value waits about 1/density steps to be sent; momentum remembers 1/(1 - momentum).
        if change is not None and density < 1 - momentum:
            return (
                f"at density {density:g}, what thresher holds back already acts as momentum, and "
                f"{'beta1' if 'betas' in group else 'momentum'}={momentum:g} on top of it harms "
                f"training; pass adapt_optimizer=True, or set {change}"
            )
    return ""
