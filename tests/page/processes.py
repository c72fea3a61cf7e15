"""A real hub and real workers on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.parse
import urllib.request

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Hub(contextlib.ExitStack):
    """Closing it kills the hub and its workers."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self._listen = self._page_listen = "127.0.0.1:0"

    def start(self, *flags):
        """After a kill, it starts at the same addresses."""
        command = [sys.executable, "-m", "thresher", "up", "--json", "--dir", self._directory]
        addresses = ["--listen", self._listen, "--page-listen", self._page_listen]
        self._process = self._run(*command, *addresses, *flags, stdout=subprocess.PIPE)
        printed = json.loads(self._process.stdout.readline())
        self.url, self.follow_url, self.page = (printed[k] for k in ("url", "follow_url", "page"))
        self._listen = self.url.rpartition("@")[2]
        self._page_listen = urllib.parse.urlsplit(self.page).netloc

    def kill(self):
        self._process.kill()
        self._process.wait()

    def worker(self, *command):
        """Closing its input tells worker.py to finish."""
        environment = os.environ | {"THRESHER_URL": self.url, "OMP_NUM_THREADS": "1"}
        return self._run(*command, env=environment, stdin=subprocess.PIPE)

    def get(self, name):
        with _DIRECT.open(f"{self.page.rstrip('/')}/{name}", timeout=30) as response:
            return response.read().decode()

    def jobs(self):
        return json.loads(self.get("jobs.json"))["jobs"]

    def _run(self, *command, **options):
        process = self.enter_context(subprocess.Popen(list(map(str, command)), **options))
        self.callback(process.kill)
        return process
