"""How several processes become one replica."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SiteOptions:
    """Each rank makes a `Replica` of its parts, and then makes the same calls in the same order.

    The first rank speaks for the site, so its options count, and all get its results.

    Attributes:
        gather: Returns the bytes that each rank has passed, in their order.
        host: The IP address at which the other ranks can reach the first.
        parts: For each tensor, the size of the whole and this rank's runs of it, as rows of a
            beginning and a size. A tensor that is left out is this rank's own, and is shared only
            with the same rank of the other sites.
        patience: How many seconds a rank waits for another that is alive to make the same call.
    """

    rank: int
    size: int
    gather: Callable[[bytes], Sequence[bytes]]
    host: str = "127.0.0.1"
    parts: Mapping[str, tuple[int, Any]] = field(default_factory=dict)
    patience: float = 3600
