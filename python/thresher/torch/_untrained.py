"""Describes a model for those who fetch it, and gives them its frozen weights and buffers."""

from __future__ import annotations

import collections
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from thresher import _core
from thresher.torch._rest import Rest
from thresher.torch._site import Site
from thresher.torch._tensors import Trained, plain_name

# As safetensors names them.
TYPE_NAMES = {
    getattr(torch, dtype): name
    for dtype, name in {
        **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
        **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
        **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
        "bfloat16": "BF16",
        "bool": "BOOL",
        "complex64": "C64",
        "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
    }.items()
}


def saved_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """What `state_dict` holds, without the copies and the hooks that making one can cost."""
    return {
        plain_name(f"{prefix}.{name}".lstrip(".")): each
        for prefix, part in module.named_modules(remove_duplicate=False)
        for name, each in (*part._parameters.items(), *part._buffers.items())
        if each is not None and name not in part._non_persistent_buffers_set
    }


def to_tensor(values: NDArray[np.uint8], dtype: torch.dtype) -> torch.Tensor:
    """Flat, and in the same memory unless that is not aligned."""
    if len(values) == 0:
        return torch.empty(0, dtype=dtype)
    aligned = values.ctypes.data % dtype.itemsize == 0
    return torch.from_numpy(values if aligned else values.copy()).view(dtype)


class Untrained:
    """The native replica calls the last three methods, on every rank of the site."""

    def __init__(
        self, module: nn.Module, trained: Trained, rest: Rest, site: Site, places: Mapping[str, int]
    ) -> None:
        """`places` is from SharedBuffers."""
        self._rest = rest
        self._wholes = wholes = rest.wholes()
        self._names = list(wholes)
        saved = saved_tensors(module)
        keys: dict[torch.Tensor, list[str]] = collections.defaultdict(list)
        for key, each in saved.items():
            keys[each].append(key)

        self._trained = {
            name: _core.ModelTensor(
                keys.pop(each, []),
                list(each.shape),
                [] if each.is_contiguous() else list(each.stride()),
            )
            for name, each in trained.parameters.items()
            if not site.is_one_of_many(each)
        }
        self._forms = [
            _core.ModelTensor(
                # A rank's own tensor has the rank in its name, as its trained ones have.
                [name]
                if each.tensor is None or each.owner is not None
                else keys.pop(each.tensor, []),
                list(each.shape),
                dtype=TYPE_NAMES.get(each.dtype, ""),
                size_bytes=each.nbytes,
                place_in_notes=places.get(name, -1) + 1,
            )
            for name, each in wholes.items()
        ]
        # These cannot travel, and are listed so that `thresher pull` says what its file lacks.
        lacking = (names for each, names in keys.items() if not site.is_one_of_many(each))
        self._forms += [_core.ModelTensor(names, []) for names in lacking]

    def trained_forms(self) -> dict[str, _core.ModelTensor]:
        return self._trained

    def forms(self) -> list[_core.ModelTensor]:
        return self._forms

    def fingerprints(self) -> list[int]:
        # A module may replace its buffers, or drop them. This comes before every transfer.
        self._wholes = wholes = self._rest.wholes()
        prints = dict(
            zip(wholes, self._rest.fingerprints_of(wholes.values()).tolist(), strict=True)
        )
        own = [prints.get(name, 0) % 2**64 for name in self._names]
        return own + [0] * (len(self._forms) - len(own))

    def read(self, number: int) -> NDArray[np.uint8]:
        each = self._wholes.get(self._names[number]) if number < len(self._names) else None
        if each is None:
            return np.empty(0, np.uint8)
        return each.read().view(-1).view(torch.uint8).numpy()

    @torch.no_grad()
    def write(self, number: int, values: NDArray[np.uint8]) -> None:
        if number >= len(self._names) or len(values) == 0:
            return
        name = self._names[number]
        each = self._wholes.get(name)
        if each is None or each.nbytes != len(values):
            raise ValueError(f"{name} has another size in the job than on this worker")
        each.write(to_tensor(values, each.dtype))
