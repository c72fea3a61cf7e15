"""Kills the hub, all workers or both all through one run, and compares it with an undisturbed one.

See docs/results/fleets.md.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.faults.fleet import JOB, Fleet
from testbed.processes import BIN, Hub

WORKERS = 4
VICTIMS = ["the hub", "all workers", "both"]


def disturb(fleet: Fleet, hub: Hub, kills: int, steps: int, seed: int) -> None:
    draw = random.Random(seed)
    counts: collections.Counter[str] = collections.Counter()
    most_lost = 0
    for kill in range(1, kills + 1):
        fleet.wait_for(max(fleet.step + 1, round(0.95 * steps * kill / kills)))
        reached, victim = fleet.step, draw.choice(VICTIMS)
        counts[victim] += 1
        if victim != "all workers":
            hub.kill()
        if victim != "the hub":
            fleet.kill_all()
        if victim != "all workers":
            hub.start()
        while len(fleet.workers) < WORKERS:
            fleet.add()
        fleet.wait_for(1)
        most_lost = max(most_lost, reached - fleet.step)
    print(", ".join(f"{counts[each]} kills of {each}" for each in VICTIMS))
    print(f"{fleet.seconds():.0f} s; a kill has cost at most {most_lost} steps")


def train(args: argparse.Namespace, kills: int) -> tuple[dict[str, Any], bool]:
    """The workers' outcome, and whether the pulled model has their bytes."""
    flags = [f"--steps={args.steps}", "--batch-size=8", f"--step-microseconds={args.step_ms}000"]
    with (
        tempfile.TemporaryDirectory() as name,
        Hub(Path(name, "hub")) as hub,
        Fleet(WORKERS, flags, hub=hub) as fleet,
    ):
        if kills:
            disturb(fleet, hub, kills, args.steps, args.seed)
        fleet.wait_for(args.steps)
        outcome = fleet.finish()
        hub.kill()
        hub.start()
        model = f"{name}/model.safetensors"
        hub.ask("pull", JOB, "--out", model)
        pulled = json.loads(subprocess.check_output([BIN / "train_replica", "--score", model]))
    return outcome, pulled["weights"] == outcome["weights"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--step-ms", type=int, default=5, help="the least that a step takes")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    status = 0
    for name, kills in ("disturbed", args.kills), ("undisturbed", 0):
        outcome, is_pulled = train(args, kills)
        print(f"{name:12} test loss {outcome['test_loss']:.4f}, accuracy {outcome['accuracy']:.4f}")
        if not is_pulled:
            print("FAILED: the pulled model differs from the workers'")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
