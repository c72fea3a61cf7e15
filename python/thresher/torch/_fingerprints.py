"""Hashes by which ranks and workers find out whether they hold the same values."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch.nn.functional import pad

from thresher.torch import _model

_COLUMNS = 1021  # A prime, so that no layer's rows line up with them.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Fingerprinter:
    """Hashes tensors' bits in one pass, on their device and without waiting for it.

    Its sums are of integers and wrap around, so the order of adding makes no difference.
    """

    def __init__(self, device: torch.device) -> None:
        noise = bytearray(hashlib.shake_128(b"thresher").digest(8 * _COLUMNS))
        self._factors = (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device)

    def of_each(self, tensors: Collection[torch.Tensor]) -> torch.Tensor:
        if not tensors:
            return self._factors[:0]
        columns = torch.stack([_fold(each).to(self._factors.device) for each in tensors])
        return (columns * self._factors).sum(1)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return (_fold(tensor).to(self._factors.device) * self._factors).sum()


def of_data(data: object) -> int:
    """Hashes tensors, arrays, text and numbers, also within dicts, lists and tuples, on the CPU.

    Anything else counts by its type alone.
    """
    raw = np.frombuffer(bytearray(_bytes_of(data)), np.uint8)
    return int(Fingerprinter(torch.device("cpu")).of(torch.from_numpy(raw)))


def _bytes_of(data: object) -> bytes:
    if isinstance(data, Mapping | list | tuple):
        return b",".join(map(_bytes_of, data.values() if isinstance(data, Mapping) else data))
    if isinstance(data, torch.Tensor) and data.layout == torch.strided:
        data = data.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if hasattr(data, "tobytes"):
        return bytes(data.tobytes())
    return repr(data if isinstance(data, str | bytes | int | float) else type(data)).encode()


def _fold(tensor: torch.Tensor) -> torch.Tensor:
    """The sums of the columns, if the tensor's words were written in rows of `_COLUMNS`."""
    word = _WORDS.get(tensor.element_size(), torch.int64)
    words = _model.in_bucket_order(tensor).view(word)
    num_rows, left_over = divmod(words.numel(), _COLUMNS)
    columns = pad(words[num_rows * _COLUMNS :], (0, _COLUMNS - left_over))
    if num_rows > 0:
        rows = words.as_strided((num_rows, _COLUMNS), (_COLUMNS, 1))
        columns += rows.sum(0, dtype=word)  # A wider type would make a copy.
    return columns
