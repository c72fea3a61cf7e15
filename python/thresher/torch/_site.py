"""The ranks that hold one copy of a model, and so make up one worker."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel

from thresher.torch import _layout, _model, _shards
from thresher.torch._fingerprints import Fingerprinter
from thresher.torch._group import Group
from thresher.torch._shards import local, mesh_of

T = TypeVar("T")

# Bounds the copies that are made to move many tensors at once.
BUCKET_BYTES = 64 << 20

# For each default group: the sites' own groups, by their ranks.
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, Group]]
_groups = weakref.WeakKeyDictionary()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values fill a run of memory, in whatever order."""
    values = local(tensor).detach()
    if not _model.is_plain(values):
        return False
    return values.is_contiguous() or values.stride() == _model.bucket_strides(values)


def in_buckets(items: Iterable[T], size_bytes: Callable[[T], int]) -> Iterator[list[T]]:
    bucket: list[T] = []
    filled = 0
    for item in items:
        if bucket and filled + size_bytes(item) > BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += size_bytes(item)
    if bucket:
        yield bucket


class Site:
    """Each value of a tensor is in the part of exactly one rank, which keeps its state.

    A tensor that each rank has for itself, such as its own expert, is wholly in that rank's part.
    So it is shared with the same rank of the other sites.

    Attributes:
        ranks: In the default process group, or [0] without one.
        group: None for a site of one process.
        description: How it is made up. An exact state loads only where that is the same.
        has_own: Whether it has several ranks, and any has a tensor of its own.
        has_own_parameters: Likewise. Its ranks' optimizers may then differ.
        readers: How many different batches its ranks read in a step. Under tensor parallelism,
            several read the same.
        reader: Which of those this rank reads.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        ddp = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        self._sharded = [each for each in model.modules() if _is_a(each, "FSDPModule")]
        self.reshard()
        meshes = list({mesh_of(each): None for each in model.parameters()}.keys() - {None})
        self._mesh: Any = max(meshes, key=lambda mesh: (mesh.size(), mesh.ndim), default=None)
        self._data_mesh = _mesh_of_fsdp(self._sharded)
        spanning = [each for each in meshes if not self._is_uncut(each)]
        teams = {tuple(sorted(each.mesh.flatten().tolist())) for each in spanning}
        teams |= {tuple(dist.get_process_group_ranks(each.process_group)) for each in ddp}
        if len(teams) > 1:
            raise ValueError(
                f"parts of the model span different ranks, {sorted(teams)}; all must span the site"
            )
        self.ranks = (
            list(teams.pop()) if teams else [dist.get_rank() if dist.is_initialized() else 0]
        )
        self.group: Group | None = None
        self.description = "one process"
        if len(self.ranks) > 1 and meshes:
            self.group = _own_group(*_group_around(self.ranks, self._mesh))
            shapes = sorted({" x ".join(map(str, each.shape)) for each in meshes})
            kind = "FSDP2" if self._sharded else "DTensors"
            self.description = f"{kind} over {' and '.join(shapes)} ranks"
        elif len(self.ranks) > 1:
            users = Group(ddp[0].process_group, device)
            self.group = _own_group(users, list(range(users.size)))
            self.description = f"DDP over {len(self.ranks)} ranks"
        ignored = list(_ignored_by_ddp(model))
        # A module may replace its buffers, so they are looked up each time.
        self._own_buffers = [(module, name) for module, name in ignored if name in module._buffers]
        self._own = {getattr(module, name) for module, name in ignored}
        self._own |= self._find_own(model, ddp) if self.group else set()
        own = [len(self._own), sum(isinstance(each, nn.Parameter) for each in self._own)]
        counts = self.sum(torch.tensor(own)).tolist() if self.group else [0, 0]
        self.has_own, self.has_own_parameters = map(bool, counts)
        self.reader, self.readers = self._find_reader(ddp)

    @property
    def rank(self) -> int:
        return self.group.rank if self.group else 0

    def is_own(self, tensor: torch.Tensor) -> bool:
        """Whether each rank has a tensor of its own in this one's place."""
        return tensor in self._own or any(
            tensor is getattr(module, name) for module, name in self._own_buffers
        )

    def is_one_of_many(self, tensor: torch.Tensor) -> bool:
        """`is_own`, in a site of several ranks."""
        return self.group is not None and self.is_own(tensor)

    def stays_here(self, tensor: torch.Tensor) -> bool:
        """Whether it is a rank's own, and the other workers are ranks of the same process group."""
        beside_others = self.group is None and dist.is_initialized() and dist.get_world_size() > 1
        return beside_others and self.is_own(tensor)

    def part(self, tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
        """This rank's values of a dense tensor: a flat view, in the order of memory.

        `like` is the model's tensor that it belongs to, if it is a gradient or a state.
        """
        values = flat(tensor)
        part = self._range(len(values), tensor if like is None else like)
        return values[part.start : part.stop]

    def runs(self, tensor: torch.Tensor) -> tuple[int, Any]:
        """Where `part` is in the whole tensor, as in `thresher.SiteOptions`."""
        return tensor.numel(), _shards.runs(tensor, self._range(local(tensor).numel(), tensor))

    def share(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives each rank's part to the others that hold those values. Call it on every rank."""
        if self.group is None:
            return
        for holders, alike in itertools.groupby(tensors, self._holders):
            if holders is not None:
                flats = map(flat, alike)
                for bucket in in_buckets(flats, lambda each: each.nbytes):
                    _all_gather(bucket, Group(holders, self.group.device))

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over the ranks, on the CPU."""
        return self.group.sum(values) if self.group else values.cpu()

    def gather(self, work: Callable[[], T], failure: str = "of this site has failed") -> list[T]:
        """See `Group.gather`."""
        return self.group.gather(work, failure) if self.group else [work()]

    def of_each_optimizer(self, own: T) -> list[T]:
        """What each rank has of its optimizers, or only this rank's if those are all alike."""
        return self.gather(lambda: own) if self.has_own_parameters else [own]

    @property
    def own_optimizer(self) -> int:
        """This rank's place in what `of_each_optimizer` gives."""
        return self.rank if self.has_own_parameters else 0

    def reshard(self) -> None:
        """Drops FSDP's whole copies of the weights, which outlast a forward pass."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]

    def _find_own(self, model: nn.Module, ddp: list[DistributedDataParallel]) -> set[torch.Tensor]:
        """The parameters whose gradients nothing averages over the ranks."""
        assert self.group is not None
        plain: list[torch.Tensor] = [each for each in model.parameters() if mesh_of(each) is None]
        if ddp:
            averaged = {p for each in ddp for p in _model.replicated_parameters(each).values()}
            return set(plain).difference(averaged)
        if self._sharded:
            return set(plain)
        # Under tensor parallelism alone, a plain tensor is a replica unless it starts differently.
        plain = [each for each in plain if is_dense(each) and not each.is_meta]
        own = Fingerprinter(self.group.device).of_each(plain)
        rows = self.group.stack(torch.cat([own, own.new_zeros(1)]))
        return set(itertools.compress(plain, (rows != rows[0]).any(0).tolist()))

    def _find_reader(self, ddp: list[DistributedDataParallel]) -> tuple[int, int]:
        if self.group is None or ddp:
            return self.rank, len(self.ranks)
        mesh = self._data_mesh
        readers = [dist.get_rank()] if mesh is None else mesh.mesh.flatten().tolist()
        return readers.index(dist.get_rank()), len(readers)

    def _is_uncut(self, mesh: Any) -> bool:
        """Whether it is FSDP2's alone, beside tensor parallelism that has left a tensor whole."""
        names, every = mesh.mesh_dim_names or (), self._mesh.mesh_dim_names or ()
        return bool(names) and set(names) < set(every) and mesh == self._data_mesh

    def _range(self, size: int, tensor: torch.Tensor) -> range:
        """This rank's part of its shard of the tensor, which has `size` values."""
        if (holders := self._holders(tensor)) is None:
            return range(size)
        width = _layout.slice_size(size, holders.size())
        return range(size)[holders.rank() * width :][:width]

    def _holders(self, tensor: Any) -> dist.ProcessGroup | None:
        """The ranks that hold the same values, unless this is the only one."""
        if self.group is None:
            return None
        if (mesh := mesh_of(tensor)) is None:
            return None if self.is_own(tensor) else self.group.process_group
        placements = list(tensor.placements)
        if any(each.is_partial() and mesh.size(axis) > 1 for axis, each in enumerate(placements)):
            raise ValueError(f"a tensor is placed as {tensor.placements}; expected no Partial")
        is_cut = [not each.is_replicate() for each in placements]
        if self._is_uncut(mesh):
            by_name, mesh = dict(zip(mesh.mesh_dim_names, is_cut, strict=True)), self._mesh
            is_cut = [by_name.get(name, False) for name in mesh.mesh_dim_names]
        axes = [axis for axis in range(mesh.ndim) if mesh.size(axis) > 1]
        copied = [axis for axis in axes if not is_cut[axis]]
        if copied == axes:
            return self.group.process_group
        if len(copied) > 1:
            raise ValueError(
                f"a tensor is placed as {tensor.placements}; one that is sharded may be "
                "replicated along one axis only"
            )
        return mesh.get_group(copied[0]) if copied else None


def refuse_first_fsdp(model: nn.Module) -> None:
    if any(_is_a(each, "FullyShardedDataParallel") for each in model.modules()):
        raise TypeError(
            "FullyShardedDataParallel keeps its weights where thresher cannot follow them; "
            "use torch.distributed.fsdp.fully_shard"
        )


def reshard(model: nn.Module) -> None:
    """As `Site.reshard`, for a model that is in no site."""
    for module in model.modules():
        if _is_a(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The shard in the order of memory. Writing to it spoils no graph, as in a GAN's loop."""
    return _model.in_bucket_order(local(tensor).data)


def _mesh_of_fsdp(modules: list[Any]) -> Any:
    """Its ranks read different batches. FSDP2 has no public way to it."""
    groups = filter(None, (each._get_fsdp_state()._fsdp_param_group for each in modules))
    return max((each.mesh_info.mesh for each in groups), key=lambda m: m.size(), default=None)


def _is_a(module: nn.Module, name: str) -> bool:
    """By name, since importing FSDP takes long."""
    return any(base.__name__ == name for base in type(module).__mro__)


def _ignored_by_ddp(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """As the module that holds each tensor, and its name there."""
    for module in model.modules():
        for path in getattr(module, "_ddp_params_and_buffers_to_ignore", ()):
            prefix, _, name = path.rpartition(".")
            # DDP passes over names that it does not find.
            with contextlib.suppress(AttributeError):
                holder = module.get_submodule(prefix)
                if name in holder._buffers or name in holder._parameters:
                    yield holder, name


def _group_around(ranks: list[int], mesh: Any) -> tuple[Group, list[int]]:
    """One of the user's groups that holds the whole mesh, and the mesh's ranks within it."""
    device = torch.device(mesh.device_type)
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    if mesh.ndim == 1:
        return Group(mesh.get_group(), device), list(range(len(ranks)))
    return Group(dist.distributed_c10d._get_default_group(), device), ranks


def _own_group(users: Group, members: list[int]) -> Group:
    made = _groups.setdefault(dist.distributed_c10d._get_default_group(), {})
    ranks = [dist.get_global_rank(users.process_group, each) for each in members]
    key = (tuple(ranks), users.device.type, dist.get_backend(users.process_group))
    if key not in made:
        name = f"thresher-site-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
        made[key] = users.subgroup(members, name)
    return made[key]


def _all_gather(flats: list[torch.Tensor], group: Group) -> None:
    widths = [_layout.slice_size(len(each), group.size) * each.element_size() for each in flats]
    raw = [each.view(torch.uint8) for each in flats if len(each) > 0]
    widths = [width for width in widths if width > 0]
    if not raw:
        return
    parts = [each[group.rank * width :][:width] for each, width in zip(raw, widths, strict=True)]
    own = torch.cat(
        [
            pad(part, (0, width - len(part))).to(group.device)
            for part, width in zip(parts, widths, strict=True)
        ]
    )
    rows = own.new_empty(group.size, len(own))
    dist.all_gather(list(rows), own, group=group.process_group)
    for each, block in zip(raw, rows.split(widths, dim=1), strict=True):
        each.copy_(block.flatten()[: len(each)])
