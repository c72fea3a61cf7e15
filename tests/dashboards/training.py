"""What each rank of the watched job does: the CNN example, disturbed in stages."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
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
STEPS = {"healthy": 120, "slow compute": 25, "recovered": 40, "slow link": 25, "pause": 30}
# The rank that each stage disturbs.
VICTIMS = {"slow compute": 2, "slow link": 1, "pause": 3}
STATS = ("skipped", "density", "sent_bytes", "received_bytes")


@dataclass
class Stage:
    start: float
    end: float = 0
    stats: list[dict[str, float]] = field(default_factory=list)


def train(rank, options, slow_pid, prometheus, num_targets):
    """Returns this rank's stages by name, and a time when the job had done them and was idle."""
    torch.manual_seed(rank)
    images, labels = cnn.load(DATA, "t10k")
    model = DistributedDataParallel(cnn.make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu")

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
        stage = stages[name] = Stage(time.time())
        fault = name if VICTIMS.get(name) == rank else None
        if fault == "slow link":
            slow_pid.value = os.getpid()
        for step in range(steps):
            if fault == "slow compute":
                time.sleep(DELAY_SECONDS)
            if fault == "pause" and step == 10:
                time.sleep(PAUSE_SECONDS)
            batch = torch.randint(len(labels), (16,))
            loss = cross_entropy(model(images[batch]), labels[batch])
            if name == "recovered" and step == 20 and rank == 0:
                loss = loss * torch.inf
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            stage.stats.append({each: getattr(hook.stats, each) for each in STATS})
            if name == "healthy" and step == 0:
                settle()
        stage.end = time.time()
        if fault == "slow link":
            slow_pid.value = 0
    time.sleep(1)  # Run.read looks back that far.
    settle()
    idle = time.time()
    dist.barrier()
    hook.close()
    return stages, idle
