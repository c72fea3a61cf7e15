"""Notices when the ranks' weights are no longer equal."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import thresher
from thresher.torch import _model
from thresher.torch._fingerprints import Fingerprinter
from thresher.torch._group import Group

# Fingerprints are read a step after they are taken, so a difference shows within 100 steps.
PERIOD = 99
_CLOSE_SECONDS = 5


class DriftWatch:
    """Compares the ranks' weights in the second step, and every `PERIOD` steps from there."""

    def __init__(
        self, ddp: DistributedDataParallel, averaged: Collection[str], group: Group, job: str
    ) -> None:
        self._ddp = weakref.ref(ddp)  # It keeps the hook, in a place that the collector cannot see.
        self._averaged = set(averaged)
        self._group = group
        self._job = job
        self._fingerprinter = Fingerprinter(group.device)
        self._steps = 0
        self._names: list[str] = []
        self._own = self._gathered = torch.empty(0)
        self._gathering: dist.Work | None = None
        self._pid = os.getpid()

    def after_exchange(self, step: int) -> None:
        """Call it on every rank. It raises on all of them or on none.

        An exchange has just shown every rank to be alive, and another will before the result is
        read. So the comparison hides behind a step, and a dead rank is left to the client to find.
        """
        if self._gathering is not None:
            gathering, self._gathering = self._gathering, None
            gathering.wait()
            self._judge(step)
        if self._steps % PERIOD == 1:
            self._start()
        self._steps += 1

    def close(self) -> None:
        """Lets a comparison that is under way end. Gloo aborts if it outlasts the interpreter."""
        if self._gathering is None or os.getpid() != self._pid:
            return
        deadline = time.monotonic() + _CLOSE_SECONDS
        # Not wait(): it raises if a rank has died, and with NCCL a timeout ends the whole group.
        while not self._gathering.is_completed() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _start(self) -> None:
        ddp = self._ddp()
        assert ddp is not None  # It is calling the hook.
        parameters = _model.replicated_parameters(ddp)
        self._names = list(parameters)
        self._own = self._fingerprinter.of_each(parameters.values())
        whole = self._fingerprinter.of(self._own)
        message = torch.stack([whole, torch.full_like(whole, _model.has_joined(ddp))])
        self._gathered = message.new_empty(self._group.size, 2)
        self._gathering = dist.all_gather(
            list(self._gathered), message, group=self._group.process_group, async_op=True
        )

    def _judge(self, step: int) -> None:
        camps: dict[int, list[int]] = {}
        for rank, (fingerprint, joined) in enumerate(self._gathered.tolist()):
            if not joined:  # Such a rank no longer steps, and gets the weights at the end.
                camps.setdefault(fingerprint, []).append(rank)
        if len(camps) > 1:
            most, *others = sorted(camps.values(), key=len, reverse=True)
            strays = sorted(rank for camp in others for rank in camp)
            raise thresher.Error(
                f"job {self._job!r}, step {step}: the replicas have drifted apart: the weights of "
                f"{self._name(strays)} differ from those of {self._name(most)}"
                f"{self._explain(most[0], strays)}. If they are meant to, "
                "pass check_replicas=False",
                cause="mismatch",
                rank=dist.get_global_rank(self._group.process_group, strays[0]),
            )

    def _name(self, ranks: Sequence[int]) -> str:
        numbers = [str(dist.get_global_rank(self._group.process_group, rank)) for rank in ranks]
        if len(numbers) == 1:
            return f"rank {numbers[0]}"
        more = f" and {len(numbers) - 16} more" if len(numbers) > 16 else ""
        return f"ranks {', '.join(numbers[:16])}{more}"

    def _explain(self, reference: int, strays: Sequence[int]) -> str:
        ranks = self._group.gather(
            lambda: dict(zip(self._names, self._own.tolist(), strict=True)), "could not compare"
        )
        differing = {
            name: None
            for stray in strays
            for name in ranks[reference] | ranks[stray]
            if ranks[reference].get(name) != ranks[stray].get(name)
        }
        if not differing:
            return " in the order of the parameters"
        unaveraged = [name for name in differing if name not in self._averaged]
        more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
        if unaveraged:
            return (
                f" in {unaveraged[0]!r}{more}. Nothing averages its gradient, since it was frozen "
                "or absent when DistributedDataParallel wrapped the model; wrap and register again"
            )
        return (
            f" in {next(iter(differing))!r}{more}. Every rank needs the same weights to start "
            "from, and the same optimizer settings, state, steps and rounding"
        )
