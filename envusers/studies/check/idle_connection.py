"""Measures how long the server keeps an idle HTTP connection open."""

import contextlib
import time
from collections.abc import Callable
from typing import TypedDict

from envusers.core.errors import EnvFailure
from envusers.transport.clock import CallClock, Expired
from envusers.transport.http import Connection
from envusers.transport.target import Target

# A 404 will do as well. The servers that have this route answer it without building an env.
_ROUTE = "/health"
_POLL_S = 0.05


class IdleConnectionResult(TypedDict):
    """This is `idle_connection` in `check.json`."""

    closed_after_s: float | None
    """This is None if the connection was still open when the watch ended, and 0 if the server never keeps one."""
    watched_s: float
    client: str | None
    """This names the protocol's official client, if it is known to reuse connections."""
    client_reuses_for_s: float | None


class IdleConnection:
    """This makes one request, and then watches its connection for up to `longest_s`. Call `close` at the end."""

    def __init__(self, target: Target, timeout_s: float, longest_s: float, token_header: str | None = None) -> None:
        self._connection = Connection(target, CallClock(), token_header)
        self._longest_s = longest_s
        self.closed_after_s: float | None = None
        self.watched_s = 0.0
        self.answered = False
        self._connection.clock.begin(timeout_s)
        with contextlib.suppress(EnvFailure, Expired):
            response = self._connection.request("GET", target.address.route(_ROUTE))
            response.body()
            # After an error, a server may close the connection at once, whatever its keep-alive time is.
            self.answered = response.status < 400 or response.status in (404, 405)
        self._idle_since = time.monotonic()
        if self._connection.socket is None:
            self.closed_after_s = 0.0

    @property
    def _is_over(self) -> bool:
        return not self.answered or self.closed_after_s is not None or self.watched_s >= self._longest_s

    def look(self) -> None:
        """Notice whether the server has closed the connection. The time is as exact as these calls are frequent."""
        if not self._is_over and (socket := self._connection.socket):
            self.watched_s = time.monotonic() - self._idle_since
            if socket.has_unread():
                self.closed_after_s = self.watched_s

    def watch_to_the_end(self, sleep: Callable[[float], None] = time.sleep) -> None:
        while not self._is_over:
            sleep(_POLL_S)
            self.look()

    def close(self) -> None:
        self._connection.drop()
        self._connection.clock.close()


def closes_too_soon(found: IdleConnectionResult) -> bool:
    """Return whether the official client could send a call on a connection that the server is just closing.

    The measured time is late by up to one poll, so a server with the same limit as the client gets no warning.
    """
    closed_s, reused_s = found["closed_after_s"], found["client_reuses_for_s"]
    return bool(closed_s and reused_s and closed_s < 0.95 * reused_s)


def describe_idle_connection(found: IdleConnectionResult) -> str:
    closed_s, reused_s, client = found["closed_after_s"], found["client_reuses_for_s"], found["client"]
    if closed_s == 0:
        return "The server closes each HTTP connection after one request, so no call can meet a stale one."
    if closed_s is None:
        still_open = f"An idle HTTP connection was still open after {found['watched_s']:.1f} s."
        if reused_s and found["watched_s"] < reused_s:
            return f"{still_open} Cannot tell whether it lasts the {reused_s:g} s for which {client} reuses one."
        return still_open + (f" That outlasts the {reused_s:g} s for which {client} reuses one." if reused_s else "")
    closes = f"The server closes an idle HTTP connection after {closed_s:.1f} s"
    if reused_s is None:
        return f"{closes}. A trainer's connection pool must give connections up sooner than that."
    if not closes_too_soon(found):
        return f"{closes}, and {client} gives one up after {reused_s:g} s."
    return (
        f"{closes}, but {client} reuses one for up to {reused_s:g} s. A call that is sent just as the server closes "
        f"fails or is sent twice. Raise the keep-alive time of the server and of any proxy above {reused_s:g} s (in "
        "uvicorn, --timeout-keep-alive)."
    )
