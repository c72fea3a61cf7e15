"""Applies the recipe of <thresher/recipe.h> to PyTorch's optimizers."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import SGD, Optimizer

from thresher import _core

Group = dict[str, Any]
_Replacement = tuple[Group, str, object, object]  # A key's own value, and the recipe's.

_log = logging.getLogger("thresher")


@dataclass(frozen=True)
class Change:
    """What the recipe does to a group."""

    settings: Group
    rate_factor: float

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={_plain(value)}" for key, value in self.settings.items())
        if self.rate_factor == 1:
            return settings
        return f"{settings} and {self.rate_factor:.3g} times the learning rate"


def _plain(value: object) -> object:
    """Betas may be tensors."""
    return tuple(round(float(each), 6) for each in value) if isinstance(value, tuple) else value


def momentum_of(group: Group) -> float:
    return float(group["betas"][0] if "betas" in group else group.get("momentum") or 0)


def change_for(group: Group, density: float) -> Change | None:
    """None for a group that needs no change, as one that has had it does not."""
    dense, options = _core.OptimizerSettings(), _core.Options()
    dense.learning_rate, dense.momentum, options.density = 1, momentum_of(group), density
    if dense.momentum >= 1:
        return None
    if "betas" in group:
        adam = _core.adapt_adam(dense, options)
        if adam.momentum == dense.momentum:
            return None
        first, *others = group["betas"]
        beta = torch.full_like(first, adam.momentum) if torch.is_tensor(first) else adam.momentum
        return Change({"betas": (beta, *others)}, adam.learning_rate)
    sgd = _core.adapt_sgd(dense, options)
    settings: Group = {} if sgd.momentum == dense.momentum else {"momentum": sgd.momentum}
    factor = sgd.learning_rate
    if sgd.nesterov:
        if not group.get("nesterov", True):
            settings["nesterov"] = True
        if dampening := float(group.get("dampening", 0)):  # Nesterov's form has none.
            settings["dampening"] = 0
            factor *= 1 - dampening
    return Change(settings, factor) if settings else None


def needs_momentum(optimizer: Optimizer) -> bool:
    """By name, since most packages of Muon and Lion are not PyTorch's."""
    names = [base.__name__ for base in type(optimizer).__mro__]
    return any("Muon" in name or "Lion" in name for name in names)


def adaptable(optimizers: Sequence[Optimizer], wish: bool | None) -> list[Optimizer]:
    """Those that the recipe is applied to, given `adapt_optimizer`.

    If that is True, raises unless it can do all that could be done.
    """
    if wish is None:
        return [each for each in optimizers if _is_known(each) and not needs_momentum(each)]
    if not wish:
        return []
    chosen = [each for each in optimizers if not needs_momentum(each)]
    for optimizer in chosen or optimizers:
        if not chosen or not _is_known(optimizer):
            advice = "lower its momentum and raise its rate yourself"
            raise TypeError(
                f"adapt_optimizer knows SGD and the kinds of Adam, and the optimizer is a "
                f"{type(optimizer).__name__}; {advice if chosen else 'no recipe suits that'}"
            )
        if (momentum := max(map(momentum_of, optimizer.param_groups))) >= 1:
            raise ValueError(f"the optimizer's momentum is {momentum:g}; expected less than 1")
    return chosen


def _is_known(optimizer: Optimizer) -> bool:
    """An Adam of another package counts, unless it averages its weights in place of momentum."""
    is_adam = any("Adam" in base.__name__ for base in type(optimizer).__mro__)
    has_betas = all("betas" in group for group in optimizer.param_groups)
    return isinstance(optimizer, SGD) or (is_adam and has_betas and not has_modes(optimizer))


def has_modes(optimizer: object) -> bool:
    """Whether it puts other weights into the model for scoring, as schedule-free ones do."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class Adapter:
    """Puts the recipe in force for the length of each `optimizer.step()`, until it is closed.

    Between steps the groups hold the user's own settings. So schedulers and checkpoints never see
    the adapted ones, and nothing can be scaled twice.
    """

    # What is in force in each optimizer. Hooks that share one share this, and the last one wins.
    _in_force: ClassVar[WeakKeyDictionary[Optimizer, list[_Replacement]]] = WeakKeyDictionary()
    _open: ClassVar[WeakSet[Adapter]] = WeakSet()

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: Iterable[torch.Tensor],
        density: float,
        *,
        announce: bool,
    ) -> None:
        """`parameters` are those whose gradients are averaged at `density`."""
        self._parameters = set(parameters)
        self._density = density
        self._replaced = self._in_force.setdefault(optimizer, [])
        self._announce = announce
        self._announced: set[int] = set()
        # Traced into a compiled step, these would neither run in order nor in every step.
        apply, restore = map(torch.compiler.disable, (self._apply, self._restore))
        self._handles = [
            optimizer.register_step_pre_hook(apply),
            optimizer.register_step_post_hook(restore),
            # A step that raises skips its post-hook.
            optimizer.register_state_dict_pre_hook(restore),
        ]
        self._open.add(self)

    @classmethod
    def close_those_for(cls, parameters: Iterable[torch.Tensor]) -> None:
        """A module that is wrapped again loses its recipe, even if nobody has closed its hook."""
        wrapped = set(parameters)
        for adapter in list(cls._open):
            # Layers may have been frozen or thawed. Two models that only share some keep theirs.
            if wrapped <= adapter._parameters or wrapped >= adapter._parameters:
                adapter.close()

    def close(self) -> None:
        self._open.discard(self)
        for handle in self._handles:
            handle.remove()
        self._restore()

    def _apply(self, optimizer: Optimizer, *_: object) -> None:
        self._restore()
        news: dict[str, None] = {}
        for number, group in enumerate(optimizer.param_groups):
            if (change := change_for(group, self._density)) is None:
                continue
            if number not in self._announced:
                self._announced.add(number)
                news[f"{change}; it was given a momentum of {momentum_of(group):g}"] = None
            for key, value in {**change.settings, "lr": group["lr"] * change.rate_factor}.items():
                self._replace(group, key, value)
        for each in news if self._announce else ():
            _log.warning("thresher: %s steps with %s", type(optimizer).__name__, each)

    def _replace(self, group: Group, key: str, value: object) -> None:
        self._replaced.append((group, key, group[key], value))
        group[key] = value

    def _restore(self, *_: object) -> None:
        while self._replaced:
            group, key, original, value = self._replaced.pop()
            if group[key] is value:  # Otherwise the user has set it since.
                group[key] = original
