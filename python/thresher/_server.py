"""A shard inside the Python process."""

from __future__ import annotations

import weakref

from thresher import _core


class Server:
    """Serves any number of jobs on a thread of its own, until it is closed.

    `listen` and `metrics_listen` are host:port, and port 0 picks a free one. Metrics are off with
    `metrics_listen=None`. Traffic is not encrypted, so listening for workers on any address but
    loopback needs `insecure=True`.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        metrics_listen: str | None = "127.0.0.1:0",
        insecure: bool = False,
    ) -> None:
        self._native = _core.Server(listen, metrics_listen or "", insecure)
        weakref.finalize(self, self._native.close)

    @property
    def address(self) -> str:
        return self._native.address

    @property
    def metrics_address(self) -> str | None:
        return self._native.metrics_address or None

    def close(self) -> None:
        """Stops, once workers have collected the results that are under way."""
        self._native.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
