"""The client, the hook and attach on CUDA tensors.

NCCL takes one rank for each device, up to two. On one device, the tests of two ranks use Gloo.

With THRESHER_TEST_DEVICE=cpu the same code runs on the CPU, which keeps it working without a GPU.
"""

import contextlib
import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ranks
import replicas
import thresher
from models import (
    BUCKETS,
    COMPILABLE,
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
from testbed.processes import Hub

DEVICE = os.environ.get("THRESHER_TEST_DEVICE", "cuda")
ON_CUDA = DEVICE == "cuda"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(ON_CUDA and not torch.cuda.is_available(), reason="no GPU"),
]


def on_gpus(function, *args):
    if ON_CUDA:
        ranks.run(function, min(2, torch.cuda.device_count()), *args, backend="nccl")
    else:
        ranks.run(function, 2, *args)


def on_two_ranks(function):
    # NCCL refuses two ranks on one device.
    ranks.run(function, 2, backend="nccl" if ON_CUDA and torch.cuda.device_count() > 1 else "gloo")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_client_gives_the_bits_of_the_cpu(dtype):
    with thresher.Server(metrics_listen=None) as shard:
        cpu, gpu = (
            thresher.Client(servers=shard.address, job=job, tensors={"v": 10**6})
            for job in ("cpu", "gpu")
        )
        for step in range(5):
            expected = noise(step, 10**6).to(dtype)
            actual = expected.to(DEVICE, copy=True)
            cpu.all_reduce(expected)
            gpu.all_reduce(actual)
            assert_same_bits(actual.cpu(), expected)


def parity(rank, side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if side_stream and ON_CUDA else None):
        stock = DistributedDataParallel(Net().to(DEVICE), **BUCKETS)
        model, _ = hooked(Net().to(DEVICE), density=1)
        if ON_CUDA:  # Delays the gradient on the device, while the host runs on into the hook.
            model.module.body.weight.register_hook(lambda _: torch.cuda._sleep(10**8))
        for step in range(4):
            for each in (stock, model):
                each.zero_grad()
                each(batch(rank, step).to(DEVICE)).backward()
            torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("side_stream", [False, True])
def test_density_one_equals_stock_ddp(side_stream):
    on_gpus(parity, side_stream)


def conservation(rank, compile_model):
    torch.backends.cudnn.allow_tf32 = False
    module = Net().to(DEVICE)
    books = Books(module)
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)
    model, hook = hooked(module, COMPILABLE if compile_model else None, density=0.02, scaler=scaler)
    forward = torch.compile(model, backend="aot_eager") if compile_model else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(forward(batch(rank, step).to(DEVICE))).backward()
        scaler.step(optimizer)
        scaler.update()
        books.feed(batch(rank, step).to(DEVICE))
        books.apply(module)
    books.check(hook)


@pytest.mark.parametrize("compile_model", [False, True])
def test_conserves_under_a_scaler(compile_model):
    on_gpus(conservation, compile_model)


def node_conserves():
    module = Net().to(DEVICE)
    books = Books(module)
    model, hook = hooked(module, density=0.02, by_node=True)
    for step in range(5):
        images = batch(dist.get_rank(), step).to(DEVICE)
        model.zero_grad()
        model(images).backward()
        books.feed(images)
        books.apply(module)
        assert_same_on_all_ranks({name: each.cpu() for name, each in gradients(module).items()})
    assert hook.state_dict()["num_slices"] == 2
    books.check(hook)


def waits_in_a_step(num_buckets):
    """How often the hook calls what makes the host wait for a device or for the other rank."""
    module = Probe(*[torch.float32] * num_buckets, size=1000).to(DEVICE)
    model, _ = hooked(module, density=0.02, by_node=True)
    inputs = [noise(dist.get_rank(), 1000).to(DEVICE)] * num_buckets
    for _ in range(3):  # DDP settles its buckets in the first two.
        loss = model(*inputs)
        with contextlib.ExitStack() as stack:

            def spy(owner, name):
                original = getattr(owner, name)
                counter = mock.Mock()
                counted = lambda *a, **k: (counter(), original(*a, **k))[1]  # noqa: E731
                stack.enter_context(mock.patch.object(owner, name, counted))
                return counter

            buckets = spy(dist, "reduce_scatter_tensor")
            waits = [spy(dist, "all_gather")]
            for name in ("nonzero", "tolist", "item", "cpu", "new_tensor", "__bool__"):
                waits.append(spy(torch.Tensor, name))
            loss.backward()
    assert buckets.call_count == num_buckets
    return [each.call_count for each in waits]


def node(rank):
    torch.backends.cudnn.allow_tf32 = False
    node_conserves()
    assert waits_in_a_step(2) == waits_in_a_step(9)


def test_a_node_is_one_worker_and_waits_as_often_with_any_number_of_buckets():
    on_two_ranks(node)


def drift(rank):
    model, _ = hooked(Probe(torch.float32, torch.bfloat16, size=5000).to(DEVICE))
    inputs = [noise(rank, 5000).to(DEVICE)] * 2
    model(*inputs).backward()
    model.module.weights[1].detach()[-1] += rank
    model(*inputs).backward()
    with pytest.raises(thresher.Error, match=r"rank 1 differ from those of rank 0 in 'weights\.1'"):
        model(*inputs).backward()


def test_replicas_that_drift_are_noticed():
    on_two_ranks(drift)


def attached(rank):
    torch.backends.cuda.matmul.allow_tf32 = False
    options = {**replicas.EXACT, "every": 3, "delay": 0, "outer_lr": 0.7, "outer_momentum": 0.9}
    for sharded, offload in ((False, False), (False, True), (True, False)):
        model = replicas.Mlp().to(DEVICE)
        if sharded:
            fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
        optimizer = replicas.adamw(model)
        replica = replicas.attach(model, optimizer, offload=offload, **options)
        replicas.train(model, optimizer, replica.member, 4)
        replica.load_state_dict(replica.state_dict())
        # The replica follows the stream on which the optimizer works.
        if ON_CUDA:
            torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if ON_CUDA else contextlib.nullcontext():
            replicas.train(model, optimizer, replica.member, range(4, 8))
            replica.finish(exact=False)
            last = {name: each.cpu() for name, each in replicas.weights(model).items()}
        expected = replicas.diloco(replica.workers, 8, 3, 0.7, 0.9)
        torch.testing.assert_close(last, expected, rtol=1e-3, atol=1e-4)


def test_an_attached_model_is_diloco_also_offloaded_and_sharded():
    on_gpus(attached)


def attached_as_site(rank):
    model = DistributedDataParallel(replicas.Mlp().to(DEVICE))
    optimizer = replicas.adamw(model)
    replica = replicas.attach(model, optimizer, pace="own")
    inputs = replicas.batch(9, 0)
    before = model(inputs).item()
    replicas.train(model, optimizer, 0, 100, slice(rank, None, 2))
    replica.finish()
    assert model(inputs).item() < 0.2 * before
    assert_same_on_all_ranks({name: each.cpu() for name, each in replicas.weights(model).items()})


def test_a_site_of_two_ranks_trains_at_its_own_pace():
    on_two_ranks(attached_as_site)


class Normed(replicas.Mlp):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, torch.nn.BatchNorm1d(33))
        self.wide = torch.nn.Parameter(torch.zeros(10**6))  # So that the default is sparse.


def with_its_defaults(rank):
    torch.backends.cuda.matmul.allow_tf32 = False
    model = Normed().to(DEVICE)
    optimizer = replicas.adamw(model)
    before = float(model(replicas.batch(9, 0)).detach())
    replica = thresher.torch.attach(model, optimizer)
    replicas.train(model, optimizer, rank, 60)
    with replica.shared_weights():
        assert_same_on_all_ranks({name: each.cpu() for name, each in model.state_dict().items()})
    replica.sync()
    replicas.train(model, optimizer, rank, range(60, 120))
    first, second = gather(model.layers[0].weight.detach().cpu())
    replica.finish()
    assert_same_bits(model.layers[0].weight.detach().cpu(), (first + second) / 2)
    assert_same_on_all_ranks({name: each.cpu() for name, each in model.state_dict().items()})
    assert model(replicas.batch(9, 0)) < before / 2


def test_attach_with_its_defaults_learns_and_ends_on_the_exact_mean():
    on_two_ranks(with_its_defaults)


def with_an_edit_and_a_flipped_bit(rank):
    model = Normed().to(DEVICE)
    model.wide.data.fill_(3)
    optimizer = replicas.adamw(model)
    replica = thresher.torch.attach(model, optimizer)
    replicas.train(model, optimizer, rank, 10)
    model.wide.data[::2] = 0
    replicas.train(model, optimizer, rank, range(10, 20))
    model.wide.data[1] = 1e30 if rank == 1 else 3
    replicas.train(model, optimizer, rank, range(20, 30))
    replica.finish()
    assert model.wide.view(-1, 2).unique(dim=0).tolist() == [[0, 3]]


def test_an_edit_takes_effect_once_and_a_flipped_bit_never():
    on_two_ranks(with_an_edit_and_a_flipped_bit)


def test_a_kept_job_resumes_and_is_followed(tmp_path):
    def train(seed, steps, last):
        torch.manual_seed(seed)
        model = Normed().to(DEVICE)
        optimizer = replicas.adamw(model)
        with thresher.torch.attach(model, optimizer, elastic=True, **job) as replica:
            first = replica.step
            while replica.step < first + steps or not hub.job("gpu").get("kept"):
                replicas.train(model, optimizer, 0, [replica.step])
                replica.log(loss=model.wide.sum())
            if last:
                replica.finish()
        return first, model

    with Hub(tmp_path / "hub", program=(sys.executable, "-m", "thresher")) as hub:
        job = {"job": "gpu", "url": hub.url}
        train(0, 20, last=False)
        first, final = train(1, 20, last=True)
        assert first > 0
        with thresher.torch.follow(copy := Normed().to(DEVICE), **job) as follower:
            assert follower.finished
    assert_same_bits(replicas.weights(copy.cpu()), replicas.weights(final.cpu()))


def captures(rank):
    model = torch.nn.Linear(3000, 3000, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    inputs = torch.randn(8, 3000, device=DEVICE)

    def learn():
        model(inputs).square().mean().backward()

    def capture(work):
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
            time.sleep(0.05)
        return graph

    replica = thresher.torch.attach(model, optimizer)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            learn()
            time.sleep(rank)  # So the first rank's exchange is under way while it captures.
            optimizer.step()
    torch.cuda.synchronize()
    graphs = [capture(learn) for _ in range(1 if rank else 30)]
    for _ in range(6):
        graphs[-1].replay()
        optimizer.step()
    assert replica.step == 8
    with pytest.raises(thresher.Error, match="is being captured in a CUDA graph"):
        capture(lambda: (learn(), optimizer.step()))
    replica.finish()
    assert_same_on_all_ranks(model.weight.detach().cpu())

    graphs.append(capture(lambda: (learn(), optimizer.step())))
    with pytest.raises(ValueError, match="seems to be in a CUDA graph"):
        thresher.torch.attach(model, optimizer)


def fills_the_cache(rank):
    model = torch.nn.Linear(10_000, 10_000, device=DEVICE)
    free, _ = torch.cuda.mem_get_info()
    torch.empty(free - (1 << 28), dtype=torch.uint8, device=DEVICE)  # Freed into the cache.
    thresher.torch.attach(model, replicas.adamw(model)).finish()


if ON_CUDA:  # These have no counterpart on the CPU.

    def test_passes_may_be_captured_during_an_exchange_and_a_step_may_not():
        on_two_ranks(captures)

    def test_memory_in_pytorchs_cache_is_no_obstacle():
        on_gpus(fills_the_cache)
