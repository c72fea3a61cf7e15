"""Sets up a job for a model, and puts its hook in place."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import thresher
from thresher.torch import _embedded, _model, _network, _optimizer, _recipe
from thresher.torch._group import Group
from thresher.torch._hook import Hook
from thresher.torch._layout import Layout
from thresher.torch._node import NodeWorker
from thresher.torch._worker import Worker

_KEY_OPTIONS = {"key", "server_keys"}


def register(
    model: nn.Module,
    density: float = 0.02,
    *,
    optimizer: Optimizer | None = None,
    adapt_optimizer: bool = False,
    scaler: torch.amp.GradScaler | None = None,
    max_grad_norm: float | None = None,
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
        density: The fraction of the gradient that is sent in a step.
        optimizer: Lets the hook warn of harmful momentum and notice a resumed run.
        adapt_optimizer: Makes `optimizer`, an SGD, Adam or AdamW set up for dense training, step
            with the momentum and rate that suit `density`. Schedulers and checkpoints keep seeing
            the original settings. A dense exchange changes nothing.
        scaler: The GradScaler, if there is one. Without it a change of scale corrupts training.
        max_grad_norm: Clips each worker's gradient to this L2 norm before it joins the residual.
            Use it in place of clipping after `backward`.
        by_node: Whether the ranks of a node act as one worker. By default they do if there are
            several nodes.
        servers: Running shards. The default is THRESHER_SERVERS, or else one embedded shard on
            each node.
        job: The job's name in errors and metrics. The default is THRESHER_JOB, or else is made
            from the model's class.
        interface: The interface or IP address on which an embedded shard listens.
        advertise: The host, or host:port, at which other ranks reach it, if that differs.
        port: Its port. 0 picks a free one.
        metrics_port: The port of its Prometheus metrics, which are off by default.
        **options: Further options of `thresher.Client`, such as `method` and `timeout`.
    """
    ddp = _model.unwrap(model)
    group = Group(ddp.process_group, ddp.device)
    parameters: dict[str, nn.Parameter] = {}
    placement = _embedded.Placement(interface, advertise, port, metrics_port)
    if job is None:
        job = os.environ.get("THRESHER_JOB") or None
    if servers is None:
        servers = os.environ.get("THRESHER_SERVERS") or None

    def check() -> tuple[bool, str, str, bool | None, bool]:
        parameters.update(_model.averaged_parameters(ddp))
        _check_arguments(optimizer, scaler, options)
        if adapt_optimizer:
            _recipe.check_adaptable(_optimizer.unwrap(optimizer))
        if servers is not None and placement != _embedded.Placement():
            raise ValueError(
                "interface, advertise, port and metrics_port are for embedded shards, "
                "but servers or THRESHER_SERVERS is set"
            )
        if servers is None and (given := sorted(options.keys() & _KEY_OPTIONS)):
            raise ValueError(f"{given[0]} is for running shards; embedded ones make their own keys")
        return (
            servers is not None,
            secrets.token_hex(8),
            _network.node_id(),
            by_node,
            adapt_optimizer,
        )

    external, runs, nodes, wishes, adapting = zip(*group.gather(check), strict=True)
    if any(external) != all(external):
        raise ValueError(
            f"rank {external.index(True)} has servers and rank {external.index(False)} has none; "
            "pass servers, or set THRESHER_SERVERS, on every rank or on none"
        )
    if len(set(wishes)) > 1:
        raise ValueError(f"by_node differs between the ranks: {wishes}")
    if len(set(adapting)) > 1:
        raise ValueError(f"adapt_optimizer differs between the ranks: {adapting}")
    layout = Layout.choose(nodes, group.rank, by_node)
    server = None
    if servers is None:
        access, server = _embedded.start_shards(group, placement)
    else:
        keys = {name: os.environ.get(f"THRESHER_{name.upper()}") for name in _KEY_OPTIONS}
        access = {"servers": servers, **keys}
    with contextlib.ExitStack() as on_error:
        if server is not None:
            on_error.enter_context(server)
        clients: list[thresher.Client] = []
        sizes = {name: layout.part_size(each.numel()) for name, each in parameters.items()}

        def connect() -> None:
            client = thresher.Client(
                tensors=sizes,
                job=_default_job(ddp.module, runs[0]) if job is None else job,
                rank=layout.worker,
                world_size=layout.num_workers,
                slice=layout.slice,
                num_slices=layout.num_slices,
                max_grad_norm=max_grad_norm,
                density=density,
                **{"run": runs[0], **access, **options},
            )
            clients.append(on_error.enter_context(client))
            _place_residual(client, sizes, ddp.device)

        group.gather(connect)
        sparse = density < 1 and options.get("method") != "dense"
        if optimizer is not None and sparse and not adapt_optimizer:
            _optimizer.warn_of_momentum(optimizer, density)
        worker = Worker(clients[0])
        if layout.num_slices > 1:
            worker = NodeWorker(clients[0], layout, group.subgroup(layout.members))
        hook = Hook(ddp, parameters, layout, worker, server, optimizer, scaler)
        if adapt_optimizer and sparse and (inner := _optimizer.unwrap(optimizer)):
            _recipe.Adapter(inner, density, announce=group.rank == 0)
        on_error.pop_all()
    return hook


def _check_arguments(optimizer: object, scaler: object, options: dict[str, Any]) -> None:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; expected an Optimizer")
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"scaler is a {type(scaler).__name__}; expected a GradScaler")
    if derived := sorted(options.keys() & {"rank", "world_size", "tensors", "slice", "num_slices"}):
        raise TypeError(f"{derived[0]} cannot be set: it comes from the model")


def _place_residual(client: thresher.Client, sizes: dict[str, int], device: torch.device) -> None:
    """Takes the residual's memory now, before PyTorch's cache has grown to fill the device."""
    name = min(sizes, key=lambda name: sizes[name] or float("inf"))
    client.push(name, torch.zeros(sizes[name], dtype=torch.float32, device=device))
    client.cancel_step()


def _default_job(module: nn.Module, run: str) -> str:
    name = type(getattr(module, "_orig_mod", module)).__name__
    return f"{name.encode('ascii', 'replace').decode()[:64]}-{run[:6]}"
