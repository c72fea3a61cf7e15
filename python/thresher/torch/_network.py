"""Which node and which network this process is on. Nothing here sends a packet."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

_SIOCGIFADDR = 0x8915


def _machine_id() -> str:
    """Host names will not do: containers on one machine differ in them, and clones share them."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def loopback_id() -> str:
    """Equal for processes that share a loopback interface, whatever their host names."""
    return f"{_machine_id()}/{Path('/proc/self/ns/net').stat().st_ino}"


def node_id() -> str:
    """Equal for the processes of one node. A launcher may divide a machine into several nodes."""
    for variable in ("GROUP_RANK", "NODE_RANK"):
        if value := os.environ.get(variable):
            return f"{_machine_id()}/node {value}"
    # Slurm counts nodes within one of its jobs, and a process group can span several.
    slurm = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_NODEID")
    return "/".join([loopback_id(), *filter(None, map(os.environ.get, slurm))])


def address_towards(host: str) -> str | None:
    """The local IPv4 address from which `host` is reached, unless that is loopback."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        address: str = probe.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


def address_of(interface: str) -> str:
    """The IPv4 address of a network interface. An IP address stands for itself."""
    with contextlib.suppress(ValueError):
        return f"[{interface}]" if ipaddress.ip_address(interface).version == 6 else interface
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            known = ", ".join(name for _, name in socket.if_nameindex())
            raise ValueError(
                f"interface is {interface!r}; expected an IP address, or one of {known} "
                "that has an IPv4 address"
            ) from None
    return socket.inet_ntoa(reply[20:24])
