"""Keeps alike what a replica does not train: frozen parameters and buffers."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Mapping

import torch
from torch import nn

import thresher
from thresher.torch import _buffers, _fingerprints, _site
from thresher.torch._site import Site
from thresher.torch._tensors import Trained, plain_name

_log = logging.getLogger("thresher")


class Rest:
    """Only the tensors that differ between the workers are ever sent.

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
        lines = []
        for name, tensor in (self._frozen() | self._buffers()).items():
            shard = _site.local(tensor)
            strides = "" if shard.is_contiguous() else f" and strides {shard.stride()}"
            lines.append(f"{name}, {shard.dtype} of shape {tuple(shard.shape)}{strides}")
        return lines

    def copy_first(self, replica: thresher.Replica, *, frozen_only: bool = False) -> None:
        """Gives every worker rank 0's values."""
        buffers = {} if frozen_only else self._buffers()
        differing = self._differing(replica, self._frozen() | buffers)
        self._copy(replica, list(differing.values()))
        self._site.share((differing | buffers).values())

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
        forms = [repr((usable[n].shape, usable[n].dtype)) if n in usable else "" for n in unsaved]
        unlike = self._unlike(
            replica, torch.tensor([_fingerprints.of_data(each) for each in forms])
        )
        alike = {
            n: usable[n] for n, odd in zip(unsaved, unlike, strict=True) if n in usable and not odd
        }
        differing = self._differing(replica, alike)
        self._copy(replica, list(differing.values()))
        self._site.share(differing.values())

    def merge(self, replica: thresher.Replica, *, averages: bool) -> None:
        """Within a sync: gives every worker the mean, or else the first worker's values.

        Of the buffers, only running statistics are averaged. The mean of two masks is no mask, and
        that of two codebooks can be worse than either.
        """
        others = {f"(other).{number}": each for number, each in enumerate(self.others)}
        frozen, buffers = self._frozen() | others, self._buffers()
        means = {name for name, each in frozen.items() if each.is_floating_point()}
        means |= {name for name, each in buffers.items() if _buffers.is_statistic(name, each)}
        means = means if averages else set()
        if self._site.group is not None:
            self._average_in_site(each for each in buffers.values() if each.is_floating_point())
        differing = self._differing(replica, frozen | buffers)
        self._copy(replica, [each for name, each in differing.items() if name not in means])
        parts = (self._site.part(each) for name, each in differing.items() if name in means)
        for bucket in _site.in_buckets(parts, lambda part: 4 * len(part)):
            _average(replica, bucket)
        self._site.share((differing | buffers).values())

    def fingerprints(self) -> bytes:
        """Of this rank's parts."""
        parts = list(map(self._site.part, (self._frozen() | self._buffers()).values()))
        return self._fingerprinter.of_each(parts).cpu().numpy().tobytes()

    def parts_unlike(self, fingerprints: bytes) -> dict[str, torch.Tensor]:
        """What the same rank of another site lacks."""
        own = self.fingerprints()
        return {
            name: self._site.part(tensor)
            for i, (name, tensor) in enumerate((self._frozen() | self._buffers()).items())
            if own[8 * i :][:8] != fingerprints[8 * i :][:8]
        }

    def put(self, parts: Mapping[str, torch.Tensor]) -> None:
        """Takes what `parts_unlike` gave. Call it on every rank."""
        tensors = self._frozen() | self._buffers()
        for name, part in parts.items():
            self._site.part(tensors[name]).copy_(part)
        changed = self._site.sum(torch.tensor([0, *(int(name in parts) for name in tensors)]))[1:]
        self._site.share(each for each, flag in zip(tensors.values(), changed, strict=True) if flag)

    def _average_in_site(self, buffers: Iterable[torch.Tensor]) -> None:
        whole = (
            each.data
            for each in buffers
            if _site.mesh_of(each) is None and not self._site.is_own(each)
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
    ) -> dict[str, torch.Tensor]:
        own = self._fingerprinter.of_each(list(map(self._site.part, tensors.values()))).cpu()
        return dict(itertools.compress(tensors.items(), self._unlike(replica, own)))

    def _unlike(self, replica: thresher.Replica, own: torch.Tensor) -> list[bool]:
        """For each number: whether any rank has another than the same rank of the first worker."""
        if len(own) == 0:
            return []
        first = own.clone()
        replica._broadcast(first.view(torch.uint8).numpy())
        shares = (own != first).float()
        replica._average(shares.numpy())
        return (self._site.sum(shares) > 0).tolist()

    def _copy(self, replica: thresher.Replica, tensors: list[torch.Tensor]) -> None:
        parts = [part.view(torch.uint8) for part in map(self._site.part, tensors) if len(part) > 0]
        # Long parts are cut, so that the progress shows.
        pieces = [piece for part in parts for piece in part.split(_site.BUCKET_BYTES)]
        done, total = 0, sum(map(len, pieces))
        for bucket in _site.in_buckets(pieces, len):
            if total > 1e6:
                _log.warning(
                    "thresher: frozen weights or buffers differ, so all get the first worker's: "
                    "%.1f of %.1f MB",
                    done / 1e6,
                    total / 1e6,
                )
            packed = torch.cat([piece.cpu() for piece in bucket])
            replica._broadcast(packed.numpy())
            for piece, received in zip(bucket, packed.split(list(map(len, bucket))), strict=True):
                piece.copy_(received)
            done += len(packed)


def _average(replica: thresher.Replica, parts: list[torch.Tensor]) -> None:
    """Over the workers that count, and whose value is finite. Without any, a value stays."""
    own = torch.cat([part.cpu().float() for part in parts])
    counts = own.isfinite() & (not replica._left_out)
    packed = torch.stack([own.where(counts, 0), counts.float()])
    replica._average(packed.view(-1).numpy())
    means = torch.where(packed[1] > 0, packed[0] / packed[1], own)
    for part, mean in zip(parts, means.split(list(map(len, parts))), strict=True):
        part.copy_(mean)
