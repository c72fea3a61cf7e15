"""Lets the ranks of a process group agree on a job: its settings, its name and its shards."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn

import thresher
from thresher import _options
from thresher.torch import _embedded, _job_name
from thresher.torch._group import Group


def check_alike(group: Group, **settings: object) -> None:
    """Raises on every rank unless all have the same version of thresher and the same `settings`."""
    own = {"thresher's version": thresher.__version__, **settings}
    ranks = group.gather(lambda: own)
    for name in own:
        if len(set(values := tuple(each[name] for each in ranks))) > 1:
            raise ValueError(f"{name} differs between the ranks: {values}")


def meet(
    group: Group,
    module: nn.Module,
    known: Mapping[str, Any],
    placement: _embedded.Placement,
    cleanup: contextlib.ExitStack,
) -> tuple[dict[str, Any], thresher.Server | None]:
    """Returns the options for joining the job, and this rank's embedded shard if it has one.

    `known` has the options that the user has set. Unless they name running shards, each node
    embeds a shard, which runs until `cleanup` is closed.
    """
    external = _options.has_shards(known)
    ranks = group.gather(lambda: (external, _job_name.new_run(module, dist.get_rank())))
    _embedded.check_agreement([has_servers for has_servers, _ in ranks])
    _, run = ranks[0]
    names = {"job": known.get("job", _job_name.default(module, run)), "run": known.get("run", run)}
    if external:
        return names | {name: known[name] for name in _options.SHARDS if name in known}, None
    access, server = _embedded.start_shards(group, placement, cleanup)
    return names | access, server
