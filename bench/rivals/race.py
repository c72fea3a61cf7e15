"""How long each method takes to reach dense training's loss on a slow link."""

import math
from dataclasses import dataclass, replace

from bench.rivals import tuning
from bench.rivals.runner import Runner
from bench.rivals.worker import Run

STRETCHES, LEAST_STRETCH, MOST_STRETCH = 2, 1.2, 2  # Further runs, and their lengths' ratios.
PATIENCE = 1.5  # A method that has taken this many times as long as `attach` gets no longer run.
# Only to choose entries and lengths: 1% more loss takes up to this many percent more steps.
_STEPS_FOR_LOSS = 15
# Tuning counts bytes alone, and so leaves these methods exchanging too often for a long round trip.
_HIDDEN: list[dict[str, float]] = [{"every": 4, "delay": 4}, {"every": 8, "delay": 8}]
_FOR_THE_LINK: dict[str, list[dict[str, float]]] = {
    "sparseloco": [{"every": 8}, {"every": 15}],
    "attach": _HIDDEN,
    "attach-embedded": _HIDDEN,
}


@dataclass(frozen=True)
class Finish:
    run: Run
    steps: float
    reached: bool  # If not, `steps` is the length of its longest run.
    step_seconds: float

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds


def finish(runner: Runner, task: str, method: str) -> Finish:
    dense = tuning.settings(runner, task, "dense", 1)
    if method == "dense":
        return Finish(dense, dense.steps, True, runner.step_seconds(dense))
    runs = entries(runner, task, method)
    best = min(runs, key=lambda r: runner.step_seconds(r) * runner.loss(r) ** _STEPS_FOR_LOSS)
    step_seconds = runner.step_seconds(best)
    limit = math.inf if method == "attach" else PATIENCE * finish(runner, task, "attach").seconds
    steps, reached = steps_to(runner.loss(dense), runner, best, limit / step_seconds)
    return Finish(best, steps, reached, step_seconds)


def beside_free(runner: Runner, task: str) -> tuple[Finish, Finish]:
    """Dense training with a free exchange, and `attach` with its optimizer and a hidden one."""
    dense = tuning.settings(runner, task, "dense", 1)
    free = replace(dense, method="free")
    usual = tuning.settings(runner, task, "attach-unchanged", tuning.MAIN_BUDGET)
    run = replace(usual, knobs={**usual.knobs, **_HIDDEN[0]})
    steps, reached = steps_to(runner.loss(dense), runner, run)
    return (
        Finish(free, free.steps, True, runner.step_seconds(free)),
        Finish(run, steps, reached, runner.step_seconds(run)),
    )


def entries(runner: Runner, task: str, method: str) -> list[Run]:
    """The settings of which a method races with the most promising."""
    if method in _FOR_THE_LINK:
        usual = tuning.settings(runner, task, method, tuning.MAIN_BUDGET)
        return [replace(usual, knobs={**usual.knobs, **each}) for each in _FOR_THE_LINK[method]]
    return [tuning.settings(runner, task, method, fewer) for fewer in (50, tuning.MAIN_BUDGET)]


def steps_to(goal: float, runner: Runner, run: Run, limit: float = math.inf) -> tuple[float, bool]:
    """Between two whole runs, each with its own schedule, that end on either side of `goal`."""
    above = runner.loss(run) > goal
    for _ in range(STRETCHES):
        if above and run.steps >= round(limit, 0):  # With digits given, infinity rounds too.
            break
        guess = (runner.loss(run) / goal) ** _STEPS_FOR_LOSS
        stretch = min(guess, limit / run.steps) if above else 1 / guess
        stretch = min(max(stretch, LEAST_STRETCH), MOST_STRETCH)
        other = replace(run, steps=round(run.steps * (stretch if above else 1 / stretch)))
        if (runner.loss(other) > goal) != above:
            worse, better = (run, other) if above else (other, run)
            share = (goal - runner.loss(better)) / (runner.loss(worse) - runner.loss(better))
            return better.steps * math.pow(worse.steps / better.steps, share), True
        run = other
    return run.steps, not above
