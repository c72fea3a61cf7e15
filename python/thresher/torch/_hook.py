"""The DDP communication hook."""

# DDP compares the hook's annotations with real types, so they must not be postponed here.

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket  # torch.distributed has it without a type.
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

import thresher
from thresher.torch import _model
from thresher.torch._averager import Averager
from thresher.torch._checkpoint import Portable
from thresher.torch._copies import LeftOutOfCopies
from thresher.torch._drift import DriftWatch
from thresher.torch._group import Group
from thresher.torch._hook_state import HookStates
from thresher.torch._layout import RankLayout
from thresher.torch._serving import Optimizers


class Hook(LeftOutOfCopies):
    """What `register` returns. The model keeps it alive.

    Attributes:
        stats: The statistics of the last step, or None before the first.
        server: This rank's embedded shard, if it has one.
        portable: The state in a form that can move to another world size.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        parameters: dict[str, torch.nn.Parameter],
        layout: RankLayout,
        averager: Averager,
        server: thresher.Server | None,
        optimizers: Optimizers,
        drift_watch: DriftWatch | None,
        node: Group | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """Takes over `cleanup`, which undoes all that registering has done, and `node`."""
        self.stats: thresher.StepStats | None = None
        self.server = server
        self._layout = layout
        self._averager: Averager | None = averager
        self._node = node
        self._pid = os.getpid()
        self._client = client = averager.client
        self._optimizers = optimizers
        self._drift_watch = drift_watch
        group = Group(ddp.process_group, ddp.device)
        on_save, on_load = optimizers.saves.note_hook_saved, optimizers.resumes.stop
        self._states = HookStates(client, parameters, layout, group, on_save, on_load)
        self.portable = Portable(self._states.portable, self._states.load)
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._held: list[tuple[Future[torch.Tensor], torch.Tensor]] = []
        self._num_pushed = 0
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        # The parameters that have had a gradient since the last exchange, if some may not.
        self._used: set[int] | None = None
        if ddp.find_unused_parameters:
            used = self._used = set()
            for parameter in (each for each in parameters.values() if each.requires_grad):
                handle = parameter.register_post_accumulate_grad_hook(lambda p: used.add(id(p)))
                cleanup.callback(handle.remove)
        _model.install(ddp, self, Hook._on_bucket)
        self._close = weakref.finalize(self, cleanup.pop_all().close)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's own state, from which the same layout resumes bit for bit."""
        return self._states.exact()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads what this same rank saved in the same layout, or a portable state."""
        self._states.load(state)

    def load_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Loads from what all the ranks of a job saved, in any order and at any layout.

        In the same layout it resumes bit for bit. In another, it takes their mean.
        """
        self.load_state_dict(self._states.choose(states))

    def start_fresh(self) -> None:
        """Says that a resumed run is meant to start without saved hook state."""
        self._optimizers.resumes.stop()

    def close(self) -> None:
        """Leaves the job, stops the embedded shard, and gives the optimizer back as it was.

        That also happens when the script ends, or when nothing holds the hook or its model. Only
        this call frees the node's process group too.
        """
        self._close()
        node, self._node, self._averager = self._node, None, None
        # Only here: with NCCL this can wait for other ranks, which a finalizer must not.
        if node is not None and os.getpid() == self._pid:
            node.destroy()

    # The next two are for the trainers' callbacks.

    def _unread_state(self) -> dict[str, Any]:
        return self._states.unread()

    def _leave(self) -> None:
        """Leaves the job as `close` does, but the state can still be saved."""
        self._optimizers.close()
        if self._drift_watch is not None:
            self._drift_watch.close()
        self._client._leave()
        if self.server is not None:
            self.server.close()

    def _on_bucket(self, bucket: GradBucket) -> Future[torch.Tensor]:
        """Scans a bucket. The one that completes the gradient finishes the step for them all."""
        if (averager := self._averager) is None:
            raise thresher.Error(
                "the hook is closed; to train on, wrap the module in a new DistributedDataParallel",
                cause="misuse",
            )
        if bucket.index() == 0:
            self._begin_step(averager)
        buffer = bucket.buffer()
        # Buckets are rebuilt after the first steps, so nothing is remembered by bucket.
        sizes = {self._names[id(each)]: each.numel() for each in bucket.parameters()}
        unused = set() if self._used is None else self._find_unused(bucket, self._used)
        averager.push(sizes, buffer, unused)
        self._optimizers.results.note_bucket(sizes, buffer)
        future: Future[torch.Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        self._held.append((future, buffer))
        self._num_pushed += len(sizes)
        if self._num_pushed == len(self._names):
            self._finish_step(averager)
        return future

    def _begin_step(self, averager: Averager) -> None:
        if self._held:  # The last backward pass was abandoned.
            averager.cancel()
        self._held, self._kept, self._num_pushed = [], [], 0
        self._optimizers.begin_exchange()

    def _find_unused(self, bucket: GradBucket, used: set[int]) -> set[str]:
        # DDP drops the result for a parameter that no rank used. No residual may be spent on it.
        unused = set()
        for parameter, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if id(parameter) in used:
                used.remove(id(parameter))
            elif parameter.grad is None or not view.any():
                unused.add(self._names[id(parameter)])
            else:
                # It still has the gradient of an earlier pass, which this step takes in. The
                # result must replace that even if DDP does not see to it.
                self._kept.append((parameter.grad, _model.bucket_view(view, parameter)))
        return unused

    def _finish_step(self, averager: Averager) -> None:
        if self._client.needs_weights:
            for name, parameter in self._parameters.items():
                weights = self._layout.part_of(_model.in_bucket_order(parameter))
                self._client.push_weights(name, weights)
        self.stats = averager.wait()
        if not self.stats.skipped:
            self._optimizers.results.note_results()
        if self._drift_watch is not None:
            self._drift_watch.after_exchange(self.stats.step)
        with torch.no_grad():
            while self._kept:
                gradient, result = self._kept.pop()
                gradient.copy_(result)
        held, self._held = self._held, []
        for future, buffer in held:
            future.set_result(buffer)
