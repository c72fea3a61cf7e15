"""DiLoCo (Douillard and others, 2023), and Streaming DiLoCo (Douillard and others, 2025)."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from bench.rivals import collectives
from bench.rivals.method import Loss, Method, Setup, flatten, views

_FRAGMENTS = 4
_KEPT = 0.5  # The share of its own weights that a worker keeps when a result comes late.


class _Fragment:
    def __init__(self, parameters: list[nn.Parameter], offset: int) -> None:
        self.parameters, self.offset = parameters, offset
        self.shared = flatten(parameters)
        self.velocity = torch.zeros_like(self.shared)
        self.began = 0
        self.mean: Future[torch.Tensor] | None = None
        # Its own, so that its exchange never queues behind another fragment's.
        self.group = cast(dist.ProcessGroup, dist.new_group())
        self.background = ThreadPoolExecutor(1)


class DiLoCo(Method):
    """Workers step alone. Their mean change drives an outer SGD with Nesterov's momentum.

    With `streaming`, parts of the model take turns, and each result is applied `delay` steps late.
    """

    def __init__(self, setup: Setup, bits: int = 32, streaming: bool = False) -> None:
        super().__init__(setup)
        self.bits = bits
        self.period = math.ceil(setup.fewer * collectives.bits_with_scales(bits) / 32)
        self.rate, self.momentum = setup.knobs["outer_rate"], setup.knobs["outer_momentum"]
        self.delay = min(int(setup.knobs["delay"]), self.period - 1) if streaming else 0
        groups = _even_groups(self.parameters, _FRAGMENTS if streaming else 1)
        self.fragments = [
            _Fragment(group, number * self.period // len(groups))
            for number, group in enumerate(groups)
        ]

    def step(self, number: int, loss: Loss) -> None:
        super().step(number, loss)
        for fragment in self.fragments:
            if number >= self.period and number % self.period == fragment.offset:
                self._begin(fragment, number)
            if number == fragment.began + self.delay:
                self._apply(fragment, _KEPT if self.delay else 0)

    def finish(self, steps: int) -> None:
        for fragment in self.fragments:
            if fragment.mean is None and fragment.began < steps:
                self._begin(fragment, steps)
            self._apply(fragment, 0)
            self._mix(fragment, 0)
            fragment.background.shutdown()

    def _begin(self, fragment: _Fragment, number: int) -> None:
        change = flatten(fragment.parameters) - fragment.shared
        fragment.began = number
        fragment.mean = fragment.background.submit(
            collectives.mean, change, self.bits, fragment.group
        )

    def _apply(self, fragment: _Fragment, kept: float) -> None:
        if fragment.mean is None:
            return
        mean, fragment.mean = fragment.mean.result(), None
        fragment.velocity.mul_(self.momentum).add_(mean)
        fragment.shared += self.rate * (mean + self.momentum * fragment.velocity)
        self._mix(fragment, kept)

    @torch.no_grad()
    def _mix(self, fragment: _Fragment, kept: float) -> None:
        shared = views(fragment.shared, fragment.parameters)
        for own, new in zip(fragment.parameters, shared, strict=True):
            own.copy_(new.lerp(own, kept) if kept else new)


def _even_groups(parameters: list[nn.Parameter], count: int) -> list[list[nn.Parameter]]:
    """Neighbouring tensors, of about equal size in all."""
    total, seen = sum(each.numel() for each in parameters), 0
    groups: dict[int, list[nn.Parameter]] = {}
    for each in parameters:
        groups.setdefault((seen + each.numel() // 2) * count // total, []).append(each)
        seen += each.numel()
    return list(groups.values())
