"""Writes the Grafana dashboards as JSON. See docs/reference/monitoring.md."""

import argparse
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

import fleet
import job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", default=Path(__file__).parent)
    directory = parser.parse_args().directory
    encoder = JSONEncoder(sort_keys=True, indent=1)
    for name, dashboard in {"job": job.DASHBOARD, "fleet": fleet.DASHBOARD}.items():
        (directory / f"{name}.json").write_text(encoder.encode(dashboard) + "\n")


if __name__ == "__main__":
    main()
