"""What a model's replica sends beside its exchanges: its buffers, and a hash of its batches."""

from __future__ import annotations

import contextlib

import torch
from torch.utils._pytree import tree_leaves

from thresher.torch import _model
from thresher.torch._buffers import SharedBuffers
from thresher.torch._fingerprints import Fingerprinter


class Notes:
    """The native replica calls `write`, `read` and `hash_batches`."""

    def __init__(self, buffers: SharedBuffers, device: torch.device) -> None:
        self.buffers = buffers
        self.write, self.read = buffers.write, buffers.read
        self._fingerprinter = Fingerprinter(device)
        self._hash: torch.Tensor | None = None

    def note_inputs(self, inputs: object) -> None:
        """Takes the arguments of a forward pass that trains."""
        tensors = [each for each in tree_leaves(inputs) if isinstance(each, torch.Tensor)]
        # Within torch.func's transforms, a tensor has no memory to read.
        with contextlib.suppress(RuntimeError):
            if plain := [each for each in tensors if _model.is_plain(each) and each.data_ptr()]:
                own = self._fingerprinter.of(self._fingerprinter.of_each(plain))
                self._hash = own if self._hash is None else 3 * self._hash + own

    def hash_batches(self) -> int:
        """Of the inputs since the last call, or 0 if the model was not called with any."""
        own, self._hash = self._hash, None
        return 0 if own is None else int(own) % 2**64
