"""The client and the hook on CUDA tensors, with NCCL on up to two devices."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ranks
import thresher
from models import (
    BUCKETS,
    COMPILABLE,
    Books,
    Net,
    assert_same_bits,
    batch,
    gradients,
    hooked,
    noise,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
]


def on_gpus(function, *args):
    ranks.run(function, min(2, torch.cuda.device_count()), *args, backend="nccl")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_client_gives_the_bits_of_the_cpu(dtype):
    with thresher.Server(metrics_listen=None) as shard:
        cpu, gpu = (
            thresher.Client(servers=shard.address, job=job, tensors={"v": 10**6})
            for job in ("cpu", "gpu")
        )
        for step in range(5):
            expected = noise(step, 10**6).to(dtype)
            actual = expected.cuda()
            cpu.all_reduce(expected)
            gpu.all_reduce(actual)
            assert_same_bits(actual.cpu(), expected)


def parity(rank, side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        stock = DistributedDataParallel(Net().cuda(), **BUCKETS)
        model, _ = hooked(Net().cuda(), density=1)
        # Delays the gradient on the device, while the host runs on into the hook.
        model.module.body.weight.register_hook(lambda _: torch.cuda._sleep(10**8))
        for step in range(4):
            for each in (stock, model):
                each.zero_grad()
                each(batch(rank, step).cuda()).backward()
            torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("side_stream", [False, True])
def test_density_one_equals_stock_ddp(side_stream):
    on_gpus(parity, side_stream)


def conservation(rank, compile_model):
    torch.backends.cudnn.allow_tf32 = False
    module = Net().cuda()
    books = Books(module)
    scaler = torch.amp.GradScaler(growth_interval=2)
    model, hook = hooked(module, COMPILABLE if compile_model else None, density=0.02, scaler=scaler)
    forward = torch.compile(model, backend="aot_eager") if compile_model else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(forward(batch(rank, step).cuda())).backward()
        scaler.step(optimizer)
        scaler.update()
        books.feed(batch(rank, step).cuda())
        books.apply(module)
    books.check(hook)


@pytest.mark.parametrize("compile_model", [False, True])
def test_conserves_under_a_scaler(compile_model):
    on_gpus(conservation, compile_model)
