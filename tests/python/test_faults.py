"""Processes that are killed, frozen, cut off and started again."""

import collections
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ranks
import thresher
from testbed import processes
from testbed.hosts import hosts
from testbed.relay import relay

PATIENCE = 60
HEARTBEAT = 3
# Takes a step for each line of its input.
RANK = """
import json, sys, numpy, thresher
client = thresher.Client(tensors={"v": 1}, world_size=2, timeout=600, **json.loads(sys.argv[1]))
for line in sys.stdin:
    client.all_reduce(gradient := numpy.array([line], "f"))
    print(gradient[0], flush=True)
"""


@pytest.fixture
def namespaces():
    ranks.need_namespaces()


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def shard(cleanup):
    started = processes.Shard("127.0.0.2:0")
    cleanup.callback(started.kill)
    return started


def spawn(cleanup, command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    process = cleanup.enter_context(subprocess.Popen(command, **pipes, **options))
    cleanup.callback(process.kill)
    return process


class Pair:
    """Rank 0 in this process and rank 1 in another, after a first step."""

    def __init__(self, cleanup, servers, **own):
        options = {"servers": servers, "heartbeat_timeout": HEARTBEAT}
        self.other = spawn(cleanup, [sys.executable, "-c", RANK, json.dumps(options | {"rank": 1})])
        client = thresher.Client(tensors={"v": 1}, world_size=2, timeout=PATIENCE, **options, **own)
        self.client = cleanup.enter_context(client)
        self.step()

    def step(self, delay=0):
        print(3, file=self.other.stdin)
        time.sleep(delay)
        self.client.all_reduce(gradient := np.ones(1, "f"))
        assert gradient[0] == float(self.other.stdout.readline()) == 2


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_dead_rank_is_reported_long_before_the_deadline(cleanup, shard, fate):
    pair = Pair(cleanup, shard.address)
    pair.other.send_signal(fate)
    with pytest.raises(thresher.Error, match=r"step 1: .*rank 1 has given no sign of life"):
        pair.client.all_reduce(np.ones(1, "f"))


def test_slow_rank_is_not_declared_dead(cleanup, shard):
    Pair(cleanup, shard.address).step(delay=2 * HEARTBEAT)


def test_frozen_shard_costs_only_time(cleanup, shard):
    pair = Pair(cleanup, shard.address)
    shard.process.send_signal(signal.SIGSTOP)
    time.sleep(1.5 * HEARTBEAT)
    shard.process.send_signal(signal.SIGCONT)
    pair.step()


def test_silence_of_an_embedded_shard_is_the_death_of_its_rank(cleanup, shard):
    pair = Pair(cleanup, shard.address, server_ranks=[1])
    pair.step(delay=1)
    shard.kill()
    with pytest.raises(thresher.Error, match=r"rank 1, in which it runs, has given no sign"):
        pair.client.all_reduce(np.ones(1, "f"))


def test_job_follows_a_new_key_of_its_shard(cleanup, tmp_path):
    (old, old_secret), (new, new_secret), (team, key) = (thresher.generate_keys() for _ in range(3))
    shard = processes.Shard("127.0.0.2:0", ["--key", old_secret, "--allowed-keys", team])
    cleanup.callback(shard.kill)
    known = tmp_path / "shard.pub"
    known.write_text(old)
    options = {
        "key": key,
        "server_keys": known,
        "timeout": PATIENCE,
        "heartbeat_timeout": HEARTBEAT,
    }
    client = thresher.Client(servers=shard.address, tensors={"v": 2}, density=0.5, **options)
    cleanup.enter_context(client)

    def step():
        client.all_reduce(gradient := np.array([3, 2], "f"))
        return gradient.tolist()

    assert step() == [3, 0]
    known.write_text(new)
    assert step() == [0, 4]
    shard.kill()
    shard = processes.Shard(shard.address, ["--key", new_secret, "--allowed-keys", team])
    cleanup.callback(shard.kill)
    assert step() == [6, 0]
    client.close()


def test_health_fails_only_while_the_event_loop_is_stuck(cleanup, tmp_path):
    (_, key), (team, _) = (thresher.generate_keys() for _ in range(2))
    allowed, fifo = tmp_path / "allowed", tmp_path / "fifo"
    allowed.write_text(team)
    serve = [processes.BIN / "thresher", "serve", "--json", "--listen", "127.0.0.1:0"]
    serve += ["--metrics-listen", "127.0.0.1:0"]
    idle, stuck = (
        json.loads(spawn(cleanup, [*serve, *flags]).stdout.readline())["metrics_address"]
        for flags in ([], ["--key", key, "--allowed-keys", allowed])
    )

    def get(address, path="/healthz"):
        with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as link:
            link.request("GET", path)
            response = link.getresponse()
            return response.status, response.read().decode()

    def await_status(status):
        deadline = time.monotonic() + PATIENCE
        while get(stuck)[0] != status:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    assert get(stuck) == (200, "ok\n")
    os.mkfifo(fifo)  # The loop blocks when it opens this.
    os.link(fifo, tmp_path / "link")
    (tmp_path / "link").replace(allowed)
    await_status(503)
    assert "the event loop has been stuck" in get(stuck)[1]
    assert "thresher_jobs 0" in get(stuck, "/metrics")[1]
    for _ in range(20):  # Connections that say nothing, or nothing sensible, hold nobody up.
        link = cleanup.enter_context(socket.create_connection(idle.rsplit(":", 1)))
    link.sendall(b"\x16\x03\x01 no request\r\n\r\n")
    assert get(idle, "/healthz?verbose")[0] == 200
    assert get(idle, "/other")[0] == 404

    allowed.unlink()
    fifo.write_text(team)
    await_status(200)


@pytest.mark.parametrize("state", ["busy", "closing"])
def test_rank_that_has_its_result_helps_a_restarted_shard(cleanup, shard, state):
    losing = False

    def passes(data):
        """The first two connections are the slow rank's."""
        return not (losing and data.is_reply and data.client_port in proxy.client_ports[:2])

    proxy = cleanup.enter_context(relay(shard.address, passes))
    options = {"servers": proxy.address, "density": 1, "close_timeout": PATIENCE}
    slow = spawn(cleanup, [sys.executable, "-c", RANK, json.dumps(options | {"rank": 1})])
    while len(proxy.client_ports) < 2:
        assert slow.poll() is None
        time.sleep(0.01)
    fast = spawn(cleanup, [sys.executable, "-c", RANK, json.dumps(options)])
    for losing in (False, True):
        print(1, file=fast.stdin)
        print(3, file=slow.stdin)
        assert fast.stdout.readline() == "2.0\n"
        assert losing or slow.stdout.readline() == "2.0\n"
    if state == "closing":
        fast.stdin.close()
    shard.kill()
    time.sleep(1)
    shard.start()
    assert slow.stdout.readline() == "2.0\n"
    assert state == "busy" or fast.wait(PATIENCE) == 0


def test_training_through_shard_kills_gives_the_same_weights():
    assert "12 kills" in ranks.launch("-m", "bench.faults.kills", "--kills", 12)


MOVE = """
import signal, subprocess, sys, numpy, thresher
from testbed import processes
hosts, switch = sys.argv[1:]
open(switch, "w").write("hosts: files\\n")
for source, target in ((hosts, "/etc/hosts"), (switch, "/etc/nsswitch.conf")):
    subprocess.run(["mount", "--bind", source, target], check=True)
subprocess.run("ip link set lo up".split(), check=True)
client = thresher.Client(servers="Shard.test:7470", tensors={"v": 1}, heartbeat_timeout=3)
shards = []
try:
    for address in ("127.0.0.2", "127.0.0.3"):
        shards.append(processes.Shard(address + ":7470"))
        open(hosts, "w").write(address + " shard.test\\n")
        print(client.all_reduce(numpy.ones(1, "f")).step)
        shards[-1].process.send_signal(signal.SIGSTOP)  # As if its host had vanished.
finally:
    for shard in shards:
        shard.kill()
"""


@pytest.mark.usefixtures("namespaces")
def test_name_that_is_unknown_at_first_and_then_moves(tmp_path):
    (tmp_path / "hosts").touch()
    files = [tmp_path / "hosts", tmp_path / "nsswitch"]
    path = f"{os.environ.get('PYTHONPATH', '')}:{Path(processes.__file__).parents[1]}"
    output = subprocess.check_output(
        ["unshare", "--net", "--mount", sys.executable, "-c", MOVE, *files],
        env=os.environ | {"PYTHONPATH": path},
        text=True,
    )
    assert output == "0\n1\n"


TRAIN = """
import http.client, os, pathlib, signal, sys, torch, thresher.torch
torch.distributed.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
rank, directory, dies = torch.distributed.get_rank(), sys.argv[1], sys.argv[2] == "dies"
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(30, 30))
hook = thresher.torch.register(model, 0.05)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
path, first = f"{directory}/{rank}.pt", 0
if os.path.exists(path):
    weights, state = torch.load(path)
    model.load_state_dict(weights)
    hook.load_state_dict(state)
    first = state["step"]
for step in range(first, 10):
    if dies and (rank, first, step) == (1, 0, 7):
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    torch.manual_seed(100 * rank + step)
    model(torch.randn(4, 30)).square().mean().backward()
    optimizer.step()
    if (rank, step) == (0, first + 1) and "METRICS" in os.environ:
        (link := http.client.HTTPConnection(os.environ["METRICS"])).request("GET", "/metrics")
        pathlib.Path(directory, f"{sys.argv[2]}{first}").write_bytes(link.getresponse().read())
    if dies and step == 4:
        torch.save((model.state_dict(), hook.state_dict()), path)
if rank == 0:
    total = model.module.weight.double().sum().item()
    print(first, hook.server and hook.server.address, total.hex())
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_torchrun_restarts_a_job_under_its_name(cleanup, tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(TRAIN)
    shard = cleanup.enter_context(thresher.Server())
    monkeypatch.setenv("THRESHER_SERVERS", shard.address)
    monkeypatch.setenv("METRICS", shard.metrics_address)
    # In the store that torchrun keeps across restarts, Gloo finds the addresses of the dead ranks.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    unbroken = ranks.torchrun(script, tmp_path, "lives").split()
    restarted = ranks.torchrun("--max-restarts", 1, script, tmp_path, "dies").split()
    assert (unbroken[0], restarted[0]) == ("0", "5")
    assert restarted[2] == unbroken[2]
    # The shard's metrics, as each run saw them.
    lives, before, after = (
        set(re.findall(r'job_name="([^"]*)"', (tmp_path / name).read_text()))
        for name in ("lives0", "dies0", "dies5")
    )
    assert len(before) == len(lives) == 1
    assert after == before != lives


@pytest.mark.usefixtures("namespaces")
def test_embedded_shards_on_two_hosts_let_nobody_else_in(cleanup, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAIN + "sys.stdout.flush(); sys.stdin.read()")
    machines = cleanup.enter_context(hosts(2))
    shared = {"MASTER_ADDR": machines[0].address, "MASTER_PORT": "29500"}
    nodes = [
        spawn(
            cleanup,
            [*host.prefix, sys.executable, script, tmp_path, "lives"],
            env=os.environ | shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "eth0"},
        )
        for rank, host in enumerate(machines)
    ]
    address = nodes[0].stdout.readline().split()[1]
    assert address.startswith(machines[0].address)
    outsider = [*machines[1].prefix, processes.BIN / "thresher", "status", "--servers", address]
    assert "it needs key" in subprocess.run(outsider, capture_output=True, text=True).stdout
    for node in nodes:
        node.stdin.close()
    assert [node.wait(PATIENCE) for node in nodes] == [0, 0]


def test_a_worker_dials_again_if_only_its_heartbeats_get_through(shard):
    carried, dropped = collections.Counter(), set()

    def passes(data):
        carried[data.client_port] += data.size
        return data.client_port not in dropped

    with relay(shard.address, passes) as nat:
        options = {"density": 1, "heartbeat_timeout": 3, "timeout": 15}
        with thresher.Client(servers=nat.address, tensors={"v": 10**5}, **options) as client:
            client.all_reduce(np.ones(10**5, np.float32))
            dropped.add(carried.most_common(1)[0][0])
            gradient = np.full(10**5, 2, np.float32)
            client.all_reduce(gradient)
        assert (gradient == 2).all()
        assert len(nat.client_ports) == 3
