"""The study's tables. Each makes the runs that it lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench.rivals import race, tuning
from bench.rivals.methods import METHODS
from bench.rivals.runner import Runner

MAIN_TASK = "medium"
# The strongest peers and thresher's exchanges, which also run the other tasks.
FINALISTS = ("diloco-4bit", "sparseloco", "register", "attach", "attach-unchanged")

Table = Iterator[list[str]]  # Its heads, and then its rows.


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
        runs = [tuning.tuned(runner, method, fewer) for fewer in budgets]
        yield [method, *(f"{runner.loss(run):.3f}: {run.describe_knobs()}" for run in runs)]


def budgets(runner: Runner, methods: Sequence[str]) -> Table:
    columns = METHODS["attach"].budgets
    yield ["Method", *(f"Budget {fewer}" for fewer in columns)]
    for method in methods:
        if own := {f: _cell(runner, MAIN_TASK, method, f) for f in METHODS[method].budgets}:
            yield [method, *(own.get(fewer, "") for fewer in columns)]


def sizes(runner: Runner, methods: Sequence[str]) -> Table:
    tasks = ("small", "medium", "large")
    yield ["Method", "Budget", *tasks]
    for fewer, chosen in ((200, FINALISTS), (500, ("sparseloco", "attach"))):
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
    fewer = tuning.MAIN_BUDGET
    for method in (
        each for each in methods if each in ("sparseloco", "demo", "register", "attach")
    ):
        runs = tuning.tuned(runner, method, fewer), tuning.settings(runner, "crowd", method, fewer)
        sizes = (f"{runner.result(run)['bytes'] / 1e3:.1f}" for run in runs)
        yield [method, *sizes, _cell(runner, "crowd", method, fewer)]


def times(runner: Runner, methods: Sequence[str]) -> Table:
    yield ["Method", "Budget", "Steps", "ms a step", "Seconds"]
    for method in methods:
        own = race.finish(runner, MAIN_TASK, method)
        bound = "" if own.reached else "> "
        steps, seconds = f"{bound}{own.steps:.0f}", f"{bound}{own.seconds:.0f}"
        yield [method, str(own.run.fewer), steps, f"{1e3 * own.step_seconds:.0f}", seconds]


def markdown(table: Table) -> Iterator[str]:
    for number, cells in enumerate(table):
        yield f"| {' | '.join(cells)} |"
        if number == 0:
            yield "|---" * len(cells) + "|"


def _cell(runner: Runner, task: str, method: str, fewer: int, seed: int = 0) -> str:
    measured, gap = beside_dense(runner, task, method, fewer, seed)
    return "diverged" if gap == float("inf") else f"{gap:+.1%} at {measured:.0f}"
