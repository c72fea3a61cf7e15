"""Sparse gradient aggregation. For PyTorch, see `thresher.torch`."""

from thresher._client import Client
from thresher._core import HAS_CUDA, VERSION, StepStats, generate_keys
from thresher._errors import Error
from thresher._portable import portable_state
from thresher._replica import Replica
from thresher._server import Server
from thresher._site import SiteOptions

__version__ = VERSION
__all__ = [
    "HAS_CUDA",
    "Client",
    "Error",
    "Replica",
    "Server",
    "SiteOptions",
    "StepStats",
    "generate_keys",
    "portable_state",
]
