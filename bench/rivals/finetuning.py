"""How much of DDP's gain over one worker the one line gets, when it fine-tunes a model."""

from collections.abc import Sequence
from dataclasses import replace

from bench.rivals.runner import NotRunError, Runner
from bench.rivals.tables import Table
from bench.rivals.tasks import TASKS
from bench.rivals.worker import Run

METHOD = "attach-defaults"
# Each task, with the lengths of its runs.
LENGTHS = {"resnet-adamw": (150, 1000), "resnet-sgd": (150, 1000), "distilgpt2": (150,)}
LENGTHS |= {"lora": (300,)}


def table(runner: Runner, methods: Sequence[str]) -> Table:
    yield ["Task", "Steps", "Workers", "Alone", "DDP", "attach", "Of DDP's gain", "Fewer bytes"]
    for task, lengths in LENGTHS.items() if METHOD in methods else ():
        for steps in lengths:
            for workers in (2, 4):
                try:
                    yield [task, str(steps), str(workers), *_compare(runner, task, steps, workers)]
                except NotRunError:
                    continue


def run(task: str, steps: int, workers: int, method: str) -> Run:
    """All have the task's usual rate, and the same batch for each worker."""
    name = task if workers == TASKS[task].workers else f"{task}-{workers}"
    return Run(name, method, 1, {"rate": TASKS[task].rate, "momentum": 0.9}, steps)


def _compare(runner: Runner, task: str, steps: int, workers: int) -> list[str]:
    dense = run(task, steps, workers, "dense")
    runs = run(task, steps, 1, "dense"), dense, replace(dense, method=METHOD)
    alone, ddp, attached = map(runner.loss, runs)
    fewer = runner.result(dense)["bytes"] / runner.result(runs[2])["bytes"]
    gain = f"{(alone - attached) / (alone - ddp):.0%}" if ddp < alone else "DDP gains nothing"
    return [f"{alone:.3f}", f"{ddp:.3f}", f"{attached:.3f}", gain, f"{fewer:.0f}"]
