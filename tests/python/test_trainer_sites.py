"""examples/pytorch/trainer_sites.py, on a small model that is made on the spot.

It uses a GPU if there is one, and scripts/gpu-check packs it.
"""

import os
import re
from pathlib import Path

import pytest

import common
import thresher
from ranks import launch
from replicas import in_threads

pytestmark = pytest.mark.slow
EXAMPLES = Path(common.__file__).parent


def make_model(directory):
    """It reads bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 96, "n_layer": 2, "n_head": 4}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(directory)


def test_two_sites_learn_and_end_with_the_same_bytes(tmp_path):
    make_model(tmp_path / "model")
    text = tmp_path / "text"
    text.write_bytes(b"".join(each.read_bytes() for each in sorted(EXAMPLES.glob("*.py"))))
    (shard_public, shard_key), (worker_public, worker_key) = (
        thresher.generate_keys() for _ in range(2)
    )

    def site(rank):
        given = {"SERVERS": shard.address, "KEY": worker_key, "SERVER_KEYS": shard_public}
        given |= {"WORLD_SIZE": "2", "RANK": str(rank)}
        variables = {f"THRESHER_{name}": value for name, value in given.items()}
        flags = ["--model", tmp_path / "model", "--text", text, "--out", tmp_path / str(rank)]
        flags += ["--steps", 150, "--rate", 3e-3]
        # With several GPUs in sight, the Trainer would use DataParallel.
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            variables["CUDA_VISIBLE_DEVICES"] = "0"
        return launch(EXAMPLES / "trainer_sites.py", *flags, variables=variables).splitlines()[-1]

    with thresher.Server(metrics_listen=None, key=shard_key, allowed_keys=[worker_public]) as shard:
        first, second = in_threads(site, 2)
    assert first == second
    before, after = map(float, re.findall(r"\d+\.\d+", first))
    assert after < 3.2 < 5 < before
    models = [(tmp_path / f"{rank}/model.safetensors").read_bytes() for rank in range(2)]
    assert models[0] == models[1]
