"""The committed dashboards, read as Grafana would."""

import json
import re
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
DIRECTORY = ROOT / "dashboards"
BOARDS = {name: json.loads((DIRECTORY / f"{name}.json").read_text()) for name in ("job", "fleet")}
PANELS = {
    (name, panel["title"]): panel
    for name, board in BOARDS.items()
    for panel in board["panels"]
    if panel["type"] != "row"
}


def variables(board):
    return [each for each in BOARDS[board]["templating"]["list"] if each["type"] == "query"]


def fill(board, query, window, **chosen):
    """Variables that are not chosen are at All. One that the board lacks is an error."""
    values = {
        each["name"]: chosen.get(each["name"], each.get("allValue")) for each in variables(board)
    }
    return Template(query).substitute(values, __rate_interval=f"{round(1000 * window)}ms")


def legend(target, labels):
    return re.sub(r"\{\{(\w+)\}\}", lambda match: labels[match[1]], target["legendFormat"])
