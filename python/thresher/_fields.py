"""Fills in native structs, with errors that name the field."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

# Keys as text, or the path of a file of them.
Keys = str | os.PathLike[str] | Sequence[str] | None


class DefaultFloat(float):
    """A default that can be told from the same value given by the caller."""


def is_default(value: object) -> bool:
    return isinstance(value, DefaultFloat)


def key_source(field: str, keys: Keys) -> str:
    if isinstance(keys, str | os.PathLike):
        return os.fspath(keys)
    if keys is None or (isinstance(keys, Sequence) and all(isinstance(key, str) for key in keys)):
        return "\n".join(keys or ())
    # The value may be a secret, so only its type is named.
    raise TypeError(f"{field} is a {type(keys).__name__}; expected a key as text, or a path")


def assign(target: object, values: Mapping[str, object]) -> None:
    for field, value in values.items():
        try:
            setattr(target, field, value)
        except TypeError:
            expected = type(getattr(target, field))
            if expected is int and isinstance(value, int):
                raise ValueError(f"{field} is {value}, which is out of range") from None
            raise TypeError(f"{field} is {value!r}; expected {expected.__name__}") from None
