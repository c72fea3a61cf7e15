import re
from pathlib import Path

import pytest
import torch

from ranks import launch, torchrun

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples" / "pytorch"


def last_numbers(output):
    return [float(number) for number in re.findall(r"\d+\.\d+", output.splitlines()[-1])]


def test_cnn_learns():
    assert last_numbers(torchrun(EXAMPLES / "cnn.py", "--steps", 200))[0] > 0.7


def test_transformer_learns_and_resumes_exactly(tmp_path):
    def train(*arguments):
        return last_numbers(torchrun(EXAMPLES / "transformer.py", *arguments))[0]

    halfway = train("--steps", 40, "--checkpoint", tmp_path)
    assert train("--steps", 80, "--checkpoint", tmp_path) == train("--steps", 80) < halfway


def test_finetune_lowers_the_loss_and_resumes(tmp_path):
    def train(steps):
        return torchrun(EXAMPLES / "finetune.py", "--steps", steps, "--checkpoint", tmp_path / "c")

    before, halfway = last_numbers(train(4))
    resumed, after = last_numbers(train(8))
    assert resumed == halfway
    assert after < min(halfway, before - 0.1)
    state = torch.load(tmp_path / "c" / "custom_checkpoint_0.pkl", weights_only=True)
    assert (state["step"], state["world_size"]) == (8, 0)


def test_lightning_learns_and_resumes_exactly(tmp_path):
    def train(*arguments):
        return last_numbers(launch(EXAMPLES / "with_lightning.py", *arguments))[0]

    halfway = train("--epochs", 1, "--checkpoint", tmp_path / "last.ckpt")
    resumed = train("--epochs", 2, "--checkpoint", tmp_path / "last.ckpt")
    assert resumed == train("--epochs", 2) < halfway / 2
