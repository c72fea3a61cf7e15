"""What the examples share: starting a rank, finding text, and showing progress."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import thresher.torch


def start_rank() -> torch.device:
    """Joins the process group that torchrun has set up, and returns this rank's device."""
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"start this with: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())  # DDP gives every rank the weights of rank 0.
    return device


def read_text(path: Path | None) -> bytes:
    """The file, or else the King James Bible."""
    if path is not None:
        return path.read_bytes()
    if shutil.which("bible") is None:
        sys.exit("pass --text FILE, or install Debian's bible-kjv")
    return subprocess.run(
        ["bible", "-l0", "gen1:1-rev22:21"], capture_output=True, check=True
    ).stdout


def split(tokens: torch.Tensor, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of `context` + 1 tokens, for training and for validation."""
    if len(tokens) < 20 * (context + 1):
        sys.exit(f"the text has {len(tokens)} tokens; at least {20 * (context + 1)} are needed")
    rows = tokens.unfold(0, context + 1, context + 1)
    held_out = torch.arange(len(rows)) % 20 == 0
    return rows[~held_out], rows[held_out]


def report(step: int, loss: torch.Tensor, hook: thresher.torch.Hook, every: int = 100) -> None:
    if (step + 1) % every == 0 and dist.get_rank() == 0 and (stats := hook.stats):
        print(
            f"step {step + 1}  loss {loss.item():.3f}  density {stats.density:.2%}  "
            f"{stats.sent_bytes + stats.received_bytes} bytes",
            flush=True,
        )
