"""Dense training, DiLoCo and thresher's two kinds of exchange, with four workers on one device.

A stage of scripts/gpu-check. It needs no root, and no text but PyTorch's sources. The settings
come from the smallest task, and are not tuned again.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from bench.rivals import worker
from bench.rivals.tasks import TASKS
from bench.rivals.worker import Place, Run
from testbed import launch

BUDGET = 200
# Each method's knobs. The rate is a multiple of the task's.
SETTINGS: dict[str, dict[str, float]] = {
    "dense": {"rate": 1, "momentum": 0.6},
    "diloco-4bit": {"rate": 1, "momentum": 0.6, "outer_rate": 1, "outer_momentum": 0.8},
    "register-embedded": {"rate": 2, "momentum": 0},
    "attach-embedded": {"rate": 1, "momentum": 0.3, "every": 1, "delay": 0, "look_ahead": 0.5},
}
UNLEARNT = 3.0  # Single bytes' frequencies alone give a loss above this.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--task", choices=["gpu", "trial"], default="gpu")
    args = parser.parse_args()
    task = TASKS[args.task]
    parameters = sum(each.numel() for each in task.make_model().parameters())
    print(f"{parameters:,} parameters, {task.workers} workers, {task.steps} steps")
    print(f"{'method':20}{'loss':>8}{'kB a step':>12}{'seconds':>9}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        place = Place(Path(directory) / "rows.pt", {}, "lo", args.device)
        torch.save(task.load(), place.data)
        for method, knobs in SETTINGS.items():
            run = Run(
                args.task, method, BUDGET, knobs | {"rate": knobs["rate"] * task.rate}, task.steps
            )
            results = launch.run(worker.train, [None] * task.workers, run, place)
            # Loopback carries all workers' traffic.
            size = statistics.fmean(each["bytes"] for each in results) / task.workers
            loss, seconds = results[0]["loss"], results[0]["seconds"]
            print(f"{method:20}{loss:8.3f}{size / 1e3:12.0f}{seconds:9.0f}", flush=True)
            if not loss < UNLEARNT:
                sys.exit(f"{method} has learnt nothing")


if __name__ == "__main__":
    main()
