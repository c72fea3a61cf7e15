"""The committed dashboards, alerts, runbook and Compose files, without a running shard."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from boards import BOARDS, DIRECTORY, PANELS, ROOT

COMPOSE = ROOT / "deploy" / "compose"
ALERT_TESTS = Path(__file__).with_name("alerts_test.yaml")


def load(path):
    return yaml.safe_load(path.read_text())


def check(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_json_is_what_the_generator_writes(tmp_path):
    check(sys.executable, DIRECTORY / "generate.py", tmp_path)
    made, kept = ({p.name: p.read_text() for p in d.glob("*.json")} for d in (tmp_path, DIRECTORY))
    stale = [name for name in made | kept if made.get(name) != kept.get(name)]
    assert not stale, "run python dashboards/generate.py"


@pytest.mark.parametrize("name", BOARDS)
def test_boards_have_their_variables_and_unique_titles(name):
    board = BOARDS[name]
    assert {"datasource", "job", "shard"} <= {each["name"] for each in board["templating"]["list"]}
    titles = [panel["title"] for panel in board["panels"] if panel["type"] != "row"]
    assert len(titles) == len(set(titles))


def test_panels_have_a_description_units_and_the_chosen_source():
    for key, panel in PANELS.items():
        assert panel["description"], key
        assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {
            "${datasource}"
        }, key
        fields = panel["fieldConfig"]
        units = [p for each in fields["overrides"] for p in each["properties"] if p["id"] == "unit"]
        assert "unit" in fields["defaults"] or len(units) == len(panel["targets"]), key


def test_alerts_fire_when_they_should(promtool):
    check(promtool, "test", "rules", ALERT_TESTS)


def test_each_alert_is_tested_both_ways_and_has_a_runbook_entry():
    rules = [rule for group in load(DIRECTORY / "alerts.yaml")["groups"] for rule in group["rules"]]
    names = [rule["alert"] for rule in rules]
    cases = [case for test in load(ALERT_TESTS)["tests"] for case in test["alert_rule_test"]]
    tested = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tested == {(name, fires) for name in names for fires in (False, True)}
    assert (
        re.findall(r"^## (\w+)$", (ROOT / "docs/reference/runbook.md").read_text(), re.M) == names
    )
    for rule in rules:
        assert (
            rule["annotations"]["runbook"] == f"docs/reference/runbook.md#{rule['alert'].lower()}"
        )


def test_compose_uses_files_that_exist_and_publishes_on_loopback():
    services = load(COMPOSE / "compose.yaml")["services"].values()
    mounts = [each.split(":")[0] for service in services for each in service.get("volumes", [])]
    files = {(COMPOSE / each).resolve() for each in mounts if each.startswith(".")}
    wanted = {*COMPOSE.glob("*.yaml"), *DIRECTORY.glob("*.json"), DIRECTORY / "alerts.yaml"}
    assert files == {path.resolve() for path in wanted - {COMPOSE / "compose.yaml"}}
    for build in (service["build"] for service in services if "build" in service):
        assert (COMPOSE / build["context"] / build["dockerfile"]).is_file()
    assert {port.split(":")[0] for each in services for port in each["ports"]} == {"127.0.0.1"}


def test_compose_scrapes_each_shard_with_its_labels(promtool):
    check(promtool, "check", "config", "--syntax-only", COMPOSE / "prometheus.yaml")
    expected = []
    for name, service in load(COMPOSE / "compose.yaml")["services"].items():
        if command := service.get("command"):
            port = command[command.index("--metrics-listen") + 1].split(":")[1]
            labels = {"service": "thresher", "shard": name}
            expected.append({"targets": [f"{name}:{port}"], "labels": labels})
    assert load(COMPOSE / "prometheus.yaml")["scrape_configs"][0]["static_configs"] == expected
