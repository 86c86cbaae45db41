"""An HTTP server in a thread, whose answers a test gives as a function of the request."""

import contextlib
import http.server
import json
import threading
from typing import NamedTuple

from envusers.core.settings import Settings
from envusers.transport.address import parse_address
from envusers.transport.target import Target

STREAM = {"Content-Type": "text/event-stream"}


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    port: int
    """The client's port, which tells connections apart."""

    @property
    def json(self):
        return json.loads(self.body)


def stream(*events):
    return 200, "".join(f"event: {name}\r\ndata: {data}\r\n\r\n" for name, data in events).encode(), STREAM


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body, self.client_address[1])
        self.server.requests.append(request)
        if (answer := self.server.answer(request)) is None:
            self.close_connection = True
            return
        status, body, headers = (*answer, {})[:3]
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in {**headers, "Content-Length": len(body)}.items())
        with contextlib.suppress(OSError):
            self.wfile.write(f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer


@contextlib.contextmanager
def scripted(answer):
    """`answer(request)` returns the status, the body and optionally headers, or None to drop the connection."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def target_for(url, **settings):
    target = Target(parse_address(url), Settings(**settings))
    target.reach()
    return target
