"""A replica's state as a dict. docs/internals/files.md gives the format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from thresher import _core, _fields, _state

_VERSION = 2
_FIELDS = ("send", "step", "due")
JOB_FIELDS = ("job", "job_id")  # Only the state of an elastic job that has trained has these.
_OWN_FIELDS = ("advance_rate", "selection", "share", "rows_dealt")  # Left out where they are empty.
SITE_FIELDS = ("site_rank", "site_size")  # Only in a site of several ranks.
_CHANGES = ("usual", "unjudged", "broken", "edits")


def is_replicas(saved: object) -> bool:
    return isinstance(saved, Mapping) and "exchange" in saved


def to_dict(state: _core.ReplicaState) -> dict[str, Any]:
    fields = {field: getattr(state, field) for field in _FIELDS + JOB_FIELDS * bool(state.job_id)}
    fields |= {field: getattr(state, field) for field in _OWN_FIELDS if getattr(state, field)}
    fields |= {field: getattr(state, field) for field in SITE_FIELDS if state.site_size > 1}
    changes = {field: getattr(state.changes, field) for field in _CHANGES}
    if any(changes.values()):
        fields["changes"] = changes
    exchange = _state.progress_to_dict(state.exchange)
    return {"version": _VERSION, **fields, "exchange": exchange, **state.take_arrays()}


def check_layout(saved: object) -> None:
    _state.check_keys(saved, _VERSION, (*_FIELDS, "exchange"))
    assert isinstance(saved, Mapping)
    for key in ("exchange", "changes", *_core.REPLICA_ARRAYS):
        if not isinstance(saved.get(key, {}), Mapping):
            raise TypeError(f"the state's {key} is not a dict")


def from_dict(saved: Mapping[str, Any], names: Iterable[str] = ()) -> _core.ReplicaState:
    """`names` are the tensors of a state that has no arrays."""
    check_layout(saved)
    state = _core.ReplicaState()
    _fields.assign(state, {field: saved[field] for field in _FIELDS})
    optional = JOB_FIELDS + _OWN_FIELDS + SITE_FIELDS
    _fields.assign(state, {field: saved[field] for field in optional if field in saved})
    changes = saved.get("changes", {})
    _fields.assign(state.changes, {field: changes[field] for field in _CHANGES if field in changes})
    state.exchange = _state.progress_from_dict(saved["exchange"])
    kinds = {kind: saved.get(kind, {}) for kind in _core.REPLICA_ARRAYS}
    for name in {name: None for arrays in kinds.values() for name in arrays} or names:
        state.add_tensor(
            name,
            [
                _state.as_floats(f"{kind}[{name!r}]", arrays[name]) if name in arrays else None
                for kind, arrays in kinds.items()
            ],
        )
    return state


def merge(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    states = list(states)
    merged = to_dict(_core.ReplicaState.portable(list(map(from_dict, states))))
    own = (*_core.REPLICA_ARRAYS, *_OWN_FIELDS, "changes")
    others = {key: value for key, value in states[0].items() if key not in own}
    return others | merged
