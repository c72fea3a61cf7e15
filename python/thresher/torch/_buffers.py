"""Keeps the workers' buffers close during training, with a piece of them in each exchange."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from thresher.torch import _shards, _site
from thresher.torch._site import Site
from thresher.torch._tensors import plain_name

# The shared buffers are a copy in host memory. Those that do not fit are equal only after a sync.
_MOST_BYTES = 64 << 20
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 4 << 10, 64 << 10
# Most large buffers never change, so an exchange looks at only a few of the pieces that have not.
_PIECES_LOOKED_AT = 16
_WORD = 4


def can_travel(tensor: torch.Tensor, site: Site) -> bool:
    usable = not nn.parameter.is_lazy(tensor) and _site.is_dense(tensor)
    return usable and not site.stays_here(tensor)


def slots_of(model: nn.Module, site: Site) -> dict[str, tuple[nn.Module, str]]:
    """The buffers that a checkpoint holds, each as its module and its name there.

    The others are mostly caches, whose sizes can differ between workers.
    """
    return {
        plain_name(f"{prefix}.{name}".lstrip(".")): (module, name)
        for prefix, module in model.named_modules()
        for name, each in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and can_travel(each, site)
    }


def is_whole(buffer: torch.Tensor, site: Site) -> bool:
    """Whether every rank of the site has a copy of all of it."""
    return not _shards.is_sharded(buffer) and not site.is_one_of_many(buffer)


def is_statistic(name: str, buffer: torch.Tensor) -> bool:
    """Whether it is a running mean or variance, of which each worker has a sample."""
    return buffer.is_floating_point() and name.rpartition(".")[2].startswith("running_")


class SharedBuffers:
    """The buffers as all workers know them. They go with the shared weights.

    Running statistics become the workers' mean. Other buffers follow the first worker's, as they do
    under DistributedDataParallel. They lie end to end in one run of bytes, with the statistics
    first and in fp32. That run is cut into pieces, and those that change take turns. A note has one
    piece, and its topic is the place of that piece's first byte.

    A site sends its first rank's. A buffer that is sharded, or a rank's own, waits for a sync.
    """

    def __init__(self, model: nn.Module, site: Site, device: torch.device) -> None:
        self._device = device
        slots = slots_of(model, site)
        buffers = {name: getattr(*slot) for name, slot in slots.items()}
        buffers = {name: each for name, each in buffers.items() if is_whole(each, site)}
        by_size = sorted(buffers, key=lambda name: buffers[name].nbytes)
        totals = itertools.accumulate(buffers[name].nbytes for name in by_size)
        names = [name for name, total in zip(by_size, totals, strict=True) if total <= _MOST_BYTES]
        statistics = [name for name in names if is_statistic(name, buffers[name])]
        names = statistics + [name for name in names if name not in statistics]
        self._names = names
        self._slots = [slots[name] for name in names]
        self._num_statistics = len(statistics)
        self._sizes = [len(self._bytes_of(place)) for place in range(len(names))]
        self._starts = [0, *itertools.accumulate(size + -size % _WORD for size in self._sizes)]
        self._piece_bytes = _LEAST_PIECE_BYTES
        self._hidden: dict[torch.Tensor, torch.Tensor] = {}  # The own values of those shown.
        self.reset()

    def places(self) -> dict[str, int]:
        """Where each buffer begins in the run, if its values are there in the order of its rows."""
        starts = zip(self._names, self._slots, self._starts, strict=False)
        return {name: start for name, slot, start in starts if getattr(*slot).is_contiguous()}

    def size_pieces(self, selected: float) -> None:
        """Makes a piece about a tenth of an exchange that has `selected` values."""
        size = min(max(int(selected / 32), _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        self._piece_bytes = size - size % _WORD

    @torch.inference_mode(False)  # Training writes to what this makes.
    def reset(self) -> None:
        """For when the workers' own buffers are equal."""
        self._shared = self._gather(0, self._starts[-1])
        self._changing: list[int] = []  # The pieces that have come back with a result.
        self._sent: tuple[int, int, torch.Tensor] | None = None  # Its exchange, piece and bytes.

    def write(self, exchange: int) -> tuple[int, NDArray[np.float32], bytes] | None:
        """An exchange that starts again after a resume gets the same note as before."""
        if self._sent is None or self._sent[0] != exchange:
            piece = self._choose(exchange)
            self._sent = None if piece is None else (exchange, piece, self._own(piece))
        if self._sent is None:
            return None
        _, piece, own = self._sent
        cut = self._statistics_in(piece)
        topic = self._range(piece)[0]
        return topic, own[:cut].view(torch.float32).numpy(), own[cut:].numpy().tobytes()

    def read(self, topic: int, means: NDArray[np.float32], data: bytes) -> None:
        begin, end = self._range(piece := topic // self._piece_bytes)
        result = torch.frombuffer(bytearray(means.tobytes() + data), dtype=torch.uint8)
        own, sent, self._sent = self._own(piece), self._sent, None
        before = sent[2] if sent is not None and sent[1] == piece else own
        self._shared[begin:end] = result
        if piece not in self._changing:
            bisect.insort(self._changing, piece)
        # A value that all workers agree on, such as a count, keeps the steps that it took since.
        own, before, result = (each.view(torch.int32) for each in (own, before, result))
        self._scatter(begin, own.where(before == result, result).view(torch.uint8))

    def revert_statistics(self) -> None:
        """Goes back to the shared running statistics, since broken weights spoil its own."""
        self._scatter(0, self._shared[: self._starts[self._num_statistics]])

    @contextlib.contextmanager
    def shown(self, *, keeps_edits: bool) -> Iterator[None]:
        """A buffer that takes another shape meanwhile, as a cache may, stays as it is."""
        before = {slot: each for slot in self._slots if (each := getattr(*slot)) is not None}
        self._hidden = {each: each.clone() for each in before.values()}
        self._scatter(0, self._shared)
        shown = {each: each.clone() for each in self._hidden} if keeps_edits else {}
        try:
            yield
        finally:
            hidden, self._hidden = self._hidden, {}
            for slot, old in before.items():
                now = getattr(*slot)
                if now is None or now.shape != hidden[old].shape:
                    continue
                if not keeps_edits or torch.equal(now.cpu(), shown[old].cpu()):
                    now.data.copy_(hidden[old])

    def own(self, buffers: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """This worker's own values of those, also while the shared ones are shown."""
        return {name: self._hidden.get(each, each) for name, each in buffers.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "piece_bytes": self._piece_bytes,
            "shared": self._shared.clone(),
            "changing": list(self._changing),
            "sent": self._sent,
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Without a state that fits, the model's own buffers stand in until they are exchanged."""
        self.reset()
        if state is None or state["shared"].shape != self._shared.shape:
            return
        self._shared.copy_(state["shared"])
        if state["piece_bytes"] == self._piece_bytes:
            self._changing, sent = list(state["changing"]), state["sent"]
            self._sent = sent and (sent[0], sent[1], sent[2].to("cpu", copy=True))

    def __len__(self) -> int:
        return len(self._slots)

    def _choose(self, exchange: int) -> int | None:
        """Workers whose buffers change alike choose the same piece."""
        count = -(-self._starts[-1] // self._piece_bytes)
        first = exchange * _PIECES_LOOKED_AT
        following = [each + 1 for each in self._changing[-1:] if each + 1 < count]
        in_turn = ((first + i) % count for i in range(min(count, _PIECES_LOOKED_AT)))
        for piece in (*following, *in_turn):
            if piece not in self._changing:
                begin, end = self._range(piece)
                if not torch.equal(self._gather(begin, end), self._shared[begin:end]):
                    return piece
        return self._changing[exchange % len(self._changing)] if self._changing else None

    def _own(self, piece: int) -> torch.Tensor:
        """A statistic that a bad step has spoilt is replaced by the shared one."""
        begin, end = self._range(piece)
        own, cut = self._gather(begin, end), self._statistics_in(piece)
        statistics = own[:cut].view(torch.float32)
        shared = self._shared[begin:][:cut].view(torch.float32)
        statistics.copy_(statistics.where(statistics.isfinite(), shared))
        return own

    def _range(self, piece: int) -> tuple[int, int]:
        return piece * self._piece_bytes, min((piece + 1) * self._piece_bytes, self._starts[-1])

    def _statistics_in(self, piece: int) -> int:
        begin, end = self._range(piece)
        return max(0, min(end, self._starts[self._num_statistics]) - begin)

    def _bytes_of(self, place: int) -> torch.Tensor:
        """A view, unless it is a statistic that is not in fp32."""
        if (buffer := getattr(*self._slots[place])) is None:
            return torch.empty(0, dtype=torch.uint8)
        part = _site.flat(buffer)
        return (part.float() if place < self._num_statistics else part).view(torch.uint8)

    def _overlaps(self, begin: int, end: int) -> Iterator[tuple[int, torch.Tensor, slice, slice]]:
        """Each buffer's place and bytes, with the overlap's place in those and in the range.

        A buffer whose size has changed is passed over, and is equal again after a sync.
        """
        first = bisect.bisect_right(self._starts, begin) - 1
        for place in range(first, bisect.bisect_left(self._starts, end)):
            start, own = self._starts[place], self._bytes_of(place)
            low, high = max(begin, start), min(end, start + len(own))
            if len(own) == self._sizes[place] and low < high:
                yield place, own, slice(low - start, high - start), slice(low - begin, high - begin)

    def _gather(self, begin: int, end: int) -> torch.Tensor:
        # A piece is put together on the device, so that it takes one copy to the host.
        device = self._device if end - begin <= _MOST_PIECE_BYTES else "cpu"
        values = torch.zeros(end - begin, dtype=torch.uint8, device=device)
        for _, own, there, here in self._overlaps(begin, end):
            values[here] = own[there]
        return values.cpu()

    def _scatter(self, begin: int, values: torch.Tensor) -> None:
        values = values.to(self._device) if len(values) <= _MOST_PIECE_BYTES else values
        for place, own, there, here in self._overlaps(begin, begin + len(values)):
            own[there] = values[here]
            buffer = getattr(*self._slots[place])
            if place < self._num_statistics and buffer.dtype != torch.float32:
                _site.flat(buffer).copy_(own.view(torch.float32))


class NoteReader:
    """A follower's side of SharedBuffers: puts the buffers together from the notes."""

    def __init__(self) -> None:
        self._copies: dict[int, torch.Tensor] = {}  # By their places in the run.
        self._changed: set[int] = set()

    def put(self, place: int, name: str, values: torch.Tensor) -> None:
        """Takes a buffer's values, which later notes change."""
        dtype = torch.float32 if is_statistic(name, values) else values.dtype
        self._copies[place] = values.to(dtype, copy=True)

    def read(self, topic: int, means: NDArray[np.float32], data: bytes) -> None:
        piece = torch.frombuffer(bytearray(means.tobytes() + data), dtype=torch.uint8)
        for place, each in self._copies.items():
            low, high = max(topic, place), min(topic + len(piece), place + each.nbytes)
            if low < high:
                raw = each.view(-1).view(torch.uint8)
                raw[low - place : high - place] = piece[low - topic : high - topic]
                self._changed.add(place)

    def take_changed(self) -> dict[int, torch.Tensor]:
        changed, self._changed = self._changed, set()
        return {place: self._copies[place] for place in changed}
