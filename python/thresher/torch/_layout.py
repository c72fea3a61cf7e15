"""Which ranks make up a worker, and which part of each tensor is a rank's own."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad


def slice_size(size: int, num_slices: int) -> int:
    """Every tensor is cut alike, so that all slices see gradients of the same scale."""
    return -(-size // num_slices)


@dataclass(frozen=True)
class RankLayout:
    worker: int
    num_workers: int
    members: tuple[int, ...]  # The ranks of this worker, by slice.
    slice: int

    @staticmethod
    def choose(nodes: Sequence[str], rank: int, by_node: bool | None) -> RankLayout:
        """`nodes` names each rank's node."""
        teams: dict[str, list[int]] = {}
        for other, node in enumerate(nodes):
            teams.setdefault(node, []).append(other)
        sizes = [len(team) for team in teams.values()]
        if by_node is not False and len(set(sizes)) > 1:
            reason = f"nodes can be workers only if they have equally many ranks, not {sizes}"
            if by_node:
                raise ValueError(f"by_node is True, but {reason}")
            warnings.warn(
                f"{reason}; each rank sends for itself, as with by_node=False", stacklevel=3
            )
            by_node = False
        if by_node is False or (by_node is None and len(teams) == 1):
            return RankLayout(rank, len(nodes), (rank,), 0)
        own = teams[nodes[rank]]
        return RankLayout(list(teams).index(nodes[rank]), len(teams), tuple(own), own.index(rank))

    @property
    def num_slices(self) -> int:
        return len(self.members)

    def rows(self, flat: torch.Tensor) -> torch.Tensor:
        """A row for each slice. It is a view, unless zeros have to fill the last rows."""
        part = slice_size(len(flat), self.num_slices)
        missing = part * self.num_slices - len(flat)
        return (pad(flat, (0, missing)) if missing else flat).view(self.num_slices, part)

    def part_of(self, flat: torch.Tensor) -> torch.Tensor:
        """This rank's slice, padded to the length of the others."""
        return self.rows(flat)[self.slice]
