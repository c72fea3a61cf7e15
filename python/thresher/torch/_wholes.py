"""Tensors as the other workers see them: whole, however a site has divided them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from thresher.torch import _shards
from thresher.torch._fingerprints import Fingerprinter
from thresher.torch._site import Site


@dataclass(frozen=True)
class Whole:
    """Call `read` on every rank of the site."""

    site: Site
    name: str  # In the model.
    dtype: torch.dtype
    shape: torch.Size
    tensor: torch.Tensor | None  # None if it is another rank's own.
    owner: int | None = None

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """Its values, contiguous and on the CPU."""
        own = None if self.tensor is None else _shards.whole(self.tensor).cpu().contiguous()
        values = own if self.owner is None else self.site.gather(lambda: own)[self.owner]
        assert values is not None
        return values

    def write(self, values: torch.Tensor) -> None:
        if self.tensor is not None:
            _shards.put(self.tensor, values.view(self.shape))


def wholes(site: Site, tensors: Mapping[str, torch.Tensor]) -> dict[str, Whole]:
    """The same names on every rank. A rank's own tensors have its number in theirs."""
    own = {name: each for name, each in tensors.items() if site.is_one_of_many(each)}
    found = {
        name: Whole(site, name, each.dtype, each.shape, each)
        for name, each in tensors.items()
        if name not in own
    }
    forms = [(name, each.dtype, each.shape) for name, each in own.items()]
    for rank, theirs in enumerate(site.gather(lambda: forms) if site.has_own else ()):
        for name, dtype, shape in theirs:
            tensor = own[name] if rank == site.rank else None
            found[f"{name} of rank {rank}"] = Whole(site, name, dtype, shape, tensor, rank)
    return found


def fingerprints(
    site: Site, fingerprinter: Fingerprinter, each_of: Iterable[Whole]
) -> torch.Tensor:
    """The same on every rank, and on the CPU. Of what several ranks hold, the first's counts."""
    prints = [fingerprinter.of_each([])]
    for each in each_of:
        values = None if each.tensor is None else _shards.whole(each.tensor).contiguous()
        if values is None or site.rank != (each.owner or 0):
            values = torch.zeros(0)  # Its fingerprint is 0.
        prints.append(fingerprinter.of_each([values]))
    return site.sum(torch.cat(prints)) if len(prints) > 1 else prints[0].cpu()
