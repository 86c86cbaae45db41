"""Finds a port for a process that is about to start."""

import contextlib
import random
import socket

from envusers.core.errors import SetupError

_PORTS_BELOW_EPHEMERAL = range(10_000, 32_768)


def free_port() -> int:
    """Find a loopback port that another process can bind soon.

    It lies below the range that the system gives to outgoing connections, so none of those can take it first.
    """
    for port in random.SystemRandom().sample(_PORTS_BELOW_EPHEMERAL, 200):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SetupError("no free port was found on loopback: check that its interface is up")
