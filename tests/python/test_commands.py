"""thresher keygen, doctor and status."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thresher


def run(*arguments, status=0):
    command = [sys.executable, "-m", "thresher", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + (result.stderr if "--json" not in arguments else "")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    for name in ("shard", "team", "rival", "stranger"):
        run("keygen", directory / name)
    allowed = "".join((directory / f"{name}.pub").read_text() for name in ("team", "rival"))
    (directory / "allowed").write_text(allowed)
    return directory


@pytest.fixture
def shard(keys):
    secure = {"key": keys / "shard.key", "allowed_keys": keys / "allowed"}
    with thresher.Server(metrics_listen=None, **secure) as server:
        yield server


def access(keys, client="team", server="shard"):
    return ["--key", keys / f"{client}.key", "--server-keys", keys / f"{server}.pub"]


def test_keygen_keeps_the_secret_and_overwrites_nothing(tmp_path):
    output = run("keygen", tmp_path / "new")
    secret = (tmp_path / "new.key").read_text()
    assert (tmp_path / "new.key").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "new.pub").read_text() in output
    assert secret[-30:-1] not in output
    assert "File exists" in run("keygen", tmp_path / "new", status=1)
    assert (tmp_path / "new.key").read_text() == secret


def test_doctor_passes_a_healthy_shard(keys, shard):
    report = json.loads(run("doctor", "--servers", shard.address, *access(keys), "--json"))
    stages = ["name", "connection", "key", "version", "sum", "round trip", "bandwidth"]
    assert [(each["stage"], each["ok"]) for each in report["stages"]] == [(s, True) for s in stages]
    assert report["round_trip_ms"] > 0
    assert report["megabits_per_second"] > 0


def test_doctor_and_the_client_name_the_stage_that_fails(keys, shard):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        closed_at, mute_at = (f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, mute))
        for address, flags, stage, advice in (
            (closed_at, [], "connection", "start `thresher serve`"),
            (mute_at, [], "key", "not a thresher shard"),
            (shard.address, [], "key", "it needs key and server_keys"),
            (shard.address, access(keys, server="rival"), "key", "server_keys is not its key"),
            (shard.address, access(keys, client="stranger"), "key", "refuses this client's key"),
        ):
            output = run("doctor", "--servers", address, "--timeout", 1, *flags, "--json", status=1)
            last = json.loads(output)["stages"][-1]
            assert (last["stage"], last["ok"]) == (stage, False)
            assert advice in last["detail"]
        for address, cause in ((closed_at, "no connection"), (mute_at, "gives no handshake")):
            with (
                thresher.Client(servers=address, tensors={"v": 1}, timeout=1) as client,
                pytest.raises(thresher.Error, match=f"{address}.*{cause}"),
            ):
                client.all_reduce(np.ones(1, "f"))


def test_status_shows_a_key_its_own_jobs_and_whom_they_wait_for(keys, shard):
    def jobs(client):
        output = run("status", "--servers", shard.address, *access(keys, client), "--json")
        return {job["name"]: job for job in json.loads(output)["jobs"]}

    def connect(job, rank):
        secure = {"key": keys / "team.key", "server_keys": keys / "shard.pub", "timeout": 60}
        return thresher.Client(
            servers=shard.address, tensors={"v": 200}, job=job, rank=rank, world_size=2, **secure
        )

    def step(client):
        return client.all_reduce(np.ones(200, "f"))

    name = 'a "job" {%s}'
    with (
        connect(name, 0) as a,
        connect(name, 1) as b,
        connect("early", 1),
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(step, (a, b)))
        ahead = pool.submit(step, a)
        deadline = time.monotonic() + 60
        while (seen := jobs("team"))[name]["late"] != [1]:
            assert time.monotonic() < deadline
        assert (seen[name]["step"], seen[name]["density"]) == (1, 0.01)
        assert (seen["early"]["started"], seen["early"]["not_joined"]) == (False, [0])
        table = run("status", "--servers", shard.address, *access(keys))
        assert name in table
        assert "rank 1 (connected, nothing sent)" in table
        assert jobs("rival") == {}
        step(b)
        ahead.result()
