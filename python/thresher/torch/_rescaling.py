"""Finds out what a loop does to the hook's results before the optimizer gets them."""

from __future__ import annotations

import gc
import math
from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import Optimizer

import thresher
from thresher.torch import _model

_TENSORS = 8  # Looked at in one step. They take turns.
_VALUES = 1 << 15  # At the start of each.
_LEAST_LOSS_SCALE = 256


class RescaleWatch:
    """A loss scale has to be known, or what is held back counts at the wrong size once it changes.

    Clipping a result is wrong too: what it cuts off has left the residual, and is lost. Dividing by
    a count of batches or tokens does no harm.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], world_size: int) -> None:
        self._parameters = parameters
        self._names = list(parameters)
        self._world_size = world_size
        self._turn = 0
        self._chosen: set[str] = set()
        self._views: dict[str, torch.Tensor] = {}
        self._results: dict[str, torch.Tensor] = {}
        self._searched = False
        self._own_scale: float | None = None

    def begin_exchange(self) -> None:
        self._turn += _TENSORS
        self._chosen = {self._names[(self._turn + i) % len(self._names)] for i in range(_TENSORS)}
        self._views, self._results = {}, {}

    def note_bucket(self, sizes: Mapping[str, int], bucket: torch.Tensor) -> None:
        start = 0
        for name, size in sizes.items():
            if name in self._chosen:
                self._views[name] = bucket[start : start + min(size, _VALUES)]
            start += size

    def note_results(self) -> None:
        """Once they are in the buckets."""
        self._results = {name: view.clone() for name, view in self._views.items()}
        self._views = {}

    def find_scaler(self, optimizer: Optimizer) -> torch.amp.GradScaler | None:
        """The GradScaler that is stepping it. The search is slow, so it waits for a sign of one."""
        if self._searched or not (hasattr(optimizer, "grad_scale") or self._factors()):
            return None
        self._searched = True
        scalers = (each for each in gc.get_objects() if torch.amp.GradScaler in type(each).__mro__)
        stepping = (s for s in scalers if id(optimizer) in getattr(s, "_per_optimizer_states", ()))
        return next(stepping, None)

    def check(self, loss_scale: float) -> None:
        """Just before the first optimizer uses the results."""
        factors, self._results = self._factors(), {}
        for name, factor in factors.items():
            tolerance = max(1e-6, torch.finfo(self._parameters[name].dtype).eps)
            unscaled = factor * loss_scale <= 1 + tolerance
            count = 1 / (factor * loss_scale if unscaled else factor)
            if loss_scale == 1 and count >= _LEAST_LOSS_SCALE and _is_whole(math.log2(count), 1e-6):
                self._note_own_scale(count)
            elif not _is_whole(count * self._world_size, tolerance):
                raise thresher.Error(
                    f"the gradient of {name} was clipped after backward(), which would discard "
                    "what the hook had held back; give register() max_grad_norm= instead",
                    cause="misuse",
                )

    def _note_own_scale(self, scale: float) -> None:
        if self._own_scale is not None and not math.isclose(scale, self._own_scale, rel_tol=1e-3):
            raise thresher.Error(
                f"the loss scale has gone from {self._own_scale:g} to {scale:g} without the hook "
                "being told; give register() scaler=, an object with get_scale()",
                cause="misuse",
            )
        self._own_scale = scale

    def _factors(self) -> dict[str, float]:
        """By how much each result has shrunk, if it has. A mask or an added term does not count."""
        factors = {}
        for name, before in self._results.items():
            gradient = self._parameters[name].grad
            if gradient is None or gradient.stride() != self._parameters[name].stride():
                continue
            after = _model.in_bucket_order(gradient)[: len(before)]
            if torch.equal(before, after) or not torch.equal(before != 0, after != 0):
                continue
            factor = float(after.double().norm() / before.double().norm())
            if 0 < factor < 1:
                factors[name] = factor
        return factors


def _is_whole(number: float, tolerance: float) -> bool:
    return math.isclose(number, round(number), rel_tol=tolerance)
