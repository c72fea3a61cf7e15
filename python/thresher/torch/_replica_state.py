"""A replica's state, exact or portable, with tensors. docs/internals/files.md gives the formats."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import thresher
from thresher import _core, _replica_state
from thresher.torch import _checkpoint, _shards
from thresher.torch._buffers import SharedBuffers
from thresher.torch._site import Site
from thresher.torch._tensors import Trained

# In version 1, a rank that holds no values has this tensor.
_FILLER = "(none)"


class States:
    """Converts between a rank's flat parts and tensors of the parameters' shapes."""

    def __init__(
        self, replica: thresher.Replica, trained: Trained, site: Site, buffers: SharedBuffers
    ) -> None:
        self._replica = replica
        self._trained = trained
        self._site = site
        self._buffers = buffers

    def exact(self) -> dict[str, Any]:
        state = _map(self._replica.state_dict(), lambda _, flat: torch.from_numpy(flat))
        return state | self._beside_arrays()

    def unread(self) -> dict[str, Any]:
        """`exact` without the copy. It is valid until the next step."""
        return self._replica._unread_state() | self._beside_arrays()

    def portable(self) -> dict[str, Any]:
        for name, parameter in self._trained.parameters.items():
            if self._site.is_one_of_many(parameter):
                raise ValueError(
                    f"each rank has a {name!r} of its own, which a portable state cannot hold; "
                    "save replica.state_dict() on every rank"
                )
        state = self._replica.state_dict(portable=True)
        # torch.distributed.checkpoint loads only a checkpoint that has all of this state's keys.
        # So it has only those of version 1, and `due`, which it has no use for, holds the rows.
        state["due"] = state.pop("rows_dealt", 0)
        for key in (*_replica_state.JOB_FIELDS, *_replica_state.SITE_FIELDS):
            state.pop(key, None)
        for key in ("method_state", "slice", "num_slices"):
            del state["exchange"][key]
        # A rank that holds no values has no arrays.
        for kind in max(self._site.gather(lambda: _kinds_in(state)), key=len):
            flats = state.get(kind, {})
            state[kind] = {name: self._empty(name) for name in self._trained.parameters}
            for name in list(flats):
                self._site.part(state[kind][name]).copy_(torch.from_numpy(flats.pop(name)))
            self._site.share(state[kind].values())
        return state

    def own_parts(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """From a state of either kind, what this rank's `thresher.Replica` loads."""
        _replica_state.check_layout(state)
        if "layout" in state:
            self._check_fit(state)
            return _map(state, lambda _, flat: torch.as_tensor(flat).cpu())
        if state["exchange"].get("world_size") != 0:
            raise ValueError("the state lacks layout; expected what state_dict() gave")
        place = {"site_rank": self._site.rank, "site_size": len(self._site.ranks)}
        rows = {"due": 0, "rows_dealt": state.get("rows_dealt", state["due"])}
        return _map(state, self._own_part) | place | rows

    def choose(self, states: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """From the exact states of all of a job's ranks, the state that this rank should load."""
        _checkpoint.check_list(states, _replica_state.check_layout)
        alike = [each for each in states if _rank_in_site(each) == self._site.rank]
        fitting = [each for each in alike if each.get("layout") == self._layout()]
        if fitting and all(each["exchange"]["world_size"] == 0 for each in states):  # Elastic.
            return max(fitting, key=lambda each: (int(each["step"]), int(each["exchange"]["step"])))
        own = (self._replica.member, self._replica.workers)
        rounds = {each["exchange"]["step"] for each in alike}
        for state in fitting if len(rounds) == 1 else ():
            if (state["exchange"]["rank"], state["exchange"]["world_size"]) == own:
                return state
        for state in states:
            self._check_fit(state)
        if not alike:
            raise ValueError(
                f"none of the states is of rank {self._site.rank} in a site; expected all"
            )
        if len(rounds) > 1:
            warnings.warn(
                f"the states were saved after {min(rounds)} to {max(rounds)} exchanges, so the run "
                "goes on from the furthest, and not bit for bit; save at the same replica.step",
                stacklevel=2,
            )
        return thresher.portable_state(alike)

    def _check_fit(self, state: Mapping[str, Any]) -> None:
        for saved, own in itertools.zip_longest(state.get("layout", ()), self._layout()):
            if saved != own:
                raise ValueError(
                    f"the state's layout has {saved!r} and this replica's has {own!r}; "
                    "only replica.portable's state can move between layouts"
                )
        shapes = self._trained.shapes()
        for name, shape in state.get("shapes", {}).items():
            if list(shape) != shapes.get(name, shape):
                raise ValueError(
                    f"the state's {name!r} has the shape {tuple(shape)}, and this model's has "
                    f"{tuple(shapes[name])}"
                )

    def _beside_arrays(self) -> dict[str, Any]:
        buffers = {"buffers": self._buffers.state_dict()} if self._buffers else {}
        return {"layout": self._layout(), "shapes": self._trained.shapes(), **buffers}

    def _layout(self) -> list[str]:
        return [self._site.description, *self._trained.describe(of_shards=True)]

    def _empty(self, name: str) -> torch.Tensor:
        parameter = self._trained.parameters[name].detach()
        if _shards.mesh_of(parameter) is not None:
            return torch.empty_like(parameter, dtype=torch.float32)
        return torch.empty_like(parameter, dtype=torch.float32, device="cpu")

    def _own_part(self, name: str, saved: torch.Tensor) -> torch.Tensor:
        if (parameter := self._trained.parameters.get(name)) is None:
            raise ValueError(f"the state has {name!r}, which this replica does not train")
        _checkpoint.check_whole(name, saved, parameter)
        mesh = _shards.mesh_of(parameter)
        if mesh is not None and _shards.mesh_of(saved) is None:
            from torch.distributed.tensor import distribute_tensor  # It takes long to import.

            placements = parameter.placements  # type: ignore[attr-defined]
            saved = distribute_tensor(saved, mesh, placements, src_data_rank=None)
        whole = self._empty(name)
        if _shards.local(saved).shape != _shards.local(whole).shape:
            raise ValueError(
                f"the state's {name!r} is sharded otherwise than the model's; save and load it "
                "with torch.distributed.checkpoint"
            )
        _shards.local(whole).copy_(_shards.local(saved))
        return self._site.part(whole, parameter).cpu()


def _rank_in_site(state: Mapping[str, Any]) -> int:
    """Version 1 calls it a slice."""
    return int(state.get("site_rank", state["exchange"].get("slice", 0)))


def _kinds_in(state: Mapping[str, Any]) -> list[str]:
    return [kind for kind in _core.REPLICA_ARRAYS if kind in state]


def _map(state: Mapping[str, Any], convert: Callable[[str, Any], Any]) -> dict[str, Any]:
    converted = {
        kind: {name: convert(name, array) for name, array in state[kind].items() if name != _FILLER}
        for kind in _kinds_in(state)
    }
    return {**state, **converted}
