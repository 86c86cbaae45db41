"""The cookies of one session, kept as RFC 6265 describes. Load balancers use them to keep a session on one replica.

A session talks to one server, so `Domain` and `Secure` are ignored and a name has one value. The standard library's
jar would cost more CPU than the rest of a call.
"""

import re
from email.utils import mktime_tz, parsedate_tz
from math import inf
from time import time

from envusers.transport.messages import malformed

_MOST_COOKIES = 180
_MAX_AGE = re.compile(r"-?[0-9]+")


class Cookies(dict[str, str]):
    """The cookies' values by name. A cookie that is put here directly is sent with every request."""

    __slots__ = ("_limits",)

    def __init__(self, header: str = "") -> None:
        """Start with the cookies of the user's own Cookie header."""
        self._limits: dict[str, tuple[str, float]] = {}
        """The path and the time of expiry of each cookie that the server set."""
        for pair in header.split(";"):
            name, equals, value = pair.partition("=")
            if equals:
                self[name.strip()] = value.strip()

    def receive(self, header: str, resource: str) -> None:
        """Apply one Set-Cookie header from the response to a request for `resource`."""
        pair, *attributes = header.split(";")
        name, equals, value = pair.partition("=")
        if not equals or not (name := name.strip()):
            return
        path, by_age, by_date, now = "", None, inf, time()
        for attribute in attributes:
            key, _, text = attribute.partition("=")
            key, text = key.strip().lower(), text.strip()
            if key == "path":
                path = text
            elif key == "max-age" and _MAX_AGE.fullmatch(text):
                by_age = now + float(text)
            elif key == "expires":
                by_date = _time_of(text)
        if not path.startswith("/"):
            path = resource.partition("?")[0].rpartition("/")[0] or "/"
        if (expiry := by_date if by_age is None else by_age) > now:
            self[name], self._limits[name] = value.strip(), (path.removesuffix("/") + "/", expiry)
            if len(self) > _MOST_COOKIES:
                self._forget(next(iter(self)))
        else:
            self._forget(name)

    def _forget(self, name: str) -> None:
        self.pop(name, None)
        self._limits.pop(name, None)

    def header_line(self, resource: str) -> bytes:
        """The Cookie line of a request for `resource`, or nothing if no cookie applies to it."""
        now, asked, pairs = time(), resource.partition("?")[0] + "/", []
        for name, value in self.items():
            path, expiry = self._limits.get(name, ("/", inf))
            if expiry > now and asked.startswith(path):
                pairs.append(f"{name}={value}")
        if "\n" in (text := "; ".join(pairs)) or "\r" in text:
            raise malformed("a cookie cannot be sent, because it holds a line break")
        return f"Cookie: {text}\r\n".encode("latin-1", "replace") if pairs else b""


def _time_of(date: str) -> float:
    """A date that cannot be read is ignored, so the cookie then lasts for the session."""
    try:
        parts = parsedate_tz(date)
        return inf if parts is None else mktime_tz(parts)
    except (ValueError, OverflowError):
        return inf
