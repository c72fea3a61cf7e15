"""A shard inside the Python process."""

from __future__ import annotations

import weakref

from thresher import _core, _fields

# The defaults are those of C++'s ServerOptions, but for the addresses.
_DEFAULT = _core.ServerOptions()


class Server:
    """Serves any number of jobs on a thread of its own, until it is closed.

    `listen` and `metrics_listen` are host:port, and port 0 picks a free one. Metrics are off with
    `metrics_listen=None`. Listening for workers on any address but loopback needs `key` and
    `allowed_keys`, or else `insecure=True`. docs/reference/servers.md describes the options.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        metrics_listen: str | None = "127.0.0.1:0",
        key: _fields.Keys = None,
        allowed_keys: _fields.Keys = None,
        keys_share_jobs: bool = _DEFAULT.keys_share_jobs,
        insecure: bool = _DEFAULT.insecure,
        max_jobs: int = _DEFAULT.max_jobs,
        max_buffered_bytes: int = _DEFAULT.max_buffered_bytes,
    ) -> None:
        options = _core.ServerOptions()
        _fields.assign(
            options,
            {
                "listen": listen,
                "metrics_listen": metrics_listen or "",
                "key": _fields.key_source("key", key),
                "allowed_keys": _fields.key_source("allowed_keys", allowed_keys),
                "keys_share_jobs": keys_share_jobs,
                "insecure": insecure,
                "max_jobs": max_jobs,
                "max_buffered_bytes": max_buffered_bytes,
            },
        )
        self._native = _core.Server(options)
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
