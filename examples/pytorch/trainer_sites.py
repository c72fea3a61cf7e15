"""Fine-tunes all of distilgpt2 under Hugging Face's Trainer, at sites that share only a server.

One line adds thresher. Start a hub, and set the variables that docs/reference/trainers.md names:

python examples/pytorch/trainer_sites.py --out DIRECTORY

A site of several GPUs starts it with torchrun. All sites end with the same model.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

from common import read_text, split
from thresher.integrations.transformers import ThresherCallback


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="default: the King James Bible")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--alone", action="store_true", help="trains without thresher, to compare")
    args = parser.parse_args()

    set_seed(0)
    text = read_text(args.text)[:1_000_000].decode(errors="replace")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    parts: list[Any] = [
        [{"input_ids": row, "labels": row} for row in rows]
        for rows in split(torch.tensor(tokens), context=63)
    ]
    training, validation, held_out = parts[0], parts[1][::4], parts[1][2::4]
    settings = TrainingArguments(
        output_dir=str(args.out),
        use_cpu=not torch.cuda.is_available(),
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=args.rate,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=max(1, args.steps // 5),
        save_steps=max(1, args.steps // 5),
        save_total_limit=2,
        load_best_model_at_end=True,
        prediction_loss_only=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(args.model),
        settings,
        train_dataset=training,
        eval_dataset=validation,
        callbacks=[EarlyStoppingCallback(early_stopping_patience=2)],
    )
    if not args.alone:
        trainer.add_callback(ThresherCallback())

    before = trainer.predict(held_out).metrics or {}
    trainer.train()
    trainer.save_model()
    after = trainer.predict(held_out).metrics or {}
    trainer.accelerator.print(
        f"held-out loss {before['test_loss']:.6f} -> {after['test_loss']:.6f}"
    )
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
