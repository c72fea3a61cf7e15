"""How well an exchange hides behind computing. Needs root. See docs/results/speed.md."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

import thresher
from bench.exchange.architectures import MODELS
from testbed import launch
from testbed.hosts import Host, hosts

WARMUP_STEPS = 10


def computing(seconds: float) -> Callable[[], None]:
    """A fixed amount of work, which keeps a core busy for about that long."""
    matrix = torch.randn(256, 256)

    def multiply(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            matrix @ matrix
        return time.perf_counter() - start

    times = torch.tensor(round(500 * seconds / min(multiply(500) for _ in range(3))))
    dist.broadcast(times, 0)

    def compute() -> None:
        multiply(int(times))

    return compute


def measure(
    rank: int, args: argparse.Namespace, made: Sequence[Host], keys: tuple[str, str]
) -> dict[str, float]:
    public, secret = keys
    shard = thresher.Server(
        listen=f"{made[rank].address}:0", metrics_listen=None, key=secret, allowed_keys=public
    )
    servers = [""] * len(made)
    dist.all_gather_object(servers, shard.address)
    noise = {name: torch.randn_like(each) for name, each in MODELS[args.model]().named_parameters()}
    gradients = {name: each.clone() for name, each in noise.items()}
    client = thresher.Client(
        servers=servers,
        server_ranks=range(len(made)),
        rank=rank,
        world_size=len(made),
        tensors={name: each.numel() for name, each in noise.items()},
        compression=args.compression,
        key=secret,
        server_keys=public,
    )
    compute = computing(args.compute)
    steps: dict[str, list[Callable[[], object]]] = {
        "computing alone": [compute],
        "exchange alone": [lambda: client.all_reduce(gradients)],
        "start, computing, wait": [lambda: client.start(gradients), compute, client.wait],
    }
    made[rank].shape(args.megabits)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(WARMUP_STEPS + args.steps):
        for name, calls in steps.items():
            for tensor, each in noise.items():
                gradients[tensor].copy_(each.flatten().roll(number * 1009).view_as(each))
            dist.barrier()
            start = time.perf_counter()
            for call in calls:
                call()
            times[name].append(time.perf_counter() - start)
    client.close()
    dist.barrier()
    shard.close()
    return {name: statistics.median(each[WARMUP_STEPS:]) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="resnet50")
    add("--compression", type=float, default=150)
    add("--megabits", type=int, default=100)
    add("--round-trip", type=float, default=30, help="in ms")
    add("--congestion", default="cubic", help="the hosts' default for TCP")
    add("--compute", type=float, default=0.5, help="in seconds")
    add("--steps", type=int, default=15)
    args = parser.parse_args()
    with hosts(2, args.round_trip) as made:
        for host in made:
            host.tune_tcp(args.congestion, keep_window=False)
        ranks = launch.run(measure, made, args, made, thresher.generate_keys())
    slowest = {name: max(each[name] for each in ranks) for name in ranks[0]}
    for name, seconds in slowest.items():
        print(f"{name:24} {1e3 * seconds:7.1f} ms {seconds / slowest['computing alone']:6.3f}")


if __name__ == "__main__":
    main()
