"""One rank's part in nodes.py."""

import copy
import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from testbed.hosts import interface_bytes

sys.path.append(str(Path(__file__).parents[2] / "examples" / "pytorch"))
from common import read_text, split
from transformer import CONTEXT, Transformer

SPIKE = 10_000
SETTLING_STEPS = COUNTED_STEPS = 10
BALANCED_STEPS = 10
# How a run's second half goes: the factor on one gradient, and the limit on the norm.
ENDINGS = {
    "undisturbed": (1, 1.0),
    "max_grad_norm": (SPIKE, 1.0),
    "not clipped": (SPIKE, None),
}


@dataclass(frozen=True)
class Cost:
    bytes_per_step: float  # Through the node's interface, both ways.
    residual_bytes: int
    freed_bytes: int  # The resident memory that closing the hook gives back.


@dataclass(frozen=True)
class Balance:
    """Flat, and averaged over the ranks."""

    owed: torch.Tensor  # Gradients fed in, less results applied.
    held: torch.Tensor
    digest: str  # Of this rank's results.


class Noisy(nn.Module):
    """Its gradients are noise, of another scale in each tensor."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size * share // 10) for share in (4, 1, 3, 2))
        self.noise = torch.randn(size)

    def forward(self) -> torch.Tensor:
        total = torch.zeros(())
        for number, weight in enumerate(self.weights):
            start = int(torch.randint(len(self.noise) - len(weight), ()))
            total = total + weight @ self.noise[start : start + len(weight)] / (number + 1)
        return total


class Training:
    """The transformer example: its model, text and optimizer."""

    def __init__(self, text: bytes, batch_size: int, density: float, **options: Any) -> None:
        torch.manual_seed(0)
        self.module = Transformer()
        self.model = DistributedDataParallel(self.module)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=4e-3, betas=(0.0, 0.99))
        self.hook = thresher.torch.register(self.model, density, **options)
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self._training, self._validation = split(tokens, CONTEXT)
        self._batch_size = batch_size

    def batch(self, step: int) -> torch.Tensor:
        seeded = torch.Generator().manual_seed(1000 * step + dist.get_rank())
        rows = torch.randint(len(self._training), (self._batch_size,), generator=seeded)
        return self._training[rows].long()

    def backward(self, step: int, factor: float = 1) -> None:
        self.optimizer.zero_grad()
        (factor * self.model(self.batch(step))).backward()

    @torch.no_grad()
    def validation_loss(self) -> float:
        return float(self.module(self._validation[:: len(self._validation) // 512 + 1].long()))

    def balance(self, first_step: int) -> Balance:
        """Trains for some steps, and keeps the books."""
        parameters = dict(self.module.named_parameters())
        fed: dict[str, list[torch.Tensor]] = {name: [] for name in parameters}
        for name, parameter in parameters.items():
            parameter.register_hook(lambda own, kept=fed[name]: kept.append(own.double()))
        results = []
        for step in range(first_step, first_step + BALANCED_STEPS):
            self.backward(step)
            results.append(_gradient(self.module))
            self.optimizer.step()
        total = torch.cat([torch.stack(each).sum(0).flatten() for each in fed.values()])
        dist.all_reduce(total)
        held = self.hook.portable.state_dict()["residuals"]
        return Balance(
            total / dist.get_world_size() - torch.stack(results).double().sum(0),
            torch.cat([held[name].flatten() for name in parameters]),
            _digest(torch.stack(results)),
        )


def bible() -> bytes:
    return read_text(None)


def cost(rank: int, size: int, density: float, by_node: bool | None) -> Cost:
    torch.manual_seed(rank)
    model = DistributedDataParallel(Noisy(size), init_sync=False)
    hook = thresher.torch.register(model, density, by_node=by_node)
    counters = []
    for steps in (SETTLING_STEPS, COUNTED_STEPS):
        for _ in range(steps):
            model.zero_grad()
            model().backward()
        counters.append(_quiet_interface_bytes())
    residual_bytes = sum(each.nbytes for each in hook.state_dict()["residuals"].values())
    dist.barrier()
    resident = _resident_bytes()
    hook.close()
    freed = resident - _resident_bytes()
    return Cost((counters[1] - counters[0]) / COUNTED_STEPS, residual_bytes, freed)


def parity(text: bytes) -> tuple[float, str]:
    """The largest difference from stock DDP over its largest value, and the results' digest."""
    run = Training(text, 2, density=1, wire="fp32")
    stock = DistributedDataParallel(copy.deepcopy(run.module))
    actual, expected = [], []
    for step in range(3):
        run.backward(step)
        stock.zero_grad()
        stock(run.batch(step)).backward()
        actual.append(_gradient(run.module))
        expected.append(_gradient(stock))
    run.hook.close()
    results, wanted = torch.stack(actual), torch.stack(expected)
    return float((results - wanted).abs().max() / wanted.abs().max()), _digest(results)


def layout(
    rank: int, size: int, density: float, text: bytes
) -> tuple[Cost, tuple[float, str], Balance]:
    measured = cost(rank, size, density, None)
    return measured, parity(text), Training(text, 2, 0.01, wire="fp32").balance(0)


def spike(rank: int, text: bytes, steps: int, batch_size: int, endings: list[str]) -> list[float]:
    """The validation loss after each ending. They all go on from the same first half."""
    first = Training(text, batch_size, 0.03, max_grad_norm=1.0)
    for step in range(steps // 2):
        first.backward(step)
        first.optimizer.step()
    losses = []
    for factor, limit in (ENDINGS[name] for name in endings):
        run = Training(text, batch_size, 0.03, max_grad_norm=limit)
        run.model.load_state_dict(first.model.state_dict())
        run.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
        run.hook.load_state_dict(first.hook.state_dict())
        for step in range(steps // 2, steps):
            run.backward(step, factor if (rank, step) == (0, steps // 2) else 1)
            run.optimizer.step()
        run.hook.close()
        losses.append(run.validation_loss() if rank == 0 else 0)
    return losses


def save(rank: int, text: bytes, directory: Path) -> Balance:
    run = Training(text, 2, 0.01, wire="fp32")
    balance = run.balance(0)
    weights, moments = get_state_dict(run.model, run.optimizer)
    state = {"model": weights, "optimizer": moments, "hook": run.hook.portable}
    dcp.save(state, checkpoint_id=directory)  # type: ignore[attr-defined]
    return balance


def resume(rank: int, text: bytes, directory: Path) -> Balance:
    run = Training(text, 2, 0.01, wire="fp32")
    weights, moments = get_state_dict(run.model, run.optimizer)
    state = {"model": weights, "optimizer": moments, "hook": run.hook.portable}
    dcp.load(state, checkpoint_id=directory)  # type: ignore[attr-defined]
    set_state_dict(run.model, run.optimizer, model_state_dict=weights, optim_state_dict=moments)
    return run.balance(BALANCED_STEPS)


def _gradient(module: nn.Module) -> torch.Tensor:
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


def _digest(values: torch.Tensor) -> str:
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def _quiet_interface_bytes() -> int:
    """Read while no rank is in a step."""
    dist.barrier()
    count = interface_bytes("eth0")
    dist.barrier()
    return count


def _resident_bytes() -> int:
    words = Path("/proc/self/smaps_rollup").read_text().split()
    return 1024 * int(words[words.index("Rss:") + 1])
