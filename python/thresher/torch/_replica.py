"""A model that trains as one worker of a job."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer

import thresher
from thresher import _core
from thresher._schedules import Schedules
from thresher.torch import _shards
from thresher.torch._checkpoint import Portable
from thresher.torch._copies import LeftOutOfCopies
from thresher.torch._gradients import Averager, Gradients
from thresher.torch._handover import Handover
from thresher.torch._loads import LoadWatch
from thresher.torch._notes import Notes
from thresher.torch._passes import PassWatch
from thresher.torch._rates import RateLimit
from thresher.torch._replica_state import States
from thresher.torch._rest import Rest
from thresher.torch._site import Site
from thresher.torch._steps import OptimizerCheck, StepWatch
from thresher.torch._tensors import Trained
from thresher.torch._undoing import CollectiveWatch, UndoWatch
from thresher.torch._untrained import Untrained


class Replica(LeftOutOfCopies):
    """What `attach` returns. The model and its optimizers keep it alive.

    In a site of several ranks, call each method on all of them. The figures are the site's.

    Attributes:
        server: This rank's embedded shard, if it has one.
        portable: The state in a form that can move to another number of workers.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        site: Site,
        trained: Trained,
        rest: Rest,
        core: thresher.Replica,
        gradients: Gradients | None,
        notes: Notes,
        untrained: Untrained,
        handover: Handover | None,
        schedules: Schedules,
        server: thresher.Server | None,
        hooks: contextlib.ExitStack,
        job: contextlib.ExitStack,
    ) -> None:
        """Closing `hooks` leaves the model as it was, and closing `job` stops the shard."""
        self.server = server
        self._optimizers = optimizers
        self._site = site
        self._trained = trained
        self._rest = rest
        self._core = core
        # `core` keeps none of these three alive. Only an elastic job has the first.
        self._handover = handover
        self._notes = notes
        self._untrained = untrained
        self._schedules = schedules
        self._buffers = notes.buffers
        self._states = States(core, trained, site, self._buffers)
        self.portable = Portable(self._states.portable, self.load_state_dict)
        # With gradients all workers take the same step, whatever the optimizer keeps.
        self._undo_watch = None if isinstance(gradients, Averager) else UndoWatch(trained)
        checks: list[OptimizerCheck] = []
        if self._undo_watch is not None:
            checks += [self._undo_watch, CollectiveWatch(site, len(optimizers))]
        if core.pace == "own":
            checks.append(RateLimit(core, optimizers))
        self._steps = StepWatch(
            optimizers, site, trained, gradients, checks, self._begin_step, self._end_step
        )
        self._loads = loads = LoadWatch(module, trained, site, hooks)
        self._passes = PassWatch(
            module,
            trained,
            " and ".join(type(each).__name__ for each in optimizers),
            on_inputs=notes.note_inputs,
            is_excused=lambda: loads.watching,
            cleanup=hooks,
        )
        self._hooks = hooks
        self._loaded: Mapping[str, Any] | None = None  # Until training goes on.
        self._is_elastic = handover is not None
        self._num_loads = 0
        self._begun = False
        self._has_trained = False  # Unlike `_begun`, a load does not set it.
        self._settled = False
        self._finished = False
        self._showing = False
        self._stop_shard = job.close
        weakref.finalize(self, _close, core, job)
        if handover is not None:
            self._loads.watch(self._settle)

    @property
    def step(self) -> int:
        """The optimizer's steps so far, across checkpoints. After `finish`, the most of any."""
        return self._core.step

    @property
    def finished(self) -> bool:
        """After `finish`, and for a worker that has come after the job's end. It takes no step."""
        return self._core.finished

    @property
    def workers(self) -> int:
        """In an elastic job, as of the last exchange. So is `member`."""
        return self._core.workers

    @property
    def member(self) -> int:
        """A small number that no other worker has, to choose data by. A site's ranks share it."""
        return self._core.member

    @property
    def pace(self) -> str:
        """As given, or as the default has made it."""
        return self._core.pace

    @property
    def samples(self) -> float | None:
        """How many this worker trains on in a step, with all of a site's ranks."""
        return self._core.samples

    @samples.setter
    def samples(self, samples: float | None) -> None:
        self._core.samples = samples

    @property
    def stats(self) -> thresher.StepStats | None:
        """Of the last exchange that has finished."""
        return self._core.stats

    @property
    def sent_bytes(self) -> int:
        """In all, weights at the start included. So is `received_bytes`."""
        return self._core.sent_bytes

    @property
    def received_bytes(self) -> int:
        return self._core.received_bytes

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the model holds the shared weights and buffers, to be scored or saved.

        Needs no other worker. Before the first step and after `finish`, it holds them anyway.
        """
        return self._show(keeps_edits=False)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's own state, from which the same layout resumes bit for bit.

        Every worker saves at the same `step`. An exchange may be under way.
        """
        self._before_saving()
        return self._states.exact()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads what this rank saved, or a portable state. With updates it sets the weights."""
        self._load(lambda: state)

    def load_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Loads from what all the ranks of a job saved, in any order.

        With as many workers it resumes bit for bit. With another number, if all sites have one
        layout, each takes the mean of what had not been sent.
        """
        self._load(lambda: self._states.choose(states))

    def log(self, **numbers: SupportsFloat) -> None:
        """Numbers for `thresher status`, the hub's page and the metrics, such as `loss=0.31`.

        Those show the mean over the workers and the last second. A job has up to 16 names. It
        needs no other rank, and in a site only the first rank's numbers count.
        """
        self._core.log(**numbers)

    def sync(self) -> None:
        """Every worker calls it, and all then hold the exact mean of their own weights.

        It sends the whole model. One that comes early serves the others meanwhile.
        """
        self._sync(_core.Merge.MEAN)

    def finish(self, *, exact: bool = True) -> None:
        """Does `sync`, and leaves the job. Every worker that calls it then has the same model.

        `exact=False` spares the transfer of the whole model. It sends a few more sparse exchanges,
        and drops what is unsent after them.
        """
        self._finish(_core.Merge.MEAN if exact else _core.Merge.SPARSE)

    def close(self) -> None:
        """Leaves the job, finished or not, and frees the memory. The model keeps its weights."""
        self._hooks.close()
        self._core.close()
        self._stop_shard()

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The next six are also for the trainers' callbacks.

    @property
    def _stop_requested(self) -> bool:
        """By another worker's `_sync`."""
        return self._core._stop_requested

    @contextlib.contextmanager
    def _show(self, *, keeps_edits: bool) -> Iterator[None]:
        """With `keeps_edits`, a tensor that is changed meanwhile stays as it was changed."""
        if self._finished or self._showing or not self._begun:
            yield
            return
        self._follow_weights()
        self._showing, edits = True, {}
        try:
            with self._core.shared_weights(), self._buffers.shown(keeps_edits=keeps_edits):
                try:
                    self._share_weights()
                    before = self._loads.fingerprints() if keeps_edits else None
                    yield
                    self._site.reshard()
                    self._follow_weights()
                    if before is not None:
                        changed = (before != self._loads.fingerprints()).tolist()
                        parts = itertools.compress(self._trained.parts().items(), changed)
                        edits = {name: part.clone() for name, part in parts}
                finally:
                    self._follow_weights()
            own = self._trained.parts()
            for name, edited in edits.items():
                own[name].copy_(edited)
        finally:
            self._showing = False
            self._share_weights()

    def _sync(self, merge: _core.Merge, *, last: bool = False, asks_to_stop: bool = False) -> None:
        def merge_rest() -> None:
            self._share_weights()
            self._rest.merge(self._core, averages=merge != _core.Merge.FIRST)

        self._steps.end_step()
        if last and self.step == 0:
            self._passes.check_at_end()
        self._begin_step(takes_loads=True)
        self._core._sync(merge, last=last, asks_to_stop=asks_to_stop, merge_rest=merge_rest)
        self._share_weights()
        self._buffers.reset()
        self._note_new_weights()

    def _finish(self, merge: _core.Merge) -> None:
        if not self._finished:
            self._sync(merge, last=True)
            self._finished = True
            self._leave()

    def _leave(self) -> None:
        """`close`, but the state can still be saved."""
        self._hooks.close()
        self._core._leave()
        self._stop_shard()

    def _unread_state(self) -> dict[str, Any]:
        self._before_saving()
        return self._states.unread()

    def _begin_step(self, *, takes_loads: bool = False) -> None:
        self._restore_loaded()
        self._follow_weights()
        if self._handover is not None and not self._settled:
            self._settle()
        elif not self._begun:
            # The program may have loaded or drawn other weights since it attached.
            self._core._restart()
            if self.step == 0:  # Otherwise the others have resumed, and have brought it along.
                self._rest.copy_first(self._core)
            self._share_weights()
            self._buffers.reset()
        elif not takes_loads and self._loads.changed():
            raise thresher.Error(
                "other weights have been loaded into the model during training, and the replica "
                "would take them for this worker's change; load the replica's state with them, or "
                "load them on every worker and call sync()",
                cause="misuse",
            )
        self._loads.forget()
        self._begun, self._has_trained, self._loaded = True, True, None

    def _end_step(self) -> None:
        self._follow_weights()
        self._passes.note_step()
        if self._undo_watch is not None:
            self._undo_watch.before_result()
        results = self._count_results()
        outcome = self._core._after_step()
        self._core._follow_steps(self._schedules)
        self._act_on(outcome)
        if self._undo_watch is not None:
            self._undo_watch.after_result(applied=self._count_results() != results)

    def _count_results(self) -> int:
        stats = self._core.stats
        return 0 if stats is None else stats.step + (not stats.skipped)

    def _act_on(self, outcome: _core.Outcome) -> None:
        if outcome in (_core.Outcome.NOTHING, _core.Outcome.STARTED):
            return
        self._share_weights()
        if outcome == _core.Outcome.REVERTED:
            self._buffers.revert_statistics()
        if outcome != _core.Outcome.MOVED:  # An edit can hide that the weights were reverted.
            _zero_non_finite(self._optimizers)
        if outcome == _core.Outcome.EDITED:
            self.sync()

    def _load(self, choose: Callable[[], Mapping[str, Any]]) -> None:
        state: Mapping[str, Any] = {}
        parts: dict[str, Any] = {}

        def prepare() -> None:
            nonlocal state, parts
            parts = self._states.own_parts(state := choose())

        self._follow_weights()
        self._site.gather(prepare, "of this site could not load")
        self._core.load_state_dict(parts)
        self._buffers.load_state_dict(state.get("buffers"))
        if self._undo_watch is not None:
            self._undo_watch.resume(int(state["exchange"]["step"]))
        self._loaded = state
        self._num_loads += 1
        self._share_weights()
        self._note_new_weights()
        self._begun = True
        self._settled = False
        self._loads.watch(self._restore_loaded if self._handover is None else self._settle)

    def _settle(self) -> None:
        """Before an elastic worker's first forward pass: deals with what the program has loaded."""
        self._restore_loaded()
        self._follow_weights()
        self._core._restart()
        self._share_weights()
        self._note_new_weights()
        if not self._begun:
            self._buffers.reset()
        self._loads.forget()
        self._begun = self._settled = True

    def _restore_loaded(self) -> None:
        """A checkpoint's parts may be loaded in any order, and the replica's weights win."""
        if (state := self._loaded) is None:
            return
        if state["send"] == "updates" and self._loads.changed():
            self.load_state_dict(state)
        self._loads.forget()
        self._loaded = None

    def _before_saving(self) -> None:
        self._follow_weights()
        if self._undo_watch is not None:
            self._undo_watch.forget()

    def _note_new_weights(self) -> None:
        self._passes.start_over()
        if self._undo_watch is not None:
            self._undo_watch.forget()

    def _follow_weights(self) -> None:
        if self._trained.have_moved():
            self._core.rebind(self._trained.parts())

    def _share_weights(self) -> None:
        self._site.share(self._trained.parameters.values())
        self._site.reshard()


def _close(core: thresher.Replica, job: contextlib.ExitStack) -> None:
    with job:
        core.close()


def _zero_non_finite(optimizers: Sequence[Optimizer]) -> None:
    """Moments that hold Inf or NaN would spoil the weights again in the next step."""
    for optimizer in optimizers:
        for state in optimizer.state.values():
            for value in state.values() if isinstance(state, Mapping) else ():
                if torch.is_tensor(value) and value.is_floating_point():
                    _shards.local(value).detach().nan_to_num_(0, 0, 0)
