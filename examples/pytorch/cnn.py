"""A small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

torchrun --standalone --nproc-per-node 2 examples/pytorch/cnn.py
"""

import argparse
import gzip
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from common import report, start_rank

DATA = Path(os.environ.get("FASHION_MNIST") or "/usr/share/datasets/fashion-mnist")


def load(directory: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header_bytes: int) -> torch.Tensor:
        data = bytearray(gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return (images.float() - 73) / 90, read("labels-idx1", 8).long()


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--density", type=float, default=0.01)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=0.025, help="as for dense")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"there is no {args.data}; Debian has the data in dataset-fashion-mnist")

    device = start_rank()
    images, labels = load(args.data, "train")
    model = DistributedDataParallel(make_model().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.learning_rate, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    hook = thresher.torch.register(model, args.density)

    for step in range(args.steps):
        batch = torch.randint(len(labels), (args.batch_size,))
        loss = cross_entropy(model(images[batch].to(device)), labels[batch].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        report(step, loss, hook)

    if dist.get_rank() == 0:
        images, labels = load(args.data, "t10k")
        with torch.no_grad():
            logits = torch.cat([model.module(part.to(device)) for part in images.split(500)])
        print(f"accuracy {(logits.argmax(1).cpu() == labels).float().mean():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
