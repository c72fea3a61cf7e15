"""Each worker's largest values in each chunk of a tensor, as SparseLoCo and DeMo send them."""

import bisect
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn.functional import one_hot

from bench.rivals import collectives
from bench.rivals.method import DENSE_BYTES, WORKERS

SIDE = 64  # A chunk's sides are the largest divisors of its tensor's up to this.


class Chunking:
    """Turns a vector or a matrix into a row for each chunk, and back."""

    def __init__(self, shape: Sequence[int], cosine: bool) -> None:
        self.shape = tuple(shape)
        rows, columns = (1, *shape)[-2:]
        high, wide = (max(d for d in range(1, SIDE + 1) if n % d == 0) for n in (rows, columns))
        self.grid = (rows // high, high, columns // wide, wide)
        self.count, self.length = self.grid[0] * self.grid[2], high * wide
        self.bases = (_cosines(high), _cosines(wide)) if cosine else None

    def split(self, tensor: torch.Tensor) -> torch.Tensor:
        chunks = tensor.view(self.grid).transpose(1, 2)
        if self.bases:
            chunks = self.bases[0] @ chunks @ self.bases[1].T
        return chunks.reshape(self.count, self.length)

    def join(self, rows: torch.Tensor) -> torch.Tensor:
        chunks = rows.view(self.grid[0], self.grid[2], self.grid[1], self.grid[3])
        if self.bases:
            chunks = self.bases[0].T @ chunks @ self.bases[1]
        return chunks.transpose(1, 2).reshape(self.shape)


class Code:
    """A message with `picks[t]` values from each chunk of tensor t.

    It has their places in an Elias-Fano code, and then the values: in bf16, or in 2 bits with
    four bf16 levels for each tensor.
    """

    def __init__(self, chunkings: list[Chunking], picks: list[int], bits: int) -> None:
        self.chunkings, self.picks, self.bits = chunkings, picks, bits
        self.sizes = [each.count * each.length for each in chunkings]
        self.counts = [each.count * k for each, k in zip(chunkings, picks, strict=True)]
        size, self.count = sum(self.sizes), sum(self.counts)
        self.low_bits = (size // self.count).bit_length() - 1
        self.high_bits = self.count + (size >> self.low_bits)
        self.place_bytes = math.ceil((self.count * self.low_bits + self.high_bits) / 8)
        self.level_bytes = 8 * len(chunkings) if bits == 2 else 0
        self.size_bytes = self.place_bytes + self.level_bytes + math.ceil(self.count * bits / 8)

    def encode(self, rows: list[torch.Tensor]) -> torch.Tensor:
        places, values, start = [], [], 0
        for each, k in zip(rows, self.picks, strict=True):
            picked = each.abs().topk(k, sorted=False).indices.sort().values
            values.append(each.gather(1, picked).flatten())
            places.append(
                (start + picked + each.shape[1] * torch.arange(len(each))[:, None]).flatten()
            )
            start += each.numel()
        flat = torch.cat(places).numpy()
        high = np.zeros(self.high_bits, np.int64)
        high[(flat >> self.low_bits) + np.arange(self.count)] = 1
        parts = [_pack(_digits(flat, self.low_bits), high)]
        if self.bits == 2:
            codes, levels = zip(*map(_quantise, values), strict=True)
            parts += [
                torch.cat(levels).view(torch.uint8),
                _pack(_digits(torch.cat(codes).numpy(), 2)),
            ]
        else:
            parts.append(torch.cat(values).bfloat16().view(torch.uint8))
        return torch.cat(parts)

    def decode(self, message: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The places, in all tensors' rows laid end to end, and the values."""
        head, levels, tail = message.tensor_split(
            [self.place_bytes, self.place_bytes + self.level_bytes]
        )
        low, high = np.split(np.unpackbits(head.numpy()), [self.count * self.low_bits])
        places = (np.flatnonzero(high) - np.arange(self.count)) << self.low_bits
        places += _numbers(low, self.count)
        if self.bits != 2:
            return torch.from_numpy(places), tail.clone().view(torch.bfloat16).float()
        codes = _numbers(np.unpackbits(tail.numpy())[: 2 * self.count], self.count)
        codes += 4 * np.repeat(np.arange(len(self.counts)), self.counts)
        return torch.from_numpy(places), levels.clone().view(torch.bfloat16).float()[codes]

    def exchange(self, errors: list[torch.Tensor], taken: float = 1) -> list[torch.Tensor]:
        """Returns the mean of each value over the workers that sent it.

        `taken` times what this worker has sent comes out of `errors`.
        """
        message = self.encode([c.split(e) for c, e in zip(self.chunkings, errors, strict=True)])
        for error, sent in zip(errors, self.spread([message]), strict=True):
            error.sub_(sent, alpha=taken)
        return self.spread(list(collectives.gather(message)))

    def spread(self, messages: list[torch.Tensor]) -> list[torch.Tensor]:
        places, values = map(torch.cat, zip(*map(self.decode, messages), strict=True))
        # scatter_reduce's mean would pass over the values that nobody has sent.
        flat = torch.zeros(sum(self.sizes)).index_add_(0, places, values)
        if len(messages) > 1:
            senders = torch.zeros_like(flat, dtype=torch.uint8)
            senders.index_add_(0, places, torch.ones_like(places, dtype=torch.uint8))
            flat[places] /= senders[places]
        return [
            c.join(part) for c, part in zip(self.chunkings, flat.split(self.sizes), strict=True)
        ]


def densest(
    chunkings: list[Chunking], bits: int, fewer: float, picks: Callable[[int, int], float]
) -> Code:
    """The code with the most values for a budget, if it is exchanged in every step.

    `picks(k, length)` says how many a chunk of that length gives, if a whole one gives k.
    """

    def code(k: int) -> Code:
        counts = [min(max(1, round(picks(k, c.length))), c.length) for c in chunkings]
        return Code(chunkings, counts, bits)

    values = sum(each.count * each.length for each in chunkings)
    budget = DENSE_BYTES * values / fewer / (2 * (WORKERS - 1))
    return code(bisect.bisect(range(1, SIDE**2 + 1), budget, key=lambda k: code(k).size_bytes))


def _cosines(size: int) -> torch.Tensor:
    """The orthonormal DCT-II, with a row for each frequency."""
    steps = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(torch.outer(steps, steps + 0.5) * math.pi / size)
    return (basis / basis.norm(dim=1, keepdim=True)).float()  # type: ignore[no-any-return]


def _quantise(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Four bins, by sign and size, that each stand for the mean of their values.

    SparseLoCo's own bins are evenly spaced, and lose more.
    """
    codes = 2 * (values > 0) + (values.abs() > values.abs().mean())
    members = one_hot(codes, 4).float()
    return codes, (values @ members / members.sum(0).clamp(min=1)).bfloat16()


def _digits(numbers: np.ndarray, width: int) -> np.ndarray:
    return np.ravel(numbers >> np.arange(width)[:, None] & 1)


def _numbers(digits: np.ndarray, count: int) -> np.ndarray:
    planes = digits.reshape(-1, count).astype(np.int64)
    numbers: np.ndarray = (planes << np.arange(len(planes))[:, None]).sum(0)
    return numbers


def _pack(*digits: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.packbits(np.concatenate(digits)))
