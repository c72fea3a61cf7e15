"""Finds out what a loop does to the hook's results before the optimizer gets them."""

from __future__ import annotations

import gc
import math
from collections import deque
from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import Optimizer

import thresher
from thresher.torch import _model

_TENSORS = 8  # Looked at in one step. They take turns.
_VALUES = 1 << 15  # At the start of each.
_LEAST_LOSS_SCALE = 256
_STEPS_OF_A_SCALE = 2


class RescaleWatch:
    """A loss scale has to be known, or what is held back counts at the wrong size once it changes.

    Clipping a result is wrong too: what it cuts off has left the residual, and is lost. Dividing by
    a count of batches or tokens does no harm, and nor does a round factor.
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
        # The latest, for as long as they all look like loss scales.
        self._divisors: deque[int] | None = deque(maxlen=2 * _STEPS_OF_A_SCALE)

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
        count = None
        for name, factor in factors.items():
            tolerance = max(1e-6, torch.finfo(self._parameters[name].dtype).eps)
            factor *= loss_scale if factor * loss_scale <= 1 + tolerance else 1
            count = 1 / factor
            by_hand = math.isclose(factor, float(f"{factor:.2g}"), rel_tol=min(tolerance, 1e-3))
            if not by_hand and not _is_whole(count * self._world_size, tolerance):
                raise thresher.Error(
                    f"the gradient of {name} was clipped after backward(), which would discard "
                    "what the hook had held back; give register() max_grad_norm= instead",
                    cause="misuse",
                )
        if count is not None and loss_scale == 1:
            self._note_divisor(count)

    def _note_divisor(self, divisor: float) -> None:
        """A loss scale is a large power of 2 that lasts. A count of tokens is one only at times."""
        if self._divisors is None:
            return
        if divisor < _LEAST_LOSS_SCALE - 0.5 or not _is_whole(math.log2(divisor), 1e-6):
            self._divisors = None
            return
        self._divisors.append(round(divisor))
        if len(self._divisors) < 2 * _STEPS_OF_A_SCALE:
            return
        old, new = self._divisors[0], self._divisors[-1]
        if (
            old != new
            and list(self._divisors) == [old] * _STEPS_OF_A_SCALE + [new] * _STEPS_OF_A_SCALE
        ):
            raise thresher.Error(
                f"the loss scale has gone from {old} to {new} without the hook being told; give "
                "register() scaler=, an object with get_scale()",
                cause="misuse",
            )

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
