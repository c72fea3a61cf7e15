"""Prints what a user's program can name: Python's names and parameters, flags, and metrics.

surface.txt is its output for the last release.
"""

import contextlib
import http.client
import inspect
import re
import subprocess
import sys

import numpy as np

import thresher
import thresher.torch

# Only `register` and `attach` can make these: their constructors take private types.
NOT_MADE_BY_USERS = (thresher.torch.Hook, thresher.torch.Portable, thresher.torch.Replica)
COMMANDS = ("serve", "doctor", "status", "keygen", "bench", "plan")


def describe(name, value):
    """A name, its members, and each parameter with its place or kind and its default."""
    yield name
    if inspect.isclass(value):
        for member in vars(value):
            constructor = member == "__init__" and value not in NOT_MADE_BY_USERS
            if constructor or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            where = place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.name
            yield f"{name} {each.name} {where} {each.default!r}"


def python_names():
    for module in (thresher, thresher.torch):
        for public in module.__all__:
            yield from describe(f"{module.__name__}.{public}", getattr(module, public))


def flags():
    for command in COMMANDS:
        arguments = [sys.executable, "-m", "thresher", command, "--help"]
        usage = subprocess.check_output(arguments, text=True)
        for flag in re.findall(r"--[a-z-]+|THRESHER_\w+", usage):
            yield f"thresher {command} {flag}"


def metrics():
    """A job's families are shown only while it runs."""
    with (
        thresher.Server(metrics_listen="127.0.0.1:0") as server,
        thresher.Client(servers=server.address, tensors={"v": 100}) as client,
        contextlib.closing(http.client.HTTPConnection(server.metrics_address)) as web,
    ):
        client.all_reduce(np.ones(100, "f"))
        web.request("GET", "/metrics")
        return re.findall(r"# TYPE (.*)", web.getresponse().read().decode())


def surface():
    return {*python_names(), *flags(), *metrics()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
