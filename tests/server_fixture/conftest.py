"""Small clients for the bundled server, which share nothing with the clients under envusers.protocols."""

import asyncio
import contextlib
import json
import socket
import struct
import threading
import urllib.error
import urllib.parse
import urllib.request
from types import SimpleNamespace

import pytest
from envusers.server_fixture.app import start_serving
from envusers.server_fixture.options import parse_options
from envusers.server_fixture.stats import SharedCounts
from envusers.server_fixture.worker import Worker
from servers import Server, serve
from websockets.exceptions import ConnectionClosed
from websockets.sync import client

UPGRADE = (
    b"GET /ws HTTP/1.1\r\nHost: test\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


class Session:
    """A well-behaved WebSocket client, which answers pings in the background."""

    def __init__(self, connection):
        self.connection = connection

    def send(self, message):
        self.connection.send(message if isinstance(message, str | bytes) else json.dumps(message))

    def receive(self):
        return json.loads(self.connection.recv(timeout=10))

    def ask(self, message):
        self.send(message)
        return self.receive()

    def reset(self, **data):
        return self.ask({"type": "reset", "data": data})["data"]

    def step(self, **action):
        return self.ask({"type": "step", "data": action})["data"]

    def state(self):
        return self.ask({"type": "state"})["data"]

    def call(self, name, **arguments):
        return self.step(type="call_tool", tool_name=name, arguments=arguments)["observation"]

    def close_code(self):
        """Wait for the server to end the connection. None means that it sent no close frame."""
        with pytest.raises(ConnectionClosed) as closed:
            self.receive()
        return closed.value.rcvd and closed.value.rcvd.code

    def close(self):
        self.send({"type": "close"})
        assert self.close_code() == 1000


class BareSession:
    """A WebSocket that does nothing unless told to: it answers no pings, and can end with a FIN or an RST."""

    def __init__(self, sock):
        self.socket = sock
        sock.sendall(UPGRADE)
        assert sock.recv(4096).startswith(b"HTTP/1.1 101")

    def send(self, message, opcode=0x1):
        payload = json.dumps(message).encode()
        self.socket.sendall(bytes([0x80 | opcode, 0x80 | len(payload), 0, 0, 0, 0]) + payload)

    def fin(self):
        self.socket.shutdown(socket.SHUT_WR)

    def rst(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    """Start a server for this test. Options may come as one string."""
    return lambda options="", *more: stack.enter_context(serve(*options.split(), *more))


@pytest.fixture
def start_in_thread(stack):
    """Like `start`, but much quicker, for tests that do not look at the server's process."""

    def start_in_thread(options):
        worker = Worker(parse_options(options.split()), SharedCounts(1), 0)
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        stopped = loop.create_future()

        async def run():
            with contextlib.closing(await start_serving(worker, listener, None)):
                await stopped

        def serve_until_stopped():
            with worker.cleanup, runner:
                runner.run(run())

        thread = threading.Thread(target=serve_until_stopped, daemon=True)
        thread.start()
        stack.callback(thread.join, 10)
        stack.callback(loop.call_soon_threadsafe, stopped.set_result, None)
        return Server(f"http://127.0.0.1:{listener.getsockname()[1]}", None)

    return start_in_thread


@pytest.fixture(scope="session")
def tools_server():
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def benchmark_server():
    with serve("--env", "benchmark") as server:
        yield server


@pytest.fixture
def connect(stack):
    def connect(server, path="/ws", **options):
        url = server.url.replace("http", "ws", 1) + path
        return Session(stack.enter_context(client.connect(url, proxy=None, close_timeout=1, **options)))

    return connect


@pytest.fixture
def connect_bare(stack):
    return lambda server: BareSession(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 10)))


@pytest.fixture
def http():
    """Send one request on a new connection. A body makes it a POST unless a method is given."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def http(server, path, body=None, method=None, headers=None, timeout_s=10):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(urllib.parse.urljoin(server.url, path), data, headers, method=method)
        try:
            reply = opener.open(request, timeout=timeout_s)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            text = reply.read().decode()
        try:
            parsed = json.loads(text)
        except ValueError:
            parsed = None
        return SimpleNamespace(status=reply.status, headers=reply.headers, text=text, json=parsed)

    return http
