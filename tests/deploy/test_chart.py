"""What Helm renders, with no cluster."""

import re
import subprocess

import pytest
import yaml

from commands import DEPLOY, ROOT, need, run

CHART = DEPLOY / "chart"


@pytest.fixture(autouse=True)
def _helm():
    need("helm")


def test_the_chart_passes_lint():
    run("helm", "lint", "--strict", CHART, "--set=monitoring.enabled=true")


def test_the_chart_has_the_projects_version():
    version = re.search(r"thresher VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("file", ["base/shards.yaml", "overlays/monitoring/monitoring.yaml"])
def test_rendered_files_have_not_drifted(file, tmp_path):
    run(ROOT / "scripts/render-deploy", tmp_path)
    kept, fresh = (list(yaml.safe_load_all((top / file).read_text())) for top in (DEPLOY, tmp_path))
    assert kept == fresh, "run scripts/render-deploy"


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("shards=0", "shards"),
        ("replicas=2", "replicas"),
        ('monitoring={"enable":true}', "enable"),
        ("networkPolicy.workers=[]", "workers"),
    ],
)
def test_the_schema_refuses_mistakes(setting, named):
    command = ["helm", "template", CHART, "--set-json", setting]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert named in result.stderr.partition("schema")[2]
