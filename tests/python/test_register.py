"""Setting up: what is refused, what is warned of, and where the shards are."""

import os
import re
import urllib.request
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher
import thresher.torch
from models import Net, batch, hooked


def refusals(rank):
    def refused(model, message, **options):
        with pytest.raises((TypeError, ValueError), match=message):
            thresher.torch.register(model, **options)

    refused(Net(), "the model is a Net; wrap it")
    refused(fully_shard(Net()), "FSDP")
    refused(DistributedDataParallel(Net().double()), "'head.weight' has dtype torch.float64")
    refused(DistributedDataParallel(nn.Embedding(3, 3, sparse=True)), "sparse gradients")
    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    refused(DistributedDataParallel(Net(), **skipping), "skip_all_reduce_unused_params")
    taken = DistributedDataParallel(Net())
    taken.register_comm_hook(None, allreduce_hook)
    refused(taken, "already has a communication hook")

    model = DistributedDataParallel(Net())
    refused(
        model.module, "Net inside a DistributedDataParallel; pass that .* trainer.model_wrapped"
    )
    refused(model, "density is 2", density=2)
    refused(model, "unexpected keyword argument 'dencity'", dencity=0.1)
    refused(model, "rank cannot be set", rank=0)
    refused(model, "scaler is a float", scaler=1024.0)
    refused(
        model,
        "interface is 'nonesuch0'; expected an IP address, or one of lo",
        interface="nonesuch0",
    )
    refused(model, "for embedded shards", servers="127.0.0.1:1", port=5)
    hook = thresher.torch.register(model, 0.02)
    model(batch(rank, 0)).backward()
    assert hook.stats.selected == 101  # Of 5060 values.
    refused(model, "already registered")

    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        refused(DistributedDataParallel(Net()), "Python reducer")


def test_what_cannot_work_is_refused_and_the_model_stays_usable():
    ranks.run(refusals, 1)


def one_rank_is_wrong(rank, address):
    messages = []
    for options in ({"timeout": -1}, {"servers": address}):
        with pytest.raises((ValueError, thresher.Error)) as error:
            hooked(Net(), **options if rank == 1 else {})
        messages.append(str(error.value))
    return messages


def test_one_ranks_mistake_fails_every_rank():
    with thresher.Server(metrics_listen=None) as shard:
        first, second = ranks.run(one_rank_is_wrong, 2, shard.address)
    assert first[0] == f"rank 1 could not register: {second[0]}"
    assert "timeout is -1s" in second[0]
    assert first[1] == second[1]
    assert "rank 1 has servers and rank 0 has none" in first[1]


def other_versions(rank):
    thresher.__version__ = f"0.{rank}"
    message = r"thresher's version differs between the ranks: \('0.0', '0.1'\)"
    with pytest.raises(ValueError, match=message):
        hooked(Net())
    with pytest.raises(ValueError, match=message):
        thresher.torch.attach(module := Net(), torch.optim.SGD(module.parameters()))


def test_ranks_with_different_versions_are_refused_with_both():
    ranks.run(other_versions, 2)


def momentum(rank):
    messages = []
    for make, density in [
        (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), 0.01),
        (torch.optim.AdamW, 0.01),
        (lambda p: torch.optim.AdamW(p, betas=(0.0, 0.99)), 0.01),
        (lambda p: torch.optim.SGD(p, 0.1, momentum=0.7, nesterov=True), 0.01),
        (torch.optim.AdamW, 0.5),
    ]:
        module = Net()
        optimizer = make([{"params": [p]} for p in module.parameters()])
        before = optimizer.state_dict()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model, _ = hooked(module, density=density, optimizer=optimizer)
            model(batch(rank, 0)).backward()
        assert optimizer.state_dict() == before
        messages.append(
            [str(w.message) for w in caught if w.category is thresher.torch.MomentumWarning]
        )
    return messages


def test_harmful_momentum_is_warned_of_once_and_left_alone():
    [[sgd], [adam], *harmless] = ranks.run(momentum, 1)[0]
    assert "momentum=0.9" in sgd
    assert "set momentum=0.7, nesterov=True and 2 times the learning rate" in sgd
    assert "set betas=(0.0, 0.999)" in adam
    assert harmless == [[], [], []]


def buffers(rank):
    messages = []
    for size, ddp_options in [(2**18, {}), (2**18, {"broadcast_buffers": False}), (10, {})]:
        (module := Net()).register_buffer("table", torch.zeros(size))
        model = DistributedDataParallel(module, **ddp_options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            thresher.torch.register(model)
        messages.append([str(each.message) for each in caught])
    # The switch that the warning names stops the broadcast.
    [switch] = re.findall(r"(\w+)=False", messages[0][0])
    (module := Net()).register_buffer("table", torch.zeros(2**18))
    model = DistributedDataParallel(module, **{switch: False})
    module.table += rank
    model(batch(rank, 0))
    assert module.table[0] == rank
    return messages


def test_buffers_that_outweigh_the_gradient_are_warned_of():
    for [message], *others in ranks.run(buffers, 2):
        assert "broadcasts 1,048,576 bytes of buffers in every step" in message
        assert others == [[], []]


def default_names(rank, variables, metrics):
    os.environ.update(variables)
    names = []
    for _ in range(2):
        model, hook = hooked(Net())
        model(batch(rank, 0)).backward()
        names += set(re.findall(r'job_name="(Net-\w{6})"', scrape(metrics)))
        hook.close()
    return set(names)


def test_a_default_name_is_the_same_only_for_one_model_of_one_launch():
    def names(**variables):
        with thresher.Server() as shard:
            variables["THRESHER_SERVERS"] = shard.address
            return ranks.run(default_names, 1, variables, shard.metrics_address)[0]

    first = names(SLURM_JOB_ID="7", SLURM_STEP_ID="0")
    assert names(SLURM_JOB_ID="7", SLURM_STEP_ID="0") == first
    others = [names(SLURM_JOB_ID="7", SLURM_STEP_ID="1"), names(), names()]
    others.append(names(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_PROCID="1"))
    assert len(first.union(*others)) == 10


def test_two_launches_with_one_run_id_get_different_names(tmp_path):
    (script := tmp_path / "name.py").write_text(
        "import torch; from thresher.torch import _job_name as names; model = torch.nn.Tanh()\n"
        "print(names.default(model, names.new_run(model, 0)))"
    )
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-id=same"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script]
    first, second = (ranks.launch(*torchrun).strip() for _ in range(2))
    assert re.fullmatch(r"Tanh-\w{6}", first)
    assert first != second


def scrape(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=30) as page:
        return page.read().decode()


def two_nodes(rank):
    os.environ["GROUP_RANK"] = str(rank // 2)
    placement = {"interface": "127.0.0.2", "advertise": "127.0.0.2"} if rank == 2 else {}
    model, hook = hooked(Net(), job="nodes", metrics_port=0, **placement)
    model(batch(rank, 0)).backward()
    if hook.server is None:
        return None, []
    page = scrape(hook.server.metrics_address)
    assert 'thresher_job_selected_values_total{job_name="nodes"}' in page
    sizes = re.findall(r'thresher_job_(workers|slices)\{job_name="nodes"\} (\d+)', page)
    return hook.server.address.split(":")[0], sizes


def test_each_node_of_one_host_gets_a_shard():
    hosts, sizes = zip(*ranks.run(two_nodes, 4), strict=True)
    assert hosts == ("127.0.0.1", None, "127.0.0.2", None)
    # Only the lead shard gives the job's size.
    assert [dict(each) for each in sizes if each] == [{"workers": "2", "slices": "2"}]


def advertised_elsewhere(rank):
    # The shard listens on 127.0.0.1, so nothing answers at the address that is handed out.
    model, hook = hooked(Net(), advertise="127.0.0.3", timeout=0.5)
    port = hook.server.address.split(":")[1]
    with pytest.raises(thresher.Error, match=rf"shard 0 \(127.0.0.3:{port}\) has never answered"):
        model(batch(rank, 0)).backward()


def test_ranks_connect_to_the_advertised_address():
    ranks.run(advertised_elsewhere, 1)


def external(rank, address, metrics):
    os.environ["THRESHER_SERVERS"] = f" {address},"
    pairs = [hooked(Net()), hooked(Net(), job="named"), hooked(Net(), job="named", density=1)]
    sum(model(batch(rank, 0)) for model, _ in pairs).backward()
    assert "thresher_jobs 3" in scrape(metrics)
    return [(hook.server, hook.stats.selected) for _, hook in pairs]


def test_each_model_is_a_job_of_its_own_on_external_shards():
    with thresher.Server() as shard:
        results = ranks.run(external, 2, shard.address, shard.metrics_address)
    assert results == [[(None, 50), (None, 50), (None, 5060)]] * 2
