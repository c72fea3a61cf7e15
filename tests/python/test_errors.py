"""thresher.Error as data, and what a rank's own failure tells the others."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import thresher

ROOT = Path(__file__).parents[2]
# Takes one step as rank 1, and then does as it is told.
RANK = """
import sys, numpy, thresher
client = thresher.Client(servers=sys.argv[1], tensors={"v": 1}, world_size=2, rank=1)
client.all_reduce(numpy.ones(1, "f"))
"""


@pytest.fixture
def shard():
    with thresher.Server(metrics_listen=None) as server:
        yield server


def failure(client):
    with pytest.raises(thresher.Error) as raised:
        client.all_reduce(np.ones(1, "f"))
    return raised.value


def fault(error):
    return error.cause, error.rank, error.shard


def test_an_error_has_its_cause_rank_and_shard(shard):
    options = {"servers": shard.address, "tensors": {"v": 1}, "timeout": 2}
    with thresher.Client(world_size=2, **options) as client:
        assert fault(failure(client)) == ("rank_absent", 1, None)
    assert fault(failure(client)) == ("misuse", None, None)
    shard.close()
    with thresher.Client(**options | {"timeout": 0.2}) as client:
        assert fault(failure(client)) == ("shard_unreachable", None, 0)


def test_an_error_can_be_made_and_sent_to_another_process():
    assert fault(thresher.Error("why")) == ("unknown", None, None)
    copy = pickle.loads(pickle.dumps(thresher.Error("why", cause="rank_lost", rank=0)))
    assert isinstance(copy, RuntimeError)
    assert (str(copy), fault(copy)) == ("why", ("rank_lost", 0, None))


def test_the_docs_list_every_cause():
    names = re.findall(r'case Cause::\w+: return "(\w+)"', (ROOT / "common/faults.cc").read_text())
    page = (ROOT / "docs/reference/client.md").read_text()
    assert "rank_lost" in names
    assert [name for name in names if f"\n| `{name}` |" not in page] == []


@pytest.mark.parametrize(
    ("ending", "cause", "words"),
    [
        ("raise KeyError('größe')", "rank_failed", "rank 1 has failed (KeyError: 'größe')"),
        ("with client: 1 / 0", "rank_failed", "ZeroDivisionError"),
        ("try: 1 / 0\nfinally: client.close()", "rank_failed", "ZeroDivisionError"),
        ("with client: sys.exit(3)", "rank_failed", "SystemExit: 3"),
        ("with client: sys.exit(0)", "rank_closed", "takes fewer steps"),
        ("try: 1 / 0\nexcept ZeroDivisionError: pass", "rank_closed", "takes fewer steps"),
    ],
)
def test_the_others_are_told_how_a_rank_ended(shard, ending, cause, words):
    with (
        subprocess.Popen([sys.executable, "-c", RANK + ending, shard.address]),
        thresher.Client(servers=shard.address, tensors={"v": 1}, world_size=2, timeout=60) as own,
    ):
        own.all_reduce(np.ones(1, "f"))
        error = failure(own)
    assert fault(error) == (cause, 1, None)
    assert words in str(error)
