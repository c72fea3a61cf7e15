"""Gives a trainer's losses to `Replica.log`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

import torch

from thresher.torch import _shards

# A replica takes 16 names, and the rest are left to the program.
_MOST_SCORES = 7

log = logging.getLogger("thresher")


class Losses:
    """A GPU's losses are added up there and copied in the background, so no step waits for it."""

    def __init__(self, report: Callable[..., None]) -> None:
        self._report = report
        self._sum: torch.Tensor | float = 0.0
        self._count = 0
        self._copy: tuple[torch.Tensor, torch.cuda.Event | None] | None = None
        self._scores: set[str] = set()
        self._refused: set[str] = set()

    def add(self, loss: torch.Tensor) -> None:
        """A step's loss is the sum of the parts that were added in it."""
        self._sum = self._sum + _shards.local(loss.detach()).float().mean()

    def end_step(self) -> None:
        self._count += 1
        self._collect(waits=False)
        self._send()
        self._collect(waits=False)

    def flush(self) -> None:
        """Reports what is left. It waits for the device."""
        self._collect(waits=True)
        self._send()
        self._collect(waits=True)

    def add_scores(self, scores: Mapping[str, float]) -> None:
        """The losses of an evaluation."""
        for name, value in scores.items():
            if name in self._scores or len(self._scores) < _MOST_SCORES:
                self._scores.add(name)
                self._tell(name, value)

    def _send(self) -> None:
        if self._copy is None and self._count > 0 and isinstance(self._sum, torch.Tensor):
            self._copy = _to_host(self._sum / self._count)
            self._sum, self._count = 0.0, 0

    def _collect(self, *, waits: bool) -> None:
        if self._copy is None:
            return
        mean, arrival = self._copy
        if arrival is not None and waits:
            arrival.synchronize()
        if arrival is None or arrival.query():
            self._copy = None
            self._tell("loss", mean.item())

    def _tell(self, name: str, value: float) -> None:
        """A name that the replica cannot take must not end the training."""
        if name in self._refused:
            return
        try:
            self._report(**{name: value})
        except ValueError as error:
            self._refused.add(name)
            log.warning("thresher: %r is not logged: %s", name, error)


def _to_host(value: torch.Tensor) -> tuple[torch.Tensor, torch.cuda.Event | None]:
    """The copy may be read once the event, if there is one, has happened."""
    if not value.is_cuda:
        return value, None
    copy = value.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(value.device).record_event()
