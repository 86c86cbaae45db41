"""HTTP/1.1 on a timed socket, with httptools as the parser.

That gives HTTP the kernel's clock and one deadline for a whole call. Nothing is ever retried.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from http.cookies import CookieError, SimpleCookie
from time import monotonic

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from envusers.core.errors import EnvFailure
from envusers.transport.clock import CallClock
from envusers.transport.messages import encode, malformed, too_large
from envusers.transport.target import LONGEST_IDLE_S, Target
from envusers.transport.timed_socket import LARGEST_HEAD, TimedSocket


class Response:
    """A response whose head has been read. Its body is read on demand.

    The methods named `on_*` are the parser's callbacks.
    """

    __slots__ = (
        "_connection",
        "_ended",
        "_has_body",
        "_has_head",
        "_parser",
        "_pieces",
        "_reusable",
        "_size",
        "headers",
        "status",
    )

    def __init__(self, connection: "Connection", *, has_body: bool = True) -> None:
        self._has_body = has_body
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        """The names are in lower case."""
        self._connection = connection
        self._pieces: list[bytes] = []
        self._size = 0
        self._has_head = self._ended = self._reusable = False
        self._parser: HttpResponseParser | None = HttpResponseParser(self)
        read_bytes = 0
        while not self._has_head:
            if read_bytes > LARGEST_HEAD:
                raise malformed("the reply has oversized headers")
            read_bytes += self._read()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if self._has_head:
            # A second response has followed the first, which nobody asked for.
            raise ValueError
        self.status = self._parser.get_status_code()
        self._reusable = self._parser.should_keep_alive()
        # An interim response, such as 103, is followed by the real one.
        self._has_head = self.status >= 200
        self._ended = self._has_head and not self._has_body

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)

    def on_message_complete(self) -> None:
        self._ended = self._has_head

    def header(self, name: str) -> str:
        """The last value of the header whose lower-case name is given, or "" if there is none."""
        wanted = name.encode()
        return next((value for key, value in reversed(self.headers) if key == wanted), b"").decode("latin-1").strip()

    def chunks(self) -> Iterator[bytes]:
        """Yield the body as it arrives."""
        limit = self._connection.target.settings.max_reply_size
        if not self._ended and int(self.header("content-length") or 0) > limit:
            raise too_large(limit)
        while True:
            if self._size > limit:
                raise too_large(limit)
            pieces, self._pieces = self._pieces, []
            yield from pieces
            if self._ended:
                return
            self._read()

    def body(self) -> bytes:
        return b"".join(self.chunks())

    def _read(self) -> int:
        """Parse the next bytes from the socket, and return how many there were."""
        socket = self._connection.socket
        assert socket is not None and self._parser is not None
        if data := socket.recv():
            try:
                self._parser.feed_data(data)
            except (HttpParserError, HttpParserUpgrade) as error:
                if not self._ended:
                    raise malformed("the reply is not valid HTTP", str(error)) from None
                self._reusable = False
        elif self._has_head and not (self.header("content-length") or self.header("transfer-encoding")):
            # A body with no stated length ends when the server closes the connection.
            self._ended = True
        else:
            raise EnvFailure("disconnected", "the connection was dropped")
        if self._ended:
            # The parser refers back to this response, and a cycle would keep both until a full collection.
            self._parser = None
            self._connection.end_request(reusable=self._reusable)
        return len(data)


class Connection:
    """One keep-alive connection, which is opened when it is first needed."""

    def __init__(self, target: Target, clock: CallClock, token_header: str | None = None) -> None:
        self.target = target
        self._headers = target.headers_with_token_in(token_header)
        self.socket: TimedSocket | None = None
        self._clock = clock
        self._idle_since: float | None = None
        """This is None while a response is unread, so that a call that was given up never leaves a usable socket."""
        self.cookies: dict[str, str] = {}

    def open(self) -> TimedSocket:
        """Return a socket that is safe to send on. If the server closed the idle one, that is not a failure."""
        if self.socket is not None and not self._is_reusable(self.socket):
            self.drop()
        if self.socket is None:
            self.socket = TimedSocket(self.target, self._clock)
            self._idle_since = monotonic()
        return self.socket

    def _is_reusable(self, socket: TimedSocket) -> bool:
        """This also learns how long the server keeps an idle connection, so that no call is sent just as it closes."""
        if self._idle_since is None:
            return False
        idle_s, limit_s = monotonic() - self._idle_since, self.target.idle_limit_s
        if socket.is_stale():
            self.target.idle_limit_s = min(limit_s, idle_s * 0.8)
            return False
        if idle_s >= limit_s:
            # It is still open, so the close that lowered the limit may have had another cause.
            self.target.idle_limit_s = min(LONGEST_IDLE_S, idle_s * 1.05)
        return idle_s < limit_s

    def request(self, method: str, resource: str, message: object = None, headers: Mapping[str, str] = {}) -> Response:
        """Send `message` as JSON, or as it is if it is bytes, and read the head of the response."""
        body = b"" if message is None else message if isinstance(message, bytes) else encode(message)
        fields = {**self._headers, "Host": self.target.address.netloc, **headers}
        if body and body is not message and "content-type" not in map(str.lower, headers):
            fields["Content-Type"] = "application/json"
        if body or method not in ("GET", "HEAD"):
            fields["Content-Length"] = str(len(body))
        if self.cookies:
            fields["Cookie"] = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        lines = "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
        socket = self.open()
        self._idle_since = None
        socket.send(f"{method} {resource} HTTP/1.1\r\n{lines}\r\n".encode("latin-1") + body)
        response = Response(self, has_body=method != "HEAD")
        for name, value in response.headers:
            if name == b"set-cookie":
                self._keep_cookie(value.decode("latin-1"))
        return response

    def _keep_cookie(self, line: str) -> None:
        """Load balancers use cookies to keep a session on one replica."""
        with suppress(CookieError):
            self.cookies.update({name: morsel.coded_value for name, morsel in SimpleCookie(line).items()})

    def end_request(self, *, reusable: bool) -> None:
        """The response calls this once it has been read to its end."""
        if not reusable or self.target.settings.new_connection_per_call:
            self.drop()
        self._idle_since = monotonic()

    def drop(self, reset: bool = False) -> None:
        if self.socket is not None:
            self.socket.close(reset=reset)
            self.socket = None
