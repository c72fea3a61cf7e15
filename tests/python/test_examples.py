import re
from pathlib import Path

import pytest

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


def test_finetune_lowers_the_loss():
    before, after = last_numbers(torchrun(EXAMPLES / "finetune.py", "--steps", 8))
    assert after < before - 0.1


def test_lightning_learns_and_resumes_exactly(tmp_path):
    def train(*arguments):
        return last_numbers(launch(EXAMPLES / "with_lightning.py", *arguments))[0]

    halfway = train("--epochs", 1, "--checkpoint", tmp_path / "last.ckpt")
    resumed = train("--epochs", 2, "--checkpoint", tmp_path / "last.ckpt")
    assert resumed == train("--epochs", 2) < halfway / 2
