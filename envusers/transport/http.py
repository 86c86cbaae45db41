"""HTTP/1.1 on a timed socket, with httptools as the parser.

The timed socket gives the kernel's timestamps, and one deadline for a whole call. Nothing is ever retried.
"""

import zlib
from collections.abc import Iterator, Mapping
from time import monotonic

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from envusers.core.errors import EnvFailure
from envusers.transport.clock import LARGE_REPLY, CallClock
from envusers.transport.cookies import Cookies
from envusers.transport.events import Event, read_events
from envusers.transport.headers import USER_AGENT, header_lines, value_of
from envusers.transport.messages import encode, malformed, too_large
from envusers.transport.replica_names import replicas_in
from envusers.transport.target import LONGEST_IDLE_S, Target
from envusers.transport.timed_socket import LARGEST_HEAD, TimedSocket

_JSON = {"Content-Type": "application/json"}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_STREAM_END_WAIT_S = 0.05


class Response:
    """A response whose head has been read. Its body is read on demand.

    The methods named `on_*` are the parser's callbacks.
    """

    __slots__ = (
        "_connection",
        "_ended",
        "_has_head",
        "_headers",
        "_parser",
        "_pieces",
        "_resource",
        "_reusable",
        "size",
        "status",
    )

    def __init__(self, connection: "Connection", method: str, resource: str) -> None:
        self.status = self.size = 0
        self._headers: dict[bytes, bytes] = {}
        self._connection = connection
        self._resource = resource
        self._pieces: list[bytes] = []
        self._has_head = self._ended = self._reusable = False
        self._parser: HttpResponseParser | None = HttpResponseParser(self)
        read_bytes = self._read()
        while not self._has_head:
            if read_bytes > LARGEST_HEAD:
                raise malformed("the reply has oversized headers")
            read_bytes += self._read()
        if method == "HEAD" and not self._ended:
            # The parser does not know the method, and would wait for the body that the headers describe.
            self._reusable = self._reusable and not self._pieces
            self._end()

    def on_message_begin(self) -> None:
        if self._has_head:
            raise ValueError("a second response followed the first")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._has_head:
            # This is a trailer, which comes after the body.
            return
        name = name.lower()
        self._headers[name] = value
        if name == b"set-cookie":
            self._connection.cookies.receive(value.decode("latin-1"), self._resource)

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()
        if self.status >= 200:
            self._has_head, self._reusable = True, self._parser.should_keep_alive()
            if replicas := replicas_in(self._headers, self._connection.target.replica_headers, self.status):
                self._connection.clock.replicas = replicas
        else:
            # An interim response, such as 103, is followed by the real one.
            self._headers.clear()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self._ended = self._has_head

    def header(self, name: str) -> str:
        """The last value of the header whose lower-case name is given, or "" if there is none."""
        return self._headers.get(name.encode(), b"").decode("latin-1").strip()

    @property
    def is_stream(self) -> bool:
        """Whether this is a successful response of server-sent events."""
        return self.status == 200 and self._headers.get(b"content-type", b"")[:17].lower() == b"text/event-stream"

    def body(self) -> bytes:
        pieces = self._pieces
        if self._ended and len(pieces) == 1 and b"content-encoding" not in self._headers:
            if len(pieces[0]) > (limit := self._connection.target.settings.max_reply_size):
                raise too_large(limit)
            return pieces.pop()
        if len(body := b"".join(self.chunks())) >= LARGE_REPLY:
            self._connection.clock.wait_to_parse()
        return body

    def events(self) -> Iterator[Event]:
        """Read the body as server-sent events. Call `finish` if you stop before the stream ends."""
        return read_events(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """Yield the body as it arrives, decompressed."""
        limit = self._connection.target.settings.max_reply_size
        coding = self.header("content-encoding").lower() if b"content-encoding" in self._headers else ""
        if coding in ("", "identity"):
            return self._chunks_as_sent(limit)
        if coding in ("gzip", "x-gzip", "deflate"):
            return _decompressed(self._chunks_as_sent(limit), limit)
        raise malformed("the reply is compressed in a way that was not asked for", coding)

    def finish(self) -> None:
        """Read the rest of a stream, so that the connection can be used again. This is not timed and cannot fail."""
        if not self._ended:
            with self._connection.clock.untimed(_STREAM_END_WAIT_S):
                while not self._ended:
                    self._pieces.clear()
                    self._read()

    def _chunks_as_sent(self, limit: int) -> Iterator[bytes]:
        if not self._ended and float(self._headers.get(b"content-length", 0)) > limit:
            raise too_large(limit)
        while True:
            pieces, self._pieces = self._pieces, []
            for piece in pieces:
                self.size += len(piece)
                if self.size > limit:
                    raise too_large(limit)
                yield piece
            if self._ended:
                return
            self._read()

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
            self._end()
        return len(data)

    def _end(self) -> None:
        # The parser refers back to this response, and that cycle would keep both until a full garbage collection.
        self._ended, self._parser = True, None
        self._connection.end_request(reusable=self._reusable)


def _decompressed(chunks: Iterator[bytes], limit: int) -> Iterator[bytes]:
    """Decompress no more than `limit` bytes, since a small reply can expand to gigabytes."""
    inflater, size = None, 0
    for chunk in chunks:
        while chunk:
            # A gzip body may be several compressed streams in a row.
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = inflater.decompress(chunk, limit - size + 1)
            except zlib.error as error:
                raise malformed("the reply cannot be decompressed", str(error)) from None
            if (size := size + len(piece)) > limit:
                raise too_large(limit)
            if piece:
                yield piece
            chunk = inflater.unused_data
    if inflater is not None and not inflater.eof:
        raise malformed("the reply cannot be decompressed", "it is cut short")


class Connection:
    """One keep-alive connection, which is opened when it is first needed, and the cookies of its session."""

    __slots__ = ("_head", "_head_is_for", "_headers", "_idle_since", "clock", "cookies", "has_sent", "socket", "target")

    def __init__(self, target: Target, clock: CallClock, token_header: str | None = None) -> None:
        self.target = target
        self.clock = clock
        self._headers = target.headers_with_token_in(token_header)
        self.cookies = Cookies(value_of(self._headers, "cookie"))
        self.socket: TimedSocket | None = None
        self.has_sent = False
        self._idle_since: float | None = None
        """This is None while a response is unread, so that a socket is never reused after a call was given up."""
        self._head = b""
        """The start of the last request. Most requests of a session can use it again."""
        self._head_is_for: object = None

    @property
    def host(self) -> str:
        """The value of the Host header."""
        return value_of(self._headers, "host") or self.target.address.netloc

    def open(self) -> TimedSocket:
        """Return a socket that is safe to send on. If the server closed the idle one, that is not a failure."""
        if self.socket is not None and not self._is_reusable(self.socket):
            self.drop()
        if self.socket is None:
            self.socket = TimedSocket(self.target, self.clock)
            self._idle_since = monotonic()
        return self.socket

    def _is_reusable(self, socket: TimedSocket) -> bool:
        """This also learns how long the server keeps an idle connection, so that no call is sent just as it closes."""
        if self._idle_since is None:
            return False
        idle_s, limit_s = monotonic() - self._idle_since, self.target.idle_limit_s
        if (official := self.target.imitated) is not None and official.idle_reuse_s is not None:
            # An official client has a fixed limit, so it can send a call just as the server closes the connection.
            return idle_s < official.idle_reuse_s and not socket.has_unread()
        if socket.has_unread():
            self.target.idle_limit_s = min(limit_s, idle_s * 0.8)
            return False
        if idle_s >= limit_s:
            # It is still open, so the close that lowered the limit may have had another cause.
            self.target.idle_limit_s = min(LONGEST_IDLE_S, idle_s * 1.05)
        return idle_s < limit_s

    def request(self, method: str, resource: str, message: object = None, headers: Mapping[str, str] = {}) -> Response:
        """Send `message` as JSON, or as it is if it is bytes, and read the head of the response."""
        if message is None or isinstance(message, bytes):
            body, is_json = message or b"", False
        else:
            body, is_json = encode(message), True
        if (purpose := (method, resource, is_json, *headers.items())) != self._head_is_for:
            self._head, self._head_is_for = self._write_head(method, resource, is_json, headers), purpose
        cookies = self.cookies.header_line(resource) if self.cookies else b""
        length = b"Content-Length: %d\r\n" % len(body) if body or method not in ("GET", "HEAD") else b""
        socket = self.open()
        self._idle_since, self.has_sent = None, True
        socket.send(b"".join((self._head, cookies, length, b"\r\n", body)))
        return Response(self, method, resource)

    def _write_head(self, method: str, resource: str, is_json: bool, headers: Mapping[str, str]) -> bytes:
        # Python's HTTP clients all ask for gzip, so the server's cost of compressing belongs to the load.
        ours = {"Host": self.host, **USER_AGENT, "Accept-Encoding": "gzip", **(_JSON if is_json else {})}
        self.cookies.update(Cookies(value_of(headers, "cookie")))
        return f"{method} {resource} HTTP/1.1\r\n".encode() + header_lines(ours, self._headers, headers)

    def end_request(self, *, reusable: bool) -> None:
        """The response calls this once it has been read to its end."""
        if not reusable or self.target.settings.new_connection_per_call:
            self.drop()
        self._idle_since = monotonic()

    def drop(self, reset: bool = False) -> None:
        if self.socket is not None:
            self.socket.close(reset=reset)
            self.socket = None
