"""Real shard and hub processes, for the runs that disturb or measure them."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

BIN = Path(__file__).parents[1] / "build" / "bin"


def status_megabytes(field: str, process: int | str = "self") -> float:
    words = Path(f"/proc/{process}/status").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) * 1024 / 1e6


class Shard:
    """Comes back at the address that it first had."""

    def __init__(
        self,
        listen: str,
        flags: Sequence[str] = (),
        prefix: Sequence[str] = (),
        programs: Path = BIN,
    ) -> None:
        self.address = listen
        self._command = [*prefix, str(programs / "thresher"), "serve", "--json", *flags]
        self.start()

    def start(self) -> None:
        """Returns once it is listening."""
        command = [*self._command, "--listen", self.address]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert self.process.stdout is not None
        with self.process.stdout as output:
            if not (line := output.readline()):
                raise RuntimeError(f"no shard could start at {self.address}")
        self.address = json.loads(line)["address"]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def resident_megabytes(self) -> float:
        return status_megabytes("VmRSS", self.process.pid)

    def cpu_seconds(self) -> float:
        """Of all its threads, with what the kernel does for them."""
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


class Hub:
    """`thresher up`. Its log goes to a file beside its directory."""

    def __init__(
        self,
        directory: Path,
        flags: Sequence[str] = (),
        # Not 127.0.0.1, from which a worker that is reconnecting could take a dead hub's port.
        listen: str = "127.0.0.2:0",
        prefix: Sequence[str] = (),
        program: Sequence[str] = (str(BIN / "thresher"),),
    ) -> None:
        self.directory = directory
        self.flags = list(flags)
        self.prefix = list(prefix)
        self._program = program
        self._listen = listen
        self._log = directory.with_suffix(".log")
        self.start()

    def start(self) -> None:
        """Returns once it is listening."""
        command = [*self.prefix, *self._program, "up", "--json", f"--dir={self.directory}"]
        command += [f"--listen={self._listen}", "--page-listen=127.0.0.1:0", *self.flags]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        assert self.process.stdout is not None
        with self.process.stdout as output:
            if not (line := output.readline()):
                raise RuntimeError(f"no hub could start:\n{self.log()}")
        self.printed = json.loads(line)
        self.url: str = self.printed["url"]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return self._log.read_text()

    def run(self, *arguments: str, url: str | None = None) -> subprocess.CompletedProcess[str]:
        """Runs one of thresher's commands with the hub's URL."""
        return subprocess.run(
            [*self.prefix, *self._program, *arguments],
            env=os.environ | {"THRESHER_URL": url or self.url},
            capture_output=True,
            text=True,
            check=False,
        )

    def ask(self, *arguments: str) -> Any:
        """The same for one that must succeed, and that prints JSON."""
        done = self.run(*arguments, "--json")
        if done.returncode != 0:
            raise RuntimeError(f"{done.stderr}\n{self.log()}")
        return json.loads(done.stdout)

    def job(self, name: str) -> dict[str, Any]:
        """As `thresher status` has it, or nothing."""
        return next((each for each in self.ask("status")["jobs"] if each["name"] == name), {})

    def __enter__(self) -> "Hub":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
