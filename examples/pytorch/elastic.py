"""A small CNN on Fashion-MNIST, trained by workers that come and go.

Start a hub with `thresher up --dir hub`, and run the line that it prints. Then start this on any
machines, kill it and start it again, as often as you like:

    THRESHER_JOB=first python examples/pytorch/elastic.py
"""

import argparse
import itertools
import os
import signal
import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import cnn
import thresher.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=cnn.DATA)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()
    # Leaving the `with` below tells the shards, so that the others need not wait for a verdict.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

    images, labels = cnn.load(args.data, "train")
    model = cnn.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)

    state = {"scheduler": scheduler}
    with thresher.torch.attach(model, optimizer, elastic=True, state=state) as replica:
        print(f"member {replica.member} begins at step {replica.step}", flush=True)
        if ready_file := os.environ.get("READY_FILE"):
            Path(ready_file).touch()
        sampler = thresher.torch.BatchSampler(replica, len(labels), args.batch_size)
        batches = (rows for _epoch in itertools.count() for rows in sampler)
        shown = 0
        # Not a range: on a slower worker, the step jumps to keep up with the fastest.
        while replica.step < args.steps:
            rows = next(batches)
            loss = cross_entropy(model(images[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            replica.log(loss=loss)
            if replica.step // 50 > shown:
                shown = replica.step // 50
                line = f"step {replica.step}  loss {loss.item():.3f}  workers {replica.workers}"
                print(line, flush=True)
        replica.finish()

    images, labels = cnn.load(args.data, "t10k")
    with torch.no_grad():
        guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(500)])
    print(f"accuracy {(guesses == labels).float().mean():.4f}", flush=True)


if __name__ == "__main__":
    main()
