"""Keeps a model up to date with a job that others train."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import thresher
from thresher import _core, _fields, _options
from thresher.torch import _shards, _site, _tensors, _untrained
from thresher.torch._buffers import NoteReader
from thresher.torch._fingerprints import Fingerprinter

_TYPES = {name: dtype for dtype, name in _untrained.TYPE_NAMES.items()}


def follow(
    model: nn.Module,
    *,
    job: str | None = None,
    run: str | None = None,
    url: str | None = None,
    servers: str | Sequence[str] | None = None,
    key: _fields.Keys = None,
    server_keys: _fields.Keys = None,
    timeout: float | None = None,
) -> Follower:
    """Puts a job's shared weights and buffers into a model, to evaluate or serve it.

    The follower never founds a job, and nobody waits for it. It raises `thresher.Error` with the
    cause "no_such_job" if there is none of that name.

    Args:
        model: One with the names and shapes of the job's. It may have other types, lie on any
            device, and be sharded. Each process then follows by itself.
        job: The job's name. It and the next five default to THRESHER_JOB and so on.
        run: Needed only if the job has several.
        url: Either of those that `thresher up` prints.
        servers: In place of `url`, as for a replica. So are the next two.
        key: See `servers`.
        server_keys: See `servers`.
        timeout: For how many seconds a call waits while nothing comes. The default is 300.
    """
    given: dict[str, Any] = {"job": job, "run": run, "url": url, "servers": servers, "key": key}
    given = _options.only_given(given | {"server_keys": server_keys, "timeout": timeout})
    known = _options.from_environment(given) | given
    if not _options.has_shards(known):
        raise ValueError("follow needs url= or servers=, or THRESHER_URL or THRESHER_SERVERS")
    if "job" not in known:
        raise ValueError("follow needs the job's name; pass job=, or set THRESHER_JOB")
    module = _tensors.unwrap(model)
    _options.fill(options := _core.Options(), known)
    native = _core.Follower(options)
    try:
        return Follower(module, native)
    except BaseException:
        native.close()
        raise


class Follower:
    """What `follow` returns. A thread keeps a copy of the job's weights in host memory.

    Attributes:
        step: The job's step that the model's weights are from.
        finished: Whether they are those that the job has ended with.
    """

    def __init__(self, module: nn.Module, native: _core.Follower) -> None:
        self.step = 0
        self.finished = False
        self._module = module
        self._native = native
        self._forms, num_trained = native.describe()
        _site.reshard(module)
        own = self._targets = _untrained.saved_tensors(module)
        _check_alike(self._forms, own)
        self._notes = NoteReader()
        self._in_notes = {form.place_in_notes - 1: form for form in self._forms}
        fingerprinter = Fingerprinter(torch.device("cpu"))
        native.start(
            {
                number: int(fingerprinter.of(each.detach().contiguous())) % 2**64
                for number, form in enumerate(self._forms[num_trained:])
                if (each := _frozen_and_alike(form, own)) is not None
            }
        )
        weakref.finalize(self, native.close)
        if not self.refresh():
            raise thresher.Error("the job has gone, and no keeper holds it", cause="no_such_job")

    def refresh(self) -> bool:
        """Puts the newest shared weights into the model, and returns whether they are new.

        It waits only while the weights are being fetched anew, as after the job's `sync`.
        """
        _site.reshard(self._module)
        self._targets = _untrained.saved_tensors(self._module)
        with torch.no_grad():
            changed, self.step, self.finished = self._native.refresh(self._write, self._notes.read)
            for place, values in self._notes.take_changed().items():
                self._put(self._in_notes[place], values)
        return changed

    @property
    def received_bytes(self) -> int:
        """Of the model and the results since, without the messages' headers."""
        return self._native.received_bytes()

    def close(self) -> None:
        """Stops following, and frees the copy. The model keeps its weights."""
        self._native.close()

    def __enter__(self) -> Follower:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, number: int, raw: NDArray[np.uint8]) -> None:
        if not (form := self._forms[number]).keys:
            return
        flat = _untrained.to_tensor(raw, _TYPES[form.dtype])
        values = (
            flat.as_strided(form.shape, form.strides) if form.strides else flat.view(form.shape)
        )
        self._put(form, values)
        if form.place_in_notes:
            self._notes.put(form.place_in_notes - 1, form.keys[0], values)

    def _put(self, form: _core.ModelTensor, values: torch.Tensor) -> None:
        for each in {self._targets[key] for key in form.keys}:
            _shards.put(each, values)


def _check_alike(forms: Sequence[_core.ModelTensor], own: dict[str, torch.Tensor]) -> None:
    theirs = {key: form for form in forms for key in form.keys}
    if odd := sorted(theirs.keys() ^ own.keys()):
        holder = "the job's" if odd[0] in theirs else "this"
        raise ValueError(f"{odd[0]!r} is only in {holder} model")
    for key, each in own.items():
        if theirs[key].dtype and list(each.shape) != theirs[key].shape:
            shapes = tuple(each.shape), tuple(theirs[key].shape)
            raise ValueError(f"{key!r} has the shape {shapes[0]}, and {shapes[1]} in the job")
        if _shards.local(each).is_meta:
            raise ValueError(f"{key!r} has no memory yet; call to_empty() on the model first")


def _frozen_and_alike(form: _core.ModelTensor, own: dict[str, torch.Tensor]) -> torch.Tensor | None:
    """The model's own tensor, if its fingerprint can spare fetching the job's."""
    tensors = {own[key] for key in form.keys}
    each = tensors.pop() if len(tensors) == 1 else None
    if not isinstance(each, nn.Parameter) or _shards.is_sharded(each):
        return None
    return _shards.local(each) if each.dtype == _TYPES.get(form.dtype) else None
