"""Draws the study's loss against bytes, and its time to dense training's loss."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from bench.rivals import race, tables
from bench.rivals.methods import METHODS
from bench.rivals.runner import MEGABITS, ROUND_TRIP_MS, NotRunError, Runner

# A colour and a line.
_STYLES = {
    "dense": ("black", "-"),
    "powersgd": ("0.6", "-"),
    "diloco": ("C2", ":"),
    "diloco-4bit": ("C2", "-"),
    "streaming": ("C2", "--"),
    "sparseloco": ("C1", "-"),
    "demo": ("C4", "-"),
    "register": ("C0", "-"),
    "register-embedded": ("C0", "--"),
    "attach": ("C3", "-"),
    "attach-embedded": ("C3", "--"),
    "attach-unchanged": ("C3", ":"),
}


def budgets(runner: Runner, methods: Sequence[str], path: Path) -> None:
    axes = _new_axes()
    for method in methods:
        points = []
        for budget in METHODS[method].budgets:
            with contextlib.suppress(NotRunError):
                points.append(tables.beside_dense(runner, tables.MAIN_TASK, method, budget))
        if not points:
            continue
        colour, line = _STYLES[method]
        marker = {"-": "o", "--": "s", ":": "^"}[line]
        fewer, gaps = zip(*points, strict=True)
        axes.plot(fewer, [100 * g for g in gaps], marker + line, color=colour, ms=5, label=method)
    axes.axhline(0, color="black", lw=0.5)
    axes.set(xscale="log", xlabel="times fewer bytes than dense, at a worker's link")
    axes.set_yscale("symlog", linthresh=5, linscale=1.5)
    axes.set_ylabel("loss above dense, in percent")
    axes.set_xticks(ticks := [50, 100, 200, 500, 1000], map(str, ticks))
    ticks = [each for each in (0, 1, 2, 3, 4, 5, 10, 20, 50) if each < 1.5 * axes.dataLim.y1]
    axes.set_yticks(ticks, map(str, ticks))
    axes.set_ylim(bottom=min(0, axes.dataLim.y0) - 0.3)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    _save(path)


def times(runner: Runner, methods: Sequence[str], path: Path) -> None:
    axes = _new_axes()
    finishes = [race.finish(runner, tables.MAIN_TASK, method) for method in methods]
    for own in sorted(finishes, key=lambda each: (each.reached, -each.seconds)):
        colour, _ = _STYLES[own.run.method]
        bar = axes.barh(own.run.method, own.seconds, color=colour, alpha=1 if own.reached else 0.3)
        axes.bar_label(bar, [f"{'' if own.reached else 'not yet at '}{own.seconds:.0f}"], padding=3)
    link = f"{MEGABITS} Mbit/s with a round trip of {ROUND_TRIP_MS} ms"
    axes.set_xlabel(f"seconds to dense training's loss, at {link}")
    _save(path)


def _new_axes() -> Axes:
    axes = plt.figure(figsize=(8, 4.5), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _save(path: Path) -> None:
    plt.savefig(path, dpi=100)
    plt.close()
