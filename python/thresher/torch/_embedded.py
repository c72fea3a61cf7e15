"""Starts one shard on each node, inside the training processes.

A shard is a thread of its rank and not a child process, so that the rank reaches it through memory.
That spares encrypting and decrypting the rank's own share of each exchange.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import thresher
from thresher import _options
from thresher.torch import _network
from thresher.torch._group import Group


@dataclass(frozen=True)
class Placement:
    """Where an embedded shard listens, and what the other ranks are told."""

    interface: str | None = None
    advertise: str | None = None
    port: int = 0
    metrics_port: int | None = None

    def or_from_environment(self) -> Placement:
        interface = self.interface or os.environ.get("THRESHER_INTERFACE") or None
        port = self.metrics_port
        if port is None and (text := os.environ.get("THRESHER_METRICS_PORT")):
            if not text.strip().isdecimal():
                raise ValueError(f"THRESHER_METRICS_PORT is {text!r}; expected a port number")
            port = int(text)
        return Placement(interface, self.advertise, self.port, port)


@dataclass(frozen=True)
class _Whereabouts:
    node: str
    loopback: str
    address: str | None
    public_key: str


def check_shards(external: bool, placement: Placement, options: Mapping[str, Any]) -> None:
    """Refuses options that do not apply. `external` says whether the user has given `servers`."""
    if external and placement != Placement():
        raise ValueError(
            "interface, advertise, port and metrics_port are for embedded shards, "
            "but servers or THRESHER_SERVERS is set, or url or THRESHER_URL"
        )
    if not external and (given := sorted(options.keys() & _options.KEYS)):
        raise ValueError(f"{given[0]} is for running shards; embedded ones make their own keys")


def check_agreement(external: list[bool]) -> None:
    """`external` says for each rank whether it was given `servers`."""
    if any(external) != all(external):
        raise ValueError(
            f"rank {external.index(True)} has servers and rank {external.index(False)} has none; "
            "pass servers, or set THRESHER_SERVERS, on every rank or on none"
        )


def start_shards(
    group: Group, placement: Placement, cleanup: contextlib.ExitStack
) -> tuple[dict[str, Any], thresher.Server | None]:
    """Returns a client's options for reaching the shards, and this rank's own shard if it has one.

    Each rank makes a key for this run, which its shard uses too. Only public keys leave a process.
    The shard runs until `cleanup` is closed.
    """
    public_key, secret_key = thresher.generate_keys()

    def locate() -> _Whereabouts:
        nonlocal placement
        placement = placement.or_from_environment()
        return _locate(placement, public_key)

    ranks = group.gather(locate)
    first_of_node = [other.node for other in ranks].index(ranks[group.rank].node)
    server = None

    def start() -> str | None:
        nonlocal server
        if group.rank != first_of_node:
            return None
        host = _choose_host(ranks, group.rank, placement)
        metrics = None if placement.metrics_port is None else f"{host}:{placement.metrics_port}"
        allowed_keys = [other.public_key for other in ranks]
        server = _serve(f"{host}:{placement.port}", metrics, secret_key, allowed_keys, cleanup)
        return _advertised(server.address, placement.advertise)

    addresses = group.gather(start)
    hosts = [rank for rank, address in enumerate(addresses) if address is not None]
    return {
        "servers": [addresses[rank] for rank in hosts],
        "server_keys": [ranks[rank].public_key for rank in hosts],
        "server_ranks": hosts,
        "key": secret_key,
    }, server


def host_of_first(group: Group, placement: Placement) -> str:
    """The address at which the group's other ranks can reach its first."""
    placement = placement.or_from_environment()
    if placement.interface in ("0.0.0.0", "::"):
        placement = Placement()
    ranks = group.gather(lambda: _locate(placement, ""), "has no address")
    if all(each.loopback == ranks[0].loopback for each in ranks):
        return "127.0.0.1"
    hosts = group.gather(lambda: group.rank == 0 and _choose_host(ranks, 0, placement), "failed")
    return str(hosts[0])


def start_alone(cleanup: contextlib.ExitStack) -> tuple[dict[str, Any], thresher.Server]:
    """As `start_shards`, for a job's only worker, which has no process group.

    Any user of the machine can reach loopback, so this shard needs a key too.
    """
    public_key, secret_key = thresher.generate_keys()
    server = _serve("127.0.0.1:0", None, secret_key, [public_key], cleanup)
    return {
        "servers": [server.address],
        "server_keys": [public_key],
        "server_ranks": [0],
        "key": secret_key,
    }, server


def _serve(
    listen: str,
    metrics_listen: str | None,
    secret_key: str,
    allowed_keys: list[str],
    cleanup: contextlib.ExitStack,
) -> thresher.Server:
    server = thresher.Server(
        listen,
        metrics_listen=metrics_listen,
        key=secret_key,
        allowed_keys=allowed_keys,
        keys_share_jobs=True,
    )
    return cleanup.enter_context(server)


def _locate(placement: Placement, public_key: str) -> _Whereabouts:
    if placement.interface is not None:
        address: str | None = _network.address_of(placement.interface)
    else:
        address = _network.address_towards(os.environ.get("MASTER_ADDR", "127.0.0.1"))
    return _Whereabouts(_network.node_id(), _network.loopback_id(), address, public_key)


def _choose_host(ranks: list[_Whereabouts], rank: int, placement: Placement) -> str:
    own = ranks[rank]
    alone = all(other.loopback == own.loopback for other in ranks)
    if alone and placement.interface is None and placement.advertise is None:
        return "127.0.0.1"
    if own.address is not None:
        return own.address
    # On the master itself, MASTER_ADDR often resolves to loopback. Try a route to another rank.
    for other in ranks:
        if other.address is not None and (address := _network.address_towards(other.address)):
            return address
    if alone:
        return "127.0.0.1"
    if address := _network.address_towards(socket.gethostname()):
        return address
    raise ValueError("cannot tell which address the other nodes can reach; pass interface=")


def _advertised(bound: str, advertise: str | None) -> str:
    host, _, port = bound.rpartition(":")
    if advertise is None:
        if host in ("0.0.0.0", "[::]"):
            raise ValueError(f"other ranks cannot connect to {host}; pass advertise= too")
        return bound
    has_port = ":" in advertise.rpartition("]")[2]
    return advertise if has_port else f"{advertise}:{port}"
