"""Keeps alike what a replica does not train: frozen parameters and buffers."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Mapping

import torch
from torch import nn

import thresher
from thresher.torch import _buffers, _fingerprints, _shards, _site, _wholes
from thresher.torch._site import Site
from thresher.torch._tensors import Trained, plain_name
from thresher.torch._wholes import Whole

_log = logging.getLogger("thresher")


class Rest:
    """Only the tensors that differ between the workers are ever sent. Every rank makes each call.

    Attributes:
        others: Tensors outside the model that a sync merges too, such as an average of its weights.
    """

    def __init__(self, module: nn.Module, trained: Trained, site: Site) -> None:
        self.others: list[torch.Tensor] = []
        self._module = module
        self._trained = trained
        self._site = site
        self._fingerprinter = _fingerprints.Fingerprinter(trained.device)

    def describe(self) -> list[str]:
        lines, buffers = [], self._buffers()
        for name, each in self.wholes().items():
            line = f"{name}, {each.dtype} of shape {tuple(each.shape)}"
            # Workers must agree on which buffers they exchange during training.
            if each.tensor is not None and name in buffers:
                line += (
                    "" if each.tensor.is_contiguous() else f" and strides {each.tensor.stride()}"
                )
                line += ", sharded" if _shards.is_sharded(each.tensor) else ""
            lines.append(line)
        return lines

    def copy_first(self, replica: thresher.Replica, *, frozen_only: bool = False) -> None:
        """Gives every worker rank 0's values."""
        buffers = {} if frozen_only else self._buffers()
        self._site.share(buffers.values())
        _copy(replica, self._differing(replica, self._frozen() | buffers))

    def copy_unsaved(self, replica: thresher.Replica) -> None:
        """The same for buffers that no checkpoint holds, such as random features.

        Some are caches, so those whose shapes differ between the workers are left alone.
        """
        unsaved = {
            f"{prefix}.{name}": module._buffers.get(name)
            for prefix, module in self._module.named_modules()
            for name in sorted(module._non_persistent_buffers_set)
        }
        usable = {
            name: each
            for name, each in unsaved.items()
            if each is not None and _buffers.can_travel(each, self._site)
        }
        own = {n: repr((usable[n].shape, usable[n].dtype)) if n in usable else "" for n in unsaved}
        first, *others = self._site.gather(lambda: own)
        forms = {n: form * all(each.get(n) == form for each in others) for n, form in first.items()}
        unlike = _unlike(replica, torch.tensor(list(map(_fingerprints.of_data, forms.values()))))
        alike = {n: usable[n] for n, odd in zip(forms, unlike, strict=True) if forms[n] and not odd}
        _copy(replica, self._differing(replica, alike))

    def merge(self, replica: thresher.Replica, *, averages: bool) -> None:
        """Within a sync: gives every worker the mean, or else the first worker's values.

        Of the buffers, only running statistics are averaged. The mean of two masks is no mask, and
        that of two codebooks can be worse than either.
        """
        others = {f"(other).{number}": each for number, each in enumerate(self.others)}
        frozen, buffers = self._frozen() | others, self._buffers()
        if self._site.group is not None:
            self._average_in_site(each for each in buffers.values() if each.is_floating_point())
        self._site.share(buffers.values())

        copied = {name for name, each in buffers.items() if not _buffers.is_statistic(name, each)}
        if self._site.has_own:
            copied = copied.union(*self._site.gather(lambda: copied))

        def is_averaged(each: Whole) -> bool:
            return averages and each.dtype.is_floating_point and each.name not in copied

        differing = self._differing(replica, frozen | buffers)
        _copy(replica, list(itertools.filterfalse(is_averaged, differing)))
        for bucket in _site.in_buckets(filter(is_averaged, differing), lambda each: each.nbytes):
            _average(replica, bucket)

    def wholes(self) -> dict[str, Whole]:
        return _wholes.wholes(self._site, self._frozen() | self._buffers())

    def fingerprints_of(self, tensors: Iterable[Whole]) -> torch.Tensor:
        return _wholes.fingerprints(self._site, self._fingerprinter, tensors)

    def _average_in_site(self, buffers: Iterable[torch.Tensor]) -> None:
        whole = (
            each.data
            for each in buffers
            if _shards.mesh_of(each) is None and not self._site.is_own(each)
        )
        for bucket in _site.in_buckets(whole, lambda each: 8 * each.numel()):
            # In float64, equal values keep their bits.
            sums = self._site.sum(torch.cat([each.cpu().double().flatten() for each in bucket]))
            for each, total in zip(bucket, sums.split([b.numel() for b in bucket]), strict=True):
                each.copy_(total.view(each.shape) / len(self._site.ranks))

    def _frozen(self) -> dict[str, torch.Tensor]:
        return {
            plain_name(name): each
            for name, each in self._module.named_parameters()
            if each not in self._trained and _buffers.can_travel(each, self._site)
        }

    def _buffers(self) -> dict[str, torch.Tensor]:
        slots = _buffers.slots_of(self._module, self._site)
        return {name: getattr(*slot) for name, slot in slots.items()}

    def _differing(
        self, replica: thresher.Replica, tensors: Mapping[str, torch.Tensor]
    ) -> list[Whole]:
        wholes = _wholes.wholes(self._site, tensors).values()
        return list(itertools.compress(wholes, _unlike(replica, self.fingerprints_of(wholes))))


def _unlike(replica: thresher.Replica, own: torch.Tensor) -> list[bool]:
    """For each number: whether any worker has another than the first."""
    if len(own) == 0:
        return []
    first = own.clone()
    replica._broadcast(first.view(torch.uint8).numpy())
    shares = (own != first).float()
    replica._average(shares.numpy())
    return (shares > 0).tolist()


def _copy(replica: thresher.Replica, tensors: list[Whole]) -> None:
    done, total = 0, sum(each.nbytes for each in tensors)
    for bucket in _site.in_buckets(tensors, lambda each: each.nbytes):
        packed = torch.cat([each.read().view(-1).view(torch.uint8) for each in bucket])
        for piece in packed.split(_site.BUCKET_BYTES):  # So that the progress shows.
            if total > 1e6:
                _log.warning(
                    "thresher: frozen weights or buffers differ, so all get the first worker's: "
                    "%.1f of %.1f MB",
                    done / 1e6,
                    total / 1e6,
                )
            replica._broadcast(piece.numpy())
            done += len(piece)
        for each, raw in zip(bucket, packed.split([b.nbytes for b in bucket]), strict=True):
            each.write(raw.clone().view(each.dtype))  # The copy is aligned for that type.


def _average(replica: thresher.Replica, tensors: list[Whole]) -> None:
    """Over the workers that count, and whose value is finite. Without any, a value stays."""
    own = torch.cat([each.read().view(-1).float() for each in tensors])
    counts = own.isfinite() & (not replica._left_out)
    packed = torch.stack([own.where(counts, 0), counts.float()])
    replica._average(packed.view(-1).numpy())
    means = torch.where(packed[1] > 0, packed[0] / packed[1], own)
    for each, mean in zip(tensors, means.split([t.shape.numel() for t in tensors]), strict=True):
        each.write(mean)
