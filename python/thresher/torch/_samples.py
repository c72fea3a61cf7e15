"""A few values of a model's trained weights, which are quick to read."""

from __future__ import annotations

import torch

from thresher.torch import _model, _shards
from thresher.torch._tensors import Trained

_TENSORS = 16
_VALUES = 256  # Of each.


class Sample:
    def __init__(self, trained: Trained) -> None:
        held = [each for each in trained.parameters.values() if _shards.local(each).numel() > 0]
        held = [each for each in held if each.requires_grad]
        self.parameters = held[::-1][:: max(1, -(-len(held) // _TENSORS))][::-1]

    def views(self) -> list[torch.Tensor]:
        flats = (_model.in_bucket_order(_shards.local(each).data) for each in self.parameters)
        # An odd stride does not keep to the same few columns.
        return [flat[:: len(flat) // _VALUES | 1][:_VALUES] for flat in flats]

    def read(self) -> list[torch.Tensor]:
        """Copies in fp32, in host memory."""
        if not (views := self.views()):
            return []
        return list(torch.cat([each.float() for each in views]).cpu().split(list(map(len, views))))
