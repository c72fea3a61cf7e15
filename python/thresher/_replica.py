"""One worker's copy of a model."""

from __future__ import annotations

import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, SupportsFloat

from thresher import _core, _dlpack, _errors, _fields, _options, _replica_state, _state
from thresher._model import Model
from thresher._schedules import Schedules
from thresher._site import SiteOptions

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# An array for each name, a list of arrays, or one array.
Arrays = Mapping[str, Any] | Sequence[Any] | Any


class _Progress(NamedTuple):
    step: int
    stats: _core.StepStats | None
    sent_bytes: int
    received_bytes: int
    workers: int
    member: int
    stop_requested: bool
    left_out: bool
    skipped_steps: int
    finished: bool


class Notes(Protocol):
    """What `attach` sends beside the exchanges. <thresher/notes.h> has the contract."""

    def write(self, exchange: int) -> tuple[int, NDArray[np.float32], bytes] | None: ...
    def read(self, topic: int, values: NDArray[np.float32], data: bytes) -> None: ...
    def hash_batches(self) -> int: ...


class Replica:
    """Keeps `weights` close to the other workers', while any optimizer trains them in place.

    Call `after_step` after each step, and `finish` at the end. The constructor waits for the other
    workers, and if their weights differ, all get rank 0's. docs/reference/attach.md describes the
    options, which include those of `Client`. `url`, `servers`, `job`, `run`, `rank`, `world_size`
    and the keys default to the environment's.

    With `elastic=True` it may instead get the weights of a job that is under way. `state` names
    objects with `state_dict` and `load_state_dict` that it then gets too, as they were within step
    `step`: advance them after `after_step`. At this worker's own pace, `step` can jump, and the
    schedules among those objects jump with it.

    With `site`, several processes that each hold parts of the weights are one worker.

    Arrays are anything with DLPack, on the CPU or on CUDA. They are touched only within calls.
    """

    def __init__(
        self,
        weights: Arrays,
        *,
        send: str = "updates",
        pace: str | None = None,
        samples: float | None = None,
        max_megabits: float | None = None,
        every: int | None = None,
        delay: int | None = None,
        round_trips: int | None = None,
        look_ahead: float | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        scale_outer_lr: bool | None = None,
        trend: float | None = None,
        decay: float | None = None,
        offload: bool = False,
        check_replicas: bool = True,
        layout: Sequence[str] = (),
        stream: int | None = None,
        state: Mapping[str, Any] | None = None,
        site: SiteOptions | None = None,
        **options: Any,
    ) -> None:
        check_state(state, elastic=bool(options.get("elastic")), pace=pace)
        self._schedules = Schedules(state or {})
        handover = None
        if options.get("elastic"):
            from thresher._handover import Handover  # It imports NumPy.

            # `attach` brings its own, which refers to the model and so must not be kept alive here.
            self._handover = None if "_handover" in options else Handover(state)
            handover = weakref.proxy(options.pop("_handover", self._handover))
            handover.check()
        notes: Notes | None = weakref.proxy(options.pop("_notes")) if "_notes" in options else None
        model: Model | None = options.pop("_model", None)
        own = {
            "starts_later": options.pop("_starts_later", False),
            "syncs_edits": options.pop("_syncs_edits", True),
            "started": options.pop("_started", None),
            "send": send,
            "pace": pace,
            "samples": _positive("samples", samples),
            "max_megabits": _positive("max_megabits", max_megabits),
            "every": every,
            "delay": delay,
            "round_trips": round_trips,
            "look_ahead": look_ahead,
            "outer_lr": outer_lr,
            "outer_momentum": outer_momentum,
            "scale_outer_lr": scale_outer_lr,
            "trend": trend,
            "decay": decay,
            "offload": offload,
            "check_replicas": check_replicas,
            "layout": list(layout),
        }
        native = _native_options(own, options)
        if handover is not None:
            native.layout = [*(native.layout or ["plain arrays"]), *handover.layout()]
        named = _by_name(weights)
        self._names = list(named)
        exported = self._export("weights", named, stream)
        _dlpack.free_cached_memory()
        parts = [None] * len(named) if site is None else _join_site(native, site, self._names)
        gather = None if site is None else site.gather
        # A site's arrays are only parts, whose shapes say nothing of the whole.
        trained, untrained = model or Model.of_arrays(named if site is None else {})
        native.describe_model(trained, [] if untrained is None else untrained.forms())
        untrained = None if untrained is None else weakref.proxy(untrained)
        self._native = _core.Replica(
            native, self._names, exported, parts, handover, notes, untrained, gather
        )
        self._samples = samples
        self._finished = False
        self._format = self._native.format()
        self._progress = _Progress(*self._native.progress())
        self._elastic = bool(options.get("elastic"))
        weakref.finalize(self, _close, self._native, self._elastic)

    @property
    def step(self) -> int:
        """The optimizer's steps so far, across checkpoints. After `finish`, the most of any."""
        return self._progress.step

    @property
    def finished(self) -> bool:
        """After `finish`, and for a worker that has come after the job's end. It takes no step."""
        return self._progress.finished

    @property
    def workers(self) -> int:
        """In an elastic job, as of the last exchange. So is `member`."""
        return self._progress.workers

    @property
    def member(self) -> int:
        """A small number that no other worker has, to choose data by."""
        return self._progress.member

    @property
    def pace(self) -> str:
        """As given, or as the default has made it."""
        return self._format[3]

    @property
    def samples(self) -> float | None:
        """How many this worker trains on in a step. It weighs the worker against the others."""
        return self._samples

    @samples.setter
    def samples(self, samples: float | None) -> None:
        self._native.set_samples(_positive("samples", samples) or 0)
        self._samples = samples

    @property
    def stats(self) -> _core.StepStats | None:
        """Of the last exchange that has finished."""
        return self._progress.stats

    @property
    def sent_bytes(self) -> int:
        """In all, weights at the start included. So is `received_bytes`."""
        return self._progress.sent_bytes

    @property
    def received_bytes(self) -> int:
        return self._progress.received_bytes

    @property
    def density(self) -> float:
        """Of an exchange: as given, or as `compression` has picked it. So are the next two.

        With "auto" it is the highest, and `stats` has the present one.
        """
        return self._format[0]

    @property
    def grain(self) -> int:
        return self._format[1]

    @property
    def wire(self) -> str:
        return self._format[2]

    def after_step(self) -> bool:
        """Counts the step, applies the result that is due, and starts the next exchange.

        False means that the weights were broken, as by Inf or NaN, and have gone back to the shared
        ones. The optimizer's state may then need mending too.
        """
        outcome = self._after_step()
        self._follow_steps(self._schedules)
        return outcome != _core.Outcome.REVERTED

    def before_step(
        self,
        gradients: Arrays,
        *,
        unused: Collection[str] = (),
        loss_scale: float = 1.0,
        norm: float | None = None,
        stream: int | None = None,
    ) -> _core.StepStats:
        """With send="gradients", before every step: does what `Client.all_reduce` does.

        `unused` names the tensors for which this worker has no gradient. See also
        `Client.set_loss_scale` and `Client.set_gradient_norm`.
        """
        if unknown := sorted(set(unused).difference(self._names)):
            raise ValueError(f"the replica has no tensor named {unknown[0]!r}")
        notes = _core.GradientNotes()
        notes.unused = [name in unused for name in self._names]
        notes.loss_scale, notes.norm = loss_scale, norm
        return self._before_step(gradients, notes, stream)

    def log(self, **numbers: SupportsFloat) -> None:
        """Numbers for `thresher status`, the hub's page and the metrics, such as `loss=0.31`.

        Those show the mean over the workers and the last second. A job has up to 16 names. It
        needs no other rank, and in a site only the first rank's numbers count.
        """
        values = {name: _as_float(name, each) for name, each in numbers.items()}
        for name, value in values.items():
            self._native.log(name, value)

    def sync(self) -> None:
        """Every worker calls it, and all then hold the exact mean of their own weights.

        One that comes early serves the others meanwhile, and is left out of the mean if they train
        on for long.
        """
        self._sync(_core.Merge.MEAN)

    def finish(self, *, exact: bool = True) -> None:
        """Does `sync`, and leaves the job.

        `exact=False` spares the transfer of the whole model. It sends a few more sparse exchanges,
        and drops what is unsent after them.
        """
        self._sync(_core.Merge.MEAN if exact else _core.Merge.SPARSE, last=True)
        self._leave()

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Meanwhile the arrays hold the shared weights. Needs no other worker."""
        self._native.show_shared_weights()
        try:
            yield
        finally:
            self._native.show_own_weights()

    def rebind(self, weights: Arrays, *, stream: int | None = None) -> None:
        """For weights that are now in other arrays, or on another stream."""
        self._native.rebind(self._export("weights", _by_name(weights), stream))

    def state_dict(self, *, portable: bool = False) -> dict[str, Any]:
        """A copy of this worker's state, weights included, from which it resumes bit for bit.

        Every worker saves its own, at the same `step`. A portable one lacks the changes that have
        not been sent, and any number of workers can resume from it. Neither needs other workers.
        """
        save = self._native.save_portable_state if portable else self._native.save_state
        return _replica_state.to_dict(save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads this worker's own state, or a portable one. With updates it sets the weights."""
        with self._progressing():
            self._native.load_state(_replica_state.from_dict(state, self._names))

    def close(self) -> None:
        """Leaves the job, and frees the memory. See `Client.close`."""
        _close(self._native, self._elastic)

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest is also for thresher.torch.

    def _after_step(self) -> _core.Outcome:
        with self._progressing():
            return self._native.after_step()

    def _follow_steps(self, schedules: Schedules) -> None:
        if self.pace == "own":
            schedules.follow(self.step, self._progress.skipped_steps)

    def _limit_rates(self, rates: list[float]) -> list[float]:
        return self._native.limit_rates(rates)

    def _draw_rows(self, count: int, most_ahead: int) -> range:
        first, drawn = self._native.draw_rows(count, most_ahead)
        return range(first, first + drawn)

    def _before_step(
        self, gradients: Arrays, notes: _core.GradientNotes, stream: int | None = None
    ) -> _core.StepStats:
        exported = self._export("gradient", _by_name(gradients), stream)
        with self._progressing():
            return self._native.before_step(exported, notes)

    def _restart(self) -> None:
        with self._progressing():
            self._native.restart()

    def _sync(
        self,
        merge: _core.Merge,
        *,
        last: bool = False,
        asks_to_stop: bool = False,
        merge_rest: Callable[[], None] = lambda: None,
    ) -> None:
        """`merge_rest` may broadcast and average. It runs again if a worker dies meanwhile."""
        done = last and self._finished
        while not done:
            with self._progressing():
                self._native.begin_sync(merge, last, asks_to_stop)
            merge_rest()
            with self._progressing():
                done = self._native.end_sync()
        self._finished = last

    @property
    def _stop_requested(self) -> bool:
        return self._progress.stop_requested

    @property
    def _left_out(self) -> bool:
        return self._progress.left_out

    def _unread_state(self) -> dict[str, Any]:
        """`state_dict` without the copy. It is valid until the next step."""
        state = _replica_state.to_dict(self._native.save_progress())
        for number, kind in enumerate(_core.REPLICA_ARRAYS):
            reads = {
                name: functools.partial(self._native.save_array, place, number)
                for place, name in enumerate(self._names)
            }
            if any(len(read()) for read in reads.values()):
                state[kind] = {name: _state.Unread(read) for name, read in reads.items()}
        return state

    def _leave(self) -> None:
        self._native.leave()

    def _broadcast(self, values: NDArray[np.uint8]) -> None:
        with self._progressing():
            self._native.broadcast(values)

    def _average(self, values: NDArray[np.float32]) -> None:
        with self._progressing():
            self._native.average(values)

    @contextlib.contextmanager
    def _progressing(self) -> Iterator[None]:
        """Keeps a copy of the counts, which any thread can then read, also after `close`."""
        try:
            yield
        finally:
            with contextlib.suppress(_errors.Error):
                self._progress = _Progress(*self._native.progress())

    def _export(
        self, kind: str, arrays: Mapping[str, Any], stream: int | None
    ) -> list[tuple[str, object, int]]:
        if odd := sorted(arrays.keys() ^ set(self._names)):
            raise ValueError(f"only one of the replica and the {kind} has a tensor {odd[0]!r}")
        exported = []
        for name in self._names:
            what, array = f"{kind}: tensor {name!r}", arrays[name]
            # PyTorch exports no tensor that requires a gradient.
            plain = array.detach() if getattr(array, "requires_grad", False) else array
            exported.append((what, *_dlpack.export(what, plain, stream)))
        return exported


def check_state(state: object, *, elastic: bool, pace: str | None) -> None:
    if state is not None and not elastic and pace != "own":
        raise ValueError("state is for elastic jobs and for pace own, and elastic is off")
    if not isinstance(state or {}, Mapping):
        raise TypeError(f"state is a {type(state).__name__}; expected a dict of objects")
    for name, each in state.items() if isinstance(state, Mapping) else ():
        if not all(hasattr(each, method) for method in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"state[{name!r}] is a {type(each).__name__}; expected an object with "
                "state_dict() and load_state_dict()"
            )


def _positive(name: str, value: float | None) -> float | None:
    """In C++, 0 stands for None."""
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if value is not None and not value > 0:
        raise ValueError(f"{name} is {value}; expected a number above 0, or None")
    return None if value is None else float(value)


def _as_float(name: str, value: Any) -> float:
    plain = value.detach() if getattr(value, "requires_grad", False) else value
    if not isinstance(plain, str) and hasattr(plain, "__float__"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(plain)
    raise TypeError(f"{name} is a {type(value).__name__}; expected a single number")


def _native_options(own: Mapping[str, Any], given: Mapping[str, Any]) -> _core.ReplicaOptions:
    """`own` has a replica's own options, and `given` a client's. C++ fills in the defaults."""
    options = _core.ReplicaOptions()
    _options.fill(options, found := _options.from_environment(given))
    for name in _options.PLACE:
        if given.get(name) is None and (number := _core.launcher_number(name.upper())) is not None:
            setattr(options, name, number)
    if not _options.has_shards({**given, **found}):
        raise ValueError("a replica needs url= or servers=, or THRESHER_URL or THRESHER_SERVERS")
    _fields.assign(options, _options.only_given(own))
    _options.fill(options, given)
    return options


def _join_site(
    options: _core.ReplicaOptions, site: SiteOptions, names: list[str]
) -> list[tuple[int, NDArray[np.uint64]] | None]:
    """Returns each tensor's part, as C++ takes it."""
    import numpy as np

    if unknown := sorted(site.parts.keys() - set(names)):
        raise ValueError(f"site.parts has {unknown[0]!r}, and the weights have no such tensor")
    options.join_site(site.rank, site.size, site.host, site.patience)
    parts = {
        name: (size, np.ascontiguousarray(runs, np.uint64).reshape(-1, 2))
        for name, (size, runs) in site.parts.items()
    }
    return [parts.get(name) for name in names]


def _by_name(arrays: Arrays) -> Mapping[str, Any]:
    if isinstance(arrays, Mapping):
        if odd := [name for name in arrays if not isinstance(name, str)]:
            raise TypeError(f"a tensor's name is {odd[0]!r}; expected text")
        return arrays
    if isinstance(arrays, list | tuple):
        return {str(place): array for place, array in enumerate(arrays)}
    return {"0": arrays}


def _close(native: _core.Replica, elastic: bool) -> None:
    native.close(_errors.failure_under_way(elastic=elastic))
