"""Lets the ranks of a process group agree, or fail together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import thresher

T = TypeVar("T")


class Group:
    def __init__(self, process_group: dist.ProcessGroup, device: torch.device) -> None:
        self.process_group = process_group
        self.device = device
        self.rank: int = dist.get_rank(process_group)
        self.size: int = dist.get_world_size(process_group)

    def subgroup(self, ranks: Sequence[int]) -> Group:
        """Call it on each of `ranks`, and only there. It has this group's back end and timeout."""
        members = [dist.get_global_rank(self.process_group, rank) for rank in ranks]
        backend = dist.get_backend(self.process_group)
        # PyTorch has no public way to read a timeout, and not every back end has options.
        options = getattr(self.process_group._get_backend(self.device), "options", None)
        timeout = getattr(options, "_timeout", None)
        made = dist.new_group(members, timeout, backend, use_local_synchronization=True)
        assert isinstance(made, dist.ProcessGroup)  # This rank is a member.
        return Group(made, self.device)

    def gather(self, work: Callable[[], T], failure: str = "could not register") -> list[T]:
        """Every rank's result of `work`. If it raises on one rank, this raises on all."""
        try:
            result = work()
        except Exception as error:
            self._exchange((f"{error}", None))
            raise
        outcomes = self._exchange((None, result))
        for rank, (cause, _) in enumerate(outcomes):
            if cause is not None:
                culprit = dist.get_global_rank(self.process_group, rank)
                raise thresher.Error(f"rank {culprit} {failure}: {cause}")
        return [value for _, value in outcomes]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, on the CPU. May overwrite `values`."""
        values = values.to(self.device)
        dist.all_reduce(values, group=self.process_group)
        return values.cpu()

    def _exchange(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.size
        on_cuda = self.device.type == "cuda"
        # NCCL moves objects through the current device.
        with torch.cuda.device(self.device) if on_cuda else contextlib.nullcontext():
            dist.all_gather_object(values, value, group=self.process_group)
        return values
