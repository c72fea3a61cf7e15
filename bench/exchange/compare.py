"""Times exchanges through real DDP hooks. See docs/results/speed.md.

As root, it makes its own hosts and shapes their links. Under torchrun it measures the links that
are there; set GLOO_SOCKET_IFNAME to their interface.
"""

import argparse
import gc
import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bench.exchange import plots as exchange_plots
from bench.exchange.architectures import MODELS
from bench.exchange.forecast import forecast
from bench.exchange.peers import PEERS, Thresher
from bench.exchange.rank import Subject, repeat
from testbed import launch
from testbed.hosts import Host, hosts

Row = dict[str, Any]

# thresher's threshold and partitions take some steps to settle.
WARMUP_STEPS, WARMUP_SECONDS = 40, 3

HEADING = "model     method           Mbit/s rtt(ms) exchange(ms)  wire(MB)  wrong"
HEADING += "  plan(ms)"


def measure(rank: int, args: argparse.Namespace, case: Row, made: Sequence[Host] = ()) -> list[Row]:
    """A row for each link. `case` gives the model, the method and the round trip."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo")

    def shape(megabits: float) -> None:
        if made:
            made[rank].shape(megabits or None)

    shape(0)
    subject = Subject(case["model"], case["method"])
    repeat(subject.exchange, WARMUP_SECONDS, interface, WARMUP_STEPS)
    values = sum(map(len, subject.gradients))
    rows = [case | {"values": values, "megabits": megabits} for megabits in args.links]
    for row in rows:
        shape(row["megabits"])
        step = partial(subject.exchange, args.pause)
        row["exchange"] = vars(repeat(step, args.seconds, interface, args.steps))
    shape(0)
    wrong = subject.count_wrong()
    for row in rows:
        row["wrong"] = wrong
    subject.peer.close()
    for row in rows if rank == 0 else []:
        if isinstance(subject.peer, Thresher) and row["megabits"]:
            row["forecast_ms"] = expect(row, subject.peer)
        show(row)
    return rows


def expect(row: Row, peer: Thresher) -> float:
    job = {"parameters": row["values"], "workers": dist.get_world_size(), **peer.settings}
    link = {key: row[key] for key in ("megabits", "round_trip_ms")}
    return forecast(**job, **link, compute_ms=0)["exchange_ms"]


def show(row: Row) -> None:
    expected = f"{row['forecast_ms']:9.0f}" if "forecast_ms" in row else ""
    print(
        f"{row['model']:9} {row['method']:14} {row['megabits'] or 'unshaped':>8} "
        f"{row['round_trip_ms']:7g} {row['exchange']['milliseconds']:12.1f} "
        f"{row['exchange']['megabytes']:9.3f} {row['wrong']:6} {expected}",
        flush=True,
    )


def describe(ranks: int) -> dict[str, Any]:
    processors = Path("/proc/cpuinfo").read_text().split("model name")
    commit = subprocess.run(
        ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"], capture_output=True
    )
    return {
        "command": sys.argv,
        "commit": commit.stdout.decode().strip(),
        "ranks": ranks,
        "processor": processors[-1].splitlines()[0].strip("\t :"),
        "cores": os.cpu_count(),
        "kernel": platform.release(),
        "torch": torch.__version__,
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--methods", nargs="+", choices=PEERS, default=list(PEERS), metavar="METHOD")
    add("--ranks", type=int, default=2)
    add("--links", nargs="+", type=int, default=[0, 10000, 1000, 100], help="Mbit/s; 0 is unshaped")
    add("--round-trips", nargs="+", type=float, default=[0], help="in ms, such as 0 2 30")
    add(
        "--pause", type=float, default=0, help="seconds for which the links idle before an exchange"
    )
    add("--congestion", help="TCP's congestion control on the hosts, such as cubic")
    add("--keep-window", action="store_true", help="turns TCP's slow start after idle off")
    add("--seconds", type=float, default=1.5, help="of steps for each figure")
    add("--steps", type=int, default=60, help="the most for each figure")
    add("--out", type=Path, default=Path("build/exchange"), help="for results.json and the plots")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    rank = int(os.environ.get("RANK", 0))
    if rank == 0:
        print(HEADING)
    cases = [{"model": model, "method": method} for model in args.models for method in args.methods]
    rows = []
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        args.links, args.ranks = [0], dist.get_world_size()
        for case in cases:
            rows += measure(rank, args, case | {"round_trip_ms": 0})
            gc.collect()
        dist.destroy_process_group()
    for delay in [] if rows else args.round_trips:
        with hosts(args.ranks, delay) as made:
            for host in made:
                host.tune_tcp(args.congestion, args.keep_window)
            for case in cases:
                rows += launch.run(measure, made, args, case | {"round_trip_ms": delay}, made)[0]
    if rank == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        results = {**describe(args.ranks), "rows": rows}
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
        exchange_plots.draw(rows, args.out)
    return 1 if any(row["wrong"] for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
