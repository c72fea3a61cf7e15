"""What the hook reads from an optimizer. It never changes one."""

from __future__ import annotations

import warnings

from torch.optim import Optimizer

# Below this, momentum remembers too few steps to matter.
_MILD_MOMENTUM = 0.5


class MomentumWarning(UserWarning):
    """The optimizer's momentum will harm training at this density."""


def warn_of_momentum(optimizer: Optimizer, density: float) -> None:
    for group in optimizer.param_groups:
        if "betas" in group:
            momentum = float(group["betas"][0])
            setting = f"beta1={momentum:g}"
            remedy = f"betas=(0.0, {float(group['betas'][1]):g}) and about twice the learning rate"
        else:
            momentum = float(group.get("momentum") or 0)
            setting = f"momentum={momentum:g}"
            remedy = "momentum=0 and two to four times the learning rate"
        # A value waits about 1/density steps to be sent; momentum remembers 1/(1 - momentum).
        if momentum >= _MILD_MOMENTUM and density < 1 - momentum:
            warnings.warn(
                f"at density {density:g}, what thresher holds back already acts as momentum, and "
                f"{setting} on top of it harms training; set {remedy}",
                MomentumWarning,
                stacklevel=3,
            )
            return


class ResumeWatch:
    """Notices that an optimizer has been loaded from a checkpoint, or has stepped elsewhere."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer: Optimizer | None = getattr(optimizer, "optimizer", optimizer)  # Unwrapped.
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
