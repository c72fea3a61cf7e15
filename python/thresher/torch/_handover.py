"""What a model's replica gives to the newcomers of an elastic job beside its tensors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from thresher import _core, _data, _handover
from thresher.torch import _shards
from thresher.torch._site import Site
from thresher.torch._tensors import Trained, parameters_of


class _Sent(NamedTuple):
    """A tensor from another worker. It stays on the CPU until its shard is known."""

    whole: torch.Tensor
    on_device: bool
    was_sharded: bool


class Handover(_handover.Handover):
    """Tensors travel whole, and every rank of a site gets the state of another site's first.

    The optimizers' settings always travel, since a scheduler's state lacks the rate. Their state
    travels with gradients, or if they are among the objects.
    """

    def __init__(
        self,
        objects: Mapping[str, Any] | None,
        optimizers: Sequence[Optimizer],
        site: Site,
        trained: Trained,
    ) -> None:
        super().__init__(objects)
        for name, each in self._objects.items():
            if isinstance(each, nn.Module) and any(p in trained for p in each.parameters()):
                raise ValueError(f"state[{name!r}] holds trained weights, which travel anyway")
        self._optimizers = optimizers
        self._site = site
        self._trained = trained

    def layout(self) -> list[str]:
        kinds = (f"{type(o).__name__} of {len(o.param_groups)} groups" for o in self._optimizers)
        return [*super().layout(), f"optimizer {', '.join(kinds)}"]

    def check(self) -> None:
        self.save(_core.Part.STEP, b"")

    def save(self, part: _core.Part, note: bytes) -> bytes:
        saved: dict[str, Any] = {"objects": {}, "moments": {}}
        for name, each in self._objects.items():
            large = isinstance(each, nn.Module | Optimizer)
            if part != (_core.Part.STEP if large else _core.Part.BULK) and not self._steps(each):
                saved["objects"][name] = each.state_dict()
        if part != _core.Part.STEP:
            for number, each in enumerate(self._optimizers):
                if part == _core.Part.WHOLE or any(each is o for o in self._objects.values()):
                    saved["moments"][number] = self._moments(each)
        if part != _core.Part.BULK:
            groups = [list(map(_settings, each.param_groups)) for each in self._optimizers]
            saved["groups"] = self._of_each_rank(groups)
        return _data.dumps(saved, self._describe)

    @torch.no_grad()
    def load(self, part: _core.Part, data: bytes) -> None:
        saved, device = _data.loads(data, _tensor), self._trained.device
        # In place: this may run within a step, where load_state_dict() would leave stale groups.
        for number, (states, by_rank) in saved["moments"].items():
            optimizer = self._optimizers[number]
            states += self._of_this_rank(by_rank)
            parameters = itertools.chain(*self._parameters(optimizer))
            for parameter, state in zip(parameters, states, strict=True):
                optimizer.state.pop(parameter, None)
                if state is not None:
                    optimizer.state[parameter] = _sharded_like(parameter, state, device)
        for name, state in saved["objects"].items():
            each = self._objects[name]
            each.load_state_dict(_sharded_like(each.state_dict(), state, device))
        if "groups" not in saved:
            return
        for optimizer, groups in zip(
            self._optimizers, self._of_this_rank(saved["groups"]), strict=True
        ):
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                for key, value in _sharded_like(None, settings, device).items():
                    own = group.get(key)
                    group[key] = own.copy_(value) if torch.is_tensor(own) else value
        self._site.share(self._trained.parameters.values())

    def _parameters(self, optimizer: Optimizer) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Those that the site's ranks have in common, and this rank's own."""
        every, is_own = parameters_of([optimizer]), self._site.is_one_of_many
        return list(itertools.filterfalse(is_own, every)), list(filter(is_own, every))

    def _moments(self, optimizer: Optimizer) -> list[Any]:
        """The states of the common parameters, and then each rank's of its own."""
        shared, own = (list(map(optimizer.state.get, each)) for each in self._parameters(optimizer))
        return [shared, self._of_each_rank(own)]

    def _of_each_rank(self, own: object) -> list[bytes]:
        return self._site.of_each_optimizer(_data.dumps(own, _describe))

    def _of_this_rank(self, every: list[bytes]) -> Any:
        return _data.loads(every[self._site.own_optimizer], _tensor)

    def _describe(self, value: object) -> _data.Foreign | None:
        """Only the first rank's bytes are used, so the others just help to gather."""
        return _describe(value, is_used=self._site.rank == 0)

    def _steps(self, each: object) -> bool:
        return any(each is optimizer for optimizer in self._optimizers)


def _tensor(array: _data.Foreign) -> _Sent:
    dtype, shape, on_device, sharded = array.description
    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(array.raw))
    return _Sent(tensor, on_device, sharded)


def _describe(value: object, *, is_used: bool = True) -> _data.Foreign | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    whole = _shards.whole(value)
    dtype = str(whole.dtype).removeprefix("torch.")
    raw = (whole.cpu().contiguous() if is_used else torch.zeros(0)).view(-1).view(torch.uint8)
    description = [dtype, list(whole.shape), not whole.is_cpu, _shards.is_sharded(value)]
    return _data.Foreign(description, raw.numpy())


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a scheduler can change."""
    numeric = int | float | torch.Tensor
    return {
        key: value
        for key, value in group.items()
        if isinstance(value, numeric)
        or (isinstance(value, tuple) and all(isinstance(each, numeric) for each in value))
    }


def _sharded_like(model: Any, value: Any, device: torch.device) -> Any:
    """`value` with its tensors laid out like `model`, which is one or is nested as `value` is."""
    if isinstance(value, _Sent):
        fits = torch.is_tensor(model) and value.whole.shape == model.shape
        if fits and (value.on_device or _shards.local(model).is_cpu):
            # A fused optimizer also needs its moments in the parameter's order of memory.
            tensor = torch.empty_like(model, dtype=value.whole.dtype)
            _shards.put(tensor, value.whole)
            return tensor
        if value.was_sharded and _shards.mesh_of(model) is not None:
            raise ValueError(
                "a DTensor in the others' state has the shape of none of this worker's"
            )
        return value.whole.to(device if value.on_device else "cpu")
    if type(value) is dict:
        within = model.get if isinstance(model, Mapping) else lambda _: model
        return {key: _sharded_like(within(key), each, device) for key, each in value.items()}
    if type(value) in (list, tuple):
        alike = isinstance(model, list | tuple) and len(model) == len(value)
        models = model if alike else [model] * len(value)
        return type(value)(_sharded_like(*each, device) for each in zip(models, value, strict=True))
    return value
