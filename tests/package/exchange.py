"""Two ranks and a `thresher serve` process, from whichever thresher is installed."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import thresher

package = Path(thresher.__file__).parent
assert package.is_relative_to(sys.prefix)
assert all((package / name).exists() for name in ("py.typed", "_core.pyi", "torch/__init__.py"))


def step(address, rank):
    gradient = np.array([4, 1, 0, 1], np.float32) * (1 + 2 * rank)
    options = {"rank": rank, "world_size": 2, "density": 0.25, "timeout": 60}
    with thresher.Client(servers=[address], tensors={"w": 4}, **options) as client:
        client.all_reduce({"w": gradient})
    return gradient.tolist()


command = [Path(sys.prefix) / "bin" / "thresher", "serve", "--listen", "127.0.0.1:0", "--json"]
with subprocess.Popen(command, stdout=subprocess.PIPE) as shard, ThreadPoolExecutor(2) as pool:
    try:
        address = json.loads(shard.stdout.readline())["address"]
        assert list(pool.map(step, [address] * 2, range(2))) == [[8, 0, 0, 0]] * 2
    finally:
        shard.terminate()
assert shard.returncode == 0
print(f"exchanged; CUDA back end: {thresher.HAS_CUDA}")
