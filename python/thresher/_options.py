"""The options that clients and replicas share."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from thresher import _core, _fields

KEYS = ("key", "server_keys")
_NAMES = {name for name in vars(_core.Options) if not name.startswith("_")}


def fill(options: _core.Options, given: Mapping[str, Any]) -> None:
    """Sets the options that are given, as `thresher.Client` takes them."""
    if unknown := sorted(given.keys() - _NAMES):
        raise TypeError(f"there is no option {unknown[0]!r}")
    _check_compression(given)
    _fields.assign(options, {name: _native(name, value) for name, value in given.items()})


def with_format(given: Mapping[str, Any], usual: float, every: int = 1) -> dict[str, Any]:
    """Settles the format for a front end whose default `compression` is `usual`.

    `compression=None` turns compression off. A grain or a wire type alone changes how the values
    travel, and not how many do. `every` is the number of steps that share an exchange.
    """
    defaults = _core.Options()
    settled = {"compression": None, **given}
    other_method = any(
        given.get(name, getattr(defaults, name)) != getattr(defaults, name)
        for name in ("method", "topology")
    )
    if other_method or "density" in given or given.get("compression") is not None:
        return settled
    if "compression" in given:
        return {"density": 1, "wire": "fp32"} | settled
    if not given.keys() & {"grain", "wire"}:
        return settled | {"compression": usual}
    defaults.compression, defaults.world_size = max(1, usual / max(1, every)), 2
    return settled | {"density": _core.density_of(defaults)}


def from_environment(*names: str) -> dict[str, str]:
    """Those of the options for which a variable such as THRESHER_SERVERS is set."""
    found = {name: os.environ.get(f"THRESHER_{name.upper()}") for name in names}
    return {name: text for name, text in found.items() if text}


def numbers_from_environment(prefix: str) -> dict[str, int]:
    """`rank` and `world_size`, as far as RANK and WORLD_SIZE are set with that prefix."""
    numbers = {}
    for name in ("rank", "world_size"):
        if text := os.environ.get(variable := prefix + name.upper()):
            try:
                numbers[name] = int(text)
            except ValueError:
                raise ValueError(f"{variable} is {text!r}; expected a whole number") from None
    return numbers


def _native(name: str, value: Any) -> object:
    if name in KEYS:
        return _fields.key_source(name, value)
    if name == "servers" and isinstance(value, str):
        return [value]
    if name in ("compression", "max_grad_norm") and value is None:
        return 0.0
    if name == "grace" and value is None:
        return math.inf
    if name == "method_options":
        if not isinstance(value or {}, Mapping):
            raise TypeError(f"method_options is {value!r}; expected a dict")
        return {str(key): str(each) for key, each in (value or {}).items()}
    return value


def _check_compression(given: Mapping[str, Any]) -> None:
    if given.get("compression") is None:
        return
    if given["compression"] == 0:  # Which stands for none in C++.
        raise ValueError("compression is 0; expected 1 or more, or None")
    for name in ("density", "grain", "wire"):
        if name in given and not _fields.is_default(given[name]):
            raise ValueError(f"compression picks the {name}, so give only one of them")
