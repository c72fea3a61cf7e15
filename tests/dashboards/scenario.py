"""One training run among other jobs, on real shards that Prometheus scrapes."""

import contextlib
import threading
import time
from collections import namedtuple
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import boards
import ranks
import servers
import thresher
import training
from testbed.relay import relay

JOB = "classifier"
SHARDS = ("thresher-0", "thresher-1")
EMBEDDED = "trainer-0"
NEIGHBOUR_DENSITY = 0.2
LOGGED = {"loss": 0.5, "eval_loss": 0.75, "accuracy": 0.25}
FINAL_STEP = 6
Keys = namedtuple("Keys", "public secret")


@dataclass
class Run:
    prometheus: servers.Prometheus
    client: str
    ranks: Sequence[dict[str, training.Stage]]
    idle: float

    @property
    def stages(self):
        return self.ranks[0]

    @property
    def start(self):
        return min(stage.start for stage in self.stages.values())

    @property
    def end(self):
        return max(stage.end for stage in self.stages.values())

    def series(self, board, target, start=None, end=None, window=2, **chosen):
        """What a panel's query gives. The job's board starts at the watched job."""
        watched = {"job": JOB, "client": self.client} if board == "job" else {}
        query = boards.fill(board, target["expr"], window, **watched | chosen)
        return self.prometheus.range(query, start or self.start, end or self.end)

    def read(self, board, title, start, end, **chosen):
        """What a panel shows at `end`, by legend, if its rates look back to `start`."""
        shown = {}
        for target in boards.PANELS[board, title]["targets"]:
            # A scrape that times out leaves a hole in the gauges, so this takes the newest point.
            series = self.series(board, target, end - 1, end, end - start, **chosen)
            newest = max((max(points) for _, points in series), default=None)
            for labels, points in series:
                if newest in points:
                    shown[boards.legend(target, labels)] = points[newest]
        return shown


@contextlib.contextmanager
def neighbours(*jobs):
    """Keeps jobs of one worker stepping, each with those options. The first is elastic."""
    stop = threading.Event()

    def step(options):
        random = np.random.default_rng(0)
        weights, given = np.ones(20_000, np.float32), options | {"density": NEIGHBOUR_DENSITY}
        if options is jobs[0]:
            with thresher.Replica(weights, every=1, pace="own", elastic=True, **given) as replica:
                while not stop.wait(0.1):
                    weights += 0.01 * random.standard_normal(len(weights), np.float32)
                    replica.after_step()
                    replica.log(**LOGGED)
            return
        with thresher.Client(tensors={"w": len(weights)}, **given) as client:
            while not stop.wait(0.1):
                client.all_reduce({"w": random.standard_normal(len(weights), np.float32)})

    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(step, options) for options in jobs]
        try:
            yield
        finally:
            stop.set()
    for future in futures:
        future.result()


def break_a_replica(address, prometheus, num_targets):
    """A short job whose rank 1 has a flipped bit. It lasts until that has been scraped."""

    def work(rank):
        random, weights = np.random.default_rng(rank), np.ones(2000, np.float32)
        place = {"servers": [address], "job": "flipped", "rank": rank, "world_size": 2}
        with thresher.Replica(weights, every=1, **place) as replica:
            for step in range(20):
                weights += 0.01 * random.standard_normal(len(weights), np.float32)
                if (rank, step) == (1, 10):
                    weights[0] = 1e30
                replica.after_step()
            now = time.time()
            servers.wait_for("a scrape", lambda: prometheus.scraped_since(now) == num_targets)
            replica.finish()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


def finish_a_job(options, prometheus, num_targets):
    """A short elastic job, of which only the keeper knows afterwards."""
    weights = np.ones(2000, np.float32)
    with thresher.Replica(weights, job="finished", elastic=True, **options) as replica:
        while replica.step < FINAL_STEP:
            weights += 0.01
            replica.after_step()
        now = time.time()
        servers.wait_for("a scrape", lambda: prometheus.scraped_since(now) == num_targets)
        replica.finish()


@contextlib.contextmanager
def play(directory):
    """Yields once training is over, with Prometheus and the shards still running."""
    shard_keys, ours, theirs = (Keys(*thresher.generate_keys()) for _ in range(3))
    flags = ["--key", shard_keys.secret, "--allowed-keys", f"{ours.public},{theirs.public}"]
    slow_ports = ranks.CONTEXT.Array("i", 64, lock=False)

    def narrow(data):
        if data.client_port in slow_ports[:]:
            time.sleep(data.size / 160_000)  # Adds about 200 ms to a step.
        return True

    with contextlib.ExitStack() as stack:
        keepers = [["--keep", directory / "kept"], []]
        shards = [stack.enter_context(servers.shard(*flags, *each)) for each in keepers]
        embedded = stack.enter_context(thresher.Server(metrics_listen="127.0.0.1:0"))
        targets = {
            shard["metrics_address"]: {"service": "thresher", "shard": name}
            for shard, name in zip(shards, SHARDS, strict=True)
        } | {embedded.metrics_address: {"service": "thresher-embedded", "shard": EMBEDDED}}
        targets = {address: labels | {"namespace": "ml"} for address, labels in targets.items()}
        prometheus = stack.enter_context(servers.prometheus(directory, targets))
        break_a_replica(embedded.address, prometheus, len(targets))

        addresses = [shard["address"] for shard in shards]
        direct = {"servers": addresses, "server_keys": shard_keys.public}
        finish_a_job(direct | {"key": ours.secret}, prometheus, len(targets))
        # A job's ranks must all name the same addresses, so all of them come this way.
        relayed = [stack.enter_context(relay(each, narrow)).address for each in addresses]
        # The first two differ from the watched job in one label each.
        with neighbours(
            direct | {"job": "neighbour", "key": ours.secret},
            direct | {"job": JOB, "key": theirs.secret},
            {"job": "embedded", "servers": [embedded.address]},
        ):
            options = direct | {"servers": relayed, "job": JOB, "key": ours.secret}
            arguments = (options, slow_ports, prometheus, len(targets))
            results = ranks.run(training.train, training.WORKERS, *arguments)
        stages, idle = zip(*results, strict=True)
        yield Run(prometheus, ours.public.split(":")[1][:12], stages, min(idle))
