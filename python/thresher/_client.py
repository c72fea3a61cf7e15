"""One rank of a job."""

from __future__ import annotations

import operator
import signal
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from thresher import _core, _dlpack, _errors, _fields, _options, _state

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The defaults are those of C++'s ClientOptions. Where one depends on other options, it is None.
_DEFAULT = _core.Options()


class Client:
    """Averages this rank's gradients with those of the other ranks, sending only the largest.

    `tensors` maps each name to its element count, in vector order. The constructor does not wait
    for the shards or for other ranks. docs/reference/client.md describes the options.

    Arrays are anything with DLPack, on the CPU or on CUDA, and are changed in place. A call that
    raises ValueError or TypeError has changed nothing. After an exchange has failed or has been
    interrupted, the client is ended, but its state can still be read.
    """

    def __init__(
        self,
        *,
        servers: str | Sequence[str] | None = None,
        url: str | None = None,
        tensors: Mapping[str, int],
        job: str = _DEFAULT.job,
        run: str = _DEFAULT.run,
        rank: int = _DEFAULT.rank,
        world_size: int = _DEFAULT.world_size,
        compression: float | None = None,
        density: float | None = None,
        grain: int | None = None,
        method: str = _DEFAULT.method,
        method_options: Mapping[str, object] | None = None,
        topology: str = _DEFAULT.topology,
        wire: str | None = None,
        warmup_steps: int = _DEFAULT.warmup_steps,
        warmup_density: float = _DEFAULT.warmup_density,
        timeout: float = _DEFAULT.timeout,
        heartbeat_timeout: float | None = None,
        close_timeout: float = _DEFAULT.close_timeout,
        key: _fields.Keys = None,
        server_keys: _fields.Keys = None,
        server_ranks: Sequence[int] = (),
        threads: int = _DEFAULT.threads,
        max_grad_norm: float | None = None,
        slice: int = _DEFAULT.slice,
        num_slices: int = _DEFAULT.num_slices,
        elastic: bool = _DEFAULT.elastic,
        min_workers: int = _DEFAULT.min_workers,
        grace: float | None = None,
    ) -> None:
        if servers is None and url is None:
            url = _options.from_environment({}).get("url")
        options = _core.Options()
        _options.fill(
            options,
            {
                "servers": servers,
                "url": url,
                "job": job,
                "run": run,
                "rank": rank,
                "world_size": world_size,
                "compression": compression,
                "density": density,
                "grain": grain,
                "method": method,
                "method_options": method_options,
                "topology": topology,
                "wire": wire,
                "warmup_steps": warmup_steps,
                "warmup_density": warmup_density,
                "timeout": timeout,
                "heartbeat_timeout": heartbeat_timeout,
                "close_timeout": close_timeout,
                "key": key,
                "server_keys": server_keys,
                "server_ranks": server_ranks,
                "threads": threads,
                "max_grad_norm": max_grad_norm,
                "slice": slice,
                "num_slices": num_slices,
                "elastic": elastic,
                "min_workers": min_workers,
                "grace": grace,
            },
        )
        self._native = _core.Client(options, _sizes(tensors))
        self._places = {name: place for place, name in enumerate(tensors)}
        self._needs_weights = self._native.needs_weights()
        self._has_pushed = False
        self._density, self._grain, self._wire = self._native.format()
        weakref.finalize(self, _close, self._native)

    @property
    def density(self) -> float:
        """As given, or as `compression` has picked it. So are `grain` and `wire`."""
        return self._density

    @property
    def grain(self) -> int:
        return self._grain

    @property
    def wire(self) -> str:
        return self._wire

    @property
    def needs_weights(self) -> bool:
        """Whether the method reads the weights. If not, those handed over are ignored."""
        return self._needs_weights

    def all_reduce(
        self,
        gradients: Mapping[str, Any] | Any,
        *,
        weights: Mapping[str, Any] | Any | None = None,
        stream: int | None = None,
    ) -> _core.StepStats:
        """Runs a whole step, on an array for each tensor or on one that holds them all."""
        self._push_step(gradients, weights, stream)
        return self.wait()

    def start(
        self,
        gradients: Mapping[str, Any] | Any | None = None,
        *,
        weights: Mapping[str, Any] | Any | None = None,
        stream: int | None = None,
    ) -> None:
        """Begins what `all_reduce` does, or the exchange of what has been pushed, and returns.

        It goes on in the background until `wait`, which writes the result. Until then the arrays
        may be read but not changed, and `state_dict` and `residual` count them as not yet sent.
        """
        if gradients is not None:
            self._push_step(gradients, weights, stream)
        self._native.start()

    def push(self, names: str | Sequence[str], array: Any, *, stream: int | None = None) -> None:
        """Hands over one tensor, or several that lie end to end in `array`, and scans it.

        Leave the array alone until `wait` returns. For a CUDA array, `stream` is the raw stream
        on which the result will be read: by default PyTorch's current one, or the default stream.
        """
        self._push(names, array, stream, weights=False)

    def push_weights(
        self, names: str | Sequence[str], array: Any, *, stream: int | None = None
    ) -> None:
        """Hands over weights as `push` does gradients, at any time in a step, to be read."""
        if self._needs_weights:
            # PyTorch exports no tensor that requires a gradient.
            plain = array.detach() if getattr(array, "requires_grad", False) else array
            self._push(names, plain, stream, weights=True)

    def wait(self) -> _core.StepStats:
        """Finishes the step: each array then holds the mean where selected, and zero elsewhere."""
        return self._wait(main_thread_waits=False)

    def cancel_step(self) -> None:
        """Forgets what has been pushed since the last `wait`. Refused after `start`."""
        self._native.cancel_step()

    def mark_unused(self, name: str) -> None:
        """Before its push: sends nothing of a tensor in this step, and keeps its residual."""
        self._native.mark_unused(self._place(name))

    def set_gradient_norm(self, norm: float) -> None:
        """Gives the norm of the worker's whole gradient. With slices, each step needs it."""
        self._native.set_gradient_norm(norm)

    def set_loss_scale(self, scale: float) -> None:
        """Says that gradients, and so the results, are `scale` times their true size."""
        self._native.set_loss_scale(scale)

    def residual(self, name: str) -> NDArray[np.float32]:
        """A flat copy of what this rank has not yet sent of a tensor."""
        return self._native.residual(name)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. Every rank saves its own, at the same step."""
        return _state.to_dict(self._native.save_state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads this rank's own state, or a portable one."""
        self._native.load_state(_state.from_dict(state))

    def close(self) -> None:
        """Leaves the job, once the other ranks have finished the last step too.

        Called from another thread, it ends a blocked `wait`. If an exception is the reason for
        closing, ranks that still need this one are told of it.
        """
        _close(self._native)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _progress(self) -> dict[str, Any]:
        """`state_dict` without the residuals."""
        return _state.to_dict(self._native.save_progress())

    def _leave(self) -> None:
        """`close`, but the state can still be saved."""
        self._native.leave()

    def _make_room(self) -> None:
        """The first push takes the residual's memory."""
        if not self._has_pushed:
            self._has_pushed = True
            _dlpack.free_cached_memory()

    def _push_step(self, gradients: Any, weights: Any, stream: int | None) -> None:
        self._make_room()
        pushes = []
        if self._needs_weights:
            if weights is None:
                raise ValueError("this method needs the weights; pass weights=")
            pushes += [(self.push_weights, *part) for part in self._parts("weight", weights)]
        pushed = self._push_all(gradients, stream)
        if not pushed:
            pushes[:0] = [(self.push, *part) for part in self._parts("gradient", gradients)]
        for push, names, array in pushes:
            try:
                push(names, array, stream=stream)
            except (ValueError, TypeError, KeyboardInterrupt):
                if pushed:
                    self.cancel_step()
                raise
            pushed = True

    def _push_all(self, gradients: Any, stream: int | None) -> bool:
        """False leaves the arrays to `push`, which takes more kinds, and says what is wrong."""
        if not isinstance(gradients, Mapping):
            capsule, stream = _dlpack.export(_describe(self._places), gradients, stream)
            return self._native.push_all([capsule], stream)
        if len(gradients) != len(self._places):
            return False
        exported = _dlpack.export_all(list(map(gradients.get, self._places)), stream)
        return exported is not None and self._native.push_all(*exported)

    def _parts(self, kind: str, arrays: Any) -> list[tuple[str | list[str], Any]]:
        if not isinstance(arrays, Mapping):
            return [(list(self._places), arrays)]
        if missing := [name for name in self._places if name not in arrays]:
            raise ValueError(f"there is no {kind} for tensor {missing[0]!r}")
        return list(arrays.items())

    def _push(
        self, names: str | Sequence[str], array: Any, stream: int | None, *, weights: bool
    ) -> None:
        self._make_room()
        names = [names] if isinstance(names, str) else names
        places = [self._place(name) for name in names]
        what = f"weights: {_describe(names)}" if weights else _describe(names)
        self._native.push(places, what, *_dlpack.export(what, array, stream), weights)

    def _wait(self, *, main_thread_waits: bool) -> _core.StepStats:
        if threading.current_thread() is threading.main_thread():
            return self._native.wait(_core.Watch.HANDLERS)
        if main_thread_waits and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            return self._native.wait(_core.Watch.SIGINT)
        return self._native.wait(_core.Watch.NOTHING)

    def _place(self, name: str) -> int:
        try:
            return self._places[name]
        except KeyError:
            raise ValueError(f"the client has no tensor named {name!r}") from None


def _close(native: _core.Client) -> None:
    native.close(_errors.failure_under_way())


def _describe(names: Collection[str]) -> str:
    if len(names) == 1:
        return f"tensor {next(iter(names))!r}"
    return f"the array of {len(names)} tensors"


def _sizes(tensors: Mapping[str, int]) -> list[tuple[str, int]]:
    if not isinstance(tensors, Mapping):
        raise TypeError("tensors is not a dict from names to element counts")
    for name, size in tensors.items():
        if not isinstance(name, str) or not hasattr(size, "__index__"):
            raise TypeError(f"tensors has {name!r}: {size!r}; expected a name and an element count")
        if not 0 <= size < 2**64:
            raise ValueError(f"tensor {name!r} has {size} values, which is out of range")
    return [(name, operator.index(size)) for name, size in tensors.items()]
