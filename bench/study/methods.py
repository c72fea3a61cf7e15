"""The ways of training in parallel that the study compares."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from bench.exchange import peers
from bench.study.tasks import Task

# What `register` needs to reach a shard on a host of its own.
Access = dict[str, Any]
Loss = Callable[[nn.Module], torch.Tensor]


class Method:
    """Trains a module. A step takes one batch on each rank, whether or not it exchanges."""

    period = 1  # Steps from one exchange to the next.

    def __init__(self, task: Task, module: nn.Module, rate: float, momentum: float) -> None:
        self.model = module
        self.optimizer = task.make_optimizer(module.parameters(), rate, momentum)

    def wrap(self, **options: Any) -> DistributedDataParallel:
        self.model = self.ddp = DistributedDataParallel(self.model, init_sync=False, **options)
        return self.ddp

    def step(self, number: int, loss: Loss) -> None:
        loss(self.model).backward()
        self.update()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def close(self) -> None:
        pass


class Hooked(Method):
    """DDP with one of PyTorch's hooks, after accumulating the gradients of `period` batches."""

    def __init__(self, *args: Any, peer: str, period: int = 1) -> None:
        super().__init__(*args)
        self.period = period
        kind: Any = peers.PEERS[peer].func
        peers.PEERS[peer](self.wrap(**kind.ddp_options))

    def step(self, number: int, loss: Loss) -> None:
        last = (number + 1) % self.period == 0
        with contextlib.nullcontext() if last else self.ddp.no_sync():
            (loss(self.model) / self.period).backward()
        if last:
            self.update()


class LocalSgd(Method):
    """Each rank steps alone, and the weights are averaged now and then (Stich, 2019)."""

    period = 8

    def step(self, number: int, loss: Loss) -> None:
        super().step(number, loss)
        if (number + 1) % self.period == 0:
            average_parameters(self.model.parameters(), torch.distributed.group.WORLD)  # type: ignore[arg-type]


class Thresher(Method):
    """Unless `adapt` is set the optimizer stays as given, so that the search can try anything."""

    def __init__(self, *args: Any, adapt: bool = False, **options: Any) -> None:
        super().__init__(*args)
        self.hook = thresher.torch.register(self.wrap(), adapt_optimizer=adapt, **options)

    def close(self) -> None:
        self.hook.close()


def has_separate_shard(name: str) -> bool:
    """On a host of its own. The other methods of thresher embed a shard in each rank."""
    return name in ("thresher-1.8%", "thresher-1.4%-warm") or name.startswith("thresher-x")


METHODS: dict[str, Callable[..., Method]] = {
    "dense": partial(Hooked, peer="gloo"),
    "fp16": partial(Hooked, peer="fp16"),
    "fp16-accumulate-4": partial(Hooked, peer="fp16", period=4),
    "local-sgd-8": partial(LocalSgd),
    "powersgd-1": partial(Hooked, peer="powersgd-1"),
    "powersgd-4": partial(Hooked, peer="powersgd-4"),
    "thresher-1%": partial(Thresher, density=0.01, warmup_steps=0),
    # The bytes of 1.8%, spent on a denser start and a sparser rest.
    "thresher-1.4%-warm": partial(Thresher, density=0.014, warmup_steps=50),
    "thresher-1.8%": partial(Thresher, density=0.018, warmup_steps=0),
    "thresher-5%": partial(Thresher, density=0.05, warmup_steps=0),
    "thresher-default": partial(Thresher, adapt=True),
}


def method_named(name: str) -> Callable[..., Method]:
    """One of METHODS, or one such as thresher-x130 or thresher-4%-int4-8."""
    if found := re.fullmatch(r"thresher-x(\d+)", name):
        return partial(Thresher, compression=int(found[1]))
    if found := re.fullmatch(r"thresher-([\d.]+)%-(\w+)-(\d+)", name):
        return partial(Thresher, density=float(found[1]) / 100, wire=found[2], grain=int(found[3]))
    return METHODS[name]
