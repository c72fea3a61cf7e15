"""Checks nodes as workers, clipping and portable checkpoints. See docs/results/speed.md.

Each node is a network namespace, so it needs root. It fails if a claim does not hold.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bench.exchange import nodes_rank
from bench.exchange.nodes_rank import Balance, Cost
from testbed import launch
from testbed.hosts import Host, hosts

# Of the largest value compared: about a hundred roundings of fp32.
ROUNDING = 1e-5

Claims = Iterator[tuple[str, bool]]


def places(nodes: Sequence[Host], ranks_each: int) -> list[Host]:
    return [node for node in nodes for _ in range(ranks_each)]


def imbalance(ranks: Sequence[Balance], carried: torch.Tensor | float = 0) -> float:
    """The most by which a residual differs from what is owed, over the most that is owed."""
    owed = carried + ranks[0].owed
    return max(float((owed - each.held).abs().max() / owed.abs().max()) for each in ranks)


def summary(ranks: Sequence[Cost]) -> Cost:
    return Cost(
        statistics.mean(each.bytes_per_step for each in ranks),
        max(each.residual_bytes for each in ranks),
        min(each.freed_bytes for each in ranks),  # The others may hold a shard too.
    )


def columns(cost: Cost, alone: Cost) -> str:
    return (
        f"{cost.bytes_per_step / 1e3:9.1f} {cost.bytes_per_step / alone.bytes_per_step:6.3f} "
        f"{cost.residual_bytes / 1e6:13.2f} {cost.freed_bytes / 1e6:10.2f}"
    )


def traffic(made: Sequence[Host], text: bytes, args: argparse.Namespace) -> Claims:
    print("nodes ranks  link(kB)  ratio  residual(MB)  freed(MB)   parity  conservation")
    for count in args.nodes:
        costs = []
        for each in (1, 2, 3, 4):
            ranks = places(made[:count], each)
            results = launch.run(nodes_rank.layout, ranks, args.values, args.density, text)
            measured, parities, balances = zip(*results, strict=True)
            differences, digests = zip(*parities, strict=True)
            costs.append(cost := summary(measured))
            error = imbalance(balances)
            print(
                f"{count:5} {each:5} {columns(cost, costs[0])} {max(differences):8.1e} "
                f"{error:13.1e}"
            )
            where = f"on {count} nodes of {each}"
            yield f"parity {where}", all(difference <= ROUNDING for difference in differences)
            yield f"conservation {where}", error <= ROUNDING
            same = len(set(digests)) == len({balance.digest for balance in balances}) == 1
            yield f"the same bits on every rank {where}", same
            share = 4 * args.values / each
            yield f"a residual in proportion {where}", abs(cost.residual_bytes / share - 1) < 0.01
            yield f"memory in proportion {where}", abs(cost.freed_bytes / share - 1) < 0.1
        rates = [cost.bytes_per_step for cost in costs]
        yield f"bytes within 10% on {count} nodes", max(rates) <= 1.1 * min(rates)
        apart = summary(launch.run(nodes_rank.cost, ranks, args.values, args.density, False))
        print(f"{count:5} {4:5} {columns(apart, costs[0])}   with by_node=False")


def spike(made: Sequence[Host], text: bytes, args: argparse.Namespace) -> Claims:
    print("nodes ranks  second half          loss   change")
    for count in args.nodes:
        # The contrasts are shown once.
        endings = list(nodes_rank.ENDINGS)[: None if count == args.nodes[0] else 2]
        ranks = places(made[:count], 2)
        losses = launch.run(nodes_rank.spike, ranks, text, args.steps, args.batch_size, endings)[0]
        changes = {name: loss / losses[0] - 1 for name, loss in zip(endings, losses, strict=True)}
        for name, loss in zip(endings, losses, strict=True):
            print(f"{count:5} {2:5}  {name:18} {loss:6.4f} {changes[name]:+8.2%}")
        yield f"a loss within 1% on {count} nodes", abs(changes["max_grad_norm"]) <= 0.01
        if "not clipped" in changes:
            yield "harm from a spike that is not clipped", changes["not clipped"] > 0.01


def move(made: Sequence[Host], text: bytes, args: argparse.Namespace) -> Claims:
    print("saved on 2 nodes of 2; resumed on\nnodes ranks  conservation  had it been dropped")
    with tempfile.TemporaryDirectory() as name:
        carried = launch.run(nodes_rank.save, places(made[:2], 2), text, Path(name))[0].owed
        for count, each in ((3, 1), (3, 2), (2, 3)):
            ranks = launch.run(nodes_rank.resume, places(made[:count], each), text, Path(name))
            error = imbalance(ranks, carried)
            dropped = carried.abs().max() / (carried + ranks[0].owed).abs().max()
            print(f"{count:5} {each:5} {error:13.1e} {dropped:20.2f}")
            yield f"conservation from 4 ranks to {count} nodes of {each}", error <= ROUNDING


PARTS = {"traffic": traffic, "spike": spike, "move": move}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--nodes", nargs="+", type=int, default=[2, 3], help="for traffic and spike")
    add("--values", type=int, default=4_000_000, help="in the gradient whose bytes are counted")
    # Each rank's pulses go by the clock. With a dozen ranks on few cores, steps take so long that
    # they show beside a small selection. This one is that of 20 million values at 1%.
    add("--density", type=float, default=0.05, help="at which the bytes are counted")
    add("--steps", type=int, default=400, help="of the run with a spike")
    add("--batch-size", type=int, default=8, help="for each rank in that run")
    args = parser.parse_args()
    if min(args.nodes) < 2:
        parser.error("--nodes must be 2 or more")

    text = nodes_rank.bible()
    with hosts(max(3, *args.nodes)) as made:
        claims = [claim for part in args.parts for claim in PARTS[part](made, text, args)]
    failed = [name for name, holds in claims if not holds]
    for name in failed:
        print(f"FAILED: {name}")
    print(f"{len(claims) - len(failed)} of {len(claims)} claims hold")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
