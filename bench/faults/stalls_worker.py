"""A worker of stalls.py, under thresher or torchft."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn
from torch._C._distributed_c10d import TCPStore

import thresher.torch
from testbed import launch
from testbed.hosts import Host, interface_bytes

LIGHTHOUSE_PORT = 29510
WIDTH = 500


@dataclass(frozen=True)
class Job:
    system: str
    server: str  # The shard's address, a hub's URL, or the lighthouse's host.
    workers: int
    layers: int
    step_seconds: float
    silence: float | None  # After which a worker counts as dead. None leaves the defaults.
    sync_every: int  # For DiLoCo.


class Model(nn.Module):
    """Its forward pass sleeps, as if a GPU were at work."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False) for _ in range(job.layers)))
        self._seconds = job.step_seconds

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(self._seconds)
        losses = [(layer(inputs) - inputs).square().mean() for layer in self.layers]
        return torch.stack(losses).sum()


# What to step, and a function that gives the job's steps that have not been thrown away.
Training = tuple[nn.Module, Any, Callable[[], int]]


@contextlib.contextmanager
def with_thresher(job: Job, host: Host, model: Model, optimizer: Any) -> Iterator[Training]:
    options: dict[str, Any] = {
        "url" if job.server.startswith("thresher://") else "servers": job.server,
        "elastic": True,
        "job": "stalls",
        "world_size": job.workers,
    }
    if job.silence is not None:
        options["heartbeat_timeout"] = max(job.silence / 0.8, job.silence + 0.4)
    if job.system == "thresher-gradients":
        options |= {"send": "gradients", "adapt_optimizer": True}
    with thresher.torch.attach(model, optimizer, **options) as replica:
        yield model, optimizer, lambda: replica.step


@contextlib.contextmanager
def with_torchft(job: Job, host: Host, model: Model, optimizer: Any) -> Iterator[Training]:
    socket.gethostname = lambda: host.address  # It sends others to this name for its checkpoints.
    import torchft
    from torchft.local_sgd import DiLoCo

    def save() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    # A collective must be able to outlast a newcomer's transfer, and only its timeout ends one that
    # a frozen worker is in.
    patience = timedelta(seconds=60 if job.silence is None else 3 * job.silence)
    store = TCPStore(host.address, 0, is_master=True, wait_for_workers=False)
    diloco = job.system == "torchft-diloco"
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(patience),
        load,
        save,
        min_replica_size=1,
        use_async_quorum=not diloco,
        rank=0,
        world_size=1,
        store_addr=host.address,
        store_port=store.port,
        lighthouse_addr=f"http://{job.server}:{LIGHTHOUSE_PORT}",
        hostname=host.address,
        init_sync=False,
    )
    if not diloco:
        # With its DistributedDataParallel, a peer's death raises in backward() and ends the worker.
        def average(parameter: Any) -> None:
            manager.allreduce(parameter.grad).wait()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(average)
        yield model, torchft.Optimizer(manager, optimizer), manager.current_step
        return
    outer = torch.optim.SGD(model.parameters(), 0.7, 0.9, nesterov=True)
    with DiLoCo(manager, [model], optimizer, outer, job.sync_every, pin_memory=False) as peer:
        yield model, optimizer, lambda: manager.current_step() * job.sync_every + peer._local_step


def lighthouse(job: Job, host: Host) -> None:
    launch.enter(host)
    from torchft.coordination import LighthouseServer

    tuned = {} if job.silence is None else {"heartbeat_timeout_ms": round(1e3 * job.silence)}
    # It waits for the live workers for as long as their steps can differ.
    server = LighthouseServer(f"[::]:{LIGHTHOUSE_PORT}", 1, 2000, 10, **tuned)
    while server.address():
        time.sleep(60)


def follow(job: Job, host: Host, count: int, steps: Connection) -> None:
    """Runs that many followers. Sends the step of the last of them, again and again."""
    launch.enter(host)
    os.nice(19)  # They stand for other machines, and so should not take the workers' cores.
    torch.set_num_threads(1)
    model = Model(job)
    followers = [thresher.torch.follow(model, job="stalls", url=job.server) for _ in range(count)]
    while True:
        for each in followers:
            each.refresh()
        steps.send(min(each.step for each in followers))
        time.sleep(5)


def train(job: Job, host: Host, reports: Connection) -> None:
    """Sends the time, the job's step and this host's bytes when it has joined, and at each step."""
    launch.enter(host)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Model(job)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    torch.seed()
    join = with_thresher if job.system.startswith("thresher") else with_torchft
    reports.send((time.monotonic(), -1, interface_bytes("eth0")))
    with join(job, host, model, optimizer) as (module, stepper, step):
        while True:
            reports.send((time.monotonic(), step(), interface_bytes("eth0")))
            stepper.zero_grad(set_to_none=False)
            module(torch.randn(4, WIDTH)).backward()
            stepper.step()
