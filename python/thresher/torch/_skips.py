"""Reports the steps that a GradScaler skips.

When a gradient holds Inf or NaN, `GradScaler.step` returns without calling the optimizer, so none
of the optimizer's hooks run. A scaler has no hooks of its own, and `attach` is not given one. So
this module wraps `GradScaler.step`. For optimizers that are not attached, the wrapper does nothing.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from thresher.torch import _optimizer


class SkipWatch:
    """Calls `on_skip` from within a `GradScaler.step` that has skipped one of the optimizers.

    It calls `on_failure` if the step raises. Accelerate calls a `step` of its own choosing there,
    and so passes by any wrapper of the method. The optimizers keep this alive, until `cleanup` is
    closed.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        on_skip: Callable[[Optimizer], None],
        on_failure: Callable[[Optimizer, bool], None],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.on_skip = on_skip
        self.on_failure = on_failure
        self.was_called = False  # Whether any of them has stepped since the scaler was called.
        _wrap_scalers()
        note_call = torch.compiler.disable(self._note_call)
        for each in optimizers:
            cleanup.callback(each.register_step_pre_hook(note_call).remove)
            _watches[id(each)] = self
            cleanup.callback(_watches.pop, id(each), None)

    def _note_call(self, *_: object) -> None:
        self.was_called = True


# The key is the id of an optimizer, since the optimizer itself would keep its watch alive for ever.
_watches: weakref.WeakValueDictionary[int, SkipWatch] = weakref.WeakValueDictionary()


@functools.cache
def _wrap_scalers() -> None:
    """Acts once in a process. The scalers of torch.cuda.amp and of FSDP inherit the method."""
    original = torch.amp.GradScaler.step
    # In a compiled step, these two must run every time, and not only while it is traced.
    before, after = map(torch.compiler.disable, (_before_scaler, _after_scaler))

    @functools.wraps(original)
    def step(self: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled():
            return original(self, optimizer, *args, **kwargs)
        before(optimizer)
        try:
            result = original(self, optimizer, *args, **kwargs)
        except BaseException:
            for each in _attached(optimizer):
                _watches[id(each)].on_failure(each, True)
            raise
        after(optimizer)
        return result

    torch.amp.GradScaler.step = step  # type: ignore[method-assign]


def _before_scaler(optimizer: Optimizer) -> None:
    for each in _attached(optimizer):
        _watches[id(each)].was_called = False


def _after_scaler(optimizer: Optimizer) -> None:
    skipped = [each for each in _attached(optimizer) if not _watches[id(each)].was_called]
    for each in skipped:
        _watches[id(each)].on_skip(each)


def _attached(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer itself if it is attached, or else the attached ones that it wraps."""
    if id(optimizer) in _watches:
        return [optimizer]
    inner = [each for each in _optimizer.within(optimizer) if id(each) in _watches]
    return [each for each in inner if not any(each in _optimizer.within(o) for o in inner)]
