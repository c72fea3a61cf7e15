"""The options that clients and replicas share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thresher import _core, _fields

KEYS = ("key", "server_keys")
SHARDS = ("servers", "url")  # Either says where running shards are.
PLACE = frozenset({"rank", "world_size"})
_NAMES = {name for name, each in vars(_core.Options).items() if isinstance(each, property)}
_FORMAT = {"compression", "density", "grain", "wire", "method", "topology"}


def fill(options: _core.Options, given: Mapping[str, Any]) -> None:
    """Sets the options that are given. None stands for the default, but turns `compression` off."""
    if unknown := sorted(given.keys() - _NAMES):
        raise TypeError(f"there is no option {unknown[0]!r}")
    # In C++ these two stand for None and "auto".
    if (compression := given.get("compression")) in (0, _core.AUTO_COMPRESSION):
        raise ValueError(f"compression is {compression}; expected 1 or more, or None")
    _fields.assign(
        options, {name: _native(name, value) for name, value in only_given(given).items()}
    )


def only_given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: each for name, each in options.items() if each is not None or name == "compression"
    }


def with_format_of_hook(given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the options of the format that the hook takes by default."""
    options = _core.Options()
    fill(options, {name: given[name] for name in _FORMAT & given.keys()})
    options = options.with_defaults_of_hook()
    if options.compression:
        return {**given, "compression": options.compression}
    return {**given, "compression": None, "density": options.density, "wire": options.wire}


def from_environment(given: Mapping[str, Any]) -> dict[str, str]:
    """The options that variables such as THRESHER_SERVERS set, unless `given` overrides them.

    A URL stands for the servers and the keys together, so it is never mixed with either.
    """
    overridden = set(only_given(given))
    if "url" in overridden:
        overridden |= {"servers", *KEYS}
    if "servers" in overridden:
        overridden.add("url")
    found = _core.options_from_environment()
    return {name: text for name, text in found.items() if name not in overridden}


def has_shards(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in SHARDS)


def numbers_from_environment(prefix: str) -> dict[str, int]:
    """`rank` and `world_size`, as far as RANK and WORLD_SIZE are set with that prefix."""
    found = {name: _core.number_from_environment(prefix + name.upper()) for name in PLACE}
    return {name: number for name, number in found.items() if number is not None}


def _native(name: str, value: Any) -> object:
    if name in KEYS:
        return _fields.key_source(name, value)
    if name == "url" and not isinstance(value, str):  # It holds a secret, so it is not shown.
        raise TypeError(f"url is a {type(value).__name__}; expected text")
    if name == "servers" and isinstance(value, str):
        return [value]
    if value is None:
        return 0.0
    if name == "compression" and isinstance(value, str) and value == "auto":
        return _core.AUTO_COMPRESSION
    if name == "method_options":
        if not isinstance(value, Mapping):
            raise TypeError(f"method_options is {value!r}; expected a dict")
        return {str(key): str(each) for key, each in value.items()}
    return value
