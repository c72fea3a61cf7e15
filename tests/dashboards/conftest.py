import os
import shutil
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--picture", type=Path, help="where test_picture leaves its plot")


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def promtool():
    need(shutil.which("promtool"), "promtool, from Debian's prometheus")
    return "promtool"


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    import scenario  # Only the tests that use this need PyTorch and a build.

    need(shutil.which("prometheus"), "Debian's prometheus")
    need(scenario.training.DATA.is_dir(), "Debian's dataset-fashion-mnist")
    with scenario.play(tmp_path_factory.mktemp("prometheus")) as played:
        yield played
