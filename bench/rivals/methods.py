"""The methods that are compared, and what the search may change in each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from bench.rivals.ddp import Dense, Free, PowerSgd
from bench.rivals.diloco import DiLoCo
from bench.rivals.method import Method, Setup
from bench.rivals.ours import Attached, Defaults, Registered
from bench.rivals.sparse import DeMo, SparseLoCo

# The values that a knob can take. The rate instead moves by factors of √2.
LADDERS: dict[str, list[float]] = {
    "momentum": [0, 0.3, 0.6, 0.8, 0.9, 0.95],
    "outer_rate": [0.25, 0.35, 0.5, 0.7, 1, 1.4, 2],
    "outer_momentum": [0, 0.3, 0.6, 0.8, 0.9, 0.95],
    "every": [1, 2, 4, 8, 15, 30, 60, 120],
    "decay": [0.8, 0.9, 0.95, 0.99, 0.999, 1],
    "taken": [0.1, 0.2, 0.5, 1],
    "bits": [2, 16],
    "delay": [0, 1],
    "look_ahead": [0.2, 0.35, 0.5, 0.65, 0.8],
}


@dataclass(frozen=True)
class Entry:
    make: Callable[[Setup], Method]
    # Where its search begins, besides at dense's rate and momentum. It turns them in this order.
    knobs: dict[str, float] = field(default_factory=dict)
    # What it takes instead of a search: that method's settings, and `knobs`.
    follows: str | None = None
    own_shard: bool = False  # Whether it needs a shard on a host of its own.
    has_momentum: bool = True
    budgets: tuple[int, ...] = (50, 200, 1000)  # Its points in the plot of loss against bytes.


_DILOCO = {"outer_momentum": 0.8, "outer_rate": 0.7}
_ATTACH = {"every": 2, "delay": 1, "look_ahead": 0.65}
METHODS = {
    "dense": Entry(Dense, budgets=()),
    "free": Entry(Free, follows="dense", budgets=()),
    "powersgd": Entry(PowerSgd, budgets=(50, 200)),
    "diloco": Entry(DiLoCo, _DILOCO),
    "diloco-4bit": Entry(partial(DiLoCo, bits=4), _DILOCO),
    # Runs only in the race, where four steps last over two round trips.
    "streaming": Entry(
        partial(DiLoCo, bits=4, streaming=True), {"delay": 4}, "diloco-4bit", budgets=()
    ),
    "sparseloco": Entry(SparseLoCo, {"every": 15, "outer_rate": 1, "decay": 0.95}),
    "demo": Entry(
        DeMo, {"rate": 0.002, "taken": 0.2, "decay": 0.999, "bits": 2}, has_momentum=False
    ),
    "register": Entry(Registered, {"momentum": 0}, own_shard=True),
    "register-embedded": Entry(Registered, follows="register", budgets=(50, 200)),
    "attach": Entry(Attached, _ATTACH, own_shard=True),
    "attach-embedded": Entry(Attached, follows="attach"),
    "attach-unchanged": Entry(Attached, follows="dense", own_shard=True),
    "attach-defaults": Entry(Defaults, follows="dense", budgets=()),
}
