"""thresher for PyTorch.

See docs/reference/attach.md for `attach`, and docs/reference/register.md for `register`.
"""

from thresher.torch import _version  # noqa: F401  # It checks PyTorch's version, so it is first.
from thresher.torch._attach import attach
from thresher.torch._checkpoint import Portable
from thresher.torch._follow import Follower, follow
from thresher.torch._hook import Hook
from thresher.torch._optimizer import MomentumWarning
from thresher.torch._register import register
from thresher.torch._replica import Replica
from thresher.torch._sampler import BatchSampler

__all__ = [
    "BatchSampler",
    "Follower",
    "Hook",
    "MomentumWarning",
    "Portable",
    "Replica",
    "attach",
    "follow",
    "register",
]
