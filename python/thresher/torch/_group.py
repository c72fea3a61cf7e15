"""Lets the ranks of a process group agree, or fail together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout

import thresher

T = TypeVar("T")


class Group:
    def __init__(self, process_group: dist.ProcessGroup, device: torch.device) -> None:
        self.process_group = process_group
        self.device = device
        self.rank: int = dist.get_rank(process_group)
        self.size: int = dist.get_world_size(process_group)

    def subgroup(self, ranks: Sequence[int], name: str) -> Group:
        """Call it on each of `ranks`, and only there, with a name that no other group has had.

        The new group has this one's back end and timeout.

        This needs private calls, since `new_group` names a group by counting the groups that the
        process has made. Ranks with different counts would wait for each other under different
        names, and a call by only some ranks would make the counts differ for the user's next group.
        """
        members = [dist.get_global_rank(self.process_group, rank) for rank in ranks]
        backend = dist.Backend(dist.get_backend(self.process_group))
        # PyTorch has no public way to read a timeout, and not every back end has options.
        options = getattr(self.process_group._get_backend(self.device), "options", None)
        timeout = getattr(options, "_timeout", None) or default_pg_timeout
        with _without_splitting():
            made, _ = c10d._new_process_group_helper(
                len(members),
                list(ranks).index(self.rank),
                members,
                backend,
                c10d._get_default_store(),
                cast(Any, name),
                timeout=timeout,
            )
        assert isinstance(made, dist.ProcessGroup)  # This rank is a member.
        c10d._world.pg_group_ranks[made] = {member: rank for rank, member in enumerate(members)}
        return Group(made, self.device)

    def destroy(self) -> None:
        # It is gone already if the user has destroyed the default group.
        with contextlib.suppress(ValueError):
            dist.destroy_process_group(self.process_group)

    def gather(self, work: Callable[[], T], failure: str = "could not register") -> list[T]:
        """Every rank's result of `work`. If it raises on one rank, this raises on all."""
        try:
            result = work()
        except Exception as error:
            self._exchange((f"{error}", _fault_of(error)))
            raise
        outcomes = self._exchange((None, result))
        for rank, (message, fault) in enumerate(outcomes):
            if message is not None:
                culprit = dist.get_global_rank(self.process_group, rank)
                fault = fault or {"cause": "rank_failed", "rank": culprit}
                raise thresher.Error(f"rank {culprit} {failure}: {message}", **fault)
        return [value for _, value in outcomes]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, on the CPU. May overwrite `values`."""
        values = values.to(self.device)
        dist.all_reduce(values, group=self.process_group)
        return values.cpu()

    def swap(self, rows: torch.Tensor, peers: Sequence[int]) -> torch.Tensor:
        """Sends a row to each of `peers`, in rising order, and returns theirs on the CPU.

        Call it on every rank. Each of a rank's peers must have that rank as a peer.
        """
        counts = [0] * self.size
        for peer in peers:
            counts[peer] = 1
        received = torch.empty_like(rows, device=self.device)
        dist.all_to_all_single(received, rows.to(self.device), counts, counts, self.process_group)
        return received.cpu()

    def stack(self, values: torch.Tensor) -> torch.Tensor:
        """A row for each rank, with its `values`, on the CPU."""
        rows = values.new_empty(self.size, len(values), device=self.device)
        dist.all_gather(list(rows), values.to(self.device), group=self.process_group)
        return rows.cpu()

    def _exchange(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.size
        on_cuda = self.device.type == "cuda"
        # NCCL moves objects through the current device.
        with torch.cuda.device(self.device) if on_cuda else contextlib.nullcontext():
            dist.all_gather_object(values, value, group=self.process_group)
        return values


def _fault_of(error: Exception) -> dict[str, Any] | None:
    """The fields of an error that blames another rank or a shard, or else None."""
    if isinstance(error, thresher.Error) and (error.rank, error.shard) != (None, None):
        return {"cause": error.cause, "rank": error.rank, "shard": error.shard}
    return None


@contextlib.contextmanager
def _without_splitting() -> Iterator[None]:
    """Unbinds the default group from its device meanwhile.

    PyTorch makes new groups by splitting a bound one, in which all of its ranks must take part.
    """
    world = dist.group.WORLD
    assert world is not None
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device
