"""Each rank's files, beside a trainer's checkpoint. docs/internals/files.md has the format."""

from __future__ import annotations

import functools
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.distributed as dist

from thresher._state import Unread

VERSION = 2
_NAME = re.compile(r"rank(\d+)-of-(\d+)\.pt")


def own_name() -> str:
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return f"rank{rank}-of-{size}.pt"


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def write(folder: Path, saved: dict[str, Any]) -> None:
    """Writes this rank's files. The one with `own_name` comes last, and says that both are whole.

    The state's arrays are read one at a time, as they are written.
    """
    folder.mkdir(parents=True, exist_ok=True)
    state = dict(saved.get("state", {}))
    arrays: dict[str, Any] = {}
    names: dict[str, list[str]] = {}
    for kind, value in saved.get("state", {}).items():
        if isinstance(value, dict) and any(isinstance(each, Unread) for each in value.values()):
            names[kind] = list(state.pop(kind))
            arrays |= {f"{kind}.{number}": each for number, each in enumerate(value.values())}
    path = folder / own_name()
    _replace(path.with_suffix(".npz"), lambda file: np.savez(file, **arrays))
    rest = {"version": VERSION, **saved, "state": state, "arrays": names}
    _replace(path, lambda file: torch.save(rest, file))


def move(source: Path, target: Path) -> None:
    """Moves this rank's files. `read` finds them while they are in both folders."""
    target.mkdir(parents=True, exist_ok=True)
    for name in (Path(own_name()).with_suffix(".npz"), own_name()):
        (source / name).replace(target / name)


def read(*folders: Path) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
    """This rank's own file, and those of all ranks if none is missing. Raises if there is neither.

    A rank reads only what it uses. A file in a later folder wins.
    """
    paths = {path.name: path for folder in folders for path in folder.glob("rank*.pt")}
    sizes = {
        path: int(match[2]) for name, path in paths.items() if (match := _NAME.fullmatch(name))
    }
    if not sizes:
        raise FileNotFoundError(
            f"thresher's part of this checkpoint is not in {folders[0]}; copy that with the rest"
        )
    # A run with another number of ranks may have saved here before.
    size = sizes[max(sizes, key=lambda path: path.stat().st_mtime_ns)]
    names = [f"rank{rank}-of-{size}.pt" for rank in range(size)]
    missing = [name for name in names if name not in paths]
    if missing and (own_name() in missing or own_name() not in names):
        raise FileNotFoundError(
            f"{folders[0]} lacks {missing[0]}; each rank needs its own file, or else those of all "
            f"{size} ranks that saved"
        )
    loaded = {name: _load(paths[name], folders) for name in ([own_name()] if missing else names)}
    return loaded.get(own_name()), [] if missing else list(loaded.values())


def _replace(path: Path, fill: Callable[[IO[bytes]], None]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        fill(file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _load(path: Path, folders: tuple[Path, ...]) -> dict[str, Any]:
    try:
        saved: dict[str, Any] = torch.load(path, weights_only=True, mmap=True, map_location="cpu")
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or cannot be read: {error}") from error
    if (version := saved.get("version")) not in (1, VERSION):
        raise ValueError(f"{path} has version {version}, and this thresher reads up to {VERSION}")
    places = (folder / path.with_suffix(".npz").name for folder in (path.parent, *folders))
    beside = next((each for each in places if each.exists()), path.with_suffix(".npz"))
    for kind, names in saved.pop("arrays", {}).items():
        saved["state"][kind] = _Arrays(beside, kind, names)
    return saved


class _Arrays(Mapping[str, torch.Tensor]):
    """One kind of a state's arrays, each of which is read when it is asked for."""

    def __init__(self, path: Path, kind: str, names: list[str]) -> None:
        self._path = path
        self._entries = {name: f"{kind}.{number}" for number, name in enumerate(names)}

    def __getitem__(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        try:
            return torch.from_numpy(self._archive[entry])
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{self._path} is damaged, or cannot be read: {error}") from error

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @functools.cached_property
    def _archive(self) -> Any:
        return np.load(self._path)
