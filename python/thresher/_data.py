"""Plain data as MessagePack. Unlike a pickle, reading it runs no code of the sender's choosing.

Each MessagePack array begins with the name of the type that it stands for, such as "tuple". A
keeper stores these bytes, so every later release must be able to read them.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# MessagePack limits a string of bytes to 4 GiB, so an array travels in pieces.
_PIECE_BYTES = 1 << 30


class Foreign(NamedTuple):
    """An array of another library: plain data that describes it, and its bytes."""

    description: Any
    raw: np.ndarray[Any, np.dtype[np.uint8]]


def dumps(value: object, foreign: Callable[[object], Foreign | None] = lambda _: None) -> bytes:
    """Raises TypeError, with its place, for what is not plain data and not known to `foreign`."""

    def encode(each: Any, path: str) -> Any:
        if isinstance(each, np.ndarray | np.generic) and each.dtype.kind in "biufc":
            kind = "array" if isinstance(each, np.ndarray) else "scalar"
            return kind, each.dtype.str, encode(each.shape, path), *_split(each)
        if isinstance(each, int) and each.bit_length() >= 64:  # As in a random generator's state.
            return "int", hex(each)
        if each is None or isinstance(each, bool | int | float | str | bytes | bytearray):
            return each
        if isinstance(each, Mapping):
            pairs = {encode(k, path): encode(v, f"{path}[{k!r}]") for k, v in each.items()}
            return ("counter", pairs) if isinstance(each, collections.Counter) else pairs
        for name, kind_of_sequence in _SEQUENCES.items():
            if isinstance(each, kind_of_sequence):
                items: Any = each
                return name, *(encode(item, f"{path}[{i}]") for i, item in enumerate(items))
        if (array := foreign(each)) is not None:
            return "foreign", encode(array.description, path), *_split(array.raw)
        raise TypeError(
            f"state{path} is a {type(each).__name__}; a newcomer can get only numbers, text, "
            "arrays, and lists and dicts of those"
        )

    # With packb(), the host's copies of a device's arrays would still be held during the last copy.
    packer = msgpack.Packer(autoreset=False, unicode_errors="surrogatepass")
    packer.pack(encode(value, ""))
    return bytes(packer.getbuffer())


def loads(data: bytes, foreign: Callable[[Foreign], object] = lambda array: array) -> Any:
    """The arrays are copies."""

    def decode(node: list[Any]) -> Any:
        match node:
            case ["array" | "scalar" as kind, dtype, shape, *pieces]:
                array = _join(pieces).view(dtype).reshape(shape)
                return array if kind == "array" else array[()]
            case ["foreign", description, *pieces]:
                return foreign(Foreign(description, _join(pieces)))
            case ["int", digits]:
                return int(digits, 16)
            case ["counter", pairs]:
                return collections.Counter(pairs)
        return _SEQUENCES[node[0]](node[1:])

    return msgpack.unpackb(
        data, list_hook=decode, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _split(array: Any) -> list[memoryview]:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return [raw[start : start + _PIECE_BYTES] for start in range(0, len(raw), _PIECE_BYTES)]


def _join(pieces: list[bytes]) -> np.ndarray[Any, np.dtype[np.uint8]]:
    return np.frombuffer(bytearray().join(pieces), np.uint8)
