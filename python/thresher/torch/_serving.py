"""Finds the optimizers that use the hook's results, and keeps them right for those."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import thresher
from thresher.torch import _optimizer, _recipe
from thresher.torch._optimizer import Call
from thresher.torch._rescaling import RescaleWatch
from thresher.torch._resume import ResumeWatch, SaveWatch
from thresher.torch._tensors import parameters_of

# They have stepped on a hook's results in this process, so their state is no sign of a resume.
_served: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Optimizers:
    """One that `register` was not given is found at its first step."""

    def __init__(
        self,
        given: Sequence[Optimizer],
        parameters: Mapping[str, nn.Parameter],
        client: thresher.Client,
        *,
        adapt: bool | None,
        scaler: torch.amp.GradScaler | None,
        rank: int,
        world_size: int,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._parameters = set(parameters.values())
        self._client = client
        self._adapt = adapt
        self._scaler = scaler
        self._announces = rank == 0
        self._holds_back = client.density < 1
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._loss_scale = 1.0
        self._exchanged = False
        self._cleanup = cleanup.enter_context(contextlib.ExitStack())
        self.resumes, self.saves = ResumeWatch(), SaveWatch()
        self._cleanup.callback(self.resumes.stop)
        self._cleanup.callback(self.saves.stop)
        self.results = RescaleWatch(parameters, world_size)
        _recipe.Adapter.close_those_for(self._parameters)
        for each in given:
            self.resumes.add(each)
        self._serve(given, adapt)
        _optimizer.before_every_step(self._before_step, self._cleanup)

    def begin_exchange(self) -> None:
        self._refuse_lone_resume()
        if self._known:
            self.resumes.stop()
        self.saves.before_step()
        self.results.begin_exchange()
        self._exchanged = True
        if self._scaler is not None:
            self._loss_scale = self._scaler.get_scale()
            self._client.set_loss_scale(self._loss_scale)

    def close(self) -> None:
        """Gives them back as they were."""
        self._cleanup.close()

    def _serve(self, optimizers: Sequence[Optimizer], wish: bool | None) -> None:
        inner = _optimizer.innermost(optimizers)
        if self._holds_back:
            density, adapted = self._client.density, _recipe.adaptable(inner, wish)
            others = [each for each in inner if each not in adapted]
            _optimizer.check_momentum(others, density, self._adapt)
            for each in adapted:
                adapter = _recipe.Adapter(each, self._parameters, density, announce=self._announces)
                self._cleanup.callback(adapter.close)
        self._known.update([*optimizers, *inner])
        for each in optimizers:
            self.saves.add(each)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        if optimizer not in self._known:
            if self._parameters.isdisjoint(parameters_of([optimizer])):
                return None
            # With a closure, the exchange is still to come.
            if not self._exchanged and _optimizer.closure_of(args, kwargs) is None:
                return None
            self._discover(optimizer)
        return _optimizer.once_gradients_are_known(args, kwargs, self._checker(optimizer))

    def _discover(self, optimizer: Optimizer) -> None:
        if self._holds_back and optimizer not in _served:
            self.resumes.add(optimizer)
            self._refuse_lone_resume()
        self.resumes.stop()
        # It may be one of several, so a Muon is left alone as it would be in a list.
        self._serve([optimizer], self._adapt and not _recipe.needs_momentum(optimizer))

    def _checker(self, optimizer: Optimizer) -> Callable[[], None]:
        def check() -> None:
            if not self._exchanged or not self._holds_back:
                return
            _served.add(optimizer)
            self.saves.note_optimizer_step()
            if self._scaler is None and (scaler := self.results.find_scaler(optimizer)):
                self._adopt(scaler)
            self.results.check(self._loss_scale)

        return check

    def _adopt(self, scaler: torch.amp.GradScaler) -> None:
        """The last exchange has taken scaled gradients for true ones, so this corrects its rest."""
        self._scaler, self._loss_scale = scaler, scaler.get_scale()
        state = self._client.state_dict()
        for residual in state["residuals"].values():
            residual /= self._loss_scale
        self._client.load_state_dict(state | {"threshold": state["threshold"] / self._loss_scale})

    def _refuse_lone_resume(self) -> None:
        if self.resumes.resumed():
            raise thresher.Error(
                "the optimizer has been resumed but the hook has not, so the gradients that it "
                "held back would be lost; call hook.load_state_dict() with this rank's saved "
                "state, or hook.start_fresh() if there is none, as after dense training",
                cause="misuse",
            )
