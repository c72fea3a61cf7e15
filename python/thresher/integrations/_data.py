"""Makes sites that have the same data read different parts of it.

Where workers come and go or differ in speed, a plain loader gets its rows from a `BatchSampler`.
Otherwise each of n sites begins with its own nth of the items, and then goes on to those of the
next site. Either way, an epoch is as long as without thresher.

A site that joins or resumes a job begins as far into that order as the job has got.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from thresher.torch import BatchSampler, Replica, _fingerprints

# Samplers that give each row once in an epoch, by their names, and whether they shuffle.
_PLAIN_SAMPLERS = {"RandomSampler": True, "SeedableRandomSampler": True, "SequentialSampler": False}


class Turn(NamedTuple):
    """This site's number among `sites`."""

    site: int
    sites: int
    # Whether the others may be anywhere in their epochs, as in an elastic job.
    unaligned: bool = False
    # How many batches a site would have read if it had been in the job from its first step.
    missed: int = 0


class _Reordered:
    """Acts as `inner` does, but gives its items in an order of this site's own."""

    _inner: Any
    _turn: Callable[[], Turn]

    def __init__(self, inner: Any, turn: Callable[[], Turn]) -> None:
        vars(self).update(_inner=inner, _turn=turn)

    def __iter__(self) -> Iterator[Any]:
        """The items that the site has missed come last."""
        turn = self._turn()
        first, items = self._items_in(turn.missed), self._in_turn(turn)
        if 0 < (length := _pass_over(items, first)) < first:
            first, items = first % length, self._in_turn(turn)
            _pass_over(items, first)
        yield from items
        yield from itertools.islice(self._in_turn(turn), first)

    def _items_in(self, batches: int) -> int:
        return batches

    def _in_turn(self, turn: Turn) -> Iterator[Any]:
        """Goes through `inner` once for each site's items."""
        site, sites, *_ = turn
        for owner in range(site, site + sites):
            # Each run of items is dealt from another site, so that no period in the data matters.
            dealer = random.Random(0)
            starts = (dealer.randrange(sites) for _ in itertools.count())
            owners = (start + offset for start in starts for offset in range(sites))
            dealt = zip(self._inner, owners, strict=False)
            yield from (item for item, to in dealt if (to - owner) % sites == 0)

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":  # As while it is unpickled.
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)


class _Stream(_Reordered, IterableDataset[Any]):
    _batch_rows: int

    def __init__(self, inner: Any, turn: Callable[[], Turn], batch_rows: int) -> None:
        vars(self).update(_inner=inner, _turn=turn, _batch_rows=batch_rows)

    def _items_in(self, batches: int) -> int:
        worker = torch.utils.data.get_worker_info()
        return batches * self._batch_rows // (1 if worker is None else worker.num_workers)

    def __getstate__(self) -> dict[str, Any]:
        """A loader's workers get the turn as it is when they start."""
        # With no arguments, `_replace` returns an equal turn. Unlike a lambda, it can be pickled.
        return vars(self) | {"_turn": self._turn()._replace}


class _Indices(_Reordered):
    """For a sampler, which may shuffle anew on each pass and so is gone through once."""

    def __iter__(self) -> Iterator[Any]:
        site, sites, unaligned, missed = self._turn()
        if (sites == 1 and missed == 0) or not has_length(self._inner):
            yield from super().__iter__()
            return
        items = list(self._inner)
        if unaligned and site > 0:
            random.Random(site).shuffle(items)
        items = [
            each for owner in range(site, site + sites) for each in items[owner % sites :: sites]
        ]
        first = missed % max(1, len(items))
        yield from items[first:] + items[:first]


class _Dealt(_Reordered):
    """Acts as the batch sampler `inner` does, but takes its batches from the job's sequence."""

    def __init__(self, inner: Any, sampler: BatchSampler) -> None:
        batches = itertools.chain.from_iterable(itertools.repeat(sampler))
        vars(self).update(_inner=inner, _batches=batches, _num_unused=0)

    def __iter__(self) -> Iterator[list[int]]:
        unused, vars(self)["_num_unused"] = min(self._num_unused, len(self)), 0
        yield from itertools.repeat([], unused)
        yield from itertools.islice(self._batches, len(self) - unused)


def deal(loader: Any, replica: Replica, undo: contextlib.ExitStack) -> bool:
    """Has the job deal the rows of a plain DataLoader. Returns False for any other."""
    inner = _unwrap(loader)
    own: Any = getattr(inner, "batch_sampler", None)
    if isinstance(own, _Dealt):
        return True
    batches = own.batch_sampler if type(own).__name__ == "BatchSamplerShard" else own
    if type(batches) is not torch.utils.data.BatchSampler or _dispatches(loader):
        return False
    rows: Any = batches.sampler
    if type(rows) is torch.utils.data.DistributedSampler:
        shuffle = rows.shuffle
    elif type(rows).__name__ in _PLAIN_SAMPLERS and not getattr(rows, "replacement", False):
        shuffle = _PLAIN_SAMPLERS[type(rows).__name__]
        if len(rows) != len(inner.dataset):
            return False
    else:
        return False
    readers = getattr(own, "num_processes", getattr(rows, "num_replicas", 1))
    if readers != replica._site.readers or getattr(own, "split_batches", False):
        return False
    sampler = BatchSampler(replica, len(inner.dataset), batches.batch_size, shuffle=shuffle)
    _set(inner, "batch_sampler", _Dealt(own, sampler))
    undo.callback(_set, inner, "batch_sampler", own)
    return True


def spare_rows(loader: Any, batches: int) -> None:
    """For a trainer that resumes by passing over that many batches, which must take no rows."""
    if isinstance(dealt := getattr(_unwrap(loader), "batch_sampler", None), _Dealt):
        vars(dealt)["_num_unused"] = batches


def batch_size_of(loader: Any) -> int | None:
    sampler = getattr(_unwrap(loader), "batch_sampler", None)
    return getattr(sampler, "batch_size", None) or getattr(loader, "batch_size", None)


def hash_of_streams(loaders: Iterable[Any]) -> int:
    """Of the first item of each that is a stream. It is below 2**20.

    Unlike a sampler, a stream may never end or not start again. So it is divided only among sites
    whose hashes are equal.
    """
    streams = [stream for each in loaders if (stream := _stream_of(each)) is not None]
    state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        firsts = [next(iter(each), None) for each in streams]
    random.setstate(state)
    return _fingerprints.of_data(firsts) % 2**20


def divided(
    loader: Any,
    turn: Callable[[], Turn],
    turn_in_streams: Callable[[], Turn],
    undo: contextlib.ExitStack,
) -> Any:
    """A DataLoader is changed in place, so that it loads nothing that this site passes over."""
    inner = _unwrap(loader)
    if not isinstance(inner, DataLoader):
        return loader if isinstance(loader, _Reordered) else _Reordered(loader, turn_in_streams)
    is_stream = isinstance(inner.dataset, IterableDataset)
    name = "dataset" if is_stream else "sampler" if inner.batch_sampler is None else "batch_sampler"
    if not isinstance(own := getattr(inner, name), _Reordered):
        # With Accelerate's dispatcher, one rank reads the batches of all.
        readers = loader.state.num_processes if _dispatches(loader) else 1
        rows = (inner.batch_size or 1) * readers
        _set(inner, name, _Stream(own, turn_in_streams, rows) if is_stream else _Indices(own, turn))
        undo.callback(_set, inner, name, own)
    return loader


def _pass_over(items: Iterator[Any], count: int) -> int:
    """Returns how many there were."""
    return sum(1 for _ in itertools.islice(items, count))


def _dispatches(loader: Any) -> bool:
    return type(loader).__name__.endswith("Dispatcher")


def _unwrap(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)  # Accelerate's loaders wrap PyTorch's.


def _stream_of(loader: Any) -> Iterable[Any] | None:
    if not isinstance(inner := _unwrap(loader), DataLoader):
        return cast(Iterable[Any], inner)
    if not isinstance(inner.dataset, IterableDataset):
        return None
    # One that a loader's workers read may not work anywhere else.
    return inner if inner.num_workers > 0 else inner.dataset


def _set(loader: DataLoader[Any], name: str, value: object) -> None:
    vars(loader)[name] = value  # A DataLoader refuses to have these set.
    loader._iterator = None  # Persistent workers would keep the old one.


def has_length(items: Iterable[Any]) -> bool:
    try:
        len(items)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return False
    return True
