"""The release's own examples, unchanged, on this tree's package and libraries."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import thresher

RELEASE = Path(os.environ["THRESHER_RELEASE"])  # Its sources, which scripts/check-release unpacks.
EXAMPLES = RELEASE / "examples" / "pytorch"
BUILD = Path(__file__).parents[2] / "build"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--nproc-per-node", 2]
TIMEOUT = 900


def run(*arguments, cwd=None):
    """What Python prints with those arguments. It must succeed."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, cwd=cwd, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def last_numbers(*arguments):
    line = run(*arguments).splitlines()[-1]
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_cnn_learns():
    assert last_numbers(*TORCHRUN, EXAMPLES / "cnn.py", "--steps", 200)[0] > 0.7


def test_replicas_learn():
    assert last_numbers(*TORCHRUN, EXAMPLES / "replicas.py", "--steps", 100)[0] < 2.7


def test_transformer_resumes(tmp_path):
    def train(steps):
        flags = ["--steps", steps, "--checkpoint", tmp_path]
        return last_numbers(*TORCHRUN, EXAMPLES / "transformer.py", *flags)[0]

    # With no step left to take, only the checkpoint can give the same loss.
    assert train(10) == train(0) < 5


def test_finetune_lowers_the_loss(tmp_path):
    flags = ["--steps", 4, "--checkpoint", tmp_path / "checkpoint"]
    before, after = last_numbers(*TORCHRUN, EXAMPLES / "finetune.py", *flags)
    assert after < before


def test_lightning_resumes(tmp_path):
    def train(epochs):
        flags = ["--epochs", epochs, "--checkpoint", tmp_path / "last.ckpt"]
        return last_numbers(EXAMPLES / "with_lightning.py", *flags)[0]

    halfway = train(1)
    assert train(2) < halfway / 2


def test_the_snippets_of_its_docs_run(monkeypatch):
    # An elastic job now needs a name, and this is the step that CHANGELOG.md gives for that.
    monkeypatch.setenv("THRESHER_JOB", "snippet")
    # With no format given, `register` now takes compression=150, as CHANGELOG.md says. So the
    # release's bound for that compression applies to every snippet that names no density.
    tests = RELEASE / "tests" / "python"
    source = (tests / "test_docs.py").read_text()
    source = source.replace('860 if "compression=150" in code', '860 if "density=" not in code')
    (tests / "test_snippets.py").write_text(source)
    test = "tests/python/test_snippets.py::test_python_snippet_runs"
    assert re.search(r"^\d+ passed", run("-m", "pytest", "-q", test, cwd=RELEASE), re.M)


@pytest.fixture
def build(tmp_path):
    """Builds one of the release's CMake projects, and returns the directory."""

    def build(project):
        options = ["-G", "Ninja", f"-Dthresher_DIR={BUILD}", "-DCMAKE_CXX_FLAGS=-O1"]
        subprocess.run(["cmake", "-S", RELEASE / project, "-B", tmp_path, *options], check=True)
        subprocess.run(["cmake", "--build", tmp_path], check=True)
        return tmp_path

    return build


def test_the_smallest_cpp_project_runs(build):
    assert subprocess.check_output(build("tests/package") / "user", text=True) == "1 sent: -4\n"


def test_the_mlp_learns(build):
    command = [build("examples/mlp") / "train_mlp", "--steps", "60", "--batch-size", "64"]
    command += ["--learning-rate", "0.1", "--momentum", "0"]
    with thresher.Server(metrics_listen=None) as server:
        job = {"THRESHER_SERVERS": server.address, "THRESHER_RANK": "0", "THRESHER_WORLD_SIZE": "1"}
        report = subprocess.check_output(command, env=os.environ | job, timeout=TIMEOUT)
    assert json.loads(report)["accuracy"] > 0.6


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_example_links(build):
    assert (build("examples/cuda") / "train_cuda").exists()
