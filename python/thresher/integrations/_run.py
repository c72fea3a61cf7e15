"""thresher's part in one run of a trainer, whichever that is."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from thresher import _core
from thresher.integrations import _data
from thresher.integrations._losses import Losses
from thresher.torch import Hook, Replica, _optimizer, _resume, _shards, _tensors

# With any of these, the ranks of the process group are one site among several.
_OF_A_SITE = {"rank", "world_size", "elastic"}
_OF_A_REPLICA = _OF_A_SITE | {
    *("send", "every", "delay", "look_ahead", "outer_lr", "outer_momentum", "scale_outer_lr"),
    *("round_trips", "trend", "decay", "offload", "state", "min_workers", "grace", "will_train"),
    *("pace", "samples", "max_megabits"),
}
_OF_A_HOOK = {"by_node", "check_replicas"}

T = TypeVar("T")

log = logging.getLogger("thresher")


def uses_hook(model: nn.Module, options: Mapping[str, Any]) -> bool:
    return (
        ddp_of(model) is not None
        and not _is_site(options)
        and not _given(options, _OF_A_REPLICA)
        and options.get("compression") != "auto"
    )


def ddp_averages(model: nn.Module, options: Mapping[str, Any]) -> bool:
    """Whether the gradients go through the trainer's DDP, with the hook or within a site."""
    return uses_hook(model, options) or (ddp_of(model) is not None and _is_site(options))


class Run:
    """Holds the run's hook or replica. With a hook, the ranks' weights are always equal."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
        options: Mapping[str, Any],
        *,
        resumes: bool = False,
    ) -> None:
        """`model` is what the trainer has wrapped. If it `resumes`, `load` comes next."""
        options = dict(options)
        self.elastic = bool(options.get("elastic"))
        self.is_site = _is_site(options)
        self.divides_data = options.pop("divide_data", True) and self.is_site
        self._has_samples = options.get("samples") is not None
        self._optimizers = _optimizer.as_list(optimizers)
        self._schedulers = schedulers
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._module = _tensors.unwrap(model)
        self.has_ended = False
        self._turn_in_streams: _data.Turn | None = None
        self._synced_at: int | None = None
        self._ended_at: int | None = None  # The step at which a replica has finished.
        self._shown = contextlib.ExitStack()
        self._unsynced = False  # Whether each rank is a replica of its own.
        self._final: dict[str, torch.Tensor] | None = None  # The model of a job that was over.
        self._losses: Losses | None = None
        self._joined_at = 0  # The job's step, unless a checkpoint says where the data begins.
        self._accumulation = 1
        self.exchange: Hook | Replica
        if uses_hook(model, options):
            given = {"optimizer": self._optimizers, "scaler": scaler, **options}
            self.exchange = thresher.torch.register(model, **given)
            return
        if (ddp := ddp_of(model)) is not None and not self.is_site:
            if options.get("pace") == "own":
                raise ValueError(
                    "a trainer's ranks wait for each other to log and save, so they cannot each "
                    'have pace="own"; start a trainer for each worker, as a site'
                )
            self._unsynced, model = True, ddp.module
            ddp.register_comm_hook(None, noop_hook)
            ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
            ddp.broadcast_buffers = ddp.forward_sync_buffers = False
        options = {name: value for name, value in options.items() if name not in _OF_A_HOOK}
        if options.get("adapt_optimizer"):
            options.setdefault("send", "gradients")
        if self.elastic or options.get("pace") == "own":
            state = {f"scheduler{number}": each for number, each in enumerate(schedulers)}
            options["state"] = state | dict(options.get("state") or {})
        self.exchange = thresher.torch.attach(model, list(optimizers), _resumes=resumes, **options)
        self._joined_at = 0 if resumes else self.exchange.step
        if self.exchange._site.rank == 0:
            self._losses = Losses(self.exchange.log)

    @property
    def replica(self) -> Replica | None:
        """The replica, or None if the run uses the hook or has left its job."""
        is_live = isinstance(self.exchange, Replica) and not self.has_ended
        return cast(Replica, self.exchange) if is_live else None

    @property
    def steps_can_jump(self) -> bool:
        """Whether the replica's step can run ahead of the steps that the trainer has taken."""
        return (replica := self.replica) is not None and (self.elastic or replica.pace == "own")

    @property
    def losses(self) -> Losses | None:
        """Where the trainer's losses go, or None if nobody would see this rank's."""
        return self._losses if self.replica is not None and not self.is_late else None

    @property
    def is_late(self) -> bool:
        """Whether the job had finished before this run began. The model is then the final one."""
        return self._final is not None

    def begin(self) -> None:
        """After any `load`. An elastic job that is further sets the checkpoint aside here."""
        if not self.elastic or (replica := self.replica) is None:
            return
        if replica._num_loads > 0:
            replica._settle()
        if replica.finished:
            self._final = {name: each.to("cpu", copy=True) for name, each in self._parts().items()}

    def set_samples(self, batch_size: int | None, accumulation: int) -> None:
        """From a rank's batch, unless the user has given them or its size is not known."""
        self._accumulation = accumulation
        if (replica := self.replica) is not None and batch_size and not self._has_samples:
            replica.samples = batch_size * accumulation * replica._site.readers

    @property
    def stop_requested(self) -> bool:
        """Whether another site has stopped early."""
        return isinstance(self.exchange, Replica) and self.exchange._stop_requested

    def compare_data(self, loaders: Sequence[Any]) -> None:
        """Finds the sites that read the same streams. Every site calls it, before any `load`.

        The workers of an elastic job cannot compare, so all are taken to read the same streams.
        """
        if not self.is_site or self.elastic or (replica := self.replica) is None:
            return
        hashes = torch.zeros(replica.workers)
        hashes[replica.member] = _data.hash_of_streams(loaders) if self.divides_data else -1
        replica._core._average(hashes.numpy())
        alike = (hashes == hashes[replica.member]).tolist()
        self._turn_in_streams = _data.Turn(sum(alike[: replica.member]), sum(alike))

    def divided(self, loader: Any, undo: contextlib.ExitStack, *, is_only: bool = True) -> Any:
        """The loader that this site trains from. The trainer divides the data within a site.

        A job has one sequence of rows, so rows are dealt only to a loader that `is_only`.
        """
        if not self.divides_data or (replica := self.replica) is None:
            return loader
        if self.steps_can_jump and is_only and _data.deal(loader, replica, undo):
            return loader

        def turn() -> _data.Turn:
            sites = max(replica.workers, replica.member + 1)
            missed = self._joined_at * self._accumulation if replica.step == self._joined_at else 0
            return _data.Turn(replica.member, sites, self.steps_can_jump, missed)

        return _data.divided(loader, turn, lambda: self._turn_in_streams or turn(), undo)

    def with_shared_weights(self, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        with self._showing():
            return call(*args, **kwargs)

    def wind_down(self, *, early: bool, exact: bool = True) -> int:
        """After what seems to be the last step: gives all the final weights, to score and save.

        If this site stops `early`, the others stop too. Returns how many steps they took meanwhile.
        """
        if (replica := self.replica) is None or self._synced_at == replica.step or self.is_late:
            return 0
        if self._losses is not None:
            self._losses.flush()
        self._shown.close()
        before = replica.step
        replica._sync(_core.Merge.MEAN if exact else _core.Merge.SPARSE, asks_to_stop=early)
        self._synced_at = replica.step
        return replica.step - before

    def end(self, *, takes_first: bool = False) -> None:
        """After all other callbacks: makes the weights equal if one of those has changed them.

        All get the mean of the weights, or with `takes_first` those of the first site.
        """
        if (replica := self.replica) is not None:
            if self._final is not None:  # The others are not there to share a callback's change.
                for name, part in self._parts().items():
                    part.copy_(self._final[name])
                self._final = {}  # Frees the copy, and leaves `is_late` true.
            replica._finish(_core.Merge.FIRST if takes_first else _core.Merge.MEAN)
            replica.close()
            self._ended_at = replica.step
        self.leave()

    def leave(self) -> None:
        """Leaves the job, and keeps what `saved` needs."""
        if not self.has_ended and self._ended_at is None:
            self.exchange._leave()
        self.has_ended = True

    def figures(self) -> dict[str, float]:
        """The statistics of the last finished exchange, for the trainer's loggers."""
        if (stats := self.exchange.stats) is None:
            return {}
        figures = {
            "density": stats.density,
            "sent_bytes": stats.sent_bytes,
            "received_bytes": stats.received_bytes,
            "exposed_seconds": stats.exposed_seconds,
            "workers": stats.workers,
        }
        return {f"thresher/{name}": float(value) for name, value in figures.items()}

    def saved(self) -> dict[str, Any]:
        """What this rank has beyond the trainer's checkpoint. Write it before the next step."""
        if self._ended_at is not None:  # Nothing is held back after the end.
            return {"kind": self._kind(), "ended_at": self._ended_at}
        saved: dict[str, Any] = {"kind": self._kind(), "state": self.exchange._unread_state()}
        if self._unsynced:  # The trainer saves only rank 0's optimizers.
            saved["optimizers"] = [each.state_dict() for each in self._optimizers]
        if self._unsynced and self._scaler is not None:
            # Each rank skips its own steps, and Hugging Face's Trainer then skips its scheduler.
            saved["scaler"] = self._scaler.state_dict()
            saved["schedulers"] = [_numbers_in(each.state_dict()) for each in self._schedulers]
        if isinstance(self.exchange, Replica) and not self.elastic:
            # The trainer saves the shared buffers, and these are the worker's own.
            saved["buffers"] = self.exchange._buffers.own(self._buffers())
        return saved

    def load(self, own: Mapping[str, Any] | None, everyone: Sequence[Mapping[str, Any]]) -> None:
        """Resumes from what this rank saved, from what all the ranks saved, or from both."""
        first = own or everyone[0]
        if "ended_at" in first:
            return self._go_on_from(first["ended_at"])
        if first["kind"] != self._kind():
            raise ValueError(
                f"the checkpoint was saved with a {first['kind']}, and these options give a "
                f"{self._kind()}; use the options that saved it, or start from its weights alone"
            )
        if own is not None and "optimizers" in own and self._unsynced:
            for optimizer, state in zip(self._optimizers, own["optimizers"], strict=True):
                # Without a copy, the optimizer would keep the checkpoint's file mapped.
                optimizer.load_state_dict(copy.deepcopy(state))
        if own is not None and "scaler" in own and self._unsynced and self._scaler is not None:
            self._scaler.load_state_dict(own["scaler"])
            for scheduler, numbers in zip(self._schedulers, own["schedulers"], strict=True):
                scheduler.load_state_dict(scheduler.state_dict() | numbers)
        if own is not None and "buffers" in own and not self.elastic:
            for name, buffer in self._buffers().items():
                buffer.copy_(own["buffers"][name])
        if everyone and not self.is_site:
            self.exchange.load_state_dicts([each["state"] for each in everyone])
        elif own is not None:
            self.exchange.load_state_dict(own["state"])
        else:
            raise ValueError(
                f"the checkpoint is from a site of {len(everyone)} ranks, and this one has another "
                "number; resume with as many, or start from its weights alone"
            )
        return None

    def start_fresh(self, checkpoint: object) -> None:
        if any(map(_resume.is_marked, self._optimizers)):
            raise FileNotFoundError(
                f"thresher's part of {checkpoint} is missing; copy that with the rest, or start "
                "from its weights alone"
            )
        log.warning("thresher: %s was saved without thresher, which starts afresh", checkpoint)
        if isinstance(self.exchange, Hook):
            self.exchange.start_fresh()

    @contextlib.contextmanager
    def _showing(self) -> Iterator[None]:
        replica = self.replica
        if replica is None or replica._showing or self._synced_at == replica.step:
            yield
            return
        with self._shown:
            self._shown.enter_context(replica._show(keeps_edits=True))
            yield

    def _go_on_from(self, step: int) -> None:
        """Resumes from a checkpoint that was saved after the end, when nothing was held back."""
        if isinstance(self.exchange, Hook):
            self.exchange.start_fresh()
        else:
            self.exchange.load_state_dict(self.exchange.portable.state_dict() | {"step": step})

    def _buffers(self) -> dict[str, torch.Tensor]:
        persistent = self._module.state_dict().keys()
        return {name: each for name, each in self._module.named_buffers() if name in persistent}

    def _parts(self) -> dict[str, torch.Tensor]:
        """What this rank holds of the model's weights and buffers."""
        named = [*self._module.named_parameters(), *self._module.named_buffers()]
        return {name: _shards.local(each.detach()) for name, each in named}

    def _kind(self) -> str:
        return "hook" if isinstance(self.exchange, Hook) else "replica"


def wrap(owner: object, name: str, wrapper: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Until `undo` is closed, calls of the method go to wrapper(method, *arguments)."""
    method = getattr(owner, name)
    if name in vars(owner):
        undo.callback(setattr, owner, name, method)
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, functools.partial(wrapper, method))


def multiple_in(first: int, end: int, period: int) -> int | None:
    """The last multiple of `period` from `first` up to, but without, `end`."""
    if period < 1 or (last := (end - 1) // period * period) < first:
        return None
    return last


def _numbers_in(state: Mapping[str, Any]) -> dict[str, float]:
    """A scheduler's counters. The rest of its state may not load with `weights_only=True`."""
    return {name: value for name, value in state.items() if type(value) in (int, float)}


def _given(options: Mapping[str, Any], names: set[str]) -> bool:
    return any(options.get(name) is not None and options[name] is not False for name in names)


def _is_site(options: Mapping[str, Any]) -> bool:
    return _given(options, _OF_A_SITE) or bool(_core.number_from_environment("THRESHER_WORLD_SIZE"))


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    return inner if isinstance(inner, DistributedDataParallel) else None
