"""Keeps the schedules in a replica's `state` at its step, which can jump at its own pace."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

# Long enough for a loss scale to settle. Until it has, a loop may leave its scheduler alone.
_STEPS_WATCHED = 64
_CLOCK = "last_epoch"  # Where PyTorch's schedulers count their calls.


class Schedules:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = list(objects.values())
        self._watches: list[_Watch] = []
        self._step: int | None = None

    def follow(self, step: int, skipped: int) -> None:
        """Call it within each step, before the program advances its schedules."""
        if step - skipped - 1 != self._step:  # A checkpoint or the job's state has set the objects.
            self._watches = [_Watch(each) for each in self._objects]
        self._step = step
        for watch in self._watches:
            watch.follow(skipped)


class _Watch:
    """An object is a schedule if its state has a number that counts the steps.

    So a scheduler that is stepped once in an epoch is left alone. It takes three steps to find
    such a number, and any that are skipped meanwhile are made up for afterwards.
    """

    def __init__(self, watched: Any) -> None:
        self._watched = watched
        self._seen: list[dict[Any, int]] = []
        self._counters: list[Any] = []  # The keys of those numbers.
        self._owed = 0

    def follow(self, skipped: int) -> None:
        self._owed += skipped
        if not self._counters and len(self._seen) < _STEPS_WATCHED:
            self._look()
        if self._counters and self._owed > 0:
            self._advance(self._owed)
            self._owed = 0

    def _look(self) -> None:
        self._seen.append(now := _possible_counters(self._watched.state_dict()))
        for key, value in now.items():
            if [each.get(key) for each in self._seen[-3:]] == [value - 2, value - 1, value]:
                self._counters.append(key)

    def _advance(self, steps: int) -> None:
        """Only a scheduler's `step()` is called. Another object's might move the weights."""
        if _CLOCK not in self._counters or not _steps_without_arguments(self._watched):
            state = self._watched.state_dict()
            moved = {key: state[key] + steps for key in self._counters if key in state}
            self._watched.load_state_dict({**state, **moved})
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                self._watched.step()


def _possible_counters(state: object) -> dict[Any, int]:
    """The numbers in a state dict that may count steps."""
    if not isinstance(state, Mapping):
        return {}
    if state.get("_schedulers") and _CLOCK not in state:  # A ChainedScheduler has no clock itself.
        return _possible_counters(state["_schedulers"][0])
    numbers = {key: value for key, value in state.items() if type(value) is int}
    # A GradScaler counts this worker's own steps since its scale last changed.
    numbers.pop("_growth_tracker", None)
    return {_CLOCK: numbers[_CLOCK]} if _CLOCK in numbers else numbers


def _steps_without_arguments(scheduler: Any) -> bool:
    try:
        inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        return False
    return True
