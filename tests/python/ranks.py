"""Starts ranks on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from testbed import launch as launcher

CONTEXT = launcher.CONTEXT
CONTEXT.set_forkserver_preload([*launcher.PRELOAD, "pytest"])
TIMEOUT = 240


def run(function, world_size, *args, backend="gloo"):
    """Calls function(rank, *args) on each rank, and returns the results."""
    return launcher.run(function, [None] * world_size, *args, backend=backend, timeout=TIMEOUT)


def need_namespaces():
    """Skips the test where they cannot be made. In CI, fails it."""
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("cannot make namespaces, which needs root")


def launch(*arguments, variables=None):
    """Runs Python on loopback, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    environment = (
        os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (variables or {})
    )
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, (
        f"{' '.join(command)} ended with {result.returncode}\n{result.stdout}\n{result.stderr}"
    )
    return result.stdout


def fetch(url, **headers):
    """From loopback, whatever proxy the environment names."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as answer:
        return answer.read().decode()


def torchrun(script, *arguments, world_size=2, variables=None):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", world_size]
    return launch("-m", "torch.distributed.run", *options, script, *arguments, variables=variables)


@contextlib.contextmanager
def running_ranks(script, *arguments, world_size=2):
    """The processes that torchrun would start. They end by SIGKILL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "OMP_NUM_THREADS": 1}
    with contextlib.ExitStack() as cleanup:
        processes = []
        for rank in range(world_size):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            environment = os.environ | {name: str(value) for name, value in own.items()}
            command = [sys.executable, script, *map(str, arguments)]
            processes.append(cleanup.enter_context(subprocess.Popen(command, env=environment)))
            cleanup.callback(processes[-1].kill)
        yield processes


def with_commands(directory):
    """An environment in which a shell finds the commands of an installed thresher and PyTorch."""
    (programs := directory / "bin").mkdir()
    modules = {"python": "", "thresher": "-m thresher", "torchrun": "-m torch.distributed.run"}
    for name, module in modules.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {sys.executable} {module} "$@"\n')
        (programs / name).chmod(0o755)
    return os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
