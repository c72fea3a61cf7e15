"""Sites of several ranks, and checkpoints of attached models."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher.torch
from layouts import make, shard_over
from models import assert_same_bits, assert_same_on_all_ranks
from replicas import (
    EXACT,
    SPARSE,
    Mlp,
    adamw,
    assert_near,
    attach,
    batch,
    diloco,
    in_threads,
    train,
    weights,
)

DATA = Path(__file__).parents[1] / "data"
DILOCO = {**EXACT, "every": 3, "delay": 0, "outer_lr": 0.7, "outer_momentum": 0.9}


@pytest.fixture
def shard():
    with thresher.Server(metrics_listen=None) as server:
        yield server.address


def trains_as_site(rank, kind, site, shard, options):
    os.environ |= {"THRESHER_RANK": str(site), "THRESHER_WORLD_SIZE": "2"}
    model, rows = make(kind, seed=site)
    optimizer = adamw(model)
    replica = attach(model, optimizer, servers=shard, **options)
    assert (replica.workers, replica.member) == (2, site)
    train(model, optimizer, site, 10, rows)
    own = weights(model)
    with replica.shared_weights(), torch.no_grad():
        shared, loss = weights(model), model(batch(9, 0))
    assert_same_bits(weights(model), own)
    twin = Mlp()
    twin.load_state_dict(shared)
    assert_near(loss, twin(batch(9, 0)))
    train(model, optimizer, site, range(10, 11), rows)
    replica.finish(exact=False)  # DiLoCo ends with an outer step.
    assert_same_on_all_ranks(weights(model))
    return shared, weights(model)


def two_sites(kind, size, shard, options):
    """Each has a process group of its own. Returns the shared weights at step 10, and the last."""
    first, second = in_threads(
        lambda s: ranks.run(trains_as_site, size, kind, s, shard, options), 2
    )
    assert_same_bits(first[0], second[0])
    return first[0]


@pytest.mark.parametrize(("kind", "size"), [("plain", 1), ("ddp", 2), ("fsdp", 3), ("hsdp", 4)])
def test_two_sites_are_two_workers_of_diloco(kind, size, shard):
    shared, last = two_sites(kind, size, shard, DILOCO)
    assert_near(shared, diloco(2, 9, 3, 0.7, 0.9))
    assert_near(last, diloco(2, 11, 3, 0.7, 0.9))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_sites_that_send_gradients_are_one_model_on_both_batches(kind, shard):
    model = Mlp()
    optimizer = adamw(model)
    for step in range(11):
        optimizer.zero_grad()
        model(torch.cat([batch(0, step), batch(1, step)])).backward()
        optimizer.step()
    assert_near(two_sites(kind, 2, shard, {"send": "gradients", **EXACT})[1], weights(model))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_sites_share_the_same_bits_with_sparse_and_late_results(kind, shard):
    shared, last = two_sites(kind, 2, shard, {**SPARSE, "every": 2, "delay": 1})
    assert not torch.equal(shared["layers.2.weight"], last["layers.2.weight"])


def embeds(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("site", "shard"))
    model = shard_over(Mlp(), mesh["shard"])
    optimizer = adamw(model)
    replica = attach(model, optimizer, **DILOCO)
    assert (replica.workers, replica.member, bool(replica.server)) == (2, rank // 2, rank == 0)
    train(model, optimizer, replica.member, 7, slice(rank % 2, None, 2))
    replica.finish(exact=False)
    assert_near(weights(model), diloco(2, 7, 3, 0.7, 0.9))


def test_sites_in_one_process_group_embed_their_shards():
    ranks.run(embeds, 4)


def has_an_empty_rank(rank):
    model = fully_shard(torch.nn.Linear(5, 1), mesh=DeviceMesh("cpu", [0, 1]))
    assert model.weight.to_local().numel() == 5 * (1 - rank)
    for send in ("updates", "gradients"):
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), weights(model)
        replica = attach(model, optimizer, send=send, **EXACT)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(5)).sum().backward()
            optimizer.step()
        replica.load_state_dict(replica.state_dict())
        replica.finish()
        assert (weights(model)["weight"] < before["weight"] - 0.2).all()


def test_a_rank_may_hold_nothing():
    ranks.run(has_an_empty_rank, 2)


def keeps_buffers_and_graphs(rank):
    model, _ = make("fsdp")
    model.register_buffer("seen", torch.zeros(4))
    replica = attach(model, optimizer := adamw(model), **EXACT)
    train(model, optimizer, 0, 1)
    model.seen += 2 * rank
    replica.finish()
    assert model.seen.tolist() == [1] * 4

    model, _ = make("ddp")
    optimizer = adamw(model)
    attach(model, optimizer, **EXACT)
    loss = model(batch(0, 0))
    optimizer.step()  # Without gradients it changes nothing, but the replica starts.
    loss.backward()


def test_a_site_averages_its_ranks_buffers_and_spoils_no_graph():
    ranks.run(keeps_buffers_and_graphs, 2)


def has_an_expert(rank, kind, site, shard, send):
    model = Mlp()
    model.expert = torch.nn.Parameter(torch.full((4,), rank + 1.0))
    if kind == "ddp":
        names = ["expert", ".expert"]  # DDP's reducer has the second name for a root's parameter.
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = fully_shard(model, mesh=DeviceMesh("cpu", [0, 1]), ignored_params={model.expert})
    common = [each for each in wrapped.parameters() if each is not model.expert]
    groups = [{"params": common}, {"params": [model.expert], "lr": 0.125 * (1 + rank)}]
    optimizer = torch.optim.SGD(groups, 0.125)
    place = {"servers": shard, "rank": site, "world_size": 2}
    options = {"outer_lr": 1} if send == "updates" else {}
    replica = attach(wrapped, optimizer, send=send, **EXACT, **place, **options)
    for step in range(4):
        optimizer.zero_grad()
        (wrapped(batch(site, step)) + (2 * site + 4 * rank) * model.expert.sum()).backward()
        optimizer.step()
    with pytest.raises(ValueError, match="each rank has a 'expert' of its own"):
        replica.portable.state_dict()
    replica.finish()
    return model.expert.tolist()


@pytest.mark.parametrize(("kind", "send"), [("ddp", "gradients"), ("fsdp", "updates")])
def test_a_ranks_own_parameter_is_shared_only_with_that_rank_of_other_sites(kind, send, shard):
    ends = in_threads(lambda site: ranks.run(has_an_expert, 2, kind, site, shard, send), 2)
    assert ends == [[[0.5] * 4, [-3.0] * 4]] * 2


def waits_for_a_late_site(rank, site, shard):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=4))
    model = DistributedDataParallel(Mlp(), process_group=group)
    time.sleep(8 * site)
    attach(model, adamw(model), servers=shard, rank=site, world_size=2).finish()


def test_a_site_outwaits_the_timeout_of_the_users_group(shard):
    in_threads(lambda site: ranks.run(waits_for_a_late_site, 2, site, shard), 2)


def resumes_before_attaching(rank):
    model = torch.nn.Linear(500, 500)
    optimizer = adamw(model)
    replica = attach(model, optimizer)
    for _ in range(5):
        model(torch.randn(500) + rank).sum().backward()
        optimizer.step()
    state = replica.state_dict()
    replica.close()
    with attach(model, optimizer) as replica:
        replica.load_state_dict(state)
        return replica.sent_bytes + replica.received_bytes


def test_a_resume_does_not_copy_the_model():
    assert max(ranks.run(resumes_before_attaching, 2)) < 5000


def refuses_misuse(rank, shard):
    model, _ = make("ddp")
    with pytest.raises(ValueError, match="does not know its place"):
        attach(model, adamw(model), servers=shard)
    hook = thresher.torch.register(model)
    with pytest.raises(ValueError, match="hook is registered"):
        attach(model, adamw(model))
    hook.close()
    first = FullyShardedDataParallel.__new__(FullyShardedDataParallel)
    torch.nn.Module.__init__(first)
    with pytest.raises(TypeError, match="fully_shard"):
        attach(first, adamw(model))
    os.environ |= {"THRESHER_RANK": "0", "THRESHER_WORLD_SIZE": "2"}
    with pytest.raises(ValueError, match="are not one site"):
        attach(plain := Mlp(), adamw(plain), servers=shard)


def test_a_site_that_cannot_work_is_refused_by_name(shard):
    ranks.run(refuses_misuse, 2, shard)


def resumes(rank, kind, send, directory):
    worker = 0 if kind == "tp" else rank

    def start(seed):
        model, _ = make(kind, seed)
        optimizer = adamw(model, betas=(0.0, 0.99))
        timing = {"every": 4, "delay": 3} if send == "updates" else {}
        return model, optimizer, attach(model, optimizer, send=send, **SPARSE, **timing)

    def end(model, optimizer, replica):
        train(model, optimizer, worker, range(replica.step, 20))
        replica.finish()
        return weights(model)

    model, optimizer, replica = parts = start(0)
    train(model, optimizer, worker, 9)
    with replica.shared_weights():
        torch.save([each.state_dict() for each in parts], directory / f"{rank}")
    expected = end(*parts)
    for order in (slice(None), slice(None, None, -1)):
        parts, saved = (
            start(1),
            torch.load(directory / f"{rank}", weights_only=kind in ("plain", "ddp")),
        )
        for part, state in list(zip(parts, saved, strict=True))[order]:
            part.load_state_dict(state)
        assert_same_bits(end(*parts), expected)


@pytest.mark.parametrize(
    ("kind", "send"),
    [
        ("plain", "updates"),
        ("plain", "gradients"),
        ("ddp", "updates"),
        ("fsdp", "updates"),
        ("tp", "updates"),
    ],
)
def test_own_states_resume_bit_for_bit_in_any_order_of_loading(kind, send, tmp_path):
    ranks.run(resumes, 2, kind, send, tmp_path)


def unsent(state, name):
    return state["residuals"][name] + state["weights"][name] - state["base"][name]


def loads_version_1(rank, name):
    saved = torch.load(DATA / "site_states_v1.pt", weights_only=True)[name]
    model = fully_shard(torch.nn.Linear(5, {"uneven": 7, "one row": 1}[name]))
    optimizer = adamw(model)
    replica = attach(model, optimizer, every=4, delay=3, outer_momentum=0.5, **SPARSE)
    replica.load_state_dict(saved["states"][rank])
    assert replica.step == 9
    loaded = replica.state_dict()
    for key in loaded.get("shared", ()):
        assert_near(unsent(loaded, key), unsent(saved["states"][rank], key))
    with replica.shared_weights():
        assert_same_bits(weights(model), saved["shared"])
    for _ in range(12):
        model(torch.ones(5)).sum().backward()
        optimizer.step()
    assert replica.stats.step > saved["states"][0]["exchange"]["step"]
    replica.finish()


@pytest.mark.parametrize("name", ["uneven", "one row"])
def test_a_sites_states_of_version_1_load(name):
    ranks.run(loads_version_1, 2, name)


def saves(rank, kind, directory):
    model, _ = make(kind)
    optimizer = adamw(model)
    replica = attach(model, optimizer, outer_momentum=0.5, **SPARSE)
    train(model, optimizer, rank, 13)
    dcp.save({"replica": replica.portable}, checkpoint_id=directory)
    with replica.shared_weights():
        return weights(model), replica.state_dict()


def loads(rank, kind, directory, expected, states):
    model, _ = make(kind, seed=5)
    optimizer = adamw(model)
    replica = attach(model, optimizer, outer_momentum=0.5, **SPARSE)
    if kind != "plain":
        with pytest.raises(ValueError, match="portable's state can move"):
            replica.load_state_dicts(states)
    dcp.load({"replica": replica.portable}, checkpoint_id=directory)
    assert replica.step == 13
    assert_same_bits(weights(model), expected)
    assert any(each.any() for each in replica.state_dict()["momentum"].values())
    train(model, optimizer, rank, range(13, 20))
    replica.finish()
    assert_same_on_all_ranks(weights(model))


@pytest.mark.parametrize(
    ("before", "after"), [("plain", "fsdp"), ("fsdp", "plain"), ("fsdp", "ddp")]
)
def test_a_portable_state_moves_through_distributed_checkpoint(before, after, tmp_path):
    shared, states = zip(*ranks.run(saves, 2, before, tmp_path), strict=True)
    ranks.run(loads, 3, after, tmp_path, shared[0], list(states))


def merges(rank, expected, states):
    model = Mlp(seed=5)
    replica = attach(model, adamw(model), outer_momentum=0.5, **SPARSE)
    replica.load_state_dicts(states)
    with replica.shared_weights():
        assert_same_bits(weights(model), expected)
    states = [replica.state_dict(), *states]
    for name in states[0]["residuals"]:
        own, *saved = (unsent(each, name) for each in states)
        assert_near(own, sum(saved) / 2)


def test_all_workers_states_resume_with_another_number_and_lose_nothing(tmp_path):
    shared, states = zip(*ranks.run(saves, 2, "plain", tmp_path), strict=True)
    ranks.run(merges, 3, shared[0], states)
