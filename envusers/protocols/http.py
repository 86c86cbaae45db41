"""HTTP on geventhttpclient, the engine of Locust's FastHttpUser, with our wire in place of its connection pool.

That gives HTTP the kernel's clock and one deadline for a whole call, and it rules out the client's own retries.
"""

from collections.abc import Callable, Iterator, Mapping
from http.cookies import CookieError, SimpleCookie
from math import inf
from time import monotonic
from typing import Any

from geventhttpclient.client import HTTPClient
from geventhttpclient.response import HTTPConnectionClosed, HTTPParseError, HTTPProtocolViolationError

from envusers.core.errors import EnvFailure
from envusers.protocols.client import Client
from envusers.protocols.link import Link
from envusers.protocols.replies import decode, encode, malformed, status_failure, too_large
from envusers.protocols.target import LONGEST_IDLE_S, Target
from envusers.protocols.wire import LARGEST_HEAD, Wire

_PARSE_ERRORS = (HTTPParseError, HTTPProtocolViolationError, HTTPConnectionClosed, ValueError)


class Response:
    """A response whose body is still to be read."""

    def __init__(self, parsed: Any, lease: "_Lease", limit: int) -> None:
        self._lease = lease
        self._limit = limit
        self._parsed = parsed
        self.status: int = parsed.status_code

    def header(self, name: str) -> str:
        value = self._parsed.get(name, "")
        return str(value[-1] if isinstance(value, list) else value)

    def chunks(self) -> Iterator[bytes]:
        """The body as it arrives."""
        limit, total = self._limit, 0
        try:
            if (self._parsed.content_length or 0) > limit:
                raise too_large(limit)
            while True:
                # A read returns once it has as much as it was asked for: one byte waits, and the rest is there.
                chunk = self._parsed.read(1)
                chunk += self._parsed.read(len(self._parsed._body_buffer))
                if not chunk:
                    return
                total += len(chunk)
                if total > limit:
                    raise too_large(limit)
                yield bytes(chunk)
        except _PARSE_ERRORS as error:
            raise self._lease.broken(error) from None

    def body(self) -> bytes:
        return b"".join(self.chunks())


class Connection:
    """One keep-alive connection, opened on demand."""

    def __init__(self, target: Target, link: Link) -> None:
        self.target = target
        self._link = link
        self._wire: Wire | None = None
        self._idle_since: float | None = None
        self._cookies: dict[str, str] = {}
        self._client: Any = HTTPClient(target.address.hostname, target.address.port, headers=target.headers)
        self._client.default_headers["Host"] = target.address.netloc

    def open(self) -> Wire:
        """A connection that is safe to send on. One that the server closed while it was idle is no failure."""
        if self._wire is not None and not self._is_reusable(self._wire):
            self.drop()
        if self._wire is None:
            self._wire = Wire(self.target, self._link)
            self._idle_since = monotonic()
        return self._wire

    def _is_reusable(self, wire: Wire) -> bool:
        """Also learns how long the server keeps a connection, so that a call does not race its closing."""
        if self._idle_since is None:
            return False
        idle_s, limit_s = monotonic() - self._idle_since, self.target.idle_limit_s
        if wire.is_stale():
            self.target.idle_limit_s = min(limit_s, idle_s * 0.8)
            return False
        if idle_s >= limit_s:
            # It is still open, so the close that lowered the limit may have had another cause.
            self.target.idle_limit_s = min(LONGEST_IDLE_S, idle_s * 1.05)
        return idle_s < limit_s

    def request(self, method: str, resource: str, message: object = None, headers: Mapping[str, str] = {}) -> Response:
        """Send `message` as JSON, and read the response's head."""
        body, headers = b"", dict(headers)
        if message is not None:
            body, headers["Content-Type"] = encode(message), "application/json"
        if self._cookies:
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in self._cookies.items())
        lease = self._client._connection_pool = _Lease(self.open(), self._take_back)
        self._idle_since = None
        try:
            parsed = self._client.request(method, resource, body, headers)
        except _PARSE_ERRORS as error:
            raise lease.broken(error) from None
        finally:
            # A cycle would keep each finished session until a full collection.
            self._client._connection_pool = None
        lease.head_left = inf
        if cookies := parsed.get("set-cookie"):
            self._keep_cookies(cookies)
        return Response(parsed, lease, self.target.settings.max_reply_size)

    def _keep_cookies(self, lines: str | list[str]) -> None:
        """Load balancers use cookies to keep a session on one replica."""
        for line in [lines] if isinstance(lines, str) else lines:
            try:
                self._cookies.update({name: morsel.coded_value for name, morsel in SimpleCookie(line).items()})
            except CookieError:
                continue

    def _take_back(self) -> None:
        if self.target.settings.new_connection_per_call:
            self.drop()
        self._idle_since = monotonic()

    def drop(self, reset: bool = False) -> None:
        if self._wire is not None:
            self._wire.close(reset=reset)
            self._wire = None


class _Lease:
    """The wire for one request. To geventhttpclient it is both the pool and the pool's only socket."""

    size = 0

    def __init__(self, wire: Wire, take_back: Callable[[], None]) -> None:
        self.head_left: float = LARGEST_HEAD
        self.sendall = wire.send
        self._wire = wire
        self._take_back = take_back
        self._taken = self._ended = False

    def get_socket(self) -> "_Lease":
        if self._taken:
            # The client asks again only in order to retry.
            raise self.broken(None)
        self._taken = True
        return self

    def return_socket(self, lease: "_Lease") -> None:
        self._take_back()

    def release_socket(self, lease: "_Lease") -> None:
        """The wire is not fit for reuse. Its connection closes it later, so that an abort can choose how."""

    def recv(self, size: int) -> bytes:
        if self.head_left < 0:
            raise malformed("the reply has oversized headers")
        data = self._wire.recv()
        self._ended = not data
        self.head_left -= len(data)
        return data

    def broken(self, error: Exception | None) -> EnvFailure:
        if self._ended:
            return EnvFailure("disconnected", "the connection was dropped")
        return malformed("the reply is not valid HTTP", str(error))


class HttpClient(Client):
    """A base for protocols that send JSON over HTTP. It brings TLS, headers, deadlines and the kernel's clock."""

    request_type = "HTTP"
    keeps_deadline = True

    def __init__(self, target: Target, link: Link) -> None:
        super().__init__(target, link)
        self._connection = Connection(target, link)

    def connect(self) -> None:
        self._connection.open()

    def post(self, route: str, message: object) -> dict[str, Any]:
        """POST JSON to a route of the host, and return the JSON object of a 2xx reply. Anything else fails."""
        return json_of(*self._call("POST", route, message))

    def _call(self, method: str, route: str, message: object = None) -> tuple[int, bytes]:
        response = self._connection.request(method, self.target.address.route(route), message)
        return response.status, response.body()

    def drop(self, *, reset: bool = False) -> None:
        self._connection.drop(reset)


def json_of(status: int, body: bytes) -> dict[str, Any]:
    if not 200 <= status < 300:
        raise status_failure(status, body, otherwise="server_error" if status >= 500 else "protocol")
    return decode(body)
