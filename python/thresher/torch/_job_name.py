"""Names a job that its owner has not named."""

from __future__ import annotations

import collections
import hashlib
import os
import secrets

from torch import nn

from thresher.torch import _network

_SUFFIX_DIGITS = 6

_runs_made = collections.Counter[str]()


def new_run(module: nn.Module, global_rank: int) -> str:
    """A run id that is new each time. Its first digits are the same after a restart."""
    name = _class_name(module)
    _runs_made[name] += 1
    # The rank tells apart the jobs of subgroups, and the count those of one process.
    origin = repr((_launch(), global_rank, _runs_made[name]))
    return hashlib.sha256(origin.encode()).hexdigest()[:_SUFFIX_DIGITS] + secrets.token_hex(8)


def default(module: nn.Module, run: str) -> str:
    """A restart keeps this name, so that the job's metrics continue."""
    return f"{_class_name(module)}-{run[:_SUFFIX_DIGITS]}"


def _class_name(module: nn.Module) -> str:
    name = type(getattr(module, "_orig_mod", module)).__name__
    return name.encode("ascii", "replace").decode()[:64]


def _launch() -> object:
    """What stays the same over the launcher's restarts, and differs between launches."""
    variables = os.environ
    # torchrun's run id is not enough: it is "none" by default, and users give many jobs the same.
    # But torchrun is the parent of its ranks, and it stays the same process when it restarts them.
    if run_id := variables.get("TORCHELASTIC_RUN_ID"):
        return run_id, _network.loopback_id(), os.getppid()
    if "SLURM_STEP_ID" in variables:  # The tasks of one step may each train by themselves.
        names = ("CLUSTER_NAME", "JOB_ID", "STEP_ID", "PROCID")
        return [variables.get(f"SLURM_{name}") for name in names]
    return secrets.token_hex(8)
