"""Where a rank's shard of a DTensor lies in the whole tensor. A plain tensor is its own shard."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard."""
    return getattr(tensor, "_local_tensor", tensor)


def mesh_of(tensor: torch.Tensor) -> Any:
    return getattr(tensor, "device_mesh", None)


def is_sharded(tensor: Any) -> bool:
    return mesh_of(tensor) is not None and not all(p.is_replicate() for p in tensor.placements)


def whole(tensor: Any) -> torch.Tensor:
    """Call it on every rank of the tensor's mesh."""
    if not is_sharded(tensor):
        return local(tensor).detach()
    # FSDP2 can keep a shard on the CPU, where the mesh's groups cannot read it.
    values: torch.Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return values


def put(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Sets this rank's shard from the values of the whole tensor."""
    local(tensor).data.copy_(values[tuple(slice(each.start, each.stop) for each in _box(tensor))])


def runs(tensor: torch.Tensor, part: range) -> NDArray[np.int64]:
    """Where a part of the shard's memory is in the whole's, as rows of a beginning and a size."""
    if not part:
        return np.zeros((0, 2), np.int64)
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if not local(tensor).permute(order).is_contiguous():
        raise TypeError("a DTensor's shard has another order in memory than the whole")
    box, shape = [_box(tensor)[axis] for axis in order], [tensor.shape[axis] for axis in order]
    # A run takes in the last axis that is cut, and all axes after that.
    cut = max((axis for axis, size in enumerate(shape) if len(box[axis]) < size), default=0)
    length = math.prod(map(len, box[cut:]))
    starts = np.zeros(1, np.int64)
    for axis, indices in enumerate(box):
        firsts = np.array(indices if axis < cut else indices[:1])
        starts = (starts[:, None] * shape[axis] + firsts).reshape(-1)
    offsets = np.arange(len(starts)) * length
    begins, ends = (np.clip(each, part.start, part.stop) for each in (offsets, offsets + length))
    return np.stack([starts + begins - offsets, ends - begins], axis=1)[ends > begins]


def _box(tensor: Any) -> list[range]:
    """The shard's indices along each axis."""
    offsets = [0] * tensor.ndim
    if is_sharded(tensor):
        # torch.distributed.checkpoint places shards by this too. PyTorch 2.4 has only this name.
        from torch.distributed._tensor._utils import (  # type: ignore[import-not-found]
            compute_local_shape_and_global_offset,
        )

        placed = compute_local_shape_and_global_offset(
            tensor.shape, tensor.device_mesh, tensor.placements
        )
        offsets = list(placed[1])
    return [range(at, at + size) for at, size in zip(offsets, local(tensor).shape, strict=True)]
