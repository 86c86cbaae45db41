"""The interface of a WebSocket engine, and what both engines share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from math import inf

from envusers.core.errors import EnvFailure
from envusers.transport.clock import CallClock
from envusers.transport.cookies import Cookies
from envusers.transport.headers import USER_AGENT, header_lines
from envusers.transport.messages import status_failure
from envusers.transport.pings import Pinger
from envusers.transport.replica_names import replicas_in_head
from envusers.transport.target import Target
from envusers.transport.timed_socket import TimedSocket

Upgrade = Callable[[bytes], tuple[bytes, bytes]]
"""This sends a handshake, and returns the head of the 101 answer and the bytes that came after it."""

_HOST_LINE = re.compile(rb"(?<=\n)Host: .*\n")
_HANDSHAKE_HEADERS = ("connection", "upgrade", "sec-websocket-key", "sec-websocket-version")
_NORMAL_CODES = (1000, 1005)
_CLOSE_REASONS = {
    1009: "closed with 1009: a message was too large for the server",
    1011: "closed with 1011: a server error or a ping timeout",
    1012: "closed with 1012: the server is restarting",
    1013: "closed with 1013: the server is overloaded",
}
READ_SIZE_AFTER_PING = 256
"""Small reads mean that a flood of pings is answered a few at a time, between other users' turns."""


class Closed(EnvFailure):
    """The server ended the connection: with a close frame and its `code`, or without one."""

    def __init__(self, code: int | None = None, words: object = "") -> None:
        self.normal = code in _NORMAL_CODES
        if code is None:
            super().__init__("disconnected", "the connection was dropped")
        else:
            reason = _CLOSE_REASONS.get(code, "the server closed the connection")
            super().__init__("capacity" if code == 1013 else "disconnected", reason, words or f"close code {code}")


class WebSocket(ABC):
    """One connection. Every method keeps the clock's deadline and raises EnvFailure."""

    def __init__(self, target: Target, clock: CallClock, resource: str, cookies: Cookies) -> None:
        self._clock = clock
        self._limit = target.settings.max_reply_size
        self.socket = TimedSocket(target, clock)
        given = {name: value for name, value in target.headers.items() if name.lower() not in _HANDSHAKE_HEADERS}
        try:
            lines = header_lines({"Host": target.address.netloc}, USER_AGENT, given) + cookies.header_line(resource)
            url = f"ws{'s' * target.address.tls}://{target.address.netloc}{resource}"
            self.handshake(target, url, partial(self._upgrade, lines, target.replica_headers))
        except BaseException:
            self.socket.close()
            raise
        if (official := target.imitated) is not None and official.ping_s:
            self.socket.pinger = Pinger(self.send_ping, official.ping_s, official.pong_s or inf)

    @abstractmethod
    def handshake(self, target: Target, url: str, upgrade: Upgrade) -> None: ...

    @abstractmethod
    def send(self, text: bytes) -> None:
        """Send UTF-8 text as one message."""

    @abstractmethod
    def receive(self) -> bytes | bytearray:
        """The next text message, undecoded. Answers pings, and can be called again after Expired or Woken."""

    @abstractmethod
    def send_ping(self, payload: bytes) -> None: ...

    @abstractmethod
    def send_close(self) -> None:
        """Begin the closing handshake."""

    @property
    @abstractmethod
    def has_unread(self) -> bool:
        """Whether more was read from the socket than `receive` has returned."""

    def drop(self, reset: bool) -> None:
        self.socket.close(reset=reset)
        # The pinger refers back to this object, and that cycle would wait for a full garbage collection.
        self.socket.pinger = None

    def _receive_pong(self, payload: bytes) -> None:
        self._clock.heard_from_server()
        if self.socket.pinger is not None:
            # If later bytes were read with the pong, the timestamp is theirs.
            self.socket.pinger.receive_pong(payload, None if self.has_unread else self._clock.arrived_at())

    def _upgrade(self, our_lines: bytes, replica_headers: frozenset[bytes], request: bytes) -> tuple[bytes, bytes]:
        """Send a library's handshake, with our header lines in place of its Host line."""
        self.socket.send(_HOST_LINE.sub(lambda _: our_lines, request, 1))
        status, head, rest = self.socket.read_head()
        self._clock.replicas = replicas_in_head(head, replica_headers, status) or self._clock.replicas
        if status != 101:
            raise status_failure(status, rest or head.partition(b"\r\n")[0], otherwise="connect")
        return head, rest


def bad_frame(detail: object) -> EnvFailure:
    return EnvFailure("protocol", "a WebSocket frame was invalid", detail)


def bad_handshake(detail: object) -> EnvFailure:
    return EnvFailure("connect", "the WebSocket handshake was invalid", detail)


def binary_message() -> EnvFailure:
    return EnvFailure("protocol", "the reply was a binary message")
