"""Finds the steps of training in the calls of a model's optimizers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

import thresher
from thresher.torch import _optimizer, _shards
from thresher.torch._gradients import Averager, Gradients, loss_scale
from thresher.torch._optimizer import Call
from thresher.torch._passes import is_capturing
from thresher.torch._site import Site
from thresher.torch._skips import SkipWatch
from thresher.torch._tensors import Trained, parameters_of


class OptimizerCheck(Protocol):
    """Is called around an optimizer's work. With a closure, that begins after the closure."""

    def before_optimizer(self, optimizer: Optimizer) -> None: ...
    def after_optimizer(self, optimizer: Optimizer) -> None: ...


class StepWatch:
    """A step ends once every optimizer has stepped, or when one of them steps a second time.

    An optimizer that a GradScaler skips counts as having stepped, so that all workers reach each
    exchange in the same iteration of their loops. A wrapper has stepped if the optimizers inside it
    have, since some loops never call the wrapper's own `step`.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        site: Site,
        trained: Trained,
        gradients: Gradients | None,
        checks: Sequence[OptimizerCheck],
        begin: Callable[[], None],
        end: Callable[[], None],
    ) -> None:
        self._inner = {
            each: [
                inner
                for inner in _optimizer.within(each)
                if any(parameter in trained for parameter in parameters_of([inner]))
            ]
            for each in optimizers
        }
        self._hooked = list(dict.fromkeys(itertools.chain(optimizers, *self._inner.values())))
        self._site = site
        self._trained = trained
        self._gradients = gradients
        self._checks = checks
        self._begin, self._end = begin, end
        self._stepped: set[Optimizer] = set()
        self._inside: Optimizer | None = None
        self._depth = 0  # How many calls of `step` are running within that optimizer's own.
        self._marks: dict[Optimizer, list[object]] = {}

    @contextlib.contextmanager
    def hooking(self, cleanup: contextlib.ExitStack) -> Iterator[None]:
        """Hooks that are registered within this context run between the watch's own two."""
        # If torch.compile traced these hooks, they would neither run in order nor in every step.
        before, after, unwind = map(
            torch.compiler.disable, (self._before, self._after, self._unwind)
        )
        for optimizer in self._hooked:
            cleanup.callback(optimizer.register_step_pre_hook(before).remove)
            _optimizer.after_calls_of_step(optimizer, unwind, cleanup)
        _optimizer.before_every_step(self._refuse_stranger, cleanup)
        SkipWatch(self._hooked, self._count_skipped, unwind, cleanup)
        yield
        for optimizer in self._hooked:
            cleanup.callback(optimizer.register_step_post_hook(after).remove)

    def end_step(self) -> None:
        """Ends the step that is open, if any is."""
        if self._stepped:
            self._stepped.clear()
            self._end()

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        # The hooks run again when a subclass calls its parent's step, or a wrapper the inner one.
        if self._inside is not None:
            self._depth += 1
            return args, kwargs
        if is_capturing():
            raise thresher.Error(
                f"{type(optimizer).__name__}.step() is being captured in a CUDA graph, whose "
                "replays thresher cannot see; capture only the forward and backward passes",
                cause="misuse",
            )
        if self._only_makes_state(optimizer, args, kwargs):
            return args, kwargs
        if self._gradients is not None:
            args, kwargs = _with_closure_run(args, kwargs)
        self._join_step(optimizer)
        if self._gradients is not None:
            self._gradients.enter(optimizer)
        if isinstance(self._gradients, Averager) and hasattr(optimizer, "found_inf"):
            # By this flag a scaler tells a fused optimizer to skip. Only the mean may decide that.
            optimizer.found_inf = torch.zeros_like(optimizer.found_inf)
        self._inside = optimizer
        start_checks = functools.partial(self._start_checks, optimizer)
        return _optimizer.once_gradients_are_known(args, kwargs, start_checks)

    def _count_skipped(self, optimizer: Optimizer) -> None:
        if self._inside is not None:  # A wrapper uses the scaler, and its own step counts.
            return
        if isinstance(self._gradients, Averager):
            # The others are waiting for this worker's gradients, and it must then do as they do.
            # If the gradients still hold Inf or NaN, the step moves no worker's weights.
            optimizer.step()
            return
        self._join_step(optimizer)
        self._note_stepped(optimizer)

    def _join_step(self, optimizer: Optimizer) -> None:
        """Makes the optimizer part of the open step, or begins a new one for it."""
        self._trained.refuse_others(optimizer)
        if optimizer in self._stepped or self._has_new_gradients(optimizer):
            self.end_step()
        if not self._stepped:
            self._begin()
            if self._gradients is not None:
                self._gradients.prepare(optimizer)
                others = set(self._hooked) - {optimizer, *self._inner.get(optimizer, ())}
                others -= {each for each, inner in self._inner.items() if optimizer in inner}
                self._marks = {each: _marks_of(each, optimizer) for each in others}

    def _start_checks(self, optimizer: Optimizer) -> None:
        for check in self._checks:
            check.before_optimizer(optimizer)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if self._depth > 0:
            self._depth -= 1
            return
        if self._inside is not optimizer:
            return
        self._leave()
        for check in self._checks:
            check.after_optimizer(optimizer)
        self._note_stepped(optimizer)

    def _unwind(self, optimizer: Optimizer, failed: bool) -> None:
        """Makes up for the hooks that an error has skipped, also one that `step` has caught."""
        if self._inside is not optimizer:
            self._depth = max(0, self._depth - failed)
        elif failed:
            self._leave()
        else:
            self._depth = 0
            self._after(optimizer)

    def _note_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        if all(map(self._has_stepped, self._inner)):
            self.end_step()

    def _has_stepped(self, optimizer: Optimizer) -> bool:
        if optimizer in self._stepped:
            return True
        inner = [each for each in self._inner[optimizer] if each in self._stepped]
        return bool(inner) and set(parameters_of(inner)) >= set(parameters_of([optimizer]))

    def _leave(self) -> None:
        self._inside, self._depth = None, 0
        if self._gradients is not None:
            self._gradients.leave()

    def _only_makes_state(self, optimizer: Optimizer, *call: Any) -> bool:
        """torch.distributed.checkpoint steps a new optimizer once, with no rate and no gradient."""
        if optimizer.state or any(group.get("lr", 1) != 0 for group in optimizer.param_groups):
            return False
        gradients = [each.grad for each in parameters_of([optimizer]) if each.grad is not None]
        if _optimizer.closure_of(*call) or not gradients or any(g.is_sparse for g in gradients):
            return False
        nonzero = any(_shards.local(each).any() for each in gradients)
        return not self._site.sum(torch.tensor([int(nonzero)])).item()

    def _refuse_stranger(self, optimizer: Optimizer, *_: object) -> None:
        known = {id(group) for each in self._hooked for group in each.param_groups}
        # A wrapper shares the groups of the optimizer inside it, or steps that within its own step.
        if known.issuperset(map(id, optimizer.param_groups)) or self._inside is not None:
            return
        for parameter in parameters_of([optimizer]):
            name = None if parameter.grad is None else self._trained.name_of(parameter)
            if name and not self._site.stays_here(parameter):
                raise thresher.Error(
                    f"parameter {name} is being trained, but not by an optimizer that thresher "
                    "knows; give attach() a list of all the model's optimizers, or finish() and "
                    "attach again with the new one",
                    cause="misuse",
                )

    def _has_new_gradients(self, optimizer: Optimizer) -> bool:
        """Whether its gradients belong to the next step. It has had no part in the open one."""
        if self._gradients is None or not self._stepped:
            return False
        if self._marks.get(optimizer) == _marks_of(optimizer, optimizer):
            return False
        if self._gradients.spoilt:
            return True
        raise thresher.Error(
            f"the gradients of {type(optimizer).__name__} have changed since another optimizer's "
            "step, at which thresher took them all; finish every backward pass, clipping and "
            "scaler.unscale_() before the first step(), and step every optimizer each time",
            cause="misuse",
        )


def _marks_of(optimizer: Optimizer, stepping: Optimizer) -> list[object]:
    """Values that change when a gradient or the loss scale does.

    They include the gradients' norms, since unscaling does not change a tensor's `_version`.
    """
    gradients = [each.grad for each in parameters_of([optimizer]) if each.grad is not None]
    norms = [
        torch.linalg.vector_norm(_shards.local(each), dtype=torch.float32) for each in gradients
    ]
    bits = torch.stack(norms).view(torch.int32).tolist() if norms else []
    return [loss_scale(stepping), *bits, *((id(each), each._version) for each in gradients)]


def _with_closure_run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Runs the closure, if there is one, and puts in its place one that returns the same."""
    if (closure := _optimizer.closure_of(args, kwargs)) is None:
        return args, kwargs
    with torch.enable_grad():
        loss = closure()
    return _optimizer.with_closure(args, kwargs, lambda: loss)
