"""Keeps the schedules in a replica's `state` at its step, which can jump at its own pace."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

# Long enough for a loss scale to settle. Until it has, a loop may leave its scheduler alone.
_STEPS_WATCHED = 64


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

    So a scheduler that is stepped once in an epoch is left alone. Steps that are skipped before
    this has shown are made up for then.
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
        state = self._watched.state_dict()
        items = state.items() if isinstance(state, Mapping) else ()
        self._seen.append(now := {key: value for key, value in items if type(value) is int})
        for key, value in now.items():
            if [each.get(key) for each in self._seen[-3:]] == [value - 2, value - 1, value]:
                self._counters.append(key)

    def _advance(self, steps: int) -> None:
        """By its `step()`, or else by its counters, as for one whose `step` needs a loss."""
        try:
            inspect.signature(self._watched.step).bind()
        except (AttributeError, TypeError):
            state = self._watched.state_dict()
            moved = {key: state[key] + steps for key in self._counters}
            self._watched.load_state_dict({**state, **moved})
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps):
                self._watched.step()
