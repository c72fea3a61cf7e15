"""What the hook's checkpoints and a replica's have in common.

docs/internals/files.md gives the formats.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thresher.torch._copies import LeftOutOfCopies


class Portable(LeftOutOfCopies):
    """`hook.portable` and `replica.portable`: the state that loads with any number of workers.

    Hand it to whatever saves objects with these two methods, such as torch.distributed.checkpoint
    or Accelerate's register_for_checkpointing.
    """

    def __init__(
        self, save: Callable[[], dict[str, Any]], load: Callable[[Mapping[str, Any]], None]
    ) -> None:
        self._save = save
        self._load = load

    def state_dict(self) -> dict[str, Any]:
        """A hook's mean residual, or a replica's shared weights. One saved copy is enough.

        Call it on every rank of the hook's job, or on every rank of one of the replica's sites.
        """
        return self._save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._load(state_dict)


def check_list(states: Sequence[Mapping[str, Any]], check_one: Callable[[Any], None]) -> None:
    """Checks the argument of `load_state_dicts`."""
    if not isinstance(states, Sequence):
        raise TypeError(f"the states are a {type(states).__name__}; expected a list of them")
    if not states:
        raise ValueError("there are no states; expected one from each rank that saved")
    for state in states:
        check_one(state)


def check_whole(name: str, saved: torch.Tensor, parameter: torch.Tensor) -> None:
    """Checks a saved tensor that covers a whole parameter, and not only a slice of it."""
    if saved.shape != parameter.shape or saved.dtype != torch.float32:
        raise ValueError(
            f"the state's {name!r} is {saved.dtype} of shape {tuple(saved.shape)}; "
            f"expected torch.float32 of shape {tuple(parameter.shape)}"
        )
