"""What is trained: a model, its data and its optimizers."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

import cnn
import transformer
from bench.rivals import texts
from bench.rivals.decoder import Decoder
from common import read_text, split

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PRETRAINED = "distilbert/distilgpt2"
_RESNET = "resnet18.a1_in1k"


@dataclass(frozen=True, kw_only=True)
class Task:
    rate: float  # Where the search for dense training's begins.
    momentum: float | None = None  # For all methods, in place of the one that each was tuned to.
    workers: int = 4
    batch_size: int = 4  # For each worker.
    steps: int = 3000
    max_grad_norm: float | None = 1.0
    autocast: bool = True  # To bf16, where that is faster.

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows for training, and held out."""
        raise NotImplementedError

    def make_model(self) -> nn.Module:
        raise NotImplementedError

    def make_optimizers(self, model: nn.Module, rate: float, momentum: float) -> list[Optimizer]:
        return [_adamw(trained(model), rate, momentum)]

    def loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(rows.long())
        return loss

    def scores(self, model: nn.Module, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """Means over held-out rows."""
        return {"loss": self.loss(model, rows)}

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

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        return _pretrained_rows(read_text(None), context=63, held=128)

    def make_model(self) -> nn.Module:
        base = _pretrained_model()
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
        return get_peft_model(base, config)

    def loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(rows, labels=rows).loss
        return loss


@dataclass(frozen=True, kw_only=True)
class Example(Task):
    """A model of examples/pytorch, in fp32 and without clipping."""

    max_grad_norm: float | None = None
    autocast: bool = False

    def make_optimizers(self, model: nn.Module, rate: float, momentum: float) -> list[Optimizer]:
        return [_adamw(trained(model), rate, momentum, weight_decay=0.01)]

    def share(self, rank: int, rows: int, generator: torch.Generator) -> torch.Tensor:
        """Drawn at random as in the examples, so a row can come again."""
        own = torch.Generator().manual_seed(1000 * generator.initial_seed() + rank)
        return torch.randint(rows, (self.steps * self.batch_size,), generator=own)


class Transformer(Example):
    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        training, held_out = split(torch.tensor(list(read_text(None))), transformer.CONTEXT)
        return training, _evenly(held_out, 512)

    def make_model(self) -> nn.Module:
        return transformer.Transformer()


class Cnn(Example):
    """A row is an image's pixels, and then its label."""

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        def rows(part: str) -> torch.Tensor:
            images, labels = cnn.load(cnn.DATA, part)
            return torch.column_stack([images.flatten(1), labels])

        return rows("train"), rows("t10k")

    def make_model(self) -> nn.Module:
        model = cnn.make_model()
        for filters in (each for each in model.parameters() if each.dim() == 4):
            filters.data = filters.data.to(memory_format=torch.channels_last)  # Faster on a CPU.
        return model

    def make_optimizers(self, model: nn.Module, rate: float, momentum: float) -> list[Optimizer]:
        return [torch.optim.SGD(model.parameters(), rate, momentum, nesterov=True)]

    def loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        return self.scores(model, rows)["loss"]

    def scores(self, model: nn.Module, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        return _classify(model, rows)


class Finetune(Lora):
    """All weights of distilgpt2, on the Bible."""

    def make_model(self) -> nn.Module:
        return _pretrained_model()


@dataclass(frozen=True, kw_only=True)
class ResNet(Task):
    """All weights of ResNet-18, as trained on ImageNet by Wightman, Touvron and Jégou (2021).

    It learns Fashion-MNIST, from rows like those of `Cnn`.
    """

    sgd: bool = False
    max_grad_norm: float | None = None
    autocast: bool = False

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        self.make_model(offline=False)  # Into the cache, for the workers.
        training, held_out = Cnn(rate=0).load()
        return training, held_out[:4000]

    def make_model(self, offline: bool = True) -> nn.Module:
        if offline:
            os.environ["HF_HUB_OFFLINE"] = "1"  # A worker's host reaches no hub.
        import timm

        model: nn.Module = timm.create_model(_RESNET, pretrained=True, in_chans=1, num_classes=10)
        return model

    def make_optimizers(self, model: nn.Module, rate: float, momentum: float) -> list[Optimizer]:
        if self.sgd:
            return [torch.optim.SGD(model.parameters(), rate, momentum, fused=True)]
        return [_adamw(trained(model), rate, momentum, weight_decay=0.01)]

    def loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        return self.scores(model, rows)["loss"]

    def scores(self, model: nn.Module, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        return _classify(model, rows)


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


def _adamw(
    parameters: list[nn.Parameter], rate: float, momentum: float, weight_decay: float = 0.1
) -> Optimizer:
    betas = (momentum, 0.99)
    return torch.optim.AdamW(parameters, rate, betas, weight_decay=weight_decay, fused=True)


def _classify(model: nn.Module, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    logits, labels = model(rows[:, :-1].contiguous().view(-1, 1, 28, 28)), rows[:, -1].long()
    right = logits.argmax(1) == labels
    return {"loss": cross_entropy(logits, labels), "accuracy": right.float().mean()}


def _evenly(rows: torch.Tensor, count: int) -> torch.Tensor:
    return rows[:: len(rows) // count][:count]


def _pretrained_rows(text: bytes, context: int, held: int) -> tuple[torch.Tensor, torch.Tensor]:
    # Takes seconds, which other tasks need not pay.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(_PRETRAINED)  # Into the cache, for the workers.
    tokens = AutoTokenizer.from_pretrained(_PRETRAINED)(text.decode(), verbose=False)["input_ids"]
    training, held_out = split(torch.tensor(tokens), context)
    return training, _evenly(held_out, held)


def _pretrained_model() -> "PreTrainedModel":
    os.environ["HF_HUB_OFFLINE"] = "1"  # A worker's host reaches no hub.
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(_PRETRAINED)


TASKS: dict[str, Task] = {
    "small": Text(width=96, depth=2, rate=0.008),
    "medium": Text(width=160, depth=3, rate=0.004),
    "large": Text(width=288, depth=4, rate=0.002),
    "crowd": Text(width=96, depth=2, rate=0.008, workers=16, steps=1500),
    "usual": Text(width=96, depth=2, rate=0.0057, momentum=0.9, steps=1500),
    "apart": Apart(width=96, depth=2, rate=0.0057, steps=1500),
    "muon": Muon(width=96, depth=2, rate=0.011, momentum=0.9, steps=1500),
    "medium-muon": Muon(width=160, depth=3, rate=0.008, momentum=0.9),
    "lora": Lora(rate=0.002, batch_size=1, steps=300),
    "transformer": Transformer(rate=0.01, steps=1000),
    "cnn": Cnn(rate=0.08, batch_size=16, steps=800),
    "distilgpt2": Finetune(rate=0.0001, batch_size=1, steps=150),
    "resnet-adamw": ResNet(rate=0.004, batch_size=16, steps=150),
    "resnet-sgd": ResNet(rate=0.08, batch_size=16, steps=150, sgd=True),
    "gpu": Code(width=576, depth=8, context=128, rate=0.001, batch_size=16, steps=600),
    "trial": Code(width=96, depth=2, rate=0.004, steps=200),  # Where a CPU stands in for the GPU.
}
# The same with fewer workers, each with the same batch size.
TASKS |= {
    f"{task}-{workers}": replace(TASKS[task], workers=workers)
    for task in ("usual", "cnn", "lora", "distilgpt2", "resnet-adamw", "resnet-sgd")
    for workers in (1, 2)
}
