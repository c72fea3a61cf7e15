"""What each rank of the watched job does: a perceptron on Fashion-MNIST, disturbed in stages."""

import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import cnn
import thresher.torch
from servers import wait_for

DATA = Path("/usr/share/datasets/fashion-mnist")
WORKERS = 4
DENSITY = 0.01
DELAY_SECONDS = 0.2
PAUSE_SECONDS = 4
STEPS = {
    "first step": 1,
    "healthy": 80,
    "slow compute": 25,
    "recovered": 50,
    "slow link": 25,
    "recovered again": 40,
    "overflow": 1,
    "pause": 1,
}
# The rank that each stage disturbs.
VICTIMS = {"slow compute": 2, "slow link": 1, "overflow": 0, "pause": 3}
STATS = ("skipped", "density", "sent_bytes", "received_bytes")


@dataclass
class Stage:
    start: float
    end: float
    stats: list[dict[str, float]]


def make_model():
    # Big enough that pulses, which only the shards count, are a small part of the traffic.
    layers = (nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 10))
    return nn.Sequential(nn.Flatten(), *layers)


def train(rank, options, slow_ports, prometheus, num_targets):
    """Returns this rank's stages by name, and a time when the job had done them and was idle."""
    torch.manual_seed(rank)
    images, labels = cnn.load(DATA, "t10k")
    model = DistributedDataParallel(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu")

    def step(factor):
        batch = torch.randint(len(labels), (16,))
        optimizer.zero_grad()
        scaler.scale(factor * cross_entropy(model(images[batch]), labels[batch])).backward()
        scaler.step(optimizer)
        scaler.update()
        return {name: getattr(hook.stats, name) for name in STATS}

    def settle():
        """Idles until every shard has been scraped, so that no step is at the data's edge."""
        dist.barrier()
        now = time.time()
        wait_for("a scrape", lambda: prometheus.scraped_since(now) == num_targets)
        dist.barrier()

    settle()
    hook = thresher.torch.register(model, density=DENSITY, scaler=scaler, timeout=60, **options)
    stages = {}
    for name, steps in STEPS.items():
        fault = name if VICTIMS.get(name) == rank else None
        if fault == "slow link":
            ports = [each.laddr.port for each in psutil.Process().net_connections("tcp")]
            slow_ports[: len(ports)] = ports
        start, stats = time.time(), []
        for _ in range(steps):
            time.sleep({"slow compute": DELAY_SECONDS, "pause": PAUSE_SECONDS}.get(fault, 0))
            stats.append(step(torch.inf if fault == "overflow" else 1))
        stages[name] = Stage(start, time.time(), stats)
        if fault == "slow link":
            slow_ports[:] = [0] * len(slow_ports)
        if name == "first step":
            settle()
    time.sleep(1)  # Run.read looks back that far.
    settle()
    idle = time.time()
    dist.barrier()
    hook.close()
    return stages, idle
