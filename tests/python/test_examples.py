import re
import time
from pathlib import Path

import pytest
import torch

import thresher
from ranks import launch, running_ranks, torchrun
from replicas import in_threads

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


def test_transformer_resumes_on_fewer_ranks_and_from_a_plain_directory(tmp_path):
    (text := tmp_path / "text").write_text("Of making many books there is no end. " * 200)

    def train(directory, steps, world_size):
        arguments = ["--text", text, "--steps", steps, "--save-every", 4, "--checkpoint", directory]
        torchrun(EXAMPLES / "transformer.py", *arguments, world_size=world_size)
        [checkpoint] = directory.glob("step*")
        return [torch.load(each)["hook"] for each in checkpoint.iterdir()]

    assert [each["step"] for each in train(tmp_path / "two", 6, 2)] == [6, 6]
    # As saved by a script that overwrites one file for each rank.
    (tmp_path / "one").mkdir()
    for path in (tmp_path / "two/step6").iterdir():
        saved = torch.load(path)
        saved["hook"]["step"] += 100  # So that a fresh start would show.
        torch.save(saved, tmp_path / "one" / path.name)
    [state] = train(tmp_path / "one", 7, 1)
    assert (state["step"], state["world_size"]) == (107, 1)


def test_replicas_learn_with_no_server():
    output = torchrun(EXAMPLES / "replicas.py", "--steps", 100)
    assert "workers 2" in output
    assert last_numbers(output)[0] < 2.7


def test_two_sites_learn_and_end_with_the_same_model():
    def site(rank):
        place = {"SERVERS": shard.address, "WORLD_SIZE": "2", "RANK": str(rank)}
        variables = {f"THRESHER_{name}": value for name, value in place.items()}
        return last_numbers(
            torchrun(EXAMPLES / "two_sites.py", "--steps", 100, variables=variables)
        )

    with thresher.Server(metrics_listen=None) as shard:
        first, second = in_threads(site, 2)
    assert first == second
    assert first[0] < 2.7  # Guessing by the letters' frequencies gives 3.1.


def test_lora_learns_and_ends_after_a_kill_as_it_does_without(tmp_path):
    def command(directory):
        return [
            EXAMPLES / "with_trainer.py",
            "--steps",
            12,
            "--save-every",
            4,
            "--checkpoint",
            directory,
        ]

    before, after = last_numbers(torchrun(*command(tmp_path / "whole")))
    assert after < before - 0.02

    with running_ranks(*command(tmp_path / "broken")) as ranks:
        while not (tmp_path / "broken/checkpoint-4/trainer_state.json").exists():
            assert all(each.poll() is None for each in ranks)
            time.sleep(0.05)
        time.sleep(0.2)
    assert not (tmp_path / "broken/checkpoint-12").exists()
    torchrun(*command(tmp_path / "broken"))
    whole, broken = (tmp_path / each / "adapter_model.safetensors" for each in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()


def test_finetune_lowers_the_loss_and_resumes(tmp_path):
    def train(steps):
        return torchrun(EXAMPLES / "finetune.py", "--steps", steps, "--checkpoint", tmp_path / "c")

    before, halfway = last_numbers(train(4))
    resumed, after = last_numbers(train(8))
    assert resumed == halfway
    assert after < min(halfway, before - 0.1)
    state = torch.load(tmp_path / "c/step8/custom_checkpoint_0.pkl", weights_only=True)
    assert (state["step"], state["world_size"]) == (8, 0)


def test_lightning_learns_and_resumes_exactly(tmp_path):
    def train(*arguments):
        return last_numbers(launch(EXAMPLES / "with_lightning.py", *arguments))[0]

    halfway = train("--epochs", 1, "--checkpoint", tmp_path / "last.ckpt")
    resumed = train("--epochs", 2, "--checkpoint", tmp_path / "last.ckpt")
    assert resumed == train("--epochs", 2) < halfway / 2
