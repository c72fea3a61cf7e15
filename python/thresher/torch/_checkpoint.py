"""The hook's state, exact or portable. docs/state.md gives the formats."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

import thresher
from thresher import _state
from thresher.torch import _model
from thresher.torch._group import Group
from thresher.torch._layout import Layout


class Checkpoints:
    """Converts between the client's flat slices and residuals of the parameters' shapes."""

    def __init__(
        self,
        client: thresher.Client,
        parameters: dict[str, nn.Parameter],
        layout: Layout,
        group: Group,
    ) -> None:
        self._client = client
        self._parameters = parameters
        self._layout = layout
        self._group = group

    def exact(self) -> dict[str, Any]:
        state = self._client.state_dict()
        flats = {name: torch.from_numpy(flat) for name, flat in state["residuals"].items()}
        if self._layout.num_slices > 1:
            return {**state, "residuals": flats, "strides": self._strides()}
        return {**state, "residuals": {name: self._shape(name, flats[name]) for name in flats}}

    def portable(self) -> dict[str, Any]:
        state: dict[str, Any] = {}

        def read() -> tuple[int, float, bool]:
            state.update(self._client.state_dict())
            return (
                state["step"],
                state["threshold"],
                any(r.any() for r in state["residuals"].values()),
            )

        steps, thresholds, holding = zip(*self._group.gather(read, "could not save"), strict=True)
        if len(set(steps)) > 1:
            raise thresher.Error(f"the ranks are at different steps: {steps}")
        layout, means = self._layout, {}
        for name, parameter in self._parameters.items():
            shape = (layout.num_slices, layout.part_size(parameter.numel()))
            rows = torch.zeros(shape, dtype=torch.float32, device="cpu")
            rows[layout.slice] = torch.from_numpy(state["residuals"].pop(name)) / layout.num_workers
            # Loading through torch.distributed.checkpoint begins by asking for an empty state.
            flat = (self._group.sum(rows) if any(holding) else rows).flatten()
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
                f"{layout.num_slices}; only a portable state can move"
            )
        if num_slices == 1:
            residuals = {name: self._own_part(name, residuals[name]) for name in residuals}
        elif state.get("strides") != self._strides():
            raise ValueError(
                "the state is a slice of parameters with other shapes or memory formats; "
                "only a portable state can move between formats"
            )
        self._client.load_state_dict({**state, "residuals": residuals})

    def _strides(self) -> dict[str, list[int]]:
        return {name: list(_model.bucket_strides(p)) for name, p in self._parameters.items()}

    def _shape(self, name: str, flat: torch.Tensor) -> torch.Tensor:
        return _model.bucket_view(flat, self._parameters[name])

    def _own_part(self, name: str, residual: torch.Tensor) -> torch.Tensor:
        parameter = self._parameters[name]
        if residual.shape != parameter.shape or residual.dtype != torch.float32:
            raise ValueError(
                f"the residual of {name!r} is {residual.dtype} of shape {tuple(residual.shape)}; "
                f"expected torch.float32 of shape {tuple(parameter.shape)}"
            )
        flat = torch.empty(parameter.numel(), dtype=torch.float32, device="cpu")
        self._shape(name, flat).copy_(residual)
        return self._layout.part_of(flat).clone() if self._layout.num_slices > 1 else flat


class Portable:
    """`hook.portable`: the state that loads at any world size, shard count and node layout.

    Hand it to whatever saves objects with these two methods, such as torch.distributed.checkpoint
    or Accelerate's register_for_checkpointing.
    """

    def __init__(self, checkpoints: Checkpoints, on_load: Callable[[], None]) -> None:
        self._checkpoints = checkpoints
        self._on_load = on_load

    def state_dict(self) -> dict[str, Any]:
        """The mean residual. Call it on every rank; all get the same, and one copy is enough."""
        return self._checkpoints.portable()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._checkpoints.load(state_dict)
        self._on_load()
