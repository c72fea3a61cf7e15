"""Gets at an array's memory through DLPack."""

from __future__ import annotations

import operator
import sys
from typing import Any

_CUDA_DEVICE_TYPES = (2, 13)  # Device memory and managed memory.
_LEGACY_DEFAULT_STREAM = 1  # As DLPack and CUDA both number it.


def export(what: str, array: Any, stream: int | None) -> tuple[object, int]:
    """Returns a capsule of `array`, and the CUDA stream on which its values are ready."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{what} is a {type(array).__name__}; expected an array with DLPack")
    try:
        if array.__dlpack_device__()[0] not in _CUDA_DEVICE_TYPES:
            return _capsule(array), 0
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(array, torch.Tensor):
            # PyTorch exports only from the current device, and its users expect the current stream.
            with torch.cuda.device(array.device):
                if stream is None:
                    stream = torch.cuda.current_stream().cuda_stream
                return _capsule(array, stream=stream or _LEGACY_DEFAULT_STREAM), stream
        return _capsule(array, stream=stream or _LEGACY_DEFAULT_STREAM), stream or 0
    except (BufferError, ValueError) as error:
        raise ValueError(f"{what} cannot be used in place: {error}") from error


def export_all(arrays: list[Any], stream: int | None) -> tuple[list[object], int] | None:
    """`export` for many arrays in little time, or None unless all are plain ones of one library."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    kinds = set(map(type, arrays))
    if numpy is not None and kinds == {numpy.ndarray}:
        return arrays, 0  # The buffer protocol is quicker still.
    if torch is None or kinds != {torch.Tensor} or stream is not None:
        return None
    if any(map(operator.attrgetter("requires_grad"), arrays)):
        return None
    try:
        capsules = list(map(torch.utils.dlpack.to_dlpack, arrays))
    except (BufferError, RuntimeError, ValueError):
        return None
    first = arrays[0]
    return capsules, torch.cuda.current_stream(first.device).cuda_stream if first.is_cuda else 0


def free_cached_memory() -> None:
    """Call it before allocating on a GPU, where CUDA cannot use what PyTorch keeps in its cache."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _capsule(array: Any, **options: int) -> object:
    try:
        # Only a versioned capsule can say that it is read-only.
        return array.__dlpack__(max_version=(1, 0), copy=False, **options)
    except TypeError:
        return array.__dlpack__(**options)
