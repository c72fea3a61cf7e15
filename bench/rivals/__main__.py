"""Compares thresher with DiLoCo, SparseLoCo, DeMo and PowerSGD, and its formats with each other.

See docs/results/quality.md. Needs root, for network namespaces. Each run's result is kept, so an
interrupted study goes on from where it stopped. The parts `times` and `free` need an otherwise idle
machine.
"""

import argparse
from pathlib import Path

from bench.rivals import finetuning, plots, tables
from bench.rivals.methods import METHODS
from bench.rivals.runner import NotRunError, Runner

PARTS = {
    "settings": (tables.settings, None),
    "budgets": (tables.budgets, plots.budgets),
    "sizes": (tables.sizes, None),
    "seeds": (tables.seeds, None),
    "others": (tables.others, None),
    "crowd": (tables.crowd, None),
    "times": (tables.times, plots.times),
    "free": (tables.free, None),
    "defaults": (tables.defaults, None),
    "finetuning": (finetuning.table, None),
    "densities": (tables.densities, None),
    "formats": (tables.sweep, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    # These two have no budget, and run only in the parts that are about them.
    trained = [name for name in METHODS if name not in ("free", finetuning.METHOD)]
    add("--methods", nargs="+", choices=trained, default=trained)
    add("--report", action="store_true", help="runs nothing, and reports what has been run")
    add("--results", type=Path, help="the file of results; by default, one in --out")
    add("--out", type=Path, default=Path("build/study"), help="for the plots")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(args.results or args.out / "results.jsonl", read_only=args.report)
    for part in args.parts:
        table, plot = PARTS[part]
        print(f"\n## {part}\n")
        try:
            for line in tables.markdown(table(runner, args.methods)):
                print(line, flush=True)
            if plot:
                plot(runner, args.methods, args.out / f"study_{part}.png")
        except NotRunError as missing:
            print(f"\nThe rest needs a run that has not been made: {missing}")


if __name__ == "__main__":
    main()
