"""The process that loads Locust once, and forks for each request of `launch/warm.py`.

Its standard input is a socket, over which each request brings a channel and a file for the fork's output.
"""

import gc
import inspect
import os
import pickle
import pkgutil
import posix
import sys
from importlib import import_module

from envusers.harness import main  # noqa: F401  # This loads Locust, which must come first.

# isort: split
import _socket
import socket

import gevent

from envusers.core.settings import Settings
from envusers.core.versions import RECORDED, version
from envusers.harness import parent
from envusers.launch.warm import ForkRequest
from envusers.runs.page import page_template

# The listeners and the user classes are left out, because importing them changes what Locust does.
_MODULES = (
    "envusers.harness.master.coordinator",
    "envusers.harness.requests",
    "envusers.harness.web.start_form",
    "envusers.runs.report",
    "envusers.studies.options",
    "envusers.users.runner",
    "gevent.fileobject",
    "gevent.resolver.thread",
    "gevent.threadpool",
    "jsonschema_rs",
)


def load() -> None:
    """Do now what every run would do at its start or at its end."""
    for module in _MODULES:
        import_module(module)
    for package in RECORDED:
        version(package)
    page_template()
    Settings()
    # Locust calls this when it stops, and the first call resolves the path of every module.
    inspect.stack()
    gc.freeze()


def serve() -> None:
    """Return only in a fork, once it has done its work. The calls here bypass gevent, whose loop must not start."""
    control = _socket.socket(fileno=posix.dup(0))
    control.setblocking(True)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:  # type: ignore[arg-type]
        if not posix.fork():
            control.close()
            _work(*descriptors)
            return
        for descriptor in descriptors:
            posix.close(descriptor)
        posix.waitpid(-1, os.WNOHANG)
    posix._exit(0)


def _work(channel: int, output: int) -> None:
    """Fork once more. The first fork only waits for the second, to report how it ended."""
    os.set_blocking(channel, True)
    os.set_inheritable(channel, False)
    parent.connect(channel)
    if pid := posix.fork():
        parent.tell("exit", os.waitstatus_to_exitcode(posix.waitpid(pid, 0)[1]))
        posix._exit(0)
    os.setsid()
    gevent.reinit()
    parent.tell("pid", os.getpid())
    with open(os.devnull) as nothing:
        for stream, given in enumerate((nothing.fileno(), output, output)):
            posix.dup2(given, stream)
    posix.close(output)
    with open(channel, "rb", closefd=False) as file:
        request: ForkRequest = pickle.load(file)
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    pkgutil.resolve_name(request.function)(*request.arguments)


if __name__ == "__main__":
    load()
    serve()
