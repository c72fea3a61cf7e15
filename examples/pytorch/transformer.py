"""A small byte-level transformer on any text file, with checkpoints.

torchrun --standalone --nproc-per-node 2 examples/pytorch/transformer.py [--text FILE]
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import thresher.torch
from common import read_text, report, split, start_rank

CONTEXT = 64


class Transformer(nn.Module):
    def __init__(self, width: int = 96, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, rows.device)
        hidden = self.tokens(rows[:, :-1]) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the King James Bible")
    parser.add_argument("--density", type=float, default=0.03)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="as for dense")
    parser.add_argument("--max-grad-norm", type=float, default=1.0)
    parser.add_argument("--checkpoint", type=Path, help="a directory to resume from and save to")
    args = parser.parse_args()

    device = start_rank()
    text = torch.tensor(list(read_text(args.text)))
    training, validation = split(text, CONTEXT)
    model = DistributedDataParallel(Transformer().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, betas=(0.9, 0.99))
    hook = thresher.torch.register(
        model,
        density=args.density,
        optimizer=optimizer,
        adapt_optimizer=True,
        max_grad_norm=args.max_grad_norm,
    )

    # The hook's state differs between ranks, so each has a file of its own.
    path = args.checkpoint and args.checkpoint / f"rank{dist.get_rank()}.pt"
    start = 0
    if path and path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        hook.load_state_dict(saved["hook"])
        torch.set_rng_state(saved["random"])
        start = saved["step"]

    for step in range(start, args.steps):
        loss = model(training[torch.randint(len(training), (args.batch_size,))].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        report(step, loss, hook)

    if path:
        args.checkpoint.mkdir(parents=True, exist_ok=True)
        state = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "hook": hook.state_dict(),
            "random": torch.get_rng_state(),
            "step": max(start, args.steps),
        }
        torch.save(state, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)
    if dist.get_rank() == 0:
        with torch.no_grad():
            rows = validation[:: max(1, len(validation) // 512)]
            print(f"validation loss {model.module(rows.to(device)):.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
