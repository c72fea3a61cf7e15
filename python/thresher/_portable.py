"""Merges the states of a job's workers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from thresher import _replica_state, _state


def portable_state(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """From the states of all of a job's workers, one that every rank of any job size can load.

    They may be those of clients, hooks or replicas. If a worker has several processes, merge the
    states of each slice, or of each rank within the sites, apart.
    """
    states = iter(states)
    first = list(itertools.islice(states, 1))
    merge = _replica_state.merge if any(map(_replica_state.is_replicas, first)) else _state.merge
    return merge(itertools.chain(first, states))
