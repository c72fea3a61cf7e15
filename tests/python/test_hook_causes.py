"""What the hook tells the other ranks when one fails."""

import json
import os
import subprocess
import sys

import pytest
import torch.distributed as dist

import ranks
import thresher
from models import Net, batch, hooked

pytestmark = pytest.mark.slow
PATIENCE = 120
# The rank that is named raises when told to, which is once the other is known to be waiting.
TRAIN = """
import json, sys, torch, thresher.torch
def main(store, rank, victim):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(10, 10))
    thresher.torch.register(model)
    for step in range(4):
        if (rank, step) == (victim, 3):
            sys.stdin.read()
            raise KeyError("labels")
        model(torch.ones(10)).sum().backward()
try:
    main(sys.argv[1], *map(int, sys.argv[2:]))
except thresher.Error as error:
    print(json.dumps([error.cause, error.rank, str(error)]))
"""


@pytest.mark.parametrize("victim", [0, 1], ids=["host of the shard", "other"])
def test_a_rank_that_raises_is_reported_with_its_exception(tmp_path, victim):
    def start(rank, **pipes):
        command = [sys.executable, "-c", TRAIN, tmp_path / "store", str(rank), str(victim)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    with (
        start(victim, stdin=subprocess.PIPE) as failing,
        start(1 - victim, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as other,
    ):
        try:
            next(line for line in other.stderr if "step 3" in line and "has waited" in line)
            failing.stdin.close()
            cause, rank, message = json.loads(other.communicate(timeout=PATIENCE)[0])
        finally:
            failing.kill()
            other.kill()
    assert (cause, rank) == ("rank_failed", victim)
    assert "KeyError: 'labels'" in message


def shard_gone(rank, steps, options):
    model, hook = hooked(Net(), **options)
    for step in range(steps):
        model(batch(rank, step)).backward()
    dist.barrier()
    if rank == 0:
        hook.server.close()
        return None
    with pytest.raises(thresher.Error, match=r"inside rank 0|rank 0, in which it runs") as caught:
        model(batch(rank, steps)).backward()
    assert (caught.value.rank, caught.value.shard) == (0, 0)
    assert "thresher serve" not in str(caught.value)
    return caught.value.cause


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [(0, {"timeout": 2}, "shard_unreachable"), (3, {"heartbeat_timeout": 3}, "rank_lost")],
)
def test_an_embedded_shard_that_is_gone_is_blamed_on_its_rank(steps, options, cause):
    assert ranks.run(shard_gone, 2, steps, options)[1] == cause


def one_cannot_register(rank):
    with pytest.raises((TypeError, thresher.Error), match="scaler is a str") as caught:
        hooked(Net(), scaler="none" if rank == 1 else None)
    return getattr(caught.value, "cause", None), getattr(caught.value, "rank", None)


def test_a_rank_that_cannot_register_is_named_to_the_others():
    assert ranks.run(one_cannot_register, 2) == [("rank_failed", 1), (None, None)]
