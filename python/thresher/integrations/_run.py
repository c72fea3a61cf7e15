"""thresher's part in one run of a trainer, whichever that is."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from thresher.torch import Hook, Replica, _optimizer, _tensors

# With any of these, the ranks of the process group are one site among several.
_OF_A_SITE = {"rank", "world_size", "elastic"}
_OF_A_REPLICA = _OF_A_SITE | {
    *("send", "every", "delay", "look_ahead", "outer_lr", "outer_momentum", "scale_outer_lr"),
    *("trend", "decay", "offload", "state", "min_workers", "grace"),
}
_OF_A_HOOK = {"by_node", "check_replicas"}

log = logging.getLogger("thresher")


def uses_hook(model: nn.Module, options: Mapping[str, Any]) -> bool:
    return (
        ddp_of(model) is not None and not _is_site(options) and not _given(options, _OF_A_REPLICA)
    )


class Run:
    """Has a hook or a replica, until `end`."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
        options: Mapping[str, Any],
    ) -> None:
        """`model` is what the trainer has wrapped."""
        self.elastic = bool(options.get("elastic"))
        self.is_site = _is_site(options)
        self._optimizers = _optimizer.as_list(optimizers)
        self._module = _tensors.unwrap(model)
        self._last: dict[str, Any] | None = None
        self._last_figures: dict[str, float] = {}
        self._unsynced = False  # Whether each rank is a replica of its own.
        self.exchange: Hook | Replica
        if uses_hook(model, options):
            given = {"optimizer": self._optimizers, "scaler": scaler, **options}
            self.exchange = thresher.torch.register(model, **given)
            return
        if (ddp := ddp_of(model)) is not None and not self.is_site:
            if scaler is not None and scaler.is_enabled():
                raise ValueError(
                    "in fp16 one replica can skip a step alone, and the trainer's ranks would then "
                    "wait for each other; train in bf16, or give only the options of register"
                )
            self._unsynced, model = True, ddp.module
            ddp.register_comm_hook(None, noop_hook)
            ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
            ddp.broadcast_buffers = ddp.forward_sync_buffers = False
        options = {name: value for name, value in options.items() if name not in _OF_A_HOOK}
        if options.get("adapt_optimizer"):
            options.setdefault("send", "gradients")
        if self.elastic:
            state = {f"scheduler{number}": each for number, each in enumerate(schedulers)}
            options["state"] = state | dict(options.get("state") or {})
        self.exchange = thresher.torch.attach(model, self._optimizers, **options)

    @property
    def has_ended(self) -> bool:
        return self._last is not None

    def figures(self) -> dict[str, float]:
        """Of the last exchange that has finished, but not those of `end`, which are empty."""
        if self.has_ended:
            return self._last_figures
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
        """What this rank has beyond the trainer's checkpoint. After `end`, as it was before."""
        if self._last is not None:
            return self._last
        saved: dict[str, Any] = {"kind": self._kind(), "state": self.exchange.state_dict()}
        if self._unsynced:  # The trainer saves only rank 0's.
            saved["optimizers"] = [each.state_dict() for each in self._optimizers]
        if isinstance(self.exchange, Replica) and not self.elastic:  # Attaching gives rank 0's.
            saved["buffers"] = {name: each.clone() for name, each in self._buffers().items()}
        return saved

    def load(self, own: Mapping[str, Any] | None, everyone: Sequence[Mapping[str, Any]]) -> None:
        """Takes what this rank saved, what all did, or both."""
        first = own or everyone[0]
        if first["kind"] != self._kind():
            raise ValueError(
                f"the checkpoint was saved with a {first['kind']}, and these options give a "
                f"{self._kind()}; use the options that saved it, or start from its weights alone"
            )
        if own is not None and "optimizers" in own and self._unsynced:
            for optimizer, state in zip(self._optimizers, own["optimizers"], strict=True):
                optimizer.load_state_dict(copy.deepcopy(state))  # Or it would keep the file.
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

    def start_fresh(self, checkpoint: object) -> None:
        log.warning("thresher: %s was saved without thresher, which starts afresh", checkpoint)
        if isinstance(self.exchange, Hook):
            self.exchange.start_fresh()

    def keep_last(self) -> None:
        """Lets `saved` and `figures` go on once the exchange is closed."""
        self._last_figures, self._last = self.figures(), self.saved()

    def end(self) -> None:
        """Leaves the job. Replicas then hold the same weights."""
        if self._last is not None:
            return
        self.keep_last()
        if isinstance(self.exchange, Replica):
            self.exchange.finish()
        else:
            self.exchange.close()

    def _buffers(self) -> dict[str, torch.Tensor]:
        persistent = self._module.state_dict().keys()
        return {name: each for name, each in self._module.named_buffers() if name in persistent}

    def _kind(self) -> str:
        return "hook" if isinstance(self.exchange, Hook) else "replica"


def _given(options: Mapping[str, Any], names: set[str]) -> bool:
    return any(options.get(name) is not None and options[name] is not False for name in names)


def _is_site(options: Mapping[str, Any]) -> bool:
    return _given(options, _OF_A_SITE) or bool(os.environ.get("THRESHER_WORLD_SIZE"))


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    inner = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    return inner if isinstance(inner, DistributedDataParallel) else None
