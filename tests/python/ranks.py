"""Runs a function in several real processes that share a process group."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Importing PyTorch takes seconds, so ranks are forked from a process that has done only that.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "thresher.torch", "pytest"])
TIMEOUT = 240


def run(function, world_size, *args, backend="gloo"):
    """Calls function(rank, *args) on each rank, and returns the results."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        processes = [
            CONTEXT.Process(
                target=_rank, args=(function, rank, world_size, args, backend, directory)
            )
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(TIMEOUT)
        finally:
            for process in processes:
                process.kill()
        failures = "".join(path.read_text() for path in sorted(directory.glob("failure*")))
        assert [process.exitcode for process in processes] == [0] * world_size, failures
        return [pickle.loads((directory / f"result{r}").read_bytes()) for r in range(world_size)]


def _rank(function, rank, world_size, args, backend, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.pop("THRESHER_SERVERS", None)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, f"file://{directory}/store", timedelta(seconds=120), world_size, rank
    )
    try:
        (directory / f"result{rank}").write_bytes(pickle.dumps(function(rank, *args)))
        dist.barrier()
    except BaseException:
        (directory / f"failure{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    dist.destroy_process_group()


def launch(*arguments):
    """Runs Python on loopback, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def torchrun(script, *arguments):
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    return launch("-m", "torch.distributed.run", *options, script, *arguments)
