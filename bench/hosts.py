"""Test hosts: network namespaces on one bridge, cut off from every real network. Needs root."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Before a command, runs it on this host."""
        return ["ip", "netns", "exec", self.namespace]

    @contextlib.contextmanager
    def cut_off_from(self, other: "Host") -> Iterator[None]:
        """Packets between the two vanish, with no error for the sender."""
        rules = f"""table inet cut {{
            chain in {{ type filter hook input priority 0; ip saddr {other.address} drop; }}
        }}"""
        back = rules.replace(other.address, self.address)
        for host, text in ((self, rules), (other, back)):
            subprocess.run([*host.prefix, "nft", "-f", "-"], input=text, text=True, check=True)
        try:
            yield
        finally:
            for host in (self, other):
                subprocess.run([*host.prefix, "nft", "delete table inet cut"], check=True)


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    switch = f"thresher{os.getpid()}"
    made = [Host(f"{switch}-{number}", f"10.77.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        for namespace in (switch, *(host.namespace for host in made)):
            _ip(f"netns add {namespace}")
            cleanup.callback(_ip, f"netns delete {namespace}")
        _ip(f"-n {switch} link add name br0 up type bridge")
        for number, host in enumerate(made):
            _ip(f"-n {switch} link add p{number} type veth peer name eth0 netns {host.namespace}")
            _ip(f"-n {switch} link set p{number} master br0 up")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev eth0")
            _ip(f"-n {host.namespace} link set eth0 up")
            _ip(f"-n {host.namespace} link set lo up")
        yield made
