"""The study's DiLoCo against that of torchft."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ranks
from bench.rivals import diloco
from bench.rivals.method import Method, Setup, flatten
from bench.rivals.tasks import Task

PERIOD, STEPS, FRAGMENTS = 12, 36, 4
TASK = Task(rate=0.01, max_grad_norm=None)
KNOBS = {"rate": 0.01, "momentum": 0.9, "outer_rate": 0.7, "outer_momentum": 0.9, "delay": 2}


def loss_at(rank, step):
    rows = torch.randn(8, 16, generator=torch.Generator().manual_seed(100 * rank + step))
    return lambda model: (model(rows) - rows).square().mean()


def train_ours(rank, model, streaming):
    ours = diloco.DiLoCo(Setup(TASK, model, PERIOD, KNOBS, {}), streaming=streaming)
    for step in range(1, STEPS + 1):
        if not streaming:
            ours.step(step, loss_at(rank, step))
            continue
        # torchft's fragments begin their turns before a whole period has passed, so take its turns.
        Method.step(ours, step, loss_at(rank, step))
        turn, place = divmod(step - 1, PERIOD // FRAGMENTS)
        if place + 1 == PERIOD // FRAGMENTS - ours.delay:
            ours._begin(ours.fragments[turn % FRAGMENTS], step)
        if place + 1 == PERIOD // FRAGMENTS:
            ours._apply(ours.fragments[turn % FRAGMENTS], diloco._KEPT)
    return flatten(list(model.parameters()))


def train_torchfts(rank, model, streaming):
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    lighthouse = LighthouseServer("127.0.0.1:0", 2) if rank == 0 else None
    port = [lighthouse and lighthouse.address().rpartition(":")[2]]
    dist.broadcast_object_list(port)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=60)),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{port[0]}",
        hostname="127.0.0.1",
        init_sync=False,
    )
    [inner] = TASK.make_optimizers(model, KNOBS["rate"], KNOBS["momentum"])
    fragments = list(model) if streaming else [model]
    outer = [
        torch.optim.SGD(each.parameters(), 0.7, momentum=0.9, nesterov=True) for each in fragments
    ]
    late = (
        {"fragment_sync_delay": KNOBS["delay"], "fragment_update_alpha": 0.5} if streaming else {}
    )
    with DiLoCo(manager, fragments, inner, outer, PERIOD, pin_memory=False, **late):
        for step in range(1, STEPS + 1):
            loss_at(rank, step)(model).backward()
            inner.step()
            inner.zero_grad()
    dist.barrier()
    manager.shutdown()
    return flatten(list(model.parameters()))


def train_both(rank, streaming):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(FRAGMENTS)))
    ends = [train(rank, copy.deepcopy(model), streaming) for train in (train_ours, train_torchfts)]
    return flatten(list(model.parameters())), *ends


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_our_diloco_gives_torchfts_weights(streaming):
    for start, ours, theirs in ranks.run(train_both, 2, streaming):
        assert (ours - start).abs().max() > 0.1
        torch.testing.assert_close(ours, theirs)
