"""What the hook reads from an optimizer. It never changes one."""

from __future__ import annotations

import warnings

from torch.optim import Optimizer

from thresher.torch import _recipe


class MomentumWarning(UserWarning):
    """The optimizer's momentum will harm training at this density."""


def unwrap(optimizer: Optimizer | None) -> Optimizer | None:
    """Accelerate and Lightning hand out wrappers."""
    return getattr(optimizer, "optimizer", optimizer)


def warn_of_momentum(optimizer: Optimizer, density: float) -> None:
    for group in optimizer.param_groups:
        momentum, change = _recipe.momentum_of(group), _recipe.change_for(group, density)
        # A value waits about 1/density steps to be sent; momentum remembers 1/(1 - momentum).
        if change is None or density >= 1 - momentum:
            continue
        warnings.warn(
            f"at density {density:g}, what thresher holds back already acts as momentum, and "
            f"{'beta1' if 'betas' in group else 'momentum'}={momentum:g} on top of it harms "
            f"training; pass adapt_optimizer=True, or set {change}",
            MomentumWarning,
            stacklevel=3,
        )
        return


class ResumeWatch:
    """Notices that an optimizer has been loaded from a checkpoint, or has stepped elsewhere."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer = unwrap(optimizer)
        # SGD without momentum has no state that would give it away.
        loads = self._loads = list[bool]()
        if self._optimizer is not None:
            self._optimizer.register_load_state_dict_post_hook(lambda _: loads.append(True))

    def resumed(self) -> bool:
        if self._optimizer is None:
            return False
        states = self._optimizer.state.values()
        return bool(self._loads) or any(state and state.get("step", 1) > 0 for state in states)

    def stop(self) -> None:
        """At the first step, or once the user has said where the hook's state comes from."""
        self._optimizer = None
