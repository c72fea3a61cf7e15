"""A client's state as a dict. docs/internals/files.md gives the format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from thresher import _core, _fields

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_VERSION = 1
_FIELDS = ("rank", "world_size", "method", "step", "threshold", "partition_begin", "partition_end")
_OPTIONAL_FIELDS = ("method_state", "slice", "num_slices", "grain")


class Unread:
    """Stands for an array of a state, and reads it only when NumPy asks for its values."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def __array__(self, *_: object, **__: object) -> NDArray[np.float32]:
        import numpy as np

        return np.asarray(self._read())


def progress_to_dict(state: _core.State) -> dict[str, Any]:
    fields = {field: getattr(state, field) for field in (*_FIELDS, *_OPTIONAL_FIELDS)}
    if state.grain == 1:
        del fields["grain"]
    return fields


def to_dict(state: _core.State) -> dict[str, Any]:
    return {"version": _VERSION, **progress_to_dict(state), "residuals": state.take_residuals()}


def merge(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    first: Mapping[str, Any] = {}
    loaded = []
    for state in states:  # Only the first is kept as given, so a generator's are freed in turn.
        loaded.append(from_dict(state))
        first = first or state
    mean = to_dict(_core.State.portable(loaded))
    for name, saved in first["residuals"].items():
        mean["residuals"][name] = mean["residuals"][name].reshape(getattr(saved, "shape", -1))
    return {**first, **mean}


def check_keys(saved: object, version: int, keys: Iterable[str]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"the state is a {type(saved).__name__}; expected what state_dict() gave")
    if saved.get("version", version) not in range(1, version + 1):
        raise ValueError(
            f"the state's format version is {saved['version']!r}, "
            f"and this release reads version {version} or older"
        )
    _check_present(saved, ("version", *keys))


def check_layout(saved: Any) -> None:
    check_keys(saved, _VERSION, (*_FIELDS, "residuals"))
    if not isinstance(saved["residuals"], Mapping):
        raise TypeError("the state's residuals are not a dict of arrays")


def progress_from_dict(saved: Mapping[str, Any]) -> _core.State:
    _check_present(saved, _FIELDS)
    state = _core.State()
    _fields.assign(state, {field: saved[field] for field in _FIELDS})
    _fields.assign(state, {field: saved[field] for field in _OPTIONAL_FIELDS if field in saved})
    return state


def from_dict(saved: Mapping[str, Any]) -> _core.State:
    check_layout(saved)
    state = progress_from_dict(saved)
    for name, values in saved["residuals"].items():
        state.add_residual(name, as_floats(f"the residual of {name!r}", values))
    return state


def as_floats(what: str, values: object) -> NDArray[np.float32]:
    import numpy as np  # Not on import: its threads would take the signals of `thresher serve`.

    array = np.asarray(values)
    if array.dtype != np.float32:
        raise TypeError(f"{what} has dtype {array.dtype}; expected float32")
    return np.ascontiguousarray(array)


def _check_present(saved: Mapping[str, Any], keys: Iterable[str]) -> None:
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"the state lacks {', '.join(missing)}; expected what state_dict() gave")
