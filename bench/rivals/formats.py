"""The runs that try `register` at given densities and formats, on the examples' models.

Their rates and momenta are fixed. docs/results/quality.md says how they were found.
"""

from dataclasses import replace

from bench.rivals.tasks import TASKS
from bench.rivals.worker import Run

OWN_SHARD, EMBEDDED = "register", "register-embedded"


def _run(task: str, method: str, rate: float, momentum: float, **options: float) -> Run:
    knobs = {"rate": rate, "momentum": momentum, **options}
    return Run(task, method, 1, knobs, TASKS[task].steps)


# Each task's first run is dense training, against which the others' bytes are counted.
DENSITIES = [
    _run("transformer", "dense", 0.01, 0),
    _run("transformer", EMBEDDED, 0.02, 0, density=0.05),
    _run("transformer", EMBEDDED, 0.005, 0.9, density=0.02, adapt_optimizer=True),
    _run("transformer", EMBEDDED, 0.02, 0, density=0.01),
    _run("transformer", OWN_SHARD, 0.02, 0, density=0.018),
    # The bytes of 1.8%, spent on a denser start and a sparser rest.
    _run("transformer", OWN_SHARD, 0.02, 0, density=0.014, warmup_steps=50),
    _run("transformer", "dense", 0.01, 0.4),
    _run("transformer", OWN_SHARD, 0.02 * 2**-0.5, 0, compression=130),
    _run("transformer", OWN_SHARD, 0.02, 0, compression=300),
    _run("cnn", "dense", 0.08, 0.9),
    _run("cnn", EMBEDDED, 0.16, 0.7, density=0.05),
    _run("cnn", EMBEDDED, 0.08, 0.9, density=0.02, adapt_optimizer=True),
    _run("cnn", EMBEDDED, 0.16, 0.7, density=0.01),
    _run("cnn", OWN_SHARD, 0.16, 0.7, density=0.018),
    _run("cnn", OWN_SHARD, 0.16, 0.7, density=0.014, warmup_steps=50),
    _run("cnn", OWN_SHARD, 0.16, 0.7, compression=130),
]


def _format(momentum: float, density: float, bits: int, grain: int) -> Run:
    return _run("transformer", EMBEDDED, 0.02, momentum, density=density, bits=bits, grain=grain)


# Formats that take about the bytes of a `compression`.
SWEEP = {
    50: [_format(0.4, 0.1, 4, 4), _format(0.4, 0.16, 2, 4)],
    130: [
        _format(0.4, 0.021, 8, 4),
        _format(0.4, 0.035, 4, 4),
        _format(0.4, 0.04, 4, 8),
        _format(0.4, 0.054, 2, 4),
        _format(0.4, 0.066, 2, 8),
    ],
    300: [_format(0, 0.013, 2, 2), _format(0, 0.018, 2, 4), _format(0, 0.023, 2, 8)],
}


def with_seeds(run: Run) -> list[Run]:
    return [replace(run, seed=seed) for seed in range(3)]
