"""Keeps forked children, such as a DataLoader's workers, from holding a shard's port.

ZeroMQ opens the shard's sockets and does not list them, so a child looks for them among its own.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

_Address = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]

_addresses: list[_Address] = []


@contextlib.contextmanager
def closed_in_children(address: str) -> Iterator[None]:
    """Within this context, a new child closes the listener at `address` and its connections."""
    host, _, port = address.rpartition(":")
    entry = ipaddress.ip_address(host.strip("[]")), int(port)
    _addresses.append(entry)
    try:
        yield
    finally:
        _addresses.remove(entry)


def _let_go() -> None:
    if not _addresses:
        return
    with open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if _is_a_shards(descriptor):
                # Objects copied from the parent still hold the number, so it must not be reused.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _is_a_shards(descriptor: int) -> bool:
    try:
        # Without SOCK_NONBLOCK, Python could change the socket's flags, which the parent shares.
        found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    except OSError:  # It is no socket.
        return False
    try:
        if found.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        if found.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
            return False
        name, port, *_ = found.getsockname()
    finally:
        found.detach()
    own = ipaddress.ip_address(name)
    own = getattr(own, "ipv4_mapped", None) or own
    return any(port == at and (host.is_unspecified or host == own) for host, at in _addresses)


os.register_at_fork(after_in_child=_let_go)
