"""The hook's state, exact or portable. docs/internals/files.md gives the formats."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import pad

import thresher
from thresher import _state
from thresher.torch import _checkpoint, _model
from thresher.torch._group import Group
from thresher.torch._layout import RankLayout

_Place = tuple[int, int]  # A rank's worker and slice.

_HOW_TO_MOVE = (
    "only a portable state can move: give hook.load_state_dicts() the states of all the ranks, or "
    "merge them with thresher.portable_state(), or call hook.start_fresh() to go on without them"
)


class HookStates:
    """Converts between the client's flat slices and residuals of the parameters' shapes.

    It calls `on_save` whenever a state is taken, and `on_load` after one has been loaded.
    """

    def __init__(
        self,
        client: thresher.Client,
        parameters: dict[str, nn.Parameter],
        layout: RankLayout,
        group: Group,
        on_save: Callable[[], None],
        on_load: Callable[[], None],
    ) -> None:
        self._client = client
        self._parameters = parameters
        self._layout = layout
        self._group = group
        self._on_save = on_save
        self._on_load = on_load

    def exact(self) -> dict[str, Any]:
        self._on_save()
        state = self._client.state_dict()
        residuals = {name: self._saved(name, flat) for name, flat in state["residuals"].items()}
        return state | {"residuals": residuals} | self._beside_residuals()

    def unread(self) -> dict[str, Any]:
        """The exact state, with residuals that are read on demand. Valid until the next step."""

        def unread(name: str) -> _state.Unread:
            return _state.Unread(lambda: self._saved(name, self._client.residual(name)).numpy())

        self._on_save()
        state = self._client._progress() | self._beside_residuals()
        return state | {"residuals": {name: unread(name) for name in self._parameters}}

    def portable(self) -> dict[str, Any]:
        self._on_save()
        state: dict[str, Any] = {}

        def read() -> tuple[int, float, bool, _Place]:
            state.update(self._client.state_dict())
            holds = any(each.any() for each in state["residuals"].values())
            return state["step"], state["threshold"], holds, (state["rank"], state["slice"])

        ranks = self._group.gather(read, "could not save")
        steps, thresholds, holding, places = zip(*ranks, strict=True)
        if len(set(steps)) > 1:
            behind = dist.get_global_rank(self._group.process_group, steps.index(min(steps)))
            raise thresher.Error(
                f"the ranks are at different steps: {steps}", cause="mismatch", rank=behind
            )
        means = {}
        for name, parameter in self._parameters.items():
            own = torch.from_numpy(state["residuals"].pop(name))
            # Loading through torch.distributed.checkpoint begins by asking for an empty state.
            if any(holding) and len(own) > 0:
                flat = self._mean(own, state, places)
            else:
                flat = own.new_zeros(parameter.numel())
            means[name] = self._shape(name, flat[: parameter.numel()]).contiguous()
        return {
            **{key: state[key] for key in ("version", "method", "step")},
            **dict.fromkeys(("rank", "world_size", "partition_begin", "partition_end"), 0),
            "threshold": thresholds[0],
            "residuals": means,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        _state.check_layout(state)
        if unknown := [name for name in state["residuals"] if name not in self._parameters]:
            raise ValueError(f"the state has a residual for {unknown[0]!r}, which this model lacks")
        layout = self._layout
        residuals = {name: torch.as_tensor(saved) for name, saved in state["residuals"].items()}
        num_slices = state.get("num_slices", 1)
        if state["world_size"] == 0 and num_slices == 1:
            state = {**state, "slice": layout.slice, "num_slices": layout.num_slices}
        elif num_slices != layout.num_slices:
            raise ValueError(
                f"the state is from workers of {num_slices} ranks, and these have "
                f"{layout.num_slices}; {_HOW_TO_MOVE}"
            )
        if state["world_size"] not in (0, layout.num_workers):
            raise ValueError(
                f"the state does not fit: its world_size is {state['world_size']} and this "
                f"client's is {layout.num_workers}; {_HOW_TO_MOVE}"
            )
        if num_slices == 1:
            residuals = {name: self._own_part(name, residuals[name]) for name in residuals}
        elif state.get("strides") != self._strides():
            raise ValueError(
                "the state is a slice of parameters with other shapes or memory formats; "
                "only a portable state can move between formats"
            )
        self._client.load_state_dict({**state, "residuals": residuals})
        self._on_load()

    def choose(self, states: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """From the exact states of all of a job's ranks, the state that this rank should load."""
        _checkpoint.check_list(states, _state.check_layout)
        layout = self._layout
        workers, num_slices = _layout_of(states)
        by_place = {(each["rank"], each.get("slice", 0)): each for each in states}
        cut_alike = num_slices == 1 or states[0].get("strides") == self._strides()
        if cut_alike and (workers, num_slices) == (layout.num_workers, layout.num_slices):
            return by_place[layout.worker, layout.slice]
        means = [
            thresher.portable_state(by_place[worker, number] for worker in range(workers))
            for number in range(num_slices)
        ]
        return means[0] if num_slices == 1 else self._join(means)

    def _mean(
        self, own: torch.Tensor, header: Mapping[str, Any], places: Sequence[_Place]
    ) -> torch.Tensor:
        """The workers' mean of one residual, with its slices end to end.

        The ranks that hold a slice each merge one piece of it. So this moves no more than an
        all-reduce, and gives the bits of `portable_state`.
        """
        layout = self._layout
        peers = [rank for rank, (_, number) in enumerate(places) if number == layout.slice]
        pieces = pad(own, (0, -len(own) % len(peers))).view(len(peers), -1)
        merged = thresher.portable_state(
            {**header, "rank": places[peer][0], "residuals": {"piece": piece}}
            for peer, piece in zip(peers, self._group.swap(pieces, peers), strict=True)
        )
        means = self._group.stack(torch.from_numpy(merged["residuals"]["piece"]))
        by_slice = sorted(range(len(places)), key=lambda rank: places[rank][1])
        return means[by_slice].view(layout.num_slices, -1)[:, : len(own)].contiguous().flatten()

    def _join(self, slices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        first, residuals = slices[0], {}
        if first["residuals"].keys() != self._parameters.keys():
            odd = sorted(first["residuals"].keys() ^ self._parameters.keys())[0]
            raise ValueError(f"only one of the states and this model has the parameter {odd!r}")
        for name, parameter in self._parameters.items():
            flat = torch.cat([torch.from_numpy(each["residuals"][name]) for each in slices])
            strides = first["strides"][name]
            padding = len(flat) - parameter.numel()
            if not 0 <= padding < len(slices) or not _are_dense(strides, parameter.shape):
                raise ValueError(f"the states are of a model in which {name!r} has another shape")
            residuals[name] = flat.as_strided(parameter.shape, strides)
        return {**first, "slice": 0, "num_slices": 1, "residuals": residuals}

    def _saved(self, name: str, flat: NDArray[np.float32]) -> torch.Tensor:
        values = torch.from_numpy(flat)
        return values if self._layout.num_slices > 1 else self._shape(name, values)

    def _beside_residuals(self) -> dict[str, Any]:
        return {"strides": self._strides()} if self._layout.num_slices > 1 else {}

    def _strides(self) -> dict[str, list[int]]:
        return {name: list(_model.bucket_strides(p)) for name, p in self._parameters.items()}

    def _shape(self, name: str, flat: torch.Tensor) -> torch.Tensor:
        return _model.bucket_view(flat, self._parameters[name])

    def _own_part(self, name: str, residual: torch.Tensor) -> torch.Tensor:
        parameter = self._parameters[name]
        _checkpoint.check_whole(name, residual, parameter)
        flat = torch.empty(parameter.numel(), dtype=torch.float32, device="cpu")
        self._shape(name, flat).copy_(residual)
        return self._layout.part_of(flat).clone() if self._layout.num_slices > 1 else flat


def _layout_of(states: Sequence[Mapping[str, Any]]) -> tuple[int, int]:
    """The numbers of workers and slices. Raises unless there is one state for each rank."""
    jobs = {(each["step"], each["world_size"], each.get("num_slices", 1)) for each in states}
    if len(jobs) != 1:
        raise ValueError(
            f"the states have (step, world_size, num_slices) of {sorted(jobs)}; "
            "expected those that one job saved at one step"
        )
    [(_, workers, num_slices)] = jobs
    if workers == 0:
        raise ValueError("the state is portable; give it to hook.load_state_dict()")
    places = sorted((each["rank"], each.get("slice", 0)) for each in states)
    if places != [(worker, number) for worker in range(workers) for number in range(num_slices)]:
        raise ValueError(
            f"the states are of (rank, slice) {places}; expected one from each of the "
            f"{workers * num_slices} ranks that saved"
        )
    return workers, num_slices


def _are_dense(strides: Sequence[int], shape: torch.Size) -> bool:
    if len(strides) != len(shape):
        return False
    view = torch.empty_strided(shape, strides, device="meta")
    return view.untyped_storage().nbytes() == view.nbytes
