"""How long an exchange holds up the optimizers of two replicas, and how much memory they take.

See docs/results/speed.md.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import thresher
import thresher.torch
from testbed import launch
from testbed.processes import status_megabytes

# The number of tensors, the values in each, and their type.
MODELS = {
    "25.6M": (100, 256_000, torch.float32),
    "bf16": (100, 256_000, torch.bfloat16),
    "20,000 tensors": (20_000, 1280, torch.float32),
    "250M": (100, 2_500_000, torch.float32),
    "1M": (100, 10_000, torch.float32),
    "1B": (100, 10_000_000, torch.float32),
}
INTERFACES = ["attach", "Replica"]
EVERY = 2
WARMUP_EXCHANGES = 20  # In its first 16, attach also watches the optimizer.
# Stands for a step's computing, which hides the rest of the exchange.
SECONDS_PER_VALUE = {"cpu": 1e-8, "cuda": 1.5e-9}


def wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def at_once(work: Callable[[], object]) -> float:
    """Times the work while the other rank does the same, so that they share the memory's speed."""
    wait_for_device()
    dist.barrier()
    start = time.perf_counter()
    work()
    wait_for_device()
    seconds = time.perf_counter() - start
    dist.barrier()
    return seconds


class Idle(torch.optim.Optimizer):
    """All the time in its step is thresher's."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


def measure(
    rank: int, model: str, interface: str, args: argparse.Namespace
) -> tuple[float, float, float]:
    count, size, dtype = MODELS[model]
    exchanges, device = args.exchanges, args.device
    torch.manual_seed(0)
    flat = 0.02 * torch.randn(count * size, dtype=dtype, device=device)
    copy, noise = flat.clone(), torch.randn(2 * len(flat), dtype=dtype, device=device)
    module = nn.ParameterList(flat.split(size))
    torch.manual_seed(rank)
    before = status_megabytes("VmRSS")
    with contextlib.ExitStack() as stack:
        replica: thresher.Replica | thresher.torch.Replica
        step: Callable[[], object]
        if interface == "attach":
            optimizer = Idle(module.parameters(), {})
            replica, step = thresher.torch.attach(module, optimizer), optimizer.step
        else:
            servers = [""] * 2
            dist.all_gather_object(
                servers, stack.enter_context(thresher.Server(metrics_listen=None)).address
            )
            replica = thresher.Replica(flat.split(size), servers=servers, rank=rank, world_size=2)
            step = replica.after_step
        held, copies = [], []
        for _ in range(WARMUP_EXCHANGES + exchanges):
            held.append(0.0)
            for _ in range(EVERY):
                time.sleep(SECONDS_PER_VALUE[device] * len(flat) * (replica.step % EVERY == 0))
                first = int(torch.randint(len(flat), ()))
                # Weights that differ before attach's first step would be copied from rank 0.
                flat.add_(noise[first : first + len(flat)], alpha=1e-3 * (replica.step > 0))
                if replica.step % EVERY == 0:
                    copies.append(at_once(lambda: copy.copy_(flat)))
                held[-1] += at_once(step)
        grown = 1e6 * (status_megabytes("VmRSS") - before) / len(flat)
        replica.finish(exact=False)
        dist.barrier()
    return statistics.median(held[-exchanges:]), statistics.median(copies[-exchanges:]), grown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:4])
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--exchanges", type=int, default=10)
    parser.add_argument("--device", choices=SECONDS_PER_VALUE, default="cpu")
    args = parser.parse_args()
    print("model           interface  held up (ms)  copy (ms)  ratio   host bytes a value")
    for model in args.models:
        for interface in args.interfaces:
            ranks = launch.run(measure, [None, None], model, interface, args)
            held, copy, grown = map(statistics.mean, zip(*ranks, strict=True))
            times = f"{1e3 * held:13.1f} {1e3 * copy:10.1f} {held / copy:6.2f}"
            print(f"{model:15} {interface:9} {times} {grown:20.1f}", flush=True)


if __name__ == "__main__":
    main()
