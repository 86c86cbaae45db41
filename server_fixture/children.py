"""Starts child processes and sends requests to them."""

import asyncio
import socket
import subprocess
import sys
from collections import deque
from typing import Any, Self

import orjson

from .faults import EnvError


def spawn(module: str, *arguments: object) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a module of this package with one end of a socket pair as its stdin, and return the other end.

    The child gets a process group of its own. Ctrl-C therefore reaches only the server, which then stops the child.
    """
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]
    with theirs:
        return subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, process_group=0), ours


class ChildConnection(asyncio.Protocol):
    """This sends requests to a child that runs ``pipes.answer_until_closed``.

    The reply to a cancelled request is discarded, so every later request still gets its own reply.
    """

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[bytes | None]] = deque()
        self._partial = b""

    @classmethod
    async def from_socket(cls, connected: socket.socket) -> Self:
        transport, connection = await asyncio.get_running_loop().create_unix_connection(cls, sock=connected)
        connection._transport = transport
        return connection

    @property
    def alive(self) -> bool:
        return not self._transport.is_closing()

    @property
    def queue_depth(self) -> int:
        return len(self._waiting)

    async def ask(self, *request: object) -> Any:
        """Return the child's answer. Raises EnvError if the child is gone."""
        if self.alive:
            self._transport.write(orjson.dumps(request) + b"\n")
            reply = asyncio.get_running_loop().create_future()
            self._waiting.append(reply)
            if line := await reply:
                return orjson.loads(line)
        raise EnvError("the environment's process is not running")

    def close(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            self._deliver(line)

    def connection_lost(self, exc: Exception | None) -> None:
        while self._waiting:
            self._deliver(None)

    def _deliver(self, line: bytes | None) -> None:
        reply = self._waiting.popleft()
        if not reply.cancelled():
            reply.set_result(line)
