"""The ways in which a site's ranks can divide a model."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from replicas import Mlp


def shard_over(model, mesh):
    fully_shard(model.layers[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split_over(model, mesh):
    """The second layer is cut by columns, so a rank's values do not lie in a row."""
    plan = {"layers.0": ColwiseParallel(use_local_output=False), "layers.2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def make(kind, seed=0, model=None):
    """A model that spans the whole process group, and this rank's rows of a batch."""
    rank, size, model = dist.get_rank(), dist.get_world_size(), model or Mlp(seed)
    rows = slice(rank, None, size)
    if kind == "ddp":
        model = DistributedDataParallel(model)
    elif kind == "fsdp":
        shard_over(model, init_device_mesh("cpu", (size,)))
    elif kind == "hsdp":
        shard_over(model, init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("copy", "shard")))
    elif kind == "tp":
        split_over(model, init_device_mesh("cpu", (size,)))
        rows = slice(None)
    elif kind == "fsdp and tp":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
        shard_over(split_over(model, mesh["tensor"]), mesh["data"])
        rows = slice(rank // 2, None, size // 2)
    return model, rows
