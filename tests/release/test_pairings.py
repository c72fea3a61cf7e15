"""Workers and shards of the release, with those of this tree."""

import contextlib
import http.client
import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest

from trees import TREES, finish, run, start

HERE = Path(__file__).parent
PAIRS = list(itertools.product(TREES, repeat=2))
RUNS = itertools.count()


@contextlib.contextmanager
def serving(tree, *flags):
    ports = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    with start(tree, "-m", "thresher", "serve", "--json", *ports, *flags) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.kill()


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Runs a program of rank.py, encrypted with the release's key files."""
    name = tmp_path_factory.mktemp("keys") / "key"
    run("old", "-m", "thresher", "keygen", name)
    secret, public = f"{name}.key", f"{name}.pub"
    with contextlib.ExitStack() as stack:
        shards = {
            (place, tree): stack.enter_context(
                serving(tree, "--key", secret, "--allowed-keys", public)
            )
            for place in range(2)
            for tree in TREES
        }

        def play(program, workers, servers):
            options = {"servers": [shards[each]["address"] for each in enumerate(servers)]}
            options |= {"world_size": 2, "run": str(next(RUNS)), "timeout": 120}
            options |= {"key": secret, "server_keys": public}
            ranks = [
                start(tree, HERE / "rank.py", program, json.dumps(options | {"rank": rank}))
                for rank, tree in enumerate(workers)
            ]
            with ranks[1]:
                return [json.loads(finish(each)) for each in ranks]

        yield play


@pytest.fixture(scope="module")
def released_checksums(play):
    checksums = play("every_method", ["old", "old"], ["old", "old"])[0]
    assert len(set(checksums.values())) > len(checksums) / 2
    return checksums


def test_each_tree_has_its_own_package():
    for tree, root in TREES.items():
        path = run(tree, "-c", "import thresher._core as core; print(core.__file__)")
        assert Path(path.strip()).is_relative_to(root / "build")


@pytest.mark.parametrize("servers", PAIRS, ids="-".join)
@pytest.mark.parametrize("workers", PAIRS, ids="-".join)
def test_every_pairing_gives_the_bits_of_the_release(play, released_checksums, workers, servers):
    assert play("every_method", workers, servers) == [released_checksums] * 2


@pytest.mark.parametrize("server", TREES)
@pytest.mark.parametrize("workers", PAIRS, ids="-".join)
def test_a_rank_that_ends_early_is_named(play, workers, server):
    error = play("early_end", workers, [server])[0]
    told = workers[1] == "new"
    assert ("rank 1 has failed (KeyError" if told else "rank 1 has closed") in error["message"]
    if workers[0] == "new":
        cause = "rank_failed" if told else "rank_closed"
        assert error["cause"] == (cause if server == "new" else "unknown")


def test_a_replica_refuses_the_old_shard_by_name():
    program = """
import sys, numpy, thresher
try:
    thresher.Replica(numpy.ones(100_000, "f"), servers=sys.argv[1])
except thresher.Error as error:
    print(error.cause, error)
"""
    with serving("old") as shard:
        assert "it is too old for replicas" in run("new", "-c", program, shard["address"])


@pytest.mark.parametrize("option", ["grain=4", "wire='int4'", "compression=150", "elastic=True"])
def test_a_job_that_needs_a_newer_shard_is_refused_by_name(option):
    program = f"""
import sys, numpy, thresher
try:
    with thresher.Client(servers=sys.argv[1], tensors={{"v": 100_000}}, {option}) as client:
        print(client.all_reduce(numpy.ones(100_000, "f")).step)
except thresher.Error as error:
    print(error.cause, error)
"""

    def outcome(tree):
        with serving(tree) as shard:
            return run("new", "-c", program, shard["address"])

    assert outcome("new") == "0\n"
    name = option.partition("=")[0]
    assert re.match(rf"protocol .*shard 0 .*: it is too old for {name}", outcome("old"))


@pytest.mark.parametrize(("client", "server"), [("old", "new"), ("new", "old")])
def test_doctor_and_status_work_across_releases(client, server):
    with serving(server) as shard:
        flags = ["--servers", shard["address"], "--json"]
        doctor = json.loads(run(client, "-m", "thresher", "doctor", *flags))
        assert doctor["stages"][-1]["stage"] == "bandwidth"
        assert json.loads(run(client, "-m", "thresher", "status", *flags))["jobs"] == []


def test_no_metric_is_gone():
    # The families of a job are shown while it runs.
    program = """
import sys, numpy, thresher
with thresher.Client(servers=sys.argv[1], tensors={"v": 100}) as client:
    client.all_reduce(numpy.ones(100, "f"))
    print(flush=True)
    sys.stdin.read()
"""

    def families(tree):
        with (
            serving(tree) as shard,
            start("old", "-c", program, shard["address"], stdin=subprocess.PIPE) as job,
            contextlib.closing(http.client.HTTPConnection(shard["metrics_address"])) as web,
        ):
            job.stdout.readline()
            web.request("GET", "/metrics")
            return set(re.findall(r"# TYPE (.*)", web.getresponse().read().decode()))

    old = families("old")
    assert "thresher_busy_seconds_total counter" in old
    assert old - families("new") == set()


@pytest.mark.parametrize("command", ["serve", "doctor", "status", "keygen", "bench", "plan"])
def test_no_flag_is_gone(command):
    usages = (run(tree, "-m", "thresher", command, "--help") for tree in TREES)
    old, new = (set(re.findall(r"--[a-z-]+|THRESHER_\w+", usage)) for usage in usages)
    assert "--json" in old
    assert old - new == set()


def test_no_python_name_or_default_is_gone():
    old, new = (set(run(tree, HERE / "surface.py").splitlines()) for tree in TREES)
    assert "thresher.Client.__init__ density KEYWORD_ONLY 0.01" in old
    # CHANGELOG.md has the steps for these two.
    changed = {"density 1 0.02": "density 1 None"}
    changed["adapt_optimizer KEYWORD_ONLY False"] = "adapt_optimizer KEYWORD_ONLY None"
    assert old - new == {f"thresher.torch.register {each}" for each in changed}
    assert new >= {f"thresher.torch.register {each}" for each in changed.values()}
