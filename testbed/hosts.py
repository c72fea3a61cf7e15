"""Test hosts: network namespaces on one bridge, cut off from every real network. Needs root."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SUBNET = "10.77.0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    port: tuple[str, str] | None = None  # The namespace and name of the link's other end.

    @property
    def prefix(self) -> list[str]:
        """Before a command, runs it on this host."""
        return ["ip", "netns", "exec", self.namespace]

    def shape(self, megabits: float | None) -> None:
        """Limits both directions of the host's link, or with None lifts the limit."""
        for namespace, device in filter(None, [(self.namespace, "eth0"), self.port]):
            rule = "pfifo limit 10000"
            if megabits is not None:
                # A larger burst than a millisecond's worth would let short messages through free.
                burst = max(125 * megabits, 16_000)
                rule = f"tbf rate {megabits}mbit burst {burst:.0f} latency 100ms"
            _run(f"tc -n {namespace} qdisc replace dev {device} root {rule}")

    def sent_bytes(self) -> int:
        """So far, with all headers."""
        link = subprocess.check_output(f"ip -n {self.namespace} -s -j link show eth0".split())
        return int(json.loads(link)[0]["stats64"]["tx"]["bytes"])

    def refuse_connections(self, *neighbours: "Host") -> None:
        """From now on only those can connect to it, as if all were behind one NAT."""
        allowed = ", ".join(each.address for each in (self, *neighbours))
        rules = f"""table inet outwards {{ chain in {{
            type filter hook input priority 0;
            iifname eth0 ip saddr != {{ {allowed} }} tcp flags & (syn | ack) == syn drop;
        }}; }}"""
        subprocess.run([*self.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)

    def tune_tcp(self, congestion: str | None, keep_window: bool) -> None:
        """Sets the congestion control, and whether a connection that idles keeps its window."""
        if congestion is not None:
            _ip(f"-n {self.namespace} route replace {_SUBNET}.0/24 dev eth0 congctl {congestion}")
        setting = f"echo {int(not keep_window)} >/proc/sys/net/ipv4/tcp_slow_start_after_idle"
        subprocess.run([*self.prefix, "sh", "-c", setting], check=True)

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


def interface_bytes(interface: str) -> int:
    """Sent and received so far, in this process's namespace."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[0]) + int(counters.split()[8])
    raise ValueError(f"there is no interface {interface!r}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _ip(arguments: str) -> None:
    _run(f"ip {arguments}")


@contextlib.contextmanager
def _delay_line(switch: str, count: int, round_trip_ms: float) -> Iterator[None]:
    script = Path(__file__).with_name("delay_line.py")
    command = ["ip", "netns", "exec", switch, sys.executable, str(script), str(count)]
    with subprocess.Popen([*command, str(round_trip_ms / 2e3)], stdout=subprocess.PIPE) as line:
        try:
            assert line.stdout is not None
            if not line.stdout.readline():
                raise RuntimeError("the delay line could not start")
            yield
        finally:
            line.kill()


@contextlib.contextmanager
def hosts(count: int, round_trip_ms: float = 0) -> Iterator[list[Host]]:
    """With a round trip, a process takes the bridge's place, and only sending can be shaped."""
    if os.geteuid() != 0:
        raise PermissionError("making network namespaces needs root")
    switch = f"thresher{os.getpid()}"
    made = [
        Host(f"{switch}-{n}", f"{_SUBNET}.{n + 1}", None if round_trip_ms else (switch, f"p{n}"))
        for n in range(count)
    ]
    with contextlib.ExitStack() as cleanup:
        for namespace in (switch, *(host.namespace for host in made)):
            _ip(f"netns add {namespace}")
            cleanup.callback(_ip, f"netns delete {namespace}")
        if round_trip_ms:
            cleanup.enter_context(_delay_line(switch, count, round_trip_ms))
        else:
            _ip(f"-n {switch} link add name br0 up type bridge")
        for n, host in enumerate(made):
            if round_trip_ms:
                _ip(f"-n {switch} link set p{n} netns {host.namespace} name eth0")
            else:
                _ip(f"-n {switch} link add p{n} type veth peer name eth0 netns {host.namespace}")
                _ip(f"-n {switch} link set p{n} master br0 up")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev eth0")
            _ip(f"-n {host.namespace} link set eth0 up")
            _ip(f"-n {host.namespace} link set lo up")
        yield made
