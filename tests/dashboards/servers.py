"""Real shard and Prometheus processes on loopback."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

from boards import DIRECTORY

SCRAPE_SECONDS = 0.25
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(what, condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def shard(*flags):
    """Yields its addresses."""
    command = [sys.executable, "-m", "thresher", "serve", "--json", *flags]
    listen = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    with running(*command, *listen, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


def scrape(address):
    with _DIRECT.open(f"http://{address}/metrics", timeout=60) as response:
        return response.read().decode()


@contextlib.contextmanager
def prometheus(directory, targets):
    """Scrapes each address with its labels, and evaluates the alerts."""
    static = [{"targets": [address], "labels": labels} for address, labels in targets.items()]
    config = {
        "global": {
            "scrape_interval": f"{1000 * SCRAPE_SECONDS:.0f}ms",
            "evaluation_interval": "2s",
        },
        "rule_files": [str(DIRECTORY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "thresher", "static_configs": static}],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    log = directory / "prometheus.log"
    command = ["prometheus", "--web.listen-address=127.0.0.1:0", "--config.file=prometheus.yml"]
    with (
        log.open("w") as output,
        running(*command, "--storage.tsdb.path=data", cwd=directory, stderr=output),
    ):
        wait_for(f"Prometheus; see {log}", lambda: "ready to receive web" in log.read_text())
        yield Prometheus(re.search(r'"Listening on" .*address=(\S+)', log.read_text())[1])


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with _DIRECT.open(url, timeout=60) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def range(self, query, start, end):
        """Each series' labels, with its numbers by time. A 0 / 0 is no number."""
        data = self.get("query_range", query=query, start=start, end=end, step=SCRAPE_SECONDS)
        series = [
            (each["metric"], {at: float(value) for at, value in each["values"] if value != "NaN"})
            for each in data["result"]
        ]
        return [(labels, points) for labels, points in series if points]

    def scraped_since(self, moment):
        """How many targets have answered since then."""
        query = f"timestamp(up) > {moment} and up == 1"
        return len(self.get("query", query=query)["result"])
