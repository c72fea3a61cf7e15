"""How much of DDP's gain over one worker the one line gets, when it fine-tunes a model."""

from collections.abc import Sequence
from dataclasses import replace

from bench.rivals import tuning
from bench.rivals.runner import NotRunError, Runner
from bench.rivals.tables import Table
from bench.rivals.tasks import TASKS
from bench.rivals.worker import Run

METHOD = "attach-defaults"
RATE_TRIALS = 5
# Each task, with the lengths of its runs.
LENGTHS = {
    "resnet-adamw": (150, 1000),
    "resnet-sgd": (150, 1000),
    "distilgpt2": (150,),
    "lora": (300,),
}


def table(runner: Runner, methods: Sequence[str]) -> Table:
    yield ["Task", "Steps", "Workers", "Alone", "DDP", "attach", "Of DDP's gain", "Fewer bytes"]
    for task, lengths in LENGTHS.items() if "attach" in methods else ():
        for steps in lengths:
            for workers in (2, 4):
                try:
                    yield [task, str(steps), str(workers), *_compare(runner, task, steps, workers)]
                except NotRunError:
                    continue


def runs(runner: Runner, task: str, steps: int, workers: int) -> tuple[Run, Run, Run]:
    """One worker, DDP and `attach`. Each of their workers has the same batch and the same rate.

    That rate is the best for one worker, as in a script that someone has before they add machines.
    A rate that is too low would favour `attach`, whose outer step is longer.
    """
    start = Run(f"{task}-1", "dense", 1, {"rate": TASKS[task].rate, "momentum": 0.9}, steps)
    alone = tuning.search(runner.loss, start, ["rate"], RATE_TRIALS)
    dense = replace(alone, task=task if workers == TASKS[task].workers else f"{task}-{workers}")
    return alone, dense, replace(dense, method=METHOD)


def _compare(runner: Runner, task: str, steps: int, workers: int) -> list[str]:
    single, dense, ours = runs(runner, task, steps, workers)
    alone, ddp, attached = map(runner.loss, (single, dense, ours))
    fewer = runner.result(dense)["bytes"] / runner.result(ours)["bytes"]
    gain = f"{(alone - attached) / (alone - ddp):.0%}" if ddp < alone else "DDP gains nothing"
    return [f"{alone:.3f}", f"{ddp:.3f}", f"{attached:.3f}", gain, f"{fewer:.0f}"]
