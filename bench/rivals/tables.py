"""The study's tables. Each makes the runs that it lacks; a report leaves their cells empty."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from typing import ParamSpec

from bench.rivals import formats, race, tuning
from bench.rivals.methods import METHODS
from bench.rivals.runner import NotRunError, Runner
from bench.rivals.tasks import TASKS
from bench.rivals.worker import Run

MAIN_TASK = "medium"
# The strongest peer and thresher's exchanges, which also run the other tasks.
FINALISTS = ("sparseloco", "register", "attach", "attach-unchanged")
# The tasks of the table `defaults`, each with its learning rate.
_RATES = {
    "cnn-1": 0.02,
    "cnn-2": 0.02,
    "cnn": 0.04,
    "usual-1": 0.004,
    "usual-2": 0.004,
    "usual": 0.0057,
    "crowd": 0.008,
    "muon": 0.0156,
}

Table = Iterator[Sequence[str]]  # Its heads, and then its rows.
P = ParamSpec("P")


def beside_dense(
    runner: Runner, task: str, method: str, fewer: int, seed: int = 0
) -> tuple[float, float]:
    """How many times fewer bytes it has taken, and by what share its loss is higher."""
    dense = runner.result(replace(tuning.settings(runner, task, "dense", 1), seed=seed))
    run = replace(tuning.settings(runner, task, method, fewer), seed=seed)
    return dense["bytes"] / runner.result(run)["bytes"], runner.loss(run) / dense["loss"] - 1


def settings(runner: Runner, methods: Sequence[str]) -> Table:
    budgets = sorted({tuning.MAIN_BUDGET, *tuning.FURTHER_BUDGETS.values()})
    yield ["Method", *(f"At {fewer}" for fewer in budgets)]
    for method in (each for each in methods if not METHODS[each].follows):
        yield [method, *(_best(runner, method, fewer) for fewer in budgets)]


def budgets(runner: Runner, methods: Sequence[str]) -> Table:
    columns = METHODS["attach"].budgets
    yield ["Method", *(f"Budget {fewer}" for fewer in columns)]
    for method in methods:
        if own := {f: _cell(runner, MAIN_TASK, method, f) for f in METHODS[method].budgets}:
            yield [method, *(own.get(fewer, "") for fewer in columns)]


def sizes(runner: Runner, methods: Sequence[str]) -> Table:
    tasks = ("small", "medium", "large")
    yield ["Method", "Budget", *tasks]
    for fewer, chosen in ((200, FINALISTS), (500, ("attach",))):
        for method in (each for each in methods if each in chosen):
            yield [method, str(fewer), *(_cell(runner, task, method, fewer) for task in tasks)]


def seeds(runner: Runner, methods: Sequence[str]) -> Table:
    yield ["Method", "The seed of all other runs", "A second", "A third"]
    for method in (each for each in methods if each in ("sparseloco", "attach")):
        yield [method, *(_cell(runner, "small", method, tuning.MAIN_BUDGET, s) for s in range(3))]


def others(runner: Runner, methods: Sequence[str]) -> Table:
    tasks = ("usual", "muon", "apart", "lora")
    yield ["Method", *tasks]
    for method in (each for each in methods if each in FINALISTS):
        yield [method, *(_cell(runner, task, method, tuning.MAIN_BUDGET) for task in tasks)]


def crowd(runner: Runner, methods: Sequence[str]) -> Table:
    yield ["Method", "kB a step, with 4 workers", "With 16", "Loss with 16"]
    chosen = ("sparseloco", "demo", "register", "attach")
    for method in (each for each in methods if each in chosen):
        sizes = (_kilobytes(runner, method, crowded) for crowded in (False, True))
        yield [method, *sizes, _cell(runner, "crowd", method, tuning.MAIN_BUDGET)]


def times(runner: Runner, methods: Sequence[str]) -> Table:
    return _finishes(race.finish(runner, MAIN_TASK, method) for method in methods)


def free(runner: Runner, methods: Sequence[str]) -> Table:
    yield from _finishes(
        race.beside_free(runner, MAIN_TASK) if "attach-unchanged" in methods else ()
    )


def defaults(runner: Runner, methods: Sequence[str]) -> Table:
    budgets = (30, 300, 3000)  # A `compression` of 20, 200 and 2000.
    yield ["Task", "Workers", "Dense", *(f"Budget {fewer}" for fewer in budgets)]
    for task, rate in _RATES.items() if "attach-unchanged" in methods else ():
        own = TASKS[task]
        dense = Run(task, "dense", 1, {"rate": rate, "momentum": 0.9}, own.steps)
        runs = [replace(dense, method="attach-unchanged", fewer=fewer) for fewer in budgets]
        losses = [_loss(runner, run) if own.workers > 1 else "" for run in runs]
        yield [task, str(own.workers), _loss(runner, dense), *losses]


def densities(runner: Runner, methods: Sequence[str]) -> Table:
    yield ["Task", "Method", "Settings", "Fewer bytes", "Loss", "Accuracy"]
    for run in (each for each in formats.DENSITIES if each.method in methods):
        scores = _spread(runner, run, "loss", ".3f"), _spread(runner, run, "accuracy", ".2%")
        yield [run.task, run.method, run.describe_knobs(), _fewer_bytes(runner, run), *scores]


def sweep(runner: Runner, methods: Sequence[str]) -> Table:
    yield ["Compression", "Density", "Wire", "Grain", "kB a step", "Loss"]
    for compression, runs in formats.SWEEP.items():
        for run in (each for each in runs if each.method in methods):
            knobs = run.knobs
            form = f"{knobs['density']:.1%}", f"int{knobs['bits']}", str(knobs["grain"])
            measured = _mean_kilobytes(runner, run), _spread(runner, run, "loss", ".3f")
            yield [str(compression), *form, *measured]


def markdown(table: Table) -> Iterator[str]:
    for number, cells in enumerate(table):
        yield f"| {' | '.join(cells)} |"
        if number == 0:
            yield "|---" * len(cells) + "|"


def _finishes(finishes: Iterable[race.Finish]) -> Table:
    yield ["Method", "Budget", "Steps", "ms a step", "Seconds"]
    for own in finishes:
        bound = "" if own.reached else "> "
        steps, seconds = f"{bound}{own.steps:.0f}", f"{bound}{own.seconds:.0f}"
        yield [own.run.method, str(own.run.fewer), steps, f"{1e3 * own.step_seconds:.0f}", seconds]


def _or_empty(cell: Callable[P, str]) -> Callable[P, str]:
    @wraps(cell)
    def lenient(*args: P.args, **kwargs: P.kwargs) -> str:
        try:
            return cell(*args, **kwargs)
        except NotRunError:
            return ""

    return lenient


@_or_empty
def _best(runner: Runner, method: str, fewer: int) -> str:
    run = tuning.tuned(runner, method, fewer)
    return f"{runner.loss(run):.3f}: {run.describe_knobs()}"


@_or_empty
def _loss(runner: Runner, run: Run) -> str:
    return f"{runner.loss(run):.3f}"


@_or_empty
def _kilobytes(runner: Runner, method: str, crowded: bool) -> str:
    run = tuning.tuned(runner, method, tuning.MAIN_BUDGET)
    if crowded:
        run = tuning.settings(runner, "crowd", method, tuning.MAIN_BUDGET)
    return f"{runner.result(run)['bytes'] / 1e3:.1f}"


@_or_empty
def _cell(runner: Runner, task: str, method: str, fewer: int, seed: int = 0) -> str:
    measured, gap = beside_dense(runner, task, method, fewer, seed)
    return "diverged" if gap == float("inf") else f"{gap:+.1%} at {measured:.0f}"


def _mean_bytes(runner: Runner, run: Run) -> float:
    return statistics.fmean(runner.result(each)["bytes"] for each in formats.with_seeds(run))


@_or_empty
def _mean_kilobytes(runner: Runner, run: Run) -> str:
    return f"{_mean_bytes(runner, run) / 1e3:.1f}"


@_or_empty
def _fewer_bytes(runner: Runner, run: Run) -> str:
    dense = next(each for each in formats.DENSITIES if each.task == run.task)
    return f"{_mean_bytes(runner, dense) / _mean_bytes(runner, run):.0f}"


@_or_empty
def _spread(runner: Runner, run: Run, score: str, style: str) -> str:
    """The mean and standard deviation over the seeds, or nothing if the task has no such score."""
    results = [runner.result(each) for each in formats.with_seeds(run)]
    if score not in results[0]:
        return ""
    if not all(math.isfinite(each["loss"]) for each in results):
        return "diverged"
    values = [each[score] for each in results]
    deviation = f" ± {statistics.stdev(values):{style}}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{style}}{deviation}"
