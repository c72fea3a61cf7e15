"""Failures: thresher's own, and those of the program around it."""

from __future__ import annotations

import signal
import sys
import threading
import traceback


class Error(RuntimeError):
    """A failure of thresher other than a bad argument.

    Attributes:
        cause: What failed, such as "rank_lost". docs/reference/client.md lists the causes.
        rank: The rank at fault, or None. Beside `shard`, the rank in which that shard runs.
        shard: The place in `servers` of the shard at fault, or None.
    """

    __module__ = "thresher"

    def __init__(
        self,
        *args: object,
        cause: str = "unknown",
        rank: int | None = None,
        shard: int | None = None,
    ) -> None:
        super().__init__(*args)
        self.cause = cause
        self.rank = rank
        self.shard = shard


def failure_under_way(*, elastic: bool = False) -> str:
    """The exception that this thread is handling, or that has ended the script; or else "".

    An elastic worker may be told to stop at any time, so its exit for SIGTERM is no failure.
    """
    error = sys.exc_info()[1]
    if error is None and not threading.main_thread().is_alive():
        error = getattr(sys, "last_value", None)
    orderly = isinstance(error, SystemExit) and (
        not error.code or (elastic and error.code == 128 + signal.SIGTERM)
    )
    if error is None or orderly or isinstance(error, GeneratorExit | StopIteration):
        return ""
    text = " ".join("".join(traceback.format_exception_only(error)).split())
    return text.encode(errors="backslashreplace").decode()
