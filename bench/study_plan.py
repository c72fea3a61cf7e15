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
    """The trials, best first. They start with momentum and without, then double the better's rate.

    The fourth doubles the other's rate. Or, if the task says that momentum is no close call, it
    goes on from the best so far: up if doubling helped, and otherwise down.
    """

    def ranked(runs: list[Run]) -> list[Run]:
        return sorted(runs, key=lambda run: final_loss(runner.curve(run)))

    def scaled(run: Run, factor: float) -> Run:
        return replace(run, rate=factor * run.rate)

    own = TASKS[task]
    settings = zip(own.rates, (True, False), strict=True)
    better, worse = ranked([Run(task, method, rate, on, own.steps) for rate, on in settings])
    if own.trials == 2:
        return [better, worse]
    trials = ranked([better, worse, scaled(better, 2)])
    onward = scaled(trials[0], 0.5 if trials[0] == better else 2)
    return ranked([*trials, scaled(worse, 2) if own.close_call else onward])


def seeds(runner: Runner, task: str, method: str) -> list[Run]:
    best = search(runner, task, COMPARED[task][method])[0]
    return [replace(best, method=method, seed=seed) for seed in range(TASKS[task].seeds)]


def longer(run: Run) -> Run:
    """For a method that ends above dense's loss, to see whether more steps get it there."""
    return replace(run, steps=round(TASKS[run.task].longer * run.steps))


def with_warmup(runner: Runner, task: str) -> Run:
    """Spends the bytes of thresher-1.8% on a denser start and a sparser rest."""
    return replace(seeds(runner, task, "thresher-1.8%")[0], method="thresher-1.4%-warm")
