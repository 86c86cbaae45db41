"""The child's side of a socket to the server: one line of JSON in, one line out."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import orjson


def answer_until_closed(descriptor: int, answer: Callable[..., Any]) -> None:
    """Call ``answer`` with each request's items. Returns when the server closes the socket, or dies."""
    with socket.socket(fileno=descriptor) as link, link.makefile("rb") as lines, contextlib.suppress(ConnectionError):
        for line in lines:
            if line.endswith(b"\n"):
                link.sendall(orjson.dumps(answer(*orjson.loads(line))) + b"\n")
