"""Sets up a job for a model, and makes the model a replica in it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import LBFGS, Optimizer

import thresher
from thresher import _dlpack, _options
from thresher._model import Model
from thresher._replica import check_state
from thresher._schedules import Schedules
from thresher.torch import (
    _embedded,
    _job,
    _job_name,
    _optimizer,
    _passes,
    _recipe,
    _shards,
    _tensors,
    _undoing,
)
from thresher.torch._buffers import SharedBuffers
from thresher.torch._gradients import Averager, Clipper, Gradients
from thresher.torch._group import Group
from thresher.torch._handover import Handover
from thresher.torch._notes import Notes
from thresher.torch._replica import Replica
from thresher.torch._rest import Rest
from thresher.torch._site import Site
from thresher.torch._tensors import Trained
from thresher.torch._untrained import Untrained

_log = logging.getLogger("thresher")
_LARGE = (nn.Module, Optimizer)  # What `state` may hold that is no schedule.
_attached: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    send: str = "updates",
    adapt_optimizer: bool | None = None,
    max_grad_norm: float | None = None,
    will_train: Iterable[torch.Tensor] = (),
    interface: str | None = None,
    advertise: str | None = None,
    port: int = 0,
    metrics_port: int | None = None,
    elastic: bool = False,
    state: Mapping[str, Any] | None = None,
    **options: Any,
) -> Replica:
    """Makes a model one worker of a job. The training loop stays as it is; call `finish` after it.

    Call it on every rank, once the model is on its device and sharded. It waits for the other
    workers, and if their weights differ, all get rank 0's.

    Args:
        model: Any module. Under DistributedDataParallel or `fully_shard`, all the ranks that it
            spans are one worker, called a site.
        optimizer: One, or a list of all that train the model.
        send: "updates" exchanges the change of the weights in the background, and leaves any
            optimizer alone. "gradients" averages those just before each step.
        adapt_optimizer: For gradients, as in `register`.
        max_grad_norm: Clips each worker's gradient to this L2 norm, just before the step.
        will_train: Parameters that are frozen or in no optimizer now, and are trained later.
        interface: For embedded shards, as in `register`. So are the next three. A site's ranks also
            reach their first through it.
        advertise: See `interface`.
        port: See `interface`.
        metrics_port: See `interface`.
        elastic: Lets workers come and go; see docs/reference/elastic.md. If the job is under way,
            this one gets its weights, and its loop begins at `replica.step`.
        state: The objects whose state a newcomer gets too, such as a scheduler. At the workers'
            own pace, those that count the steps keep up with `replica.step`.
        **options: Those of `thresher.Replica`, such as `pace`, `samples`, `compression`, `servers`
            and `job`. `rank` and `world_size` count sites. They default to THRESHER_RANK and
            THRESHER_WORLD_SIZE, or else follow from the process group. Without `url`, `servers` or
            their variables, each node of the process group embeds a shard.
    """
    started = time.time_ns() // 1000  # What follows takes longer on some workers than on others.
    _dlpack.free_cached_memory()  # NCCL allocates at a group's first collective.
    module = _tensors.unwrap(model)
    optimizers = _optimizer.as_list(optimizer)
    _check_arguments(optimizers, send, adapt_optimizer, max_grad_norm, options)
    inner = _optimizer.innermost(optimizers)
    adapted = _recipe.adaptable(inner, adapt_optimizer) if send == "gradients" else []
    if send == "updates":
        _undoing.refuse_those_with_modes(optimizer)
    first = next(iter(_tensors.parameters_of(optimizers)))
    site = Site(model, _shards.local(first).device)
    trained = Trained(module, optimizers, site, will_train)
    _passes.refuse_captured(optimizers, trained.device)
    rest = Rest(module, trained, site)
    notes = Notes(SharedBuffers(module, site, trained.device), trained.device)
    # A worker that resumes is about to load its state, so its weights need not be made equal.
    resumes = options.pop("_resumes", False) or any(map(_has_stepped, optimizers))
    given = _options.only_given(options)
    if send == "gradients":
        given["max_grad_norm"] = max_grad_norm
    check_state(state, elastic=elastic, pace=given.get("pace"))
    small = {n: each for n, each in (state or {}).items() if not isinstance(each, _LARGE)}
    handover = Handover(state, optimizers, site, trained) if elastic else None
    untrained = Untrained(module, trained, rest, site, notes.buffers.places())
    with contextlib.ExitStack() as job, contextlib.ExitStack() as undo:
        placement = _embedded.Placement(interface, advertise, port, metrics_port)
        if elastic:
            access, server = _find_elastic_job(site, given, placement), None
        else:
            access, server = _find_job(module, site, trained.device, given, placement, job)
        shapes = (f"{name} of shape {tuple(each)}" for name, each in trained.shapes().items())
        layout = [*shapes, *trained.describe(), *rest.describe()]
        given |= {"send": send, "layout": layout, "_notes": notes, "_syncs_edits": False}
        given |= access | {"site": _site_options(site, trained, placement)}
        given["_model"] = Model(untrained.trained_forms(), untrained)
        own = {"_handover": handover, "_started": started} if elastic else {"_starts_later": True}
        core = undo.enter_context(thresher.Replica(trained.parts(), **given, **own))
        if not elastic:
            _start_alike(core, site, rest, resumes=resumes)
        site.share(trained.parameters.values())
        num_values = torch.tensor([sum(map(len, trained.parts().values()))])
        notes.buffers.size_pieces(core.density * int(site.sum(num_values)))
        notes.buffers.reset()

        gradients: Gradients | None = None
        if send == "gradients":
            gradients = Averager(trained, site, core, optimizers)
            if core.density < 1:
                others = [each for each in inner if each not in adapted]
                _optimizer.check_momentum(others, core.density, adapt_optimizer)
        elif max_grad_norm:
            gradients = Clipper(trained, site, max_grad_norm)
        hooks = undo.enter_context(contextlib.ExitStack())
        replica = Replica(
            module,
            optimizers,
            site,
            trained,
            rest,
            core,
            gradients,
            notes,
            untrained,
            handover,
            Schedules(small),
            server,
            hooks,
            job.pop_all(),
        )
        with replica._steps.hooking(hooks):
            for each in adapted if core.density < 1 else ():
                announce = core.member == site.rank == 0
                parameters = trained.parameters.values()
                hooks.callback(
                    _recipe.Adapter(each, parameters, core.density, announce=announce).close
                )
        for each in optimizers:
            _attached.add(each)
            hooks.callback(_attached.discard, each)
        undo.pop_all()
    return replica


def _has_stepped(optimizer: Optimizer) -> bool:
    """Some, such as Adagrad, have state from the start."""
    states = optimizer.state.values()
    return any(not isinstance(each, Mapping) or each.get("step", bool(each)) for each in states)


def _check_arguments(
    optimizers: list[Optimizer],
    send: str,
    adapt_optimizer: bool | None,
    max_grad_norm: float | None,
    options: dict[str, Any],
) -> None:
    if not optimizers or len(set(optimizers)) < len(optimizers):
        raise ValueError("optimizer has none, or one twice; expected each of the model's once")
    if any(each in _attached for each in optimizers):
        raise ValueError("thresher is already attached to this optimizer; finish() or close() that")
    if derived := sorted(options.keys() & {"slice", "num_slices", "site", "layout", "stream"}):
        raise TypeError(f"{derived[0]} cannot be set: it comes from the model")
    if "scaler" in options:
        raise TypeError("attach needs no scaler; use the GradScaler as you would without thresher")
    if adapt_optimizer and send != "gradients":
        raise ValueError(
            "adapt_optimizer is for gradients; with updates an optimizer stays as it is"
        )
    if max_grad_norm is not None and not max_grad_norm >= 0:
        raise ValueError(f"max_grad_norm is {max_grad_norm}; expected a norm")
    if (send == "gradients" or max_grad_norm) and any(isinstance(o, LBFGS) for o in optimizers):
        raise TypeError(
            "LBFGS makes several gradients within a step; send updates, without max_grad_norm"
        )


def _find_job(
    module: nn.Module,
    site: Site,
    device: torch.device,
    given: dict[str, Any],
    placement: _embedded.Placement,
    cleanup: contextlib.ExitStack,
) -> tuple[dict[str, Any], thresher.Server | None]:
    """The options that say which job this is, where its shards are, and which worker this is."""
    known = _options.from_environment(given) | given
    external = _options.has_shards(known)
    _check_shards(site, external, placement, given)
    world = None
    if dist.is_initialized():
        world = Group(
            dist.distributed_c10d._get_default_group(), site.group.device if site.group else device
        )
    if place := _given_place(given, site, world):
        if not external and place["world_size"] > 1:
            raise ValueError(
                "workers that share no process group meet at shards of their own; call "
                "torch.distributed.init_process_group() first and give no rank, or start shards "
                "and pass servers= or set THRESHER_SERVERS"
            )
        if external:
            return place, None
    if external and (world is None or (site.group and len(site.ranks) == world.size)):
        raise ValueError(
            "this site does not know its place in the job; pass rank= and world_size=, which "
            "count sites, or set THRESHER_RANK and THRESHER_WORLD_SIZE"
        )
    server: thresher.Server | None
    if world is None:
        access, server = _embedded.start_alone(cleanup)
        access["job"] = known.get("job", _job_name.default(module, "alone"))
        place = {"rank": 0, "world_size": 1}
    else:
        _job.check_alike(world)
        sites = sorted(set(world.gather(lambda: tuple(site.ranks))))
        place = {"rank": sites.index(tuple(site.ranks)), "world_size": len(sites)}
        access, server = _job.meet(world, module, known, placement, cleanup)
    if place["world_size"] == 1 and site.rank == 0:
        _log.warning("thresher: this is the job's only worker, so nothing is gained by attaching")
    return access | place, server


def _find_elastic_job(
    site: Site, given: dict[str, Any], placement: _embedded.Placement
) -> dict[str, Any]:
    """As `_find_job`, where the process group has nothing to say."""
    if not _options.has_shards(_options.from_environment(given) | given):
        raise ValueError(
            "an elastic job needs shards of its own, since any worker may die; run `thresher up` "
            "and set THRESHER_URL as it says, or pass servers= or set THRESHER_SERVERS"
        )
    _check_shards(site, True, placement, given)
    if not dist.is_initialized():
        return {"elastic": True}
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    sites = {name: number // len(site.ranks) for name, number in place.items()}
    return {"elastic": True, **sites, **_options.numbers_from_environment("THRESHER_")}


def _given_place(given: dict[str, Any], site: Site, world: Group | None) -> dict[str, int]:
    """`rank` and `world_size`, or nothing if they are to follow from the process group."""
    place = {name: given[name] for name in _options.PLACE & given.keys()}
    if place.keys() != _options.PLACE:
        found = _options.numbers_from_environment("THRESHER_")
        if "rank" in found.keys() - place.keys() and world and world.size > len(site.ranks):
            raise ValueError(
                f"THRESHER_RANK is set, but the {world.size} ranks of this process group are not "
                "one site; wrap the model in DistributedDataParallel or fully_shard, or pass rank="
            )
        place = found | place
    if place.keys() != _options.PLACE and world is None:
        place = _options.numbers_from_environment("") | place
    if place and (missing := _options.PLACE - place.keys()):
        raise ValueError(f"{next(iter(place))} is given, so {min(missing)} must be too")
    return place


def _check_shards(
    site: Site, external: bool, placement: _embedded.Placement, given: dict[str, Any]
) -> None:
    unused = dataclasses.replace(placement, interface=None) if site.group else placement
    _embedded.check_shards(external, unused, given)


def _site_options(
    site: Site, trained: Trained, placement: _embedded.Placement
) -> thresher.SiteOptions | None:
    if (group := site.group) is None:
        return None
    host = _embedded.host_of_first(group, placement)

    def gather(own: bytes) -> list[bytes]:
        return group.gather(lambda: own)

    return thresher.SiteOptions(group.rank, group.size, gather, host, trained.runs())


def _start_alike(core: thresher.Replica, site: Site, rest: Rest, *, resumes: bool) -> None:
    """In a job that is not elastic: unless any worker resumes, all get rank 0's weights."""
    resuming = site.sum(torch.tensor([float(resumes)]))
    core._average(resuming.numpy())
    if not (resumes := resuming.item() > 0):
        core._restart()
    rest.copy_first(core, frozen_only=resumes)
    rest.copy_unsaved(core)
