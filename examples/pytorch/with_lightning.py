"""A regression under Lightning, with its checkpoints.

python examples/pytorch/with_lightning.py [--checkpoint FILE]
"""

import argparse
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from thresher.integrations.lightning import ThresherCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(100, 10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.linear(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.025, momentum=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from and save to")
    args = parser.parse_args()

    lightning.seed_everything(0)
    inputs = torch.randn(4096, 100)
    targets = inputs @ torch.randn(100, 10)
    model = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        callbacks=[ThresherCallback(density=0.05)],
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    resume = args.checkpoint if args.checkpoint and args.checkpoint.exists() else None
    trainer.fit(model, DataLoader(TensorDataset(inputs, targets), 32), ckpt_path=resume)
    if args.checkpoint:
        trainer.save_checkpoint(args.checkpoint)
    if trainer.is_global_zero:
        print(f"loss {model.training_step([inputs, targets]):.6f}")


if __name__ == "__main__":
    main()
