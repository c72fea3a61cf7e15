"""Fills in native structs, with errors that name the field."""

from __future__ import annotations

from collections.abc import Mapping


def assign(target: object, values: Mapping[str, object]) -> None:
    for field, value in values.items():
        try:
            setattr(target, field, value)
        except TypeError:
            expected = type(getattr(target, field))
            if expected is int and isinstance(value, int):
                raise ValueError(f"{field} is {value}, which is out of range") from None
            raise TypeError(f"{field} is {value!r}; expected {expected.__name__}") from None
