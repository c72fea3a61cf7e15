"""What becomes of the hook when its owner is copied: a copy is in no job."""

from __future__ import annotations

import copy
import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_TAG = "_thresher_tag"


class LeftOutOfCopies:
    """A deep or pickled copy of whatever holds this object holds None in its place."""

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        warnings.warn(
            "thresher's hook is pickled as None; a checkpoint needs what its state_dict() returns",
            stacklevel=2,
        )
        return type(None), ()


class ModuleHook:
    """In a copied or pickled model, it does nothing and needs no thresher."""

    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call

    def __call__(self, *arguments: object) -> None:
        self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # The standard library's one function that takes any arguments and has no effect.
        return functools.partial, (sys.audit, "thresher.detached")


def watch(ddp: DistributedDataParallel) -> None:
    """Makes deep copies of `ddp`, which has just been given a hook, warn if they are trained."""
    vars(ddp)[_TAG] = _Tag(ddp, is_copy=False)


class _Tag:
    """Lies among a model's attributes, to be copied with them."""

    def __init__(self, ddp: DistributedDataParallel, *, is_copy: bool) -> None:
        self._ddp = weakref.ref(ddp)
        self._armed = is_copy

    def __deepcopy__(self, memo: dict[int, Any]) -> _Tag | None:
        original = self._ddp()
        if original is None or id(original) not in memo:  # A shallow copy has brought it here.
            return None
        tag = _Tag(memo[id(original)], is_copy=True)
        # Most copies only keep an average or a snapshot, so the warning waits for a gradient.
        for parameter in copy.deepcopy(list(original.module.parameters()), memo):
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(tag._on_gradient)
        return tag

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A pickled model loads without thresher.

    def _on_gradient(self, _: torch.Tensor) -> None:
        ddp = self._ddp() if self._armed else None
        # Registering on the copy replaces its tag.
        if ddp is not None and vars(ddp).get(_TAG) is self:
            self._armed = False
            warnings.warn(
                "this model is a copy of one that thresher serves, and a copy has no hook, so it "
                "averages dense gradients; call thresher.torch.register on it",
                stacklevel=1,  # The caller is autograd.
            )
