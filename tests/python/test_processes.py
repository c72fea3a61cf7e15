"""Whole programs: how they start, fork and end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ranks
import thresher
from models import Net, batch, hooked

pytestmark = pytest.mark.slow
PATIENCE = 60


@pytest.fixture
def silent_address():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unheard.getsockname()[1]}"


def python(code, *args):
    return subprocess.run(
        [sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=PATIENCE
    )


def test_import_is_light():
    result = python("import sys, thresher; print({'torch', 'numpy'} & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr


def test_extension_exports_one_symbol_and_links_no_torch():
    def output(*command):
        return subprocess.check_output([*command, thresher._core.__file__], text=True)

    assert output("nm", "-D", "--defined-only", "--just-symbols").split() == ["PyInit__core"]
    libraries = output("ldd")
    assert "libzmq" in libraries
    assert not [name for name in ("libtorch", "libc10", "libcuda") if name in libraries]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_command_serves_until_it_is_stopped(stop):
    command = [sys.executable, "-m", "thresher", "serve", "--listen", "127.0.0.1:0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as shard:
        try:
            address = json.loads(shard.stdout.readline())["address"]
            client = thresher.Client(servers=address, tensors={"v": 1}, timeout=PATIENCE)
            assert client.all_reduce(torch.ones(1)).selected == 1
            shard.send_signal(stop)
            assert shard.wait(PATIENCE) == 0
        finally:
            shard.kill()


def test_script_ends_cleanly_without_close_while_the_shard_is_down(silent_address):
    code = """
import sys, threading, time, numpy, torch, thresher
server = thresher.Server(metrics_listen=None)
idle, blocked = (thresher.Client(servers=sys.argv[1], tensors={"v": 1}) for _ in range(2))
idle.push("v", numpy.ones(1, "f"))
def wait():
    try:
        blocked.all_reduce(numpy.ones(1, "f"))
    except thresher.Error:
        pass
threading.Thread(target=wait, daemon=True).start()
time.sleep(0.3)
sys.exit(7)
"""
    result = python(code, silent_address)
    assert (result.returncode, result.stderr) == (7, "")


def relay(source, sink, pause):
    with contextlib.suppress(OSError):
        while data := source.recv(16384):
            sink.sendall(data)
            time.sleep(pause)
    source.close()
    sink.close()


def test_closing_shard_waits_for_a_rank_behind_a_slow_link():
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor(10) as pool:
        shard = thresher.Server(metrics_listen=None)
        host, port = shard.address.split(":")
        options = {"tensors": {"v": 3 * 10**6}, "world_size": 2, "density": 1, "wire": "fp32"}
        options["heartbeat_timeout"] = 4  # A long message must not pass for a death.
        clients = []
        for rank, pause in enumerate([0, 0.008]):  # Rank 1 takes 6 s to download its result.
            address = f"127.0.0.1:{proxy.getsockname()[1]}"
            clients.append(thresher.Client(servers=address, rank=rank, timeout=PATIENCE, **options))
            for _ in ("messages", "pulses"):
                near, far = proxy.accept()[0], socket.create_connection((host, port))
                pool.submit(relay, near, far, 0)
                pool.submit(relay, far, near, pause)
        with clients[1]:
            slow = pool.submit(clients[1].all_reduce, result := torch.ones(3 * 10**6))
            with shard, clients[0]:
                clients[0].all_reduce(torch.zeros(3 * 10**6))
            slow.result()
    assert (result == 0.5).all()


def interrupted(rank, address, on_main_thread):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, hook = hooked(Net(), servers=address, timeout=10 * ranks.TIMEOUT)
    loss = model(batch(rank, 0))
    errors = []
    done = threading.Event()

    def backward():
        try:
            loss.backward()
        except thresher.Error as error:
            errors.append(str(error))
        done.set()

    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    if on_main_thread:
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
    else:  # As with CUDA, where autograd has threads of its own.
        threading.Thread(target=backward).start()
        with pytest.raises(KeyboardInterrupt):
            time.sleep(PATIENCE)
        assert done.wait(PATIENCE)
        [error] = errors
        assert error.endswith("interrupted")
    # The signal has reached the blocked exchange, and not only Python.
    with pytest.raises(thresher.Error, match="interrupted"):
        hook._client.wait()


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_ctrl_c_ends_a_blocked_backward(silent_address, on_main_thread):
    ranks.run(interrupted, 1, silent_address, on_main_thread)


def rank_stops_early(rank):
    model, hook = hooked(Net(), job="short")
    for step in range(2):  # Until the buckets are rebuilt, DDP's forward talks to the other ranks.
        model(batch(rank, step)).backward()
    loss = model(batch(rank, 2))
    if rank == 1:
        hook.close()
        return
    with pytest.raises(thresher.Error, match=r"job 'short', step 2: .*rank 1 has closed"):
        loss.backward()


def test_error_in_the_exchange_surfaces_in_backward():
    ranks.run(rank_stops_early, 2)


class Meddler(torch.utils.data.Dataset):
    """Calls the hook from a DataLoader's worker."""

    def __init__(self, hook):
        self.hook = hook

    def __len__(self):
        return 2

    def __getitem__(self, index):
        with pytest.raises(thresher.Error) as error:
            self.hook.state_dict()
        self.hook.close()
        return str(error.value)


def forking_loader(rank):
    model, hook = hooked(Net())
    loader = DataLoader(Meddler(hook), None, num_workers=2, multiprocessing_context="fork")
    for epoch in range(3):
        for message in loader:
            assert "forked child" in message
            model(batch(rank, epoch)).backward()
    dist.barrier()
    return hook.stats.step


def test_forked_loader_workers_get_an_error_and_harm_nothing():
    assert ranks.run(forking_loader, 2) == [5, 5]


def test_torchrun_needs_no_setup_and_a_bad_variable_is_named(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import torch, thresher.torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
thresher.torch.register(model, density=0.5)
model(torch.tensor([4.0 + 2 * torch.distributed.get_rank(), 1.0])).backward()
print(f"mean {model.module.weight.grad.tolist()}")
torch.distributed.destroy_process_group()
""")
    assert ranks.torchrun(script).count("mean [[5.0, 0.0]]") == 2  # Dense, it would end in 1.0.
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "THRESHER_METRICS_PORT": "http"}
    result = subprocess.run(
        [sys.executable, script], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "THRESHER_METRICS_PORT is 'http'; expected a port number" in result.stderr
