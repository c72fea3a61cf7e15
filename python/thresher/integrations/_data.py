"""Makes sites that have the same data read different parts of it."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset


class Turn(NamedTuple):
    """This site's number among `sites`."""

    site: int
    sites: int
    # Whether the others may be anywhere in their epochs, as in an elastic job.
    unaligned: bool = False


class _Reordered:
    """Gives what `inner` gives, in an order of this site's own. Otherwise it acts as `inner` does.

    Of n sites, each begins with every nth item, and then goes on to the items of the next site. So
    sites with the same data read disjoint parts for as long as there are any, and a site that has
    data of its own still reads all of it.
    """

    def __init__(self, inner: Any, turn: Callable[[], Turn]) -> None:
        self._inner = inner
        self._turn = turn

    def __iter__(self) -> Iterator[Any]:
        site, sites, _ = self._turn()
        for first in range(site, site + sites):
            yield from itertools.islice(self._inner, first % sites, None, sites)

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":  # As while it is unpickled.
            raise AttributeError(name)
        return getattr(self._inner, name)


class _Stream(_Reordered, IterableDataset[Any]):
    def __getstate__(self) -> dict[str, Any]:
        """A loader's workers get the turn as it is when they start."""
        return {"_inner": self._inner, "_turn": self._turn()._replace}


class _Indices(_Reordered):
    """For a sampler, which may shuffle anew on each pass and so is gone through once."""

    def __iter__(self) -> Iterator[Any]:
        site, sites, unaligned = self._turn()
        if sites == 1 or not _has_length(self._inner):
            yield from super().__iter__()
            return
        items = list(self._inner)
        if unaligned and site > 0:
            random.Random(site).shuffle(items)
        for first in range(site, site + sites):
            yield from items[first % sites :: sites]


def divided(loader: Any, turn: Callable[[], Turn], undo: contextlib.ExitStack) -> Any:
    """A DataLoader is changed in place, so that it loads nothing that this site passes over."""
    inner = getattr(loader, "base_dataloader", loader)  # Accelerate's loaders wrap PyTorch's.
    if not isinstance(inner, DataLoader):
        return loader if isinstance(loader, _Reordered) else _Reordered(loader, turn)
    kind: type[_Reordered]
    if isinstance(inner.dataset, IterableDataset):
        name, kind = "dataset", _Stream
    else:
        name, kind = "sampler" if inner.batch_sampler is None else "batch_sampler", _Indices
    if not isinstance(own := getattr(inner, name), _Reordered):
        _set(inner, name, kind(own, turn))
        undo.callback(_set, inner, name, own)
    return loader


def _set(loader: DataLoader[Any], name: str, value: object) -> None:
    vars(loader)[name] = value  # A DataLoader refuses to have these set.
    loader._iterator = None  # Persistent workers would keep the old one.


def _has_length(items: Iterable[Any]) -> bool:
    try:
        len(items)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return False
    return True
