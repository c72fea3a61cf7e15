"""Finding programs, running them, and waiting for their effects."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"


def require(condition, reason):
    """Skips the test unless the condition holds. In CI, fails it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need(*programs):
    missing = [program for program in programs if shutil.which(program) is None]
    require(not missing, f"not on the PATH: {', '.join(missing)}; see docs/reference/kubernetes.md")


def run(*command, **options):
    """Returns the output of a command that must succeed."""
    command = list(map(str, command))
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr + result.stdout
    return result.stdout


def run_documented(words, directory, page="reference/kubernetes.md"):
    """Runs the one shell block of the manual that has these words."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if words in block)
    run("bash", "-e", "-o", "pipefail", "-c", block, cwd=directory)


def until(condition, what, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)
    return value
