"""What is trained: a model, its data and its optimizers."""

import os
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from bench.rivals import texts
from bench.rivals.decoder import Decoder
from common import read_text, split


@dataclass(frozen=True, kw_only=True)
class Task:
    rate: float  # Where the search for dense training's begins.
    momentum: float | None = None  # For all methods, in place of the one that each was tuned to.
    workers: int = 4
    batch_size: int = 4  # For each worker.
    steps: int = 3000

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows of tokens for training, and held out."""
        raise NotImplementedError

    def make_model(self) -> nn.Module:
        raise NotImplementedError

    def make_optimizers(self, model: nn.Module, rate: float, momentum: float) -> list[Optimizer]:
        return [_adamw(trained(model), rate, momentum)]

    def loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(rows)
        return loss

    def share(self, rank: int, rows: int, generator: torch.Generator) -> torch.Tensor:
        """A worker's rows, in the order in which it reads them. No other worker has any of them."""
        return torch.randperm(rows, generator=generator)[rank :: self.workers]


@dataclass(frozen=True, kw_only=True)
class Text(Task):
    width: int
    depth: int
    context: int = 64

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.rows()
        held = 1600 // len(rows)
        return rows[:, held:].flatten(0, 1), rows[:, :held].flatten(0, 1)

    def rows(self) -> torch.Tensor:
        return texts.rows_of_each_kind(self.context)

    def make_model(self) -> nn.Module:
        return Decoder(self.width, self.depth, self.context)


class Apart(Text):
    """Each worker has one kind of text."""

    def share(self, rank: int, rows: int, generator: torch.Generator) -> torch.Tensor:
        own = rows // self.workers
        return rank * own + torch.randperm(own, generator=generator)


class Code(Text):
    def rows(self) -> torch.Tensor:
        return texts.rows_of_code(self.context)


class Muon(Text):
    """Muon (Jordan and others, 2024) for the layers' matrices, and AdamW for the rest."""

    def make_optimizers(self, model: nn.Module, rate: float, momentum: float) -> list[Optimizer]:
        hidden = [each for each in model.get_submodule("layers").parameters() if each.dim() == 2]
        others = [each for each in model.parameters() if each not in set(hidden)]
        muon = torch.optim.Muon(hidden, rate, 0.1, momentum, adjust_lr_fn="match_rms_adamw")
        return [muon, _adamw(others, rate, momentum)]


class Lora(Task):
    """LoRA (Hu and others, 2021) of rank 8 in every layer of distilgpt2, on the Bible."""

    pretrained = "distilbert/distilgpt2"

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        # Takes seconds, which other tasks need not pay.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        AutoModelForCausalLM.from_pretrained(self.pretrained)  # Into the cache, for the workers.
        text = read_text(None).decode()
        tokens = AutoTokenizer.from_pretrained(self.pretrained)(text, verbose=False)["input_ids"]
        training, held_out = split(torch.tensor(tokens), context=63)
        return training, held_out[:: len(held_out) // 128][:128]

    def make_model(self) -> nn.Module:
        os.environ["HF_HUB_OFFLINE"] = "1"  # A worker's host reaches no hub.
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        base = AutoModelForCausalLM.from_pretrained(self.pretrained)
        config = LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
        return get_peft_model(base, config)

    def loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(rows, labels=rows).loss
        return loss


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


def _adamw(parameters: list[nn.Parameter], rate: float, momentum: float) -> Optimizer:
    return torch.optim.AdamW(parameters, rate, (momentum, 0.99), weight_decay=0.1, fused=True)


TASKS: dict[str, Task] = {
    "small": Text(width=96, depth=2, rate=0.008),
    "medium": Text(width=160, depth=3, rate=0.004),
    "large": Text(width=288, depth=4, rate=0.002),
    "crowd": Text(width=96, depth=2, rate=0.008, workers=16, steps=1500),
    "usual": Text(width=96, depth=2, rate=0.0057, momentum=0.9, steps=1500),
    "apart": Apart(width=96, depth=2, rate=0.0057, steps=1500),
    "muon": Muon(width=96, depth=2, rate=0.011, momentum=0.9, steps=1500),
    "lora": Lora(rate=0.002, batch_size=1, steps=300),
    "gpu": Code(width=576, depth=8, context=128, rate=0.001, batch_size=16, steps=600),
    "trial": Code(width=96, depth=2, rate=0.004, steps=200),  # Where a CPU stands in for the GPU.
}
