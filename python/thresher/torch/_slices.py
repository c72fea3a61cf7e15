"""What the ranks of one worker do together when each exchanges a slice of the gradient.

Such a worker is a node under the hook, or a site under `attach`. Its ranks take the `norm` before
an exchange, and `share` the results after it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from thresher.torch import _layout, _site
from thresher.torch._group import Group

_LONGEST_SEARCH = 2**30  # On CUDA, older versions of PyTorch count the values in 32 bits.
# Above this share of the values, finding the results takes longer than sending whole slices does.
_HIGHEST_SPARSE_DENSITY = 1 / 12


@dataclass
class Bucket:
    """The gradients of one tensor or of several, laid end to end."""

    sizes: list[int]
    whole: torch.Tensor
    # This rank's slice of each tensor, also end to end. It may be a view of `whole`.
    own: torch.Tensor


def norm(slices: Iterable[torch.Tensor], ranks: Group | None, dtype: torch.dtype) -> float:
    """The L2 norm of the worker's whole gradient. An Inf or NaN in any slice shows on all ranks.

    Each of this rank's `slices` is summed in `dtype`. `ranks` is None for a worker of one rank.
    """
    norms = [torch.linalg.vector_norm(each, dtype=dtype).double() for each in slices]
    squares = torch.stack(norms or [torch.zeros((), dtype=torch.float64)]).square().sum().view(1)
    return math.sqrt((ranks.sum(squares) if ranks else squares).item())


def share(buckets: Sequence[Bucket], ranks: Group, *, skipped: bool) -> None:
    """Fills each bucket's `whole` with the results that all `ranks` have in their `own`.

    At a low density, only the values that are not 0 travel. The host waits for the device equally
    often with any number of buckets. If the step was `skipped`, every value becomes NaN.
    """
    if skipped:
        for bucket in buckets:
            bucket.whole.fill_(torch.nan)
        return
    marks = [each.own.bool() for each in buckets]
    counts = ranks.stack(torch.stack([each.count_nonzero() for each in marks])).tolist()
    if sum(map(sum, counts)) > _HIGHEST_SPARSE_DENSITY * sum(len(each.whole) for each in buckets):
        _share_whole_slices(buckets, ranks)
    else:
        _share_nonzero(buckets, marks, counts, ranks)


def _share_whole_slices(buckets: Sequence[Bucket], ranks: Group) -> None:
    tensors = []
    for bucket in buckets:
        start = 0
        for tensor in bucket.whole.split(bucket.sizes):
            width = _layout.slice_size(len(tensor), ranks.size)
            part = tensor[ranks.rank * width :][:width]
            part.copy_(bucket.own[start:][: len(part)])
            tensors.append(tensor)
            start += width
    for batch in _site.in_buckets(tensors, lambda each: each.nbytes):
        _site._all_gather(batch, ranks)


def _share_nonzero(
    buckets: Sequence[Bucket], marks: list[torch.Tensor], counts: list[list[int]], ranks: Group
) -> None:
    """`counts` says how many results each rank has in each bucket."""
    # The indices count through this rank's slices of all the buckets, laid end to end.
    pieces = enumerate(torch.cat(marks).split(_LONGEST_SEARCH))
    indices = torch.cat([each.nonzero().flatten() + n * _LONGEST_SEARCH for n, each in pieces])
    starts = accumulate((len(each.own) for each in buckets), initial=0)
    found = zip(buckets, indices.split(counts[ranks.rank]), starts, strict=False)
    own_values = torch.cat([each.own[index - start].float() for each, index, start in found])
    values = _gather_by_bucket(own_values, counts, ranks)
    places = _gather_by_bucket(_places_in_whole(indices, buckets, ranks), counts, ranks)
    for bucket, where, what in zip(buckets, places, values, strict=True):
        bucket.whole.zero_()
        bucket.whole[where] = what.to(bucket.whole.dtype)


def _places_in_whole(
    indices: torch.Tensor, buckets: Sequence[Bucket], ranks: Group
) -> torch.Tensor:
    """For each index into this rank's slices, the place of that value in its whole bucket."""
    ends, shifts, end = [], [], 0  # For each tensor: where its slice ends, and how far it moves.
    for bucket in buckets:
        # A site's last slices are shorter than the others, where a node's are padded.
        bucket_end = end + len(bucket.own)
        for size, start in zip(bucket.sizes, accumulate(bucket.sizes, initial=0), strict=False):
            width = _layout.slice_size(size, ranks.size)
            shifts.append(start + ranks.rank * width - end)
            ends.append(end := min(end + width, bucket_end))
    slice_ends, slice_shifts = indices.new_tensor([ends, shifts]).unbind()
    return indices + slice_shifts[torch.bucketize(indices, slice_ends, right=True)]


def _gather_by_bucket(
    own: torch.Tensor, counts: list[list[int]], ranks: Group
) -> list[torch.Tensor]:
    longest = max(1, *map(sum, counts))  # So that no collective is empty.
    rows = own.new_empty(ranks.size, longest)
    dist.all_gather(list(rows), pad(own, (0, longest - len(own))), group=ranks.process_group)
    by_rank = [row[: sum(each)].split(each) for row, each in zip(rows, counts, strict=True)]
    return [torch.cat(parts) for parts in zip(*by_rank, strict=True)]
