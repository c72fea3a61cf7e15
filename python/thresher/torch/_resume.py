"""Notices when an optimizer is saved or resumed, and the hook is not."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.utils.hooks import RemovableHandle

from thresher.torch import _recipe

# After one step, each of these is a multiple of this power of the gradient.
_MOMENTS = {"exp_avg": 1, "momentum_buffer": 1, "square_avg": 2, "row_var": 2, "sum": 2}
# In the first group of an optimizer's state, if that was saved while a hook held gradients back.
_MARK = "thresher_has_state"


def is_marked(optimizer: Optimizer) -> bool:
    """Whether it has been loaded from a checkpoint to which a hook's state belongs."""
    return _MARK in optimizer.param_groups[0]


class ResumeWatch:
    """Notices that an optimizer has been loaded from a checkpoint, or has trained elsewhere.

    To have state is no sign of that: torch.distributed.checkpoint fills a new optimizer's state by
    one step on gradients of zero, and may then load that same state back.
    """

    def __init__(self) -> None:
        self._optimizers: list[Optimizer] = []
        self._handles: list[RemovableHandle] = []
        self._resumed = False
        self._stopped = False

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        if self._stopped:
            self.stop()
            return
        self._resumed |= True in _verdicts(optimizer)
        self._handles.append(optimizer.register_load_state_dict_post_hook(self._on_load))

    def resumed(self) -> bool:
        marked = any(map(is_marked, self._optimizers))
        # torch.distributed.checkpoint can also load in place, and then no hook runs.
        verdicts = (_verdicts(each, same_weights=False) for each in self._optimizers)
        return marked or self._resumed or any(True in each for each in verdicts)

    def stop(self) -> None:
        """At the first step, or once the user has said where the hook's state comes from."""
        while self._handles:
            self._handles.pop().remove()
        for each in self._optimizers:
            each.param_groups[0].pop(_MARK, None)
        self._optimizers, self._resumed, self._stopped = [], False, True

    def _on_load(self, optimizer: Optimizer) -> None:
        verdicts = set(_verdicts(optimizer))
        surely_new = verdicts == {False} if verdicts else _training_leaves_state(optimizer)
        self._resumed |= not surely_new


class SaveWatch:
    """Marks an optimizer's saved state, and warns once if the hook's is not saved with it."""

    def __init__(self) -> None:
        self._trained = self._optimizer_saved = self._hook_saved = self._warned = False
        self._stepped = False
        self._handles: list[RemovableHandle] = []

    def add(self, optimizer: Optimizer) -> None:
        self._handles.append(optimizer.register_state_dict_post_hook(self._on_save))

    def note_hook_saved(self) -> None:
        self._hook_saved = True

    def note_optimizer_step(self) -> None:
        self._stepped = True

    def before_step(self) -> None:
        if self._trained and self._optimizer_saved and not self._hook_saved and not self._warned:
            self._warned = True
            warnings.warn(
                "the optimizer's state was taken after the last step and the hook's was not, so a "
                "checkpoint from there lacks the gradients that the hook holds back; save "
                "hook.state_dict() with it. Hugging Face's Trainer ignores "
                "register_for_checkpointing, and needs a callback: see docs/reference/trainers.md",
                stacklevel=1,  # The caller is autograd.
            )
        self._trained, self._optimizer_saved, self._hook_saved = True, False, False

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _on_save(self, _: Optimizer, state: dict[str, Any]) -> None:
        self._optimizer_saved = True
        if self._trained and self._stepped:
            state["param_groups"][0][_MARK] = True


def _training_leaves_state(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, SGD):
        return any(map(_recipe.momentum_of, optimizer.param_groups))
    return isinstance(optimizer, Adam | AdamW)


def _verdicts(optimizer: Optimizer, *, same_weights: bool = True) -> Iterator[bool | None]:
    """`same_weights` is whether the weights are still those that the state was made with."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if state := optimizer.state.get(parameter):
                weights = parameter if same_weights else None
                yield _has_trained(state, weights, decays=bool(group.get("weight_decay")))


def _has_trained(
    state: Mapping[str, Any], weights: torch.Tensor | None, *, decays: bool
) -> bool | None:
    """Whether the state shows a real gradient, or None if it does not tell."""
    if (steps := state.get("step", 1)) != 1:
        return bool(steps > 1)
    for name, power in _MOMENTS.items():
        if isinstance(moment := state.get(name), torch.Tensor):
            if not moment.any():
                return False
            if not decays:
                return True
            if weights is not None:  # Weight decay alone leaves a multiple of them.
                return not _is_multiple(moment, weights.detach().double() ** power)
    return None


def _is_multiple(values: torch.Tensor, of: torch.Tensor) -> bool:
    if values.shape != of.shape or not of.any():
        return False
    limits = torch.finfo(values.dtype)
    values = values.to(of)
    rest = values - of * ((values * of).sum() / of.square().sum())
    return bool(rest.norm() <= 4 * limits.eps * (values.abs() + limits.tiny).norm())
