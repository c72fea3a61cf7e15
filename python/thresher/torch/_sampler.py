"""Deals the rows of a data set to the workers of a job."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from thresher.torch._replica import Replica


class BatchSampler(Sampler[list[int]]):
    """Gives each worker batches that no other gets, as fast as it takes them.

    All workers go through one sequence of rows, which is the data set in a new order for each
    epoch. Iterating gives this worker's batches of the job's present epoch, so how many there are
    depends on its speed. Every batch is full, and one can reach into the next epoch.

    The place in the sequence is part of the replica's state. In a fixed job in lockstep, samplers
    that are made before the first step wait for each other, and then take turns. So the run can be
    repeated bit for bit.

    Args:
        replica: What `attach` has returned. Unless its `samples` is set, this sets it to the rows
            of one step.
        num_rows: The length of the data set, which is the same on all workers.
        batch_size: For each rank of this site. Workers may differ in it. Under tensor parallelism,
            the ranks that work on one batch get the same rows.
        seed: The same on all workers.
        shuffle: With False, every epoch has the data set's own order.
        accumulation: How many batches go into a step. Workers may differ in it.
    """

    def __init__(
        self,
        replica: Replica,
        num_rows: int,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        accumulation: int = 1,
    ) -> None:
        if not isinstance(replica, Replica):
            raise TypeError(f"replica is a {type(replica).__name__}; expected what attach() gave")
        sizes = {"num_rows": num_rows, "batch_size": batch_size, "accumulation": accumulation}
        for name, value in sizes.items():
            if operator.index(value) < 1:
                raise ValueError(f"{name} is {value}; expected 1 or more")
        self.num_rows, self.batch_size = num_rows, batch_size
        self._replica = replica
        self._seed = operator.index(seed) if shuffle else None
        self._count = batch_size * replica._site.readers  # In a batch of the whole site.
        self._epoch = 0
        self._held: list[int] | None = None  # The places of a batch that begins the next epoch.
        self._num_loads: int | None = None  # Of the replica's state, when this last looked.
        in_step = replica.pace == "lockstep" and not replica._is_elastic
        self._turns = (
            _Turns(replica, self._count, accumulation)
            if in_step and not replica._has_trained
            else None
        )
        if replica.samples is None:
            replica.samples = self._count * accumulation

    @property
    def epoch(self) -> int:
        """Of the last batch that it has given, counted from 0 across checkpoints."""
        return self._epoch

    def __iter__(self) -> Iterator[list[int]]:
        first = True
        while True:
            self._notice_loads()
            places = self._held = self._held or self._next_places()
            # Workers that take turns must agree on where an epoch ends.
            begin = self._turns.begin_of_step(places[0]) if self._turns else places[0]
            if begin // self.num_rows != self._epoch and not first:
                return
            self._epoch, self._held, first = begin // self.num_rows, None, False
            own = places[self._replica._site.reader * self.batch_size :][: self.batch_size]
            yield [self._row_at(place) for place in own]

    def _notice_loads(self) -> None:
        replica = self._replica
        if self._num_loads != replica._num_loads:
            self._num_loads, self._held = replica._num_loads, None
            if self._turns:
                self._turns.go_to(replica.step)

    def _next_places(self) -> list[int]:
        """In the job's sequence."""
        if self._turns:
            return self._turns.next_places()
        places: list[int] = []
        # Rows in hand are read late, or never if the worker dies, so they stay a small share.
        most_ahead = max(2 * self._count, self.num_rows // (4 * self._replica.workers))
        while missing := self._count - len(places):
            places += self._replica._core._draw_rows(missing, min(most_ahead, 2**32))
        return places

    def _row_at(self, place: int) -> int:
        epoch, place = divmod(place, self.num_rows)
        return place if self._seed is None else int(_order(self.num_rows, self._seed, epoch)[place])


class _Turns:
    """Each step of the job takes the next stretch of the sequence, and each worker a part of it."""

    def __init__(self, replica: Replica, count: int, accumulation: int) -> None:
        self._count, self._accumulation = count, accumulation
        # The mean is weighted by the workers' samples, which the second row divides out again.
        table = np.zeros((2, replica.workers), np.float32)
        table[:, replica.member] = count * accumulation, 1
        replica._core._average(table.reshape(-1))
        parts = np.rint(table[0] / table[1]).astype(int).tolist()
        self._offset: int = sum(parts[: replica.member])
        self._stretch: int = sum(parts)
        self._num_batches = 0

    def go_to(self, step: int) -> None:
        self._num_batches = step * self._accumulation

    def next_places(self) -> list[int]:
        step, within = divmod(self._num_batches, self._accumulation)
        self._num_batches += 1
        first = step * self._stretch + self._offset + within * self._count
        return list(range(first, first + self._count))

    def begin_of_step(self, place: int) -> int:
        return place - place % self._stretch


@functools.lru_cache(maxsize=2)
def _order(num_rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(num_rows)
