"""One rank's part in compare.py: times one hook on one model, and checks its results."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist

from bench.exchange import peers
from bench.exchange.architectures import MODELS
from testbed.hosts import interface_bytes

# Results are checked at every so many values, a prime.
STRIDE = 97
SLACK = 1 << 20
ALIKE_STEPS = 20


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # The median step, until the slowest rank is done.
    megabytes: float  # Sent and received by this rank's interface in a step.
    steps: int


@cache
def noise(size: int, seed: int) -> torch.Tensor:
    return torch.randn(size + SLACK, generator=torch.Generator().manual_seed(seed))


def repeat(step: Callable[[], float], seconds: float, interface: str, most: int = 60) -> Timing:
    """Calls `step`, which returns its own time, for about `seconds` of that time."""
    dist.barrier()
    before = interface_bytes(interface)
    times: list[float] = []
    while not times or (sum(times) + times[-1] / 2 < seconds and len(times) < most):
        slowest = torch.tensor(step(), dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(slowest.item())
    megabytes = (interface_bytes(interface) - before) / 1e6 / len(times)
    return Timing(1e3 * statistics.median(times), megabytes, len(times))


class Subject:
    def __init__(self, model: str, method: str) -> None:
        torch.manual_seed(0)
        self.ddp, self.peer = peers.wrap(MODELS[model](), method)
        torch.manual_seed(dist.get_rank())
        for _ in range(2):  # DDP lays its buckets out anew after the first.
            self.ddp().backward()
        self.buckets = self.ddp.reducer._get_zeros_like_grad_buckets()
        self.gradients = [view.view(-1) for each in self.buckets for view in each.gradients()]
        layers = random.Random(0)
        self.scales = [10 ** layers.uniform(-3, -1) for _ in self.gradients]
        self.noise = noise(sum(map(len, self.gradients)), dist.get_rank())
        self.open_books()

    def exchange(self, pause: float = 0) -> float:
        """From dense gradients in DDP's buckets to their mean there, through the model's hook."""
        offset = int(torch.randint(SLACK, ()))
        for gradient, scale in zip(self.gradients, self.scales, strict=True):
            torch.mul(self.noise[offset : offset + len(gradient)], scale, out=gradient)
            offset += len(gradient)
        fed = self._sample([bucket.buffer() for bucket in self.buckets])
        time.sleep(pause)
        dist.barrier()
        start = time.perf_counter()
        futures = [self.ddp.reducer._run_comm_hook(bucket) for bucket in self.buckets]
        results = [future.wait() for future in futures]
        seconds = time.perf_counter() - start
        applied = self._sample(results)
        self.owed += fed - applied
        self.applied += applied
        self.mass += fed.abs() + applied.abs()
        self.squares += applied.square().sum()
        return seconds

    def open_books(self) -> None:
        self.owed = self._sample(self.peer.held(self.buckets))
        self.applied = torch.zeros_like(self.owed)
        self.mass = self.owed.abs()
        self.squares = torch.zeros((), dtype=torch.float64)

    def count_wrong(self) -> int:
        """Since open_books: values that differ between ranks, or were neither applied nor kept."""
        if not self.peer.narrow_rounding:
            return self._count_beyond(self.peer.rounding)
        # The rounding of a narrow mean is lost, and only its norm has a useful bound.
        bound = self.peer.narrow_rounding * dist.get_world_size() * self.squares.sqrt()
        differing = self._count_beyond(math.inf)  # With no limit, only the ranks are compared.
        wrong = differing + int(self._balance().norm() >= bound)
        # But ranks that send the same values get them back unrounded. Then each value must balance.
        self.peer.forget()
        self.noise = noise(sum(map(len, self.gradients)), 0)
        torch.manual_seed(0)
        self.open_books()
        for _ in range(ALIKE_STEPS):
            self.exchange()
        return wrong + self._count_beyond(self.peer.rounding)

    def _balance(self) -> torch.Tensor:
        balance = self.owed - self._sample(self.peer.held(self.buckets))
        dist.all_reduce(balance)
        return balance

    def _count_beyond(self, rounding: float) -> int:
        mass, first = self.mass.clone(), self.applied.clone()
        dist.all_reduce(mass)
        dist.broadcast(first, 0)
        # The last term is for fp16's smallest steps.
        right = self._balance().abs() <= rounding * (mass + 1e-3 + mass.median())
        wrong = (~right | (first != self.applied)).sum()
        dist.all_reduce(wrong, dist.ReduceOp.MAX)
        return int(wrong)

    @staticmethod
    def _sample(tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([tensor[::STRIDE] for tensor in tensors]).double()
