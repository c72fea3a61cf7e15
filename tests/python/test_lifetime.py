"""What is left of a hook after it is closed, and in a copy of its model."""

import copy
import io
import socket
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ranks
import thresher
import thresher.torch
from models import Net, batch, hooked


def closed(rank):
    module = Net()
    optimizer = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9)
    options = {"optimizer": optimizer, "adapt_optimizer": True}
    model, hook = hooked(module, {"find_unused_parameters": True}, **options)
    hook.close()
    hook.close()
    assert [name for name, value in vars(optimizer).items() if "_hooks" in name and value] == []
    assert not any(each._post_accumulate_grad_hooks for each in module.parameters())
    with pytest.raises(thresher.Error, match="the hook is closed; to train on, wrap the module"):
        model(batch(rank, 0)).backward()


def test_close_takes_everything_off_the_optimizer_and_the_parameters():
    ranks.run(closed, 1)


def node_groups(rank):
    counts = [dist.get_pg_count(), len(dist.distributed_c10d._world.pg_map)]
    for _ in range(2):
        model, hook = hooked(Net(), by_node=True)
        model(batch(rank, 0)).backward()
        assert len(dist.distributed_c10d._world.pg_map) == counts[1] + 1
        hook.close()
        assert [dist.get_pg_count(), len(dist.distributed_c10d._world.pg_map)] == counts


def test_close_destroys_the_nodes_process_group():
    ranks.run(node_groups, 2)


def closes_last(rank, store):
    _, hook = hooked(Net(), by_node=True)
    dist.barrier()
    dist.destroy_process_group()
    hook.close()
    assert not dist.is_initialized()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)  # For ranks.run.


def test_a_hook_can_be_closed_after_the_default_group_is_destroyed(tmp_path):
    ranks.run(closes_last, 2, tmp_path / "store")


def persistent_workers(rank):
    model, hook = hooked(Net(), metrics_port=0)
    model(batch(rank, 0)).backward()
    loader = DataLoader(
        range(2), None, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    assert list(loader) == [0, 1]
    model(batch(rank, 1)).backward()  # The parent's sockets are unharmed.
    addresses = [hook.server.address, hook.server.metrics_address] if hook.server else []
    hook.close()
    for address in addresses:
        socket.create_server(("127.0.0.1", int(address.split(":")[1]))).close()
    assert list(loader) == [0, 1]
    return len(addresses)


def test_a_loaders_worker_does_not_keep_an_embedded_shards_ports():
    assert ranks.run(persistent_workers, 2) == [2, 0]


def warnings_of_a_step(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(batch(dist.get_rank(), 0)).backward()
    return [str(each.message) for each in caught]


def trained_copies(rank):
    model, _ = hooked(Net())
    twin = copy.deepcopy(model)
    for each in (copy.deepcopy(twin), twin):
        [message] = warnings_of_a_step(each)
        assert "a copy has no hook, so it averages dense gradients" in message
        assert warnings_of_a_step(each) == []
    assert warnings_of_a_step(model) == []

    served = copy.deepcopy(model)
    hook = thresher.torch.register(served, 0.02)
    assert warnings_of_a_step(served) == []
    assert hook.stats.selected == 101
    assert warnings_of_a_step(copy.deepcopy(model).module) == []


def test_a_deep_copy_warns_once_if_it_is_trained_without_a_hook():
    ranks.run(trained_copies, 2)


def hook_as_attribute(rank):
    module = Net()
    model, hook = hooked(module)
    module.hook, module.portable = hook, hook.portable
    model(batch(rank, 0)).backward()
    file = io.BytesIO()
    with pytest.warns(UserWarning, match="hook is pickled as None; a checkpoint needs"):
        torch.save(model, file)
    assert b"thresher.torch" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(module), copy.deepcopy(model).module, loaded.module):
        assert (twin.hook, twin.portable) == (None, None)
        assert torch.equal(twin.head.weight, module.head.weight)
    model(batch(rank, 1)).backward()
    return module.hook.stats.step


def test_a_module_that_keeps_its_hook_can_be_copied():
    assert ranks.run(hook_as_attribute, 1) == [1]
