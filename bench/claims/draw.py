"""Draws each paper's claim from training runs of the demo's perceptron.

See docs/results/claims.md.
"""

import argparse
import json
import math
import os
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

TRACE = Path(__file__).parents[2] / "build" / "bin" / "trace_bench"
WORKERS = (2, 4, 8, 16)
METHODS = ("topk", "threshold", "micro", "exdyna", "deft", "importance", "spardl", "trim")
COLOURS = {method: f"C{number}" for number, method in enumerate(METHODS)}

Figures = dict[str, Any]


@dataclass(frozen=True)
class Run:
    accuracy: float
    ranks: list[list[dict[str, float]]]

    def __getitem__(self, field: str) -> NDArray[np.float64]:
        """By rank and step."""
        return np.array([[step[field] for step in rank] for rank in self.ranks], np.float64)


@cache
def train(method: str, workers: int, flags: str = "") -> Run:
    arguments = f"--method {method} --workers {workers} {flags}"
    print(arguments, flush=True)
    return Run(**json.loads(subprocess.check_output([TRACE, *arguments.split()])))


def short_run(method: str, workers: int) -> Run:
    topology = "mesh" if method == "spardl" else "servers"
    steps = 1400 if method in ("micro", "exdyna") else 400  # Their thresholds take long to settle.
    flags = f"--steps {steps} --batch-size 32 --learning-rate 0.1 --topology {topology}"
    return train(method, workers, flags)


def smooth(values: NDArray[np.float64]) -> NDArray[Any]:
    return np.convolve(values, np.full(20, 1 / 20), "valid")


def over_workers(axes: Axes, workers: tuple[int, ...] = WORKERS) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(workers, [str(n) for n in workers])
    axes.set_xlabel("workers")


def build_up(axes: Axes) -> Figures:
    figures = {}
    for method in METHODS:
        figures[method] = [100 * short_run(method, n)["density"][0, -100:].mean() for n in WORKERS]
        axes.plot(WORKERS, figures[method], "o-", color=COLOURS[method], label=method)
    over_workers(axes)
    axes.set(ylabel="density (%), last 100 steps", title="Density for a target of 1%")
    return figures


def density_over_time(axes: Axes) -> Figures:
    figures = {}
    for method in ("threshold", "micro", "exdyna", "trim"):
        density = 100 * train(method, 4)["density"][0]
        axes.plot(density, color=COLOURS[method], label=method, linewidth=0.8)
        figures[method] = {
            "mean": density.mean(),
            "highest": density.max(),
            "within 10%": np.mean(np.abs(density - 1) <= 0.1),
        }
    axes.set(xlabel="step", ylabel="density (%)", yscale="log", title="4 workers, target 1%")
    return figures


def heaviest_partition(axes: Axes) -> Figures:
    figures = {}
    runs = {
        "micro (fixed)": train("micro", 4),
        "exdyna, neighbour": train("exdyna", 4),
        "exdyna, prefix": train("exdyna", 4, "--option balance prefix"),
        "trim": train("trim", 4),
    }
    for label, run in runs.items():
        ratio = run["load"].max(axis=0) / np.maximum(run["load"].mean(axis=0), 1)
        axes.plot(smooth(ratio), label=label, linewidth=0.9)
        figures[label] = np.median(ratio[700:])
    axes.set(xlabel="step", ylabel="heaviest / mean, over 20 steps", title="Load of 4 partitions")
    return figures


def selection_time(axes: Axes) -> Figures:
    figures = {}
    for method in ("topk", "deft"):
        # The median leaves out the steps in which a rank's thread lost its core.
        times = [np.median(short_run(method, n)["select_ms"], axis=1).mean() for n in WORKERS]
        axes.plot(WORKERS, times, "o-", color=COLOURS[method], label=method)
        figures[method] = times
    over_workers(axes)
    axes.set(ylabel="ms for one worker and step", ylim=0, title="Time to select")
    return figures


def spardl_cost(axes: Axes) -> Figures:
    workers = (2, 3, 4, 6, 8, 12, 14, 16)
    runs = [train("spardl", n, "--steps 30 --topology mesh") for n in workers]
    rounds = [run["mesh_rounds"].max() for run in runs]
    words = [(run["mesh_words"] / run["target"]).mean() for run in runs]
    formulas: dict[str, list[float]] = {
        "2⌈log2 n⌉": [2 * math.ceil(math.log2(n)) for n in workers],
        "4(n-1)/n": [4 * (n - 1) / n for n in workers],
    }
    measured = {"rounds": rounds, "words / k": words}
    for number, (name, formula) in enumerate(zip(measured, formulas, strict=True)):
        axes.plot(workers, formulas[formula], color=f"C{number}", label=formula)
        axes.plot(workers, measured[name], "o", color=f"C{number}", label=name)
    over_workers(axes, workers)
    axes.set(ylim=0, title="SparDL's cost for one worker and step")
    return {"workers": workers} | measured | formulas


def importance_accuracy(axes: Axes) -> Figures:
    sparse = f"--density {1 / 64} --learning-rate"
    settings = {
        "dense": ("dense", "--wire fp32 --learning-rate 0.1 --momentum 0.9"),
        "importance": ("importance", f"--topology mesh {sparse} 0.2"),
        "trim": ("trim", f"{sparse} 0.4"),
    }
    figures = {}
    for label, (method, flags) in settings.items():
        runs = [train(method, 4, f"{flags} --seed {seed}") for seed in (1, 2, 3)]
        accuracy = [100 * run.accuracy for run in runs]
        compression = 1 / np.mean([run["density"][0] for run in runs])
        axes.plot([label] * len(runs), accuracy, "o", label=f"{compression:.1f}-fold")
        figures[label] = {"accuracy": accuracy, "compression": compression}
    axes.margins(0.3)
    axes.set(ylabel="test accuracy (%)", title="64-fold compression, three seeds")
    return figures


CLAIMS = (
    build_up,
    density_over_time,
    heaviest_partition,
    selection_time,
    spardl_cost,
    importance_accuracy,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the plots and figures.json go")
    parser.add_argument("--only", nargs="+", choices=[claim.__name__ for claim in CLAIMS])
    arguments = parser.parse_args()
    directory = arguments.directory
    # With more ranks than cores, a thread that wakes must not cut into another's selection time.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    directory.mkdir(parents=True, exist_ok=True)
    figures = {}
    for claim in CLAIMS:
        if arguments.only and claim.__name__ not in arguments.only:
            continue
        figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
        figures[claim.__name__] = claim(axes)
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")
        figure.savefig(directory / f"{claim.__name__}.png", dpi=90)
    (directory / "figures.json").write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
