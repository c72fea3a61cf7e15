"""Sets up a job for a model, and puts its hook in place."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import thresher
from thresher import _core, _dlpack, _fields, _options
from thresher.torch import _embedded, _job, _model, _network, _optimizer, _recipe
from thresher.torch._averager import Averager
from thresher.torch._drift import DriftWatch
from thresher.torch._group import Group
from thresher.torch._hook import Hook
from thresher.torch._layout import RankLayout, slice_size
from thresher.torch._node import NodeAverager
from thresher.torch._serving import Optimizers

_COMPRESSION = _fields.DefaultFloat(_core.HOOK_COMPRESSION)


def register(
    model: nn.Module,
    density: float | None = None,
    *,
    compression: float | None = _COMPRESSION,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    adapt_optimizer: bool | None = None,
    scaler: torch.amp.GradScaler | None = None,
    max_grad_norm: float | None = None,
    check_replicas: bool = True,
    by_node: bool | None = None,
    servers: str | Sequence[str] | None = None,
    job: str | None = None,
    interface: str | None = None,
    advertise: str | None = None,
    port: int = 0,
    metrics_port: int | None = None,
    **options: Any,
) -> Hook:
    """Makes a DistributedDataParallel model average its gradients through thresher.

    Call it on every rank, before the first backward pass.

    Args:
        model: The DistributedDataParallel model, compiled or not.
        density: In place of `compression`: the fraction of the gradient that is sent in a step.
        compression: Picks the density, grain and wire type, so that a worker's bytes are this many
            times fewer than a dense exchange's in fp32. None sends everything.
        optimizer: One, or a list. Without it, the hook finds them at their first step.
        adapt_optimizer: Whether an SGD or an Adam that is set up for dense training steps with the
            momentum and rate that suit the density. By default it does, and True also refuses other
            optimizers. Schedulers and checkpoints keep seeing the original settings.
        scaler: What scales the loss. The hook finds a GradScaler by itself.
        max_grad_norm: Clips each worker's gradient to this L2 norm before it joins the residual.
            Clipping after `backward` is refused.
        check_replicas: Whether to stop the job, within 100 steps, if the ranks' weights differ.
        by_node: Whether the ranks of a node act as one worker. By default they do if there are
            several nodes.
        servers: Running shards. The default is THRESHER_SERVERS, or else one embedded shard on
            each node.
        job: The job's name in errors and metrics. The default is THRESHER_JOB, or else is made
            from the model's class and the launch.
        interface: The interface or IP address on which an embedded shard listens.
        advertise: The host, or host:port, at which other ranks reach it, if that differs.
        port: Its port. 0 picks a free one.
        metrics_port: The port of its Prometheus metrics, which are off by default.
        **options: Further options of `thresher.Client`, such as `method` and `timeout`.
    """
    _dlpack.free_cached_memory()  # NCCL allocates at a group's first collective.
    ddp = _model.unwrap(model)
    group = Group(ddp.process_group, ddp.device)
    parameters: dict[str, nn.Parameter] = {}
    optimizers: list[Optimizer] = []
    placement = _embedded.Placement(interface, advertise, port, metrics_port)
    if options.get("elastic"):
        raise ValueError(
            "DistributedDataParallel ends with any of its ranks, so the hook cannot be elastic; "
            'use attach(model, optimizer, send="gradients", elastic=True)'
        )
    given = _options.only_given({"servers": servers, "url": options.pop("url", None), "job": job})
    known: dict[str, Any] = _options.from_environment(given) | given
    known.pop("run", None)

    def check_and_name_node() -> str:
        parameters.update(_model.averaged_parameters(ddp))
        optimizers.extend(_optimizer.as_list(optimizer))
        _recipe.adaptable(_optimizer.innermost(optimizers), adapt_optimizer)  # For its refusals.
        _check_arguments(scaler, options)
        _embedded.check_shards(_options.has_shards(known), placement, options)
        return _network.node_id()

    _job.check_alike(
        group, by_node=by_node, adapt_optimizer=adapt_optimizer, check_replicas=check_replicas
    )
    layout = RankLayout.choose(group.gather(check_and_name_node), group.rank, by_node)
    with contextlib.ExitStack() as cleanup:
        access, server = _job.meet(group, ddp.module, known, placement, cleanup)
        clients: list[thresher.Client] = []
        sizes = {name: slice_size(p.numel(), layout.num_slices) for name, p in parameters.items()}
        chosen: dict[str, Any] = {name: known[name] for name in _options.KEYS if name in known}
        chosen |= access
        chosen |= _with_format(options, density, compression)

        def connect() -> None:
            client = thresher.Client(
                tensors=sizes,
                rank=layout.worker,
                world_size=layout.num_workers,
                slice=layout.slice,
                num_slices=layout.num_slices,
                max_grad_norm=max_grad_norm,
                **chosen,
            )
            clients.append(cleanup.enter_context(client))
            _place_residual(client, sizes, ddp.device)

        group.gather(connect)
        drift_watch = None
        if check_replicas and group.size > 1:
            drift_watch = DriftWatch(ddp, parameters, group, access["job"])
            cleanup.callback(drift_watch.close)
        if group.size > 1:
            total = sum(each.numel() for each in parameters.values())
            _model.warn_of_buffers(ddp, clients[0].density * total, clients[0].wire)
        served = Optimizers(
            optimizers,
            parameters,
            clients[0],
            adapt=adapt_optimizer,
            scaler=scaler,
            rank=group.rank,
            world_size=group.size,
            cleanup=cleanup,
        )
        averager, node = Averager(clients[0]), None
        if layout.num_slices > 1:
            node = group.subgroup(layout.members, f"thresher-{access['run']}-{layout.worker}")
            averager = NodeAverager(clients[0], layout, node)
        return Hook(
            ddp,
            parameters,
            layout,
            averager,
            server,
            served,
            drift_watch,
            node,
            cleanup,
        )


def _with_format(
    options: dict[str, Any], density: float | None, compression: float | None
) -> dict[str, Any]:
    given = options | ({} if density is None else {"density": density})
    given |= {} if _fields.is_default(compression) else {"compression": compression}
    return _options.with_format_of_hook(given)


def _check_arguments(scaler: object, options: dict[str, Any]) -> None:
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"scaler is a {type(scaler).__name__}; expected a GradScaler")
    if derived := sorted(options.keys() & {"rank", "world_size", "tensors", "slice", "num_slices"}):
        raise TypeError(f"{derived[0]} cannot be set: it comes from the model")


def _place_residual(client: thresher.Client, sizes: dict[str, int], device: torch.device) -> None:
    """Takes the residual's memory now, before PyTorch's cache has grown to fill the device."""
    name = min(sizes, key=lambda name: sizes[name] or float("inf"))
    client.push(name, torch.zeros(sizes[name], dtype=torch.float32, device=device))
    client.cancel_step()
