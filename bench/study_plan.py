"""Which runs the study makes: the same search for every method, then seeds and longer runs."""

import math
from dataclasses import replace

from study_rank import Point, Run
from study_runner import Runner
from study_tasks import TASKS

# Each method, and the one whose search it follows: a family is tuned once, on its first member.
_PEERS = {
    "dense": "dense",
    "fp16": "dense",
    "fp16-accumulate-4": "fp16-accumulate-4",
    "local-sgd-8": "local-sgd-8",
    "powersgd-1": "powersgd-1",
}
_SMALL = {
    **_PEERS,
    "powersgd-4": "powersgd-1",
    **dict.fromkeys(["thresher-1%", "thresher-1.8%", "thresher-5%"], "thresher-1.8%"),
}
COMPARED = {
    "transformer": _SMALL,
    "cnn": _SMALL,
    "distilgpt2": {**_PEERS, "thresher-1%": "thresher-1%"},
}


def final_loss(curve: list[Point]) -> float:
    return curve[-1]["loss"] if curve and math.isfinite(curve[-1]["loss"]) else math.inf


def search(runner: Runner, task: str, method: str) -> list[Run]:
    """The trials, best first: with momentum and without, then the better at twice its rate, then
    the other, as far as the task's number of trials goes."""

    def ranked(runs: list[Run]) -> list[Run]:
        return sorted(runs, key=lambda run: final_loss(runner.curve(run)))

    own = TASKS[task]
    settings = zip(own.rates, (True, False), strict=True)
    first = ranked([Run(task, method, rate, momentum, own.steps) for rate, momentum in settings])
    return ranked([*first, *(replace(run, rate=2 * run.rate) for run in first)][: own.trials])


def seeds(runner: Runner, task: str, method: str) -> list[Run]:
    best = search(runner, task, COMPARED[task][method])[0]
    return [replace(best, method=method, seed=seed) for seed in range(TASKS[task].seeds)]


def longer(run: Run) -> Run:
    """For a method that ends above dense's loss, to see whether more steps get it there."""
    return replace(run, steps=round(TASKS[run.task].longer * run.steps))


def with_warmup(runner: Runner, task: str) -> Run:
    """Spends the bytes of thresher-1.8% on a denser start and a sparser rest."""
    return replace(seeds(runner, task, "thresher-1.8%")[0], method="thresher-1.4%-warm")
