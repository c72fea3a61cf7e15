"""The small transformer, with each process a replica. It needs no server.

torchrun --standalone --nproc-per-node 2 examples/pytorch/replicas.py [--text FILE]
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import thresher.torch
from common import read_text, split, start_rank
from transformer import CONTEXT, Transformer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the King James Bible")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
    args = parser.parse_args()

    device = start_rank()
    training, validation = split(torch.tensor(list(read_text(args.text))), CONTEXT)
    model = Transformer().to(device)  # No DDP around it: that would make all ranks one worker.
    optimizer = torch.optim.AdamW(model.parameters(), 0.005, (0.6, 0.99))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)

    replica = thresher.torch.attach(model, optimizer)

    for step in range(1, args.steps + 1):
        loss = model(training[torch.randint(len(training), (args.batch_size,))].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 100 == 0 and replica.member == 0:
            print(f"step {step}  loss {loss.item():.3f}  workers {replica.workers}", flush=True)
    replica.finish()

    if dist.get_rank() == 0:
        with torch.no_grad():
            loss = model(validation[:: max(1, len(validation) // 256)].to(device))
        print(f"validation loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
