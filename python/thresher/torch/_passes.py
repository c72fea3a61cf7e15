"""Notices when a model is trained, and no step of its optimizers is seen."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

import thresher
from thresher.torch._copies import ModuleHook
from thresher.torch._samples import Sample
from thresher.torch._tensors import Trained

# For this many passes after a step the weights are not read, as gradients may be accumulating.
_USUAL_PASSES = 8
# How many different weights may be seen between two steps. Sharpness-aware training, for example,
# moves the weights between steps, but then moves them back.
_MOST_CHANGES = 5
# The forward hook goes after this many steps, so that the model can be scripted or exported.
_STEPS_WITH_FORWARD_HOOK = 3


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that nothing runs and nothing may wait."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_captured(optimizers: Sequence[Optimizer], device: torch.device) -> None:
    """A step that was captured before thresher was attached would run none of its hooks."""
    for each in optimizers if device.type == "cuda" else ():
        captures = each.state and any(group.get("capturable") for group in each.param_groups)
        # Only a graph has a pool of memory to itself.
        if captures and any(any(s["segment_pool_id"]) for s in torch.cuda.memory_snapshot()):
            raise ValueError(
                f"{type(each).__name__}.step() seems to be in a CUDA graph, whose replays thresher "
                "cannot see; capture only the forward and backward passes"
            )


class PassWatch:
    """Counts forward and backward passes, which go on whatever the optimizer does."""

    def __init__(
        self,
        module: nn.Module,
        trained: Trained,
        optimizers: str,
        *,
        on_inputs: Callable[[object], None],
        is_excused: Callable[[], bool],
        cleanup: contextlib.ExitStack,
    ) -> None:
        """`optimizers` names them in errors. While `is_excused`, the weights may change freely."""
        self._optimizers = optimizers
        self._on_inputs = on_inputs
        self._is_excused = is_excused
        self._sample = Sample(trained)
        self._steps = 0
        self.start_over()
        hook = module.register_forward_pre_hook(ModuleHook(self._on_forward), with_kwargs=True)
        self._forward_hook = hook
        cleanup.callback(hook.remove)
        # The garbage collector cannot see into a tensor's hooks, so a cycle there would leak.
        count = weakref.WeakMethod(self._count)
        for each in [each for each in self._sample.parameters if each.requires_grad][-1:]:
            handle = each.register_post_accumulate_grad_hook(
                lambda _: method() if (method := count()) else None
            )
            cleanup.callback(handle.remove)

    def start_over(self) -> None:
        """Forgets the weights seen so far. Call it when thresher has set them."""
        self._passes, self._next_look, self._gap = 0, _USUAL_PASSES, 1.0
        self._seen: list[list[torch.Tensor]] = []
        self._first = self._sample.read() if self._steps == 0 else None

    def note_step(self) -> None:
        self._steps += 1
        self.start_over()
        if self._steps == _STEPS_WITH_FORWARD_HOOK:
            self._forward_hook.remove()

    def check_at_end(self) -> None:
        """Refuses weights that changed with no step or pass seen, as in a replayed CUDA graph."""
        if self._first is None or self._is_excused():
            return
        if _mostly_differ(self._first, self._sample.read()):
            raise self._refusal()

    def _on_forward(self, _: nn.Module, *inputs: object) -> None:
        if torch.compiler.is_compiling() or is_capturing():
            return
        if torch.is_grad_enabled():
            self._on_inputs(inputs)
        self._count()

    def _count(self) -> None:
        self._passes += 1
        if self._passes < self._next_look or is_capturing() or self._is_excused():
            return
        now = self._sample.read()
        alike = [not _mostly_differ(each, now) for each in self._seen]
        self._seen = self._seen[: alike.index(True) + 1] if any(alike) else [*self._seen, now]
        # Weights that stay the same, as in a long evaluation, are read less and less often.
        self._gap = self._gap * 1.25 if any(alike) else 1
        self._next_look = self._passes + int(self._gap)
        if len(self._seen) > _MOST_CHANGES:
            first, second, *_, last = map(torch.cat, self._seen)
            # Noise that is drawn anew for each pass gets no further from where it began.
            if (last - first).norm() > 1.5 * (second - first).norm():
                raise self._refusal()
            del self._seen[2]

    def _refusal(self) -> thresher.Error:
        return thresher.Error(
            f"the weights keep changing, but step() of {self._optimizers} is never called, so "
            "nothing is exchanged; give attach() the optimizer that changes them, and call its "
            "step() outside any CUDA graph. Without an optimizer, use thresher.Replica",
            cause="misuse",
        )


def _mostly_differ(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """A single tensor can change in a forward pass, as an embedding with max_norm does."""
    pairs = zip(first, second, strict=True)
    changed = sum(not torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in pairs)
    return 2 * changed > len(first)
