"""Jobs come and go on encrypted shards, through partitions and kills.

See docs/internals/testing.md.
"""

import argparse
import collections
import contextlib
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from testbed.hosts import Host, hosts
from testbed.processes import BIN, Shard

RANK = Path(__file__).with_name("soak_rank.py")
WORKERS = 3
KINDS = (
    ("trim", "servers"),
    ("deft", "servers"),
    ("importance", "mesh"),
    ("spardl", "mesh"),
    ("dense", "servers"),
)
# Outages add up to well under the heartbeat timeout, so none may end a job.
LONGEST_OUTAGE = 6
CALM = 12

Kind = tuple[str, str]


class Jobs:
    def __init__(self, worker_hosts: list[Host], access: dict[str, Any]) -> None:
        self._hosts = worker_hosts
        self._access = access
        self._numbers = itertools.count()

    def run(self, kind: Kind, doom: tuple[signal.Signals, int] | None = None) -> list[str]:
        """What each rank printed. `doom` is a signal, and how many of the last ranks get it."""
        options = self._access | {"method": kind[0], "topology": kind[1], "world_size": WORKERS}
        options |= {"job": f"soak-{next(self._numbers)}", "timeout": 90}
        with contextlib.ExitStack() as cleanup:
            ranks = []
            for rank in range(WORKERS):
                command = [sys.executable, str(RANK), json.dumps(options | {"rank": rank})]
                prefix = self._hosts[rank % len(self._hosts)].prefix
                process = subprocess.Popen(
                    [*prefix, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
                )
                ranks.append(cleanup.enter_context(process))
                cleanup.callback(process.kill)
            if doom is not None:
                time.sleep(4)
                for _ in range(doom[1]):
                    ranks.pop().send_signal(doom[0])
            return [rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks]


def keep_running(jobs: Jobs, expected: dict[Kind, list[str]], end: float, seed: int) -> list[str]:
    draw = random.Random(seed)
    outcomes = []
    while time.monotonic() < end:
        kind = draw.choice(KINDS)
        if draw.random() < 0.85:
            output = jobs.run(kind)
            outcomes.append("same bits" if output == expected[kind] else f"WRONG: {output}")
            continue
        output = jobs.run(
            kind, (draw.choice([signal.SIGKILL, signal.SIGSTOP]), draw.choice([1, 3]))
        )
        named = all(
            f"rank {WORKERS - 1} " in line or f", {WORKERS - 1} (" in line for line in output
        )
        outcomes.append(
            ("death reported" if named else f"WRONG: {output}") if output else "abandoned"
        )
    return outcomes


def disturb(shards: list[Shard], machines: list[Host], end: float) -> tuple[int, list[float]]:
    """Returns the number of faults, and samples of the memory of shard 0, which is never killed."""
    draw = random.Random(0)
    samples = []
    faults = 0
    while time.monotonic() < end:
        outage = draw.uniform(0, LONGEST_OUTAGE)
        if draw.random() < 0.3:
            shards[1].kill()
            time.sleep(outage)
            shards[1].start()
        else:
            with draw.choice(machines[:2]).cut_off_from(draw.choice(machines[2:])):
                time.sleep(outage)
        faults += 1
        for _ in range(CALM):
            time.sleep(1)
            samples.append(shards[0].resident_megabytes())
    return faults, samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float, nargs="?", default=20)
    minutes = parser.parse_args().minutes
    with contextlib.ExitStack() as cleanup:
        keys = cleanup.enter_context(tempfile.TemporaryDirectory())
        for name in ("shard", "client"):
            subprocess.check_output([BIN / "thresher", "keygen", f"{keys}/{name}"])
        machines = cleanup.enter_context(hosts(4))
        flags = ["--key", f"{keys}/shard.key", "--allowed-keys", f"{keys}/client.pub"]
        shards = []
        for host in machines[:2]:
            shards.append(Shard(f"{host.address}:7470", flags, host.prefix))
            cleanup.callback(shards[-1].kill)
        access = {"key": f"{keys}/client.key", "server_keys": f"{keys}/shard.pub"}
        jobs = Jobs(machines[2:], access | {"servers": [shard.address for shard in shards]})
        with ThreadPoolExecutor(3) as pool:
            expected = dict(zip(KINDS, pool.map(jobs.run, KINDS), strict=True))
            if not all(line.isdigit() for output in expected.values() for line in output):
                raise RuntimeError(f"a job failed with nothing disturbing it: {expected}")
            end = time.monotonic() + 60 * minutes
            lanes = [pool.submit(keep_running, jobs, expected, end, seed) for seed in range(3)]
            faults, memory = disturb(shards, machines, end)
            outcomes = collections.Counter(each for lane in lanes for each in lane.result())
    quarter = len(memory) // 4
    medians = [statistics.median(memory[i * quarter :][:quarter]) for i in range(4)]
    print(f"{minutes:g} minutes, {faults} partitions and shard kills; jobs: {dict(outcomes)}")
    print("shard 0's resident MB, by quarter:", ", ".join(f"{median:.1f}" for median in medians))
    flat = medians[3] <= 1.1 * medians[1]
    return 0 if flat and not any(outcome.startswith("WRONG") for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
