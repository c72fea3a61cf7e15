"""Lets the ranks of a model's process group agree, or fail together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import thresher

T = TypeVar("T")


class Group:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._group = ddp.process_group
        self._device = ddp.device
        self.rank: int = dist.get_rank(self._group)
        self.size: int = dist.get_world_size(self._group)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it raises on one rank, this raises on all."""
        try:
            result = work()
        except Exception as error:
            self._exchange((f"{error}", None))
            raise
        outcomes = self._exchange((None, result))
        for rank, (failure, _) in enumerate(outcomes):
            if failure is not None:
                raise thresher.Error(f"rank {rank} could not register: {failure}")
        return [value for _, value in outcomes]

    def _exchange(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.size
        on_cuda = self._device.type == "cuda"
        # NCCL moves objects through the current device.
        with torch.cuda.device(self._device) if on_cuda else contextlib.nullcontext():
            dist.all_gather_object(values, value, group=self._group)
        return values
