"""Sorts a model's tensors into those that a replica trains, and the rest."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import thresher
from thresher.torch import _model, _shards, _site
from thresher.torch._site import Site

_log = logging.getLogger("thresher")


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; expected a torch.nn.Module")
    _site.refuse_first_fsdp(model)
    if any(map(_model.is_hooked, model.modules())):
        raise ValueError(
            "thresher's hook is registered on this model; use that or attach, not both"
        )
    model = getattr(model, "_orig_mod", model)
    return unwrap(model.module) if isinstance(model, DistributedDataParallel) else model


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def parameters_of(optimizers: Sequence[Optimizer]) -> list[nn.Parameter]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _form_of(parameter: torch.Tensor) -> tuple[torch.Size, tuple[int, ...]]:
    return _shards.local(parameter).shape, _shards.local(parameter).stride()


class Trained:
    """The parameters that need a gradient and are in an optimizer, as this rank exchanges them."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        site: Site,
        will_train: Iterable[torch.Tensor] = (),
    ) -> None:
        """`will_train` are frozen or in no optimizer now, and are exchanged all the same."""
        self._site = site
        self._names = {each: plain_name(name) for name, each in module.named_parameters()}
        stepped = dict.fromkeys(parameters_of(optimizers))
        if not stepped.keys() & self._names.keys():
            raise ValueError(
                "the optimizer has none of the model's parameters; make it after the model has "
                "been sharded or moved"
            )
        for number, parameter in enumerate(each for each in stepped if each not in self._names):
            self._names[parameter] = f"(outside the model).{number}"
        later = set(will_train)
        if not later <= self._names.keys():
            raise ValueError("will_train holds something that is not a parameter of the model")
        self.parameters = {
            name: each
            for each, name in self._names.items()
            if ((each in stepped and each.requires_grad) or each in later)
            and not site.stays_here(each)
        }
        self._members = set(self.parameters.values())
        self._check()
        self._align()
        self._forms = {name: _form_of(each) for name, each in self.parameters.items()}
        self._sharded = any(_shards.local(each) is not each for each in self._members)
        self._addresses = self._locate()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor in self._members

    @property
    def device(self) -> torch.device:
        return _shards.local(next(iter(self.parameters.values()))).device

    def name_of(self, parameter: nn.Parameter) -> str | None:
        """None unless it is the model's or an optimizer's."""
        return self._names.get(parameter)

    def parts(self, tensors: dict[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
        """Of the parameters, or of tensors that are laid out as they are."""
        return {
            name: self._site.part(each, self.parameters[name])
            for name, each in (tensors or self.parameters).items()
        }

    def runs(self) -> dict[str, tuple[int, Any]]:
        """As `thresher.SiteOptions` takes them."""
        shared = {n: p for n, p in self.parameters.items() if not self._site.is_own(p)}
        return {name: self._site.runs(each) for name, each in shared.items()}

    def describe(self, *, of_shards: bool = False) -> list[str]:
        """What the sizes of the whole tensors, or of this rank's shards, do not say."""
        tensors = {n: _shards.local(p) if of_shards else p for n, p in self.parameters.items()}
        return [
            f"{name} with strides {each.stride()}"
            for name, each in tensors.items()
            if not each.is_contiguous()
        ]

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(each.shape) for name, each in self.parameters.items()}

    def have_moved(self) -> bool:
        """Since the last call: whether the parameters are in other memory, or on another stream.

        The workers pair values by their order in memory, so a change of that order is undone.
        """
        if self._locate() == self._addresses:
            return False
        reordered = [name for name in self.parameters if self._restore_order(name)]
        self._align()
        if reordered:
            _log.warning(
                "thresher: %s keeps the memory format that it had when thresher was attached; "
                "to train in another, convert the model first",
                reordered[0],
            )
        self._addresses = self._locate()
        return True

    def refuse_others(self, optimizer: Optimizer) -> None:
        """Raises if the optimizer is about to change a parameter that is not exchanged."""
        for parameter in parameters_of([optimizer]):
            known = parameter.grad is None or parameter in self._members
            if not known and not self._site.stays_here(parameter):
                name = self._names.get(parameter, "that is new to the model")
                raise thresher.Error(
                    f"parameter {name} is being trained, but was frozen or in no optimizer when "
                    "thresher was attached; give attach(), or the trainer's callback, will_train= "
                    "with the parameters that are thawed later",
                    cause="misuse",
                )

    def _align(self) -> None:
        """Weights that are mapped from a safetensors file can lie at any address."""
        for each in map(_shards.local, self.parameters.values()):
            if each.data_ptr() % each.element_size():
                each.data = each.data.clone()

    def _restore_order(self, name: str) -> bool:
        parameter, (shape, strides) = self.parameters[name], self._forms[name]
        values = _shards.local(parameter)
        if values.shape != shape:
            raise thresher.Error(
                f"parameter {name} had the shape {tuple(shape)} when thresher was attached, and "
                f"now has {tuple(values.shape)}; finish() before changing it, and attach again",
                cause="misuse",
            )
        if all(a == b or n < 2 for n, a, b in zip(shape, strides, values.stride(), strict=True)):
            return False
        for each in map(_shards.local, filter(torch.is_tensor, (parameter, parameter.grad))):
            each.data = each.new_empty_strided(shape, strides).copy_(each.detach())
        return True

    def _locate(self) -> list[object]:
        # This runs twice in every step, so it spends no bytecode on each plain tensor.
        shards: Collection[torch.Tensor] = self.parameters.values()
        if self._sharded:
            shards = list(map(_shards.local, shards))
        addresses: list[object] = [
            *map(torch.Tensor.data_ptr, shards),
            *map(torch.Tensor.stride, shards),
        ]
        if self.device.type == "cuda":
            addresses.append(torch.cuda.current_stream(self.device).cuda_stream)
        return addresses

    def _check(self) -> None:
        if not self.parameters:
            raise ValueError("none of the optimizer's parameters requires a gradient")
        for name, parameter in self.parameters.items():
            if nn.parameter.is_lazy(parameter) or _shards.local(parameter).is_meta:
                raise ValueError(
                    f"parameter {name!r} has no values yet; initialise the model first"
                )
            if not _site.is_dense(parameter):
                raise TypeError(
                    f"parameter {name!r} is not plain memory: it has gaps, or is sparse, quantised "
                    "or a tensor subclass"
                )
        _model.check_parameters(
            {name: _shards.local(each) for name, each in self.parameters.items()}
        )
