"""What a replica does to the gradients, just before the optimizers use them."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

import thresher
from thresher import _core
from thresher.torch import _model, _shards, _slices
from thresher.torch._group import Group
from thresher.torch._site import Site
from thresher.torch._tensors import Trained, parameters_of

# What schedulers change.
_SETTINGS = ("lr", "weight_decay", "momentum", "betas")

_Group = dict[str, Any]


class Gradients:
    """`prepare` is called once in a step. `enter` and `leave` surround each optimizer's `step`."""

    spoilt = False  # Whether the step's gradients held Inf or NaN.

    def __init__(self, trained: Trained, site: Site) -> None:
        self._trained = trained
        self._site = site

    def prepare(self, first: Optimizer) -> None:
        raise NotImplementedError

    def enter(self, optimizer: Optimizer) -> None:
        pass

    def leave(self) -> None:
        pass

    def _present(self) -> dict[str, torch.Tensor]:
        """The gradients that there are, each laid out as its parameter is."""
        gradients = {}
        for name, parameter in self._trained.parameters.items():
            if (gradient := parameter.grad) is None:
                continue
            if gradient.layout != torch.strided:
                raise TypeError(
                    f"the gradient of {name!r} is sparse; make it dense, or send updates"
                )
            if _shards.local(gradient).stride() != _shards.local(parameter).stride():
                gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
            gradients[name] = gradient
        return gradients


class Clipper(Gradients):
    """For a replica that sends updates, and is given `max_grad_norm`."""

    def __init__(self, trained: Trained, site: Site, max_norm: float) -> None:
        super().__init__(trained, site)
        self._max_norm = max_norm

    @torch.no_grad()
    def prepare(self, first: Optimizer) -> None:
        gradients = self._present()
        parts = self._trained.parts(gradients).values() if gradients else ()
        norm = _slices.norm(parts, self._site.group, torch.float32) / loss_scale(first)
        self.spoilt = not math.isfinite(norm)
        if not self.spoilt and norm > self._max_norm:
            for gradient in gradients.values():
                gradient.mul_(self._max_norm / norm)


class Averager(Gradients):
    """Replaces the gradients by their sparse mean over the workers, so that all take the same step.

    All workers also step with the first one's rate and momentum, because a worker's scheduler runs
    ahead when only its own loss scaler has skipped a step.
    """

    def __init__(
        self,
        trained: Trained,
        site: Site,
        replica: thresher.Replica,
        optimizers: Sequence[Optimizer],
    ) -> None:
        super().__init__(trained, site)
        self._replica = replica
        self._optimizers = optimizers
        self._agreed: list[tuple[_Group, str, object]] = []
        self._replaced: list[tuple[_Group, str, object]] = []
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    @torch.no_grad()
    def prepare(self, first: Optimizer) -> None:
        parameters, present = self._trained.parameters, self._present()
        gradients = {
            name: present[name] if name in present else torch.zeros_like(parameter)
            for name, parameter in parameters.items()
        }
        parts = self._trained.parts(gradients)
        settings = list(self._settings())
        own = [number for group, key in settings for number in _numbers(group[key])]
        notes = _core.GradientNotes()
        notes.unused = [name not in present for name in parts]
        notes.loss_scale = loss_scale(first)
        packed = self._site.of_each_optimizer(struct.pack(f"<{len(own)}d", *own))
        notes.settings = b"".join(packed)
        self.spoilt = self._replica._before_step(parts, notes).skipped
        used = [name for name, unused in zip(parameters, notes.unused, strict=True) if not unused]
        self._share({name: gradients[name] for name in used}, parts)
        for name in used:
            parameters[name].grad = gradients[name]
        if len(notes.settings) != sum(map(len, packed)):
            raise thresher.Error(
                "the workers' optimizers differ in their kinds or groups", cause="mismatch"
            )
        offset = sum(map(len, packed[: self._site.own_optimizer]))
        self._agree(settings, iter(struct.unpack_from(f"<{len(own)}d", notes.settings, offset)))

    def enter(self, optimizer: Optimizer) -> None:
        for group, key, value in self._agreed:
            self._replaced.append((group, key, group[key]))
            group[key] = value
        if self.spoilt:  # An optimizer passes over parameters without a gradient.
            self._hidden = [(each, each.grad) for each in parameters_of([optimizer])]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def leave(self) -> None:
        while self._replaced:
            group, key, value = self._replaced.pop()
            group[key] = value
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient

    def _share(self, gradients: dict[str, torch.Tensor], parts: dict[str, torch.Tensor]) -> None:
        """Gives the results in `parts` to the other ranks that hold the same `gradients`."""
        site, parameters = self._site, self._trained.parameters
        for holders, names in itertools.groupby(gradients, lambda n: site._holders(parameters[n])):
            if holders is not None:
                flats = {n: _model.in_bucket_order(_shards.local(gradients[n])) for n in names}
                buckets = [_slices.Bucket([len(flat)], flat, parts[n]) for n, flat in flats.items()]
                _slices.share(buckets, Group(holders, self._trained.device), skipped=self.spoilt)

    def _settings(self) -> Iterator[tuple[_Group, str]]:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                yield from ((group, key) for key in _SETTINGS if _numbers(group.get(key)))

    def _agree(self, settings: list[tuple[_Group, str]], firsts: Iterator[float]) -> None:
        self._agreed = []
        for group, key in settings:
            mine = _numbers(value := group[key])
            if (first := [next(firsts) for _ in mine]) == mine:
                continue
            several = isinstance(value, tuple | list)
            alike = [
                torch.full_like(old, new) if torch.is_tensor(old) else new
                for old, new in zip(value if several else [value], first, strict=True)
            ]
            self._agreed.append((group, key, tuple(alike) if several else alike[0]))


def _numbers(setting: Any) -> list[float]:
    """The numbers in an optimizer's setting, or none if it is not numeric."""
    values = setting if isinstance(setting, tuple | list) else [setting]
    numeric = all(isinstance(each, int | float | torch.Tensor) for each in values)
    return [float(each) for each in values] if numeric else []


def loss_scale(optimizer: Optimizer) -> float:
    """The factor that is still in the gradients. A fused optimizer removes it by itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)
