"""Nodes as workers, clipping, and states that move between layouts."""

import copy
import itertools
import os
import urllib.request
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher
from models import (
    Books,
    Net,
    Probe,
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    gather,
    gradients,
    hooked,
    noise,
)
from thresher.torch import _network

pytestmark = pytest.mark.slow
DATA = Path(__file__).parents[1] / "data"


def on_nodes(function, nodes, *args):
    """`nodes` has a digit for each rank."""
    return ranks.run(as_node, len(nodes), function, nodes, *args)


def as_node(rank, function, nodes, *args):
    os.environ["GROUP_RANK"] = nodes[rank]
    return function(rank, *args)


def parity(rank):
    module = Net().to(memory_format=torch.channels_last)
    stock = DistributedDataParallel(copy.deepcopy(module))
    model, hook = hooked(module, density=1)
    for step in range(3):
        for each in (stock, model):
            each.zero_grad()
            each(batch(rank, step)).backward()
        torch.testing.assert_close(gradients(module), gradients(stock.module))
        assert_same_on_all_ranks(gradients(module))
    assert hook.stats.density == 1


def conservation(rank, ddp_options=None, **options):
    module = Net().to(memory_format=torch.channels_last)
    books = Books(module)
    model, hook = hooked(module, ddp_options, density=0.01, **options)
    for step in range(8):
        # The branch is used by all, then by one rank, and then by none.
        branch = step < 3 or (step < 5 and rank == 1)
        inputs = batch(rank, step), branch or not model.find_unused_parameters
        model.zero_grad()
        books.feed(*inputs)
        model(*inputs).backward()
        books.apply(module)
        assert_same_on_all_ranks(gradients(module))
    books.check(hook)
    assert len(set(gather((hook.stats.selected, hook.stats.density)))) == 1
    return hook, sum(each.count_nonzero() for each in gradients(module).values())


def one_verdict(rank):
    model, hook = hooked(Probe(torch.float32, torch.float16), density=0.05)
    model(noise(rank), noise(rank)).backward()
    before = hook.state_dict()
    spoilt = noise(rank)
    spoilt[199] = torch.inf if rank == 0 else 0  # In the last slice of one node.
    model.zero_grad()
    model(spoilt, noise(rank)).backward()
    assert hook.stats.skipped
    assert all(each.isnan().all() for each in gradients(model).values())
    assert_same_bits(hook.state_dict()["residuals"], before["residuals"])
    for _ in range(3):  # What builds up in the residual would overflow float16.
        model.zero_grad()
        model(noise(rank), torch.full((200,), 60000.0)).backward()
        assert model.module.weights[1].grad.max() >= 60000
        assert model.module.weights[1].grad.isfinite().all()
    assert hook.stats.step == 3


def node_behaviour(rank, num_slices):
    parity(rank)
    hook, applied = conservation(rank)
    assert hook.stats.target == hook.stats.selected >= applied > 0.9 * hook.stats.selected
    held = sum(each.numel() for each in hook.state_dict()["residuals"].values())
    assert held == sum(-(-each.numel() // num_slices) for each in Net().parameters())
    conservation(rank, {"find_unused_parameters": True})
    conservation(rank, method="importance")
    conservation(rank, {"static_graph": True, "gradient_as_bucket_view": True})
    one_verdict(rank)
    assert conservation(rank, by_node=False)[0].state_dict()["world_size"] == dist.get_world_size()


@pytest.mark.parametrize(("nodes", "num_slices"), [("0011", 2), ("010101", 3)])
def test_a_node_is_one_worker(nodes, num_slices):
    on_nodes(node_behaviour, nodes, num_slices)


def uneven(rank):
    with pytest.warns(UserWarning, match=r"equally many ranks, not \[2, 1\]"):
        conservation(rank)
    with pytest.raises(ValueError, match=r"by_node is True, but .*\[2, 1\]"):
        hooked(Net(), by_node=True)
    with pytest.raises(ValueError, match="by_node differs"):
        hooked(Net(), by_node=rank == 0)


def test_uneven_nodes_work_rank_by_rank_and_say_so():
    on_nodes(uneven, "001")


def failing_slice(rank):
    model, hook = hooked(Net())
    for step in range(2):
        model(batch(rank, step)).backward()
    if rank == 3:
        hook._client.close()
    with pytest.raises(thresher.Error, match="closed"):
        model(batch(rank, 2)).backward()


def test_failure_of_one_slice_reaches_every_rank():
    on_nodes(failing_slice, "0011")


def lost_neighbour(rank, done):
    # As if the job had been started with this timeout.
    group = dist.new_group(timeout=timedelta(seconds=10))
    model, hook = hooked(Net(), {"process_group": group}, by_node=True)
    for step in range(2):
        model(batch(rank, step)).backward()
    if rank == 0:
        with pytest.raises(thresher.Error, match="within this node, of ranks 0, 1, failed"):
            model(batch(rank, 2)).backward()
        done.set()
    assert done.wait(120)
    hook.close()


def test_stuck_rank_is_reported_to_its_node_within_the_groups_timeout():
    on_nodes(lost_neighbour, "00", ranks.CONTEXT.Event())


def lost_shard(rank):
    model, hook = hooked(Net(), heartbeat_timeout=3)
    for step in range(2):
        model(batch(rank, step)).backward()
    dist.barrier()
    if rank == 2:
        hook.server.close()
    with pytest.raises(thresher.Error) as caught:
        model(batch(rank, 2)).backward()
    assert (caught.value.cause, caught.value.rank, caught.value.shard) == ("rank_lost", 2, 1)
    return str(caught.value)


def test_lost_shard_is_named_by_its_real_rank():
    messages = on_nodes(lost_shard, "0011")
    assert all("rank 2, in which it runs" in message for message in messages), messages
    assert not any("a rank means a whole node" in message for message in messages), messages


def late_node(rank):
    model, _ = hooked(Net(), timeout=3 if rank < 2 else 60)
    if rank < 2:
        with pytest.raises(thresher.Error, match=r"for rank 1 .*a rank means a whole node"):
            model(batch(rank, 0)).backward()
    dist.barrier()


def test_late_node_is_named_by_its_number():
    on_nodes(late_node, "0011")


def joined(rank):
    module = Net()
    books = Books(module)
    model, hook = hooked(module, density=0.05)
    with model.join():
        for step in range(5 if rank == 1 else 3 + rank % 2):
            model.zero_grad()
            books.feed(batch(rank, step))
            model(batch(rank, step)).backward()
            books.apply(module)
    books.applied = gather(books.applied)[1]  # The only rank that saw every result.
    books.check(hook)


def test_join_conserves_when_a_rank_or_a_whole_node_runs_out():
    on_nodes(joined, "0011")


def scraped(rank):
    model, hook = hooked(Probe(torch.float32), density=0.1, metrics_port=0, job="whole")
    for step in range(3):
        model(noise(10 * rank + step)).backward()
    dist.barrier()
    page = ""
    if hook.server is not None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = opener.open(f"http://{hook.server.metrics_address}/metrics").read().decode()
    dist.barrier()
    return [line.rsplit(" ", 1) for line in page.splitlines() if line.startswith("thresher_job_")]


def test_metrics_show_the_slices_as_one_job():
    samples = [sample for page in on_nodes(scraped, "0011") for sample in page]

    def total(name):
        series = f'thresher_job_{name}{{job_name="whole"}}'
        return sum(float(value) for key, value in samples if key == series)

    assert (total("workers"), total("slices"), total("vector_values")) == (2, 2, 200)
    assert (total("steps_total"), total("selected_values_total")) == (3, 60)
    assert (total("offered_values_total"), total("dense_bytes_total")) == (600, 3 * 2 * 800)


def clipping(rank, by_node):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    options = {"density": 1, "max_grad_norm": 20, "by_node": by_node, "scaler": scaler}
    model, hook = hooked(Probe(torch.float32), **options)
    inputs = [noise(other) * (10_000 if other == 0 else 1) for other in range(4)]
    scaler.scale(model(inputs[rank])).backward()
    workers = torch.stack(inputs).view(2 if by_node else 4, -1, 200).mean(1)
    norms = workers.norm(dim=1, keepdim=True)
    expected = (workers * (20 / norms).clamp(max=1)).mean(0)
    torch.testing.assert_close(model.module.weights[0].grad / 1024, expected)
    assert hook.stats.gradient_norm == pytest.approx(norms[rank // 2 if by_node else rank].item())


@pytest.mark.parametrize("by_node", [False, True])
def test_each_workers_gradient_is_clipped_without_its_loss_scale(by_node):
    on_nodes(clipping, "0011", by_node)


def stage(rank, directory, number, method):
    """Resumes from the stage before, and returns what was fed, applied and is still held."""
    module = Net().to(memory_format=torch.channels_last if number % 2 else torch.contiguous_format)
    books = Books(module)
    model, hook = hooked(module, density=0.01, method=method)
    if number > 0:
        dcp.load({"hook": hook.portable}, checkpoint_id=directory / str(number - 1))
    for step in range(3 * number, 3 * number + 3):
        model.zero_grad()
        books.feed(batch(rank, step))
        model(batch(rank, step)).backward()
        books.apply(module)
        assert hook.stats.step == step
    dcp.save({"hook": hook.portable}, checkpoint_id=directory / str(number))
    return books.mean_fed(), books.applied, hook.portable.state_dict()["residuals"]


def test_portable_state_conserves_across_layouts_and_is_stored_once(tmp_path):
    owed = gradients(Net())
    stages = [("0011", "trim"), ("000", "trim"), ("001122", "trim"), ("0", "exdyna")]
    for number, (nodes, method) in enumerate(stages):
        fed, applied, held = on_nodes(stage, nodes, tmp_path, number, method)[0]
        owed = {name: owed[name] + fed[name] - applied[name] for name in owed}
        torch.testing.assert_close(held, owed, rtol=1e-4, atol=1e-6, check_stride=False)
        stored = sum(path.stat().st_size for path in (tmp_path / str(number)).glob("*.distcp"))
        assert stored < 2 * 4 * sum(each.numel() for each in owed.values()) + 10_000


def exact_slices(rank):
    def steps(model, numbers):
        for step in numbers:
            model.zero_grad()
            model(batch(rank, step)).backward()
        return gradients(model)

    model, hook = hooked(Net())
    steps(model, range(3))
    state = hook.state_dict()
    resumed, other = hooked(Net())
    with pytest.raises(ValueError, match=f"it is slice {1 - rank % 2} of 2"):
        other.load_state_dict(gather(state)[rank ^ 1])
    other.load_state_dict(state)
    assert_same_bits(steps(resumed, range(3, 6)), steps(model, range(3, 6)))
    with pytest.raises(ValueError, match="workers of 2 ranks, and these have 1; only a portable"):
        hooked(Net(), by_node=False)[1].load_state_dict(state)
    with pytest.raises(ValueError, match="memory formats"):
        hooked(Net().to(memory_format=torch.channels_last))[1].load_state_dict(state)


def test_exact_state_of_slices_resumes_bit_for_bit():
    on_nodes(exact_slices, "0011")


def loaded_by_first_of_node(rank):
    model, hook = hooked(Net())
    model(batch(rank, 0)).backward()
    state = hook.portable.state_dict()
    model, hook = hooked(Net())
    if rank % 2 == 0:
        hook.load_state_dict(state)
    with pytest.raises(thresher.Error, match=r"are at steps \(1, 0\); load .* on every rank"):
        model(batch(rank, 1)).backward()


def test_state_that_only_some_slices_loaded_is_noticed():
    on_nodes(loaded_by_first_of_node, "0011")


def merged_afterwards(rank, by_node):
    module = Net().to(memory_format=torch.channels_last)
    model, hook = hooked(module, by_node=by_node)
    model(batch(rank, 0)).backward()
    own = hook.state_dict()
    states = [each for each in gather(own) if each["slice"] == own["slice"]]
    _, other = hooked(Net().to(memory_format=torch.channels_last), by_node=by_node)
    other.load_state_dict(thresher.portable_state(states))
    actual, expected = other.portable.state_dict(), hook.portable.state_dict()
    assert actual["step"] == 1
    assert expected["residuals"]["body.weight"].any()
    assert_same_bits(actual["residuals"], expected["residuals"])


def test_exact_states_can_be_made_portable_afterwards():
    on_nodes(merged_afterwards, "000", False)
    on_nodes(merged_afterwards, "012210", True)


def from_all_states(rank):
    def make(by_node, memory_format):
        return hooked(Net().to(memory_format=memory_format), by_node=by_node)

    layouts = list(itertools.product([False, True], [torch.channels_last, torch.contiguous_format]))
    for saver in layouts[::2]:
        model, hook = make(*saver)
        model(batch(rank, 0)).backward()
        own, mean = hook.state_dict(), hook.portable.state_dict()
        states = gather(own)[::-1]
        for loader in layouts:
            _, other = make(*loader)
            other.load_state_dicts(states)
            assert other.state_dict()["step"] == 1
            torch.testing.assert_close(other.portable.state_dict()["residuals"], mean["residuals"])
            if loader == saver:
                assert_same_bits(other.state_dict()["residuals"], own["residuals"])
            other.close()


def test_the_states_of_all_ranks_load_in_any_layout():
    on_nodes(from_all_states, "0011")


def on_a_subgroup(rank):
    # Ranks 0 and 1 share a node and a model, and have made and joined different numbers of groups.
    dist.new_group([0, 2])
    group = dist.new_group([0, 1], timeout=timedelta(seconds=60))
    if rank == 0:
        dist.new_group([0], use_local_synchronization=True)
    if rank == 2:
        return
    model, hook = hooked(Net(), {"process_group": group}, by_node=True, density=1)
    model(batch(rank, 0)).backward()
    twin = Net()
    ((twin(batch(0, 0)) + twin(batch(1, 0))) / 2).backward()
    torch.testing.assert_close(gradients(model.module), gradients(twin))
    assert hook.state_dict()["num_slices"] == 2


def test_a_node_can_form_within_a_subgroup():
    on_nodes(on_a_subgroup, "001")


def workers_found(rank, variables, address):
    os.environ.update({name: values[rank] for name, values in variables.items()})
    if machine := os.environ.get("MACHINE"):
        _network._machine_id = lambda: machine
    state = hooked(Net(), by_node=True, servers=address)[1].state_dict()
    return state["rank"], state["num_slices"]


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ({"SLURM_NODEID": "00", "SLURM_JOB_ID": "77"}, [(0, 2), (0, 2)]),
        ({"SLURM_NODEID": "01", "SLURM_JOB_ID": "77"}, [(0, 1), (1, 1)]),
        ({"SLURM_NODEID": "00", "SLURM_JOB_ID": "78"}, [(0, 1), (1, 1)]),
        ({"SLURM_NODEID": "00", "SLURM_JOB_ID": "77", "MACHINE": "ab"}, [(0, 1), (1, 1)]),
        ({"GROUP_RANK": "00", "MACHINE": "ab"}, [(0, 1), (1, 1)]),
        ({"NODE_RANK": "00", "MACHINE": "ab"}, [(0, 1), (1, 1)]),
    ],
)
def test_a_launchers_node_number_never_joins_two_sites(variables, workers):
    with thresher.Server(metrics_listen=None) as shard:
        assert ranks.run(workers_found, 2, variables, shard.address) == workers


def samples(rank):
    results = []
    portable = torch.load(DATA / "hook_portable_v1.pt", weights_only=True)
    for state in (portable, torch.load(DATA / "hook_slices_v1.pt", weights_only=True)[rank]):
        model, hook = hooked(Probe(torch.float32, size=5), density=0.3, by_node=True)
        hook.load_state_dict(state)
        model(torch.zeros(5)).backward()
        results.append((hook.stats.step, model.module.weights[0].grad.tolist()))
    # torch.distributed.checkpoint refuses a checkpoint that lacks a key of the present state.
    assert hook.portable.state_dict().keys() == portable.keys()
    return results


def test_version_1_of_portable_and_sliced_states_opens():
    assert on_nodes(samples, "00") == [[(7, [0, -2, 0, 0, 3])] * 2] * 2
