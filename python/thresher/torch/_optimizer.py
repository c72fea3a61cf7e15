"""What thresher reads from optimizers, and how it follows their steps."""

from __future__ import annotations

import contextlib
import functools
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from thresher.torch import _recipe

Call = tuple[tuple[Any, ...], dict[str, Any]]  # The arguments of `step`.
_LOWEST_DENSITY = 1e-6


class MomentumWarning(UserWarning):
    """The optimizer's momentum will harm training at this density."""


def as_list(given: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The optimizers themselves, without the wrappers that Accelerate and Lightning hand out."""
    if given is None:
        return []
    optimizers: list[Any] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"optimizer {'is' if each is given else 'holds'} a {type(each).__name__}; "
                "expected an Optimizer, or a list of them"
            )
        inner = getattr(each, "optimizer", each)
        optimizers += [inner] if isinstance(inner, Optimizer) else within(inner) or [inner]
    return optimizers


def within(wrapper: object) -> list[Optimizer]:
    """The optimizers that it holds, at any depth."""
    found: dict[object, None] = {wrapper: None}

    def visit(holder: object) -> Iterator[Optimizer]:
        for value in getattr(holder, "__dict__", {}).values():
            several = value.values() if isinstance(value, Mapping) else value
            for each in several if isinstance(value, Mapping | list | tuple) else [value]:
                if isinstance(each, Optimizer) and each not in found:
                    found[each] = None
                    yield each
                    yield from visit(each)

    return list(visit(wrapper))


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """In the arguments that a hook of `step` is given."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Callable[[], Any]) -> Call:
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, kwargs | {"closure": closure}


def once_gradients_are_known(
    args: tuple[Any, ...], kwargs: dict[str, Any], action: Callable[[], None]
) -> Call:
    """For a hook that comes before a step: acts now, or else after each call of the closure."""
    if (closure := closure_of(args, kwargs)) is None:
        action()
        return args, kwargs

    def closure_and_action() -> Any:
        loss = closure()
        action()
        return loss

    return with_closure(args, kwargs, closure_and_action)


def before_every_step(method: Callable[..., Call | None], cleanup: contextlib.ExitStack) -> None:
    """Makes it a hook of all optimizers, which does not keep its object alive."""
    reference = weakref.WeakMethod(method)

    def hook(*arguments: Any) -> Any:
        return alive(*arguments) if (alive := reference()) is not None else None

    handle = register_optimizer_step_pre_hook(torch.compiler.disable(hook))
    cleanup.callback(weakref.finalize(method.__self__, handle.remove))  # type: ignore[attr-defined]


def after_calls_of_step(
    optimizer: Optimizer, action: Callable[[Optimizer, bool], None], cleanup: contextlib.ExitStack
) -> None:
    """Calls action(optimizer, failed) whenever `optimizer.step` returns or raises.

    PyTorch has no hook for a `step` that raises, so this wraps the method, as schedulers do.
    """
    original, own = optimizer.step, vars(optimizer)

    @functools.wraps(getattr(original, "__func__", original))
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException:
            action(self, True)
            raise
        action(self, False)
        return result

    def unwrap() -> None:
        if own.get("step") is wrapper:  # Otherwise a scheduler has wrapped it in turn.
            del own["step"]
            own.update(before)

    before = {"step": original} if "step" in own else {}
    own["step"] = wrapper = types.MethodType(step, optimizer)
    cleanup.callback(unwrap)


def innermost(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Those that do the work, and so have the momentum."""
    nested = (inner for each in optimizers for inner in (each, *within(each)))
    return [each for each in dict.fromkeys(nested) if not within(each)]


def check_momentum(optimizers: Sequence[Optimizer], density: float, wish: bool | None) -> None:
    """For those that are not adapted. Only a user who has set `adapt_optimizer` may go on."""
    for optimizer in optimizers:
        if _recipe.needs_momentum(optimizer):
            harm = (
                f"{type(optimizer).__name__} cannot do without momentum, and so trains badly on "
                f"the late gradients of density {density:g}; send updates with attach()"
            )
        elif _recipe.has_modes(optimizer) or not (harm := _harm_of_momentum(optimizer, density)):
            continue
        if wish is None:
            raise ValueError(f"{harm}, or pass adapt_optimizer=False to go on all the same")
        warnings.warn(harm, MomentumWarning, stacklevel=3)


def _harm_of_momentum(optimizer: Optimizer, density: float) -> str:
    for group in optimizer.param_groups:
        # Without Nesterov's form, the only remedy is the one for the lowest densities.
        change = _recipe.change_for(group, density if "nesterov" in group else _LOWEST_DENSITY)
        momentum = _recipe.momentum_of(group)
        # A value waits about 1/density steps to be sent; momentum remembers 1/(1 - momentum).
        if change is not None and density < 1 - momentum:
            return (
                f"at density {density:g}, what thresher holds back already acts as momentum, and "
                f"{type(optimizer).__name__}'s {'beta1' if 'betas' in group else 'momentum'}="
                f"{momentum:g} on top of it harms training; set {change}"
            )
    return ""
