"""Pings a WebSocket server in the way of the `websockets` library, which OpenEnv's official client uses."""

from collections.abc import Callable
from time import perf_counter

from envusers.core.failures import known_failure


class Pinger:
    """Sends one ping at a time. The socket calls `act` when `due` has come, whether it is in a call or idle."""

    __slots__ = ("_awaited", "_count", "_interval_s", "_send", "_sent_at", "_timeout_s", "due")

    def __init__(self, send: Callable[[bytes], None], interval_s: float, timeout_s: float) -> None:
        self._send = send
        self._interval_s, self._timeout_s = interval_s, timeout_s
        self._count = 0
        self._awaited: bytes | None = None
        """The payload of the ping that has no pong yet."""
        self._sent_at = 0.0
        self.due = perf_counter() + interval_s
        """The time of the next ping, or else the deadline of the awaited pong."""

    def act(self, has_unread: bool) -> None:
        """Send the next ping, or fail for a missing pong.

        Unread bytes are read first. They may hold the pong, and a new pong would replace their timestamp.
        """
        if has_unread:
            return
        if self._awaited is not None:
            raise known_failure("pong_missed", f"{self._timeout_s:g} s")
        self._count += 1
        self._awaited, self._sent_at = self._count.to_bytes(4), perf_counter()
        self.due = self._sent_at + self._timeout_s
        self._send(self._awaited)

    def receive_pong(self, payload: bytes, arrived_at: float | None) -> None:
        """`arrived_at` is None if the time is unknown. The pong then counts as having arrived in time."""
        if payload == self._awaited:
            if arrived_at is not None and arrived_at > self.due:
                raise known_failure("pong_missed", f"{self._timeout_s:g} s")
            self._awaited, self.due = None, self._sent_at + self._interval_s
