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


def refusal(*arguments):
    """What Helm says about values that it must not take."""
    command = ["helm", "template", CHART, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    return result.stderr


def test_the_chart_passes_lint():
    parts = [f"--set={part}.enabled=true" for part in ("monitoring", "external", "workers")]
    run("helm", "lint", "--strict", CHART, *parts)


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
        ('keeper.enabled="yes"', "enabled"),
        ('keeper.size="10GB"', "size"),
        ('external.type="ClusterIP"', "type"),
    ],
)
def test_the_schema_refuses_mistakes(setting, named):
    assert named in refusal("--set-json", setting).partition("schema")[2]


@pytest.mark.parametrize("flag", ["--insecure", "--key", "--allowed-keys"])
def test_shards_are_not_exposed_without_their_keys(flag):
    for written in (flag, f"{flag}="):
        extra = f'--set-json=extraArgs=["--max-jobs=8", "{written}"]'
        assert f"take {flag} out of extraArgs" in refusal("--set=external.enabled=true", extra)


def test_source_ranges_are_refused_where_they_would_guard_nothing():
    settings = "external.enabled=true,external.type=NodePort,external.sourceRanges={192.0.2.0/24}"
    assert "has no effect on a NodePort" in refusal("--set", settings)


@pytest.mark.parametrize(
    ("size", "limit"), [("100Mi", "90MiB"), ("10Gi", "9216MiB"), ("5Ti", "4718592MiB")]
)
def test_the_keeper_may_fill_nine_tenths_of_its_volume(size, limit):
    text = run("helm", "template", CHART, f"--set=keeper.enabled=true,keeper.size={size}")
    assert re.findall(r"storage: (.*)", text) == [size]
    assert re.findall(r"--keep-bytes=(.*)", text) == [limit]


@pytest.mark.parametrize(
    ("keeper", "workers", "keeps"),
    [("auto", False, False), ("auto", True, True), (True, False, True), (False, True, False)],
)
def test_the_keeper_follows_the_workers_unless_it_is_told(keeper, workers, keeps):
    settings = f"--set=keeper.enabled={keeper},workers.enabled={workers}".lower()
    text = run("helm", "template", CHART, settings)
    assert text.count("--keep=") == text.count("kind: PersistentVolumeClaim") == keeps
