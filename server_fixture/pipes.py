"""A child process uses this module to answer the server. Each request and each reply is one line of JSON."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import orjson


def answer_until_closed(descriptor: int, answer: Callable[..., Any]) -> None:
    """Call ``answer`` with each request's items. Returns when the server closes the socket, or dies."""
    with (
        socket.socket(fileno=descriptor) as connection,
        connection.makefile("rb") as lines,
        contextlib.suppress(ConnectionError),
    ):
        for line in lines:
            if line.endswith(b"\n"):
                connection.sendall(orjson.dumps(answer(*orjson.loads(line))) + b"\n")
