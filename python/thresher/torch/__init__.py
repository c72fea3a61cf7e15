"""Sparse gradient averaging for PyTorch's DistributedDataParallel. See docs/pytorch.md."""

from thresher.torch._checkpoint import Portable
from thresher.torch._hook import Hook
from thresher.torch._optimizer import MomentumWarning
from thresher.torch._register import register

__all__ = ["Hook", "MomentumWarning", "Portable", "register"]
