"""The guide's scripts and commands, as they are written and in their order.

The demo, the commands for several machines and those for Kubernetes have tests of their own.
"""

import re
import subprocess
from pathlib import Path

import pytest

from ranks import with_commands
from testbed.processes import Hub

GUIDE = Path(__file__).parents[2] / "docs/guide"
pytestmark = pytest.mark.slow


def follow(page, directory, environment):
    """Saves the page's scripts, runs its commands, and returns what each block has printed."""
    text = (GUIDE / page).read_text()
    for script, name in re.findall(r"^```python\n(# (\w+\.py)\n.*?)^```", text, re.S | re.M):
        (directory / name).write_text(script)
    options = {"cwd": directory, "env": environment, "text": True, "timeout": 300}
    return [
        subprocess.check_output(["bash", "-ec", commands], **options)
        for commands in re.findall(r"^```sh\n(.*?)^```", text, re.S | re.M)
    ]


def losses(printed):
    return [float(each) for each in re.findall(r"loss (\d+\.\d{3})", printed)]


def test_the_first_script_learns(tmp_path):
    [printed] = follow("script.md", tmp_path, with_commands(tmp_path))
    first, second = losses(printed)
    assert max(first, second) < 1  # It begins at 100.


def test_a_job_is_trained_watched_pulled_and_resumed(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        environment = with_commands(tmp_path) | {"THRESHER_URL": hub.url}
        [trained] = follow("data.md", tmp_path, environment)
        assert "Beginning at step 0" in trained

        [status] = follow("watch.md", tmp_path, environment)
        assert re.search(r"fit .* 1000 .*loss .*finished", status, re.S)

        pulled, followed = follow("model.md", tmp_path, environment)
        assert losses(pulled)[0] < 1
        assert "step 1000, loss" in followed
        assert losses(followed)[-1] < 1

        resumed, _ = follow("resume.md", tmp_path, environment)
        assert "Beginning at step 1000" in resumed
        assert hub.job("fit") == {}
