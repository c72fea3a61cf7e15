"""Fine-tunes distilgpt2 with LoRA under Hugging Face's Trainer. One line adds thresher.

torchrun --standalone --nproc-per-node 2 examples/pytorch/with_trainer.py --checkpoint DIRECTORY
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from common import read_text, split
from thresher.integrations.transformers import ThresherCallback


def newest(directory: Path) -> str | None:
    """The Trainer's own choice is the last checkpoint that was begun, which a kill may have cut."""
    whole = [each.parent for each in directory.glob("checkpoint-*/trainer_state.json")]
    return str(max(whole, key=lambda each: int(each.name.split("-")[1]))) if whole else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="default: the King James Bible")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, required=True, help="to resume from and save to")
    args = parser.parse_args()

    set_seed(0)
    text = read_text(args.text)[:200_000].decode(errors="replace")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    training, validation = split(torch.tensor(tokens), context=31)
    rows: Any = [{"input_ids": row, "labels": row} for row in training]
    lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora)
    settings = TrainingArguments(
        output_dir=str(args.checkpoint),
        use_cpu=not torch.cuda.is_available(),
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        logging_steps=10,
        save_steps=args.save_every,
        save_total_limit=1,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )

    @torch.no_grad()
    def validate() -> float:
        batch = validation[:8].to(settings.device)
        return float(model.eval()(batch, labels=batch).loss)

    trainer = Trainer(model, settings, train_dataset=rows)
    trainer.add_callback(ThresherCallback(compression=50))
    before = validate()
    trainer.train(resume_from_checkpoint=newest(args.checkpoint))
    trainer.save_model()
    trainer.accelerator.print(f"validation loss {before:.6f} -> {validate():.6f}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
