"""What the study trains: the models and data of examples/pytorch."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import cnn
import transformer
from common import read_text, split

# Inputs, and labels if there are any. Each has a row for each example.
Examples = tuple[torch.Tensor, ...]


class Setting(NamedTuple):
    rate: float
    momentum: float


class Task:
    ranks = 4
    batch_size: int  # For each rank.
    steps: int
    # The fractions of a run after which the model is scored.
    marks: tuple[float, ...] = (0.16, 0.4, 0.64, 0.8, 0.92, 1)
    # Where every method's search starts: with the usual momentum, and with less.
    starts: tuple[Setting, Setting]
    stride = 2.0  # The factor from one rate of the search to the next.
    trials = 4  # Or 2.
    seeds = 3
    # A method that misses dense's loss gets a run this many times as long, unless that is 0.
    longer = 1.2

    def load(self) -> tuple[Examples, Examples]:
        """For training, and held out."""
        raise NotImplementedError

    def make_model(self) -> nn.Module:
        raise NotImplementedError

    def make_optimizer(
        self, parameters: Iterable[nn.Parameter], rate: float, momentum: float
    ) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, rate, betas=(momentum, 0.99), fused=True)

    def score(self, model: nn.Module, batch: Examples) -> dict[str, torch.Tensor]:
        """Means over the batch, `loss` among them."""
        raise NotImplementedError


class Cnn(Task):
    batch_size = 16
    steps = 800
    starts = (Setting(0.08, 0.9), Setting(0.16, 0.7))
    stride = 1.5
    longer = 1.5

    def load(self) -> tuple[Examples, Examples]:
        return cnn.load(cnn.DATA, "train"), cnn.load(cnn.DATA, "t10k")

    def make_model(self) -> nn.Module:
        model = cnn.make_model()
        for filters in (each for each in model.parameters() if each.dim() == 4):
            filters.data = filters.data.to(memory_format=torch.channels_last)  # Faster on a CPU.
        return model

    def make_optimizer(
        self, parameters: Iterable[nn.Parameter], rate: float, momentum: float
    ) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, rate, momentum, nesterov=True)

    def score(self, model: nn.Module, batch: Examples) -> dict[str, torch.Tensor]:
        images, labels = batch
        logits = model(images)
        right = logits.argmax(1) == labels
        return {"loss": cross_entropy(logits, labels), "accuracy": right.float().mean()}


class Transformer(Task):
    batch_size = 4
    steps = 1000
    starts = (Setting(5e-3, 0.9), Setting(1e-2, 0.0))

    def load(self) -> tuple[Examples, Examples]:
        training, held_out = split(torch.tensor(list(read_text(None))), transformer.CONTEXT)
        return (training,), (held_out[:: len(held_out) // 512][:512],)

    def make_model(self) -> nn.Module:
        return transformer.Transformer()

    def score(self, model: nn.Module, batch: Examples) -> dict[str, torch.Tensor]:
        return {"loss": model(*batch)}


class Finetune(Task):
    ranks = 2
    batch_size = 1
    steps = 24
    marks = (1 / 3, 2 / 3, 1)
    starts = (Setting(1e-4, 0.9), Setting(2e-4, 0.0))
    trials = 2
    seeds = 1
    longer = 0
    pretrained = "distilbert/distilgpt2"

    def load(self) -> tuple[Examples, Examples]:
        # Takes seconds, which other tasks need not pay.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        AutoModelForCausalLM.from_pretrained(self.pretrained)  # For the ranks, which are offline.
        text = read_text(None)[:500_000].decode()
        tokens = AutoTokenizer.from_pretrained(self.pretrained)(text, verbose=False)["input_ids"]
        training, held_out = split(torch.tensor(tokens), context=31)
        return (training,), (held_out[:: len(held_out) // 32][:32],)

    def make_model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        model: nn.Module = AutoModelForCausalLM.from_pretrained(
            self.pretrained, local_files_only=True
        )
        return model

    def score(self, model: nn.Module, batch: Examples) -> dict[str, torch.Tensor]:
        return {"loss": model(*batch, labels=batch[0]).loss}


TASKS: dict[str, Task] = {"transformer": Transformer(), "cnn": Cnn(), "distilgpt2": Finetune()}
