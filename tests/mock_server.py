"""A raw-socket server that speaks every protocol just well enough to misbehave in a chosen way.

The first part of the path picks the behaviour, so one run with --hosts can meet many of them.
"""

import base64
import contextlib
import hashlib
import json
import socketserver
import struct
import threading
import zlib
from collections import Counter

TEXT, BINARY, CLOSE, PING, PONG = 1, 2, 8, 9, 10
TOOL = {"name": "look", "input_schema": {"type": "object"}, "annotations": {"readOnlyHint": True}}


def frame(opcode, payload=b"", *, fin=True, deflated=False, length=None):
    length = len(payload) if length is None else length
    first = bytes([fin << 7 | deflated << 6 | opcode])
    if length < 126:
        return first + bytes([length]) + payload
    return first + (struct.pack("!BH", 126, length) if length < 2**16 else struct.pack("!BQ", 127, length)) + payload


def http(status, body=b"", *headers, length=None):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body) if length is None else length}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


class Peer(socketserver.StreamRequestHandler):
    """One connection. A behaviour is a function of this and the correct reply, and sends what it likes."""

    disable_nagle_algorithm = True
    websocket = False

    def handle(self):
        with contextlib.suppress(OSError, EOFError):
            while True:
                self.serve_request()

    def read(self, count):
        data = self.rfile.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def send(self, data):
        self.request.sendall(data)

    def wrap(self, payload, **options):
        """`payload` as one message of this connection's kind."""
        return frame(TEXT, payload, **options) if self.websocket else http(200, payload, **options)

    def reply(self, message):
        self.send(self.wrap(json.dumps(message).encode()))

    def pause(self, seconds):
        if self.server.closing.wait(seconds):
            raise EOFError

    def hang(self):
        self.rfile.read()
        raise EOFError

    def serve_request(self):
        if not (line := self.rfile.readline()):
            raise EOFError
        method, target, _ = line.decode().split()
        self.headers = {}
        while header := self.rfile.readline().strip():
            name, _, value = header.decode().partition(":")
            self.headers[name.lower()] = value.strip()
        body = self.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((method, target, self.headers))
        _, self.name, *rest = target.partition("?")[0].split("/")
        self.behaviour = self.server.behaviours.get(self.name, {})
        route = "/".join(rest)
        if "upgrade" in self.headers:
            self.act("handshake", None, lambda *_: self.serve_websocket())
        elif route == "healthz":
            self.reply({"env_instances": 64})
        elif method == "DELETE":
            self.send(http(200))
        elif method == "GET":
            self.send(http(404)) if route not in self.behaviour else self.reply(self.behaviour[route])
        else:
            self.act("handshake", None, lambda *_: self.answer(json.loads(body), route))

    def act(self, moment, correct, default=None):
        self.server.counts[self.name, moment] += 1
        self.behaviour.get(moment, default or Peer.reply)(self, correct)

    def serve_websocket(self):
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        deflate = "deflate" in self.headers.get("sec-websocket-extensions", "")
        self.send(
            b"HTTP/1.1 101 X\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            + f"Sec-WebSocket-Accept: {accept}\r\n".encode()
            + b"Set-Cookie: replica=1; Domain=127.0.0.1\r\n"
            + (b"Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n" if deflate else b"\r\n")
        )
        self.websocket, inflater = True, zlib.decompressobj(-15)
        while True:
            first, second = self.read(2)
            length = second & 127
            if length >= 126:
                length = int.from_bytes(self.read(2 if length == 126 else 8))
            mask = self.read(4)
            payload = bytes(byte ^ mask[i % 4] for i, byte in enumerate(self.read(length)))
            if first & 15 == TEXT:
                self.answer(json.loads(inflater.decompress(payload + b"\0\0\xff\xff") if first & 64 else payload), "ws")
            elif first & 15 == CLOSE:
                self.close_normally()

    def close_normally(self, _=None):
        self.send(frame(CLOSE, b"\x03\xe8"))
        raise EOFError

    def answer(self, message, route):
        self.server.messages.append((self.name, message))
        if "jsonrpc" in message:
            self.answer_rpc(message)
        elif "items" in message:
            self.act("reset", {"observations": [{"env_id": item["env_id"]} for item in message["items"]]})
        elif "actions" in message:
            result = {"observation": {}, "reward": 1.0, "done": False}
            self.act("turn", {"results": [{"env_id": action["env_id"], **result} for action in message["actions"]]})
        else:
            self.answer_openenv(message.get("type", route), message.get("data") or message.get("action") or {})

    def answer_openenv(self, kind, action):
        def correct(observation, reward=None):
            data = {"observation": observation, "reward": reward, "done": False}
            return {"type": "observation", "data": data} if self.websocket else data

        if kind == "close":
            self.act("close", None, Peer.close_normally)
        elif kind == "state":
            self.reply({"type": "state", "data": {}})
        elif kind == "reset":
            self.act("reset", correct({}))
        elif action.get("type") == "list_tools":
            self.act("list", correct({"tools": self.behaviour.get("tools", [TOOL])}))
        else:
            self.act("turn", correct({}, 1.0))

    def answer_rpc(self, message):
        def correct(result):
            return {"jsonrpc": "2.0", "id": message["id"], "result": result}

        if "method" not in message:
            self.send(http(202))
        elif message["method"] == "initialize":
            body = json.dumps(correct({"protocolVersion": "2025-11-25"})).encode()
            self.send(http(200, body, "Mcp-Session-Id: abc"))
        elif message["method"] == "tools/list":
            self.act("list", correct({"tools": self.behaviour.get("tools", [TOOL])}))
        elif message["method"] == "tools/call":
            self.act("turn", correct({"content": [], "reward": 1.0}))
        else:
            self.send(http(202))


class MockServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, behaviours, tls=None):
        super().__init__(("127.0.0.1", 0), Peer)
        self.behaviours, self.tls = behaviours, tls
        self.counts, self.requests, self.messages = Counter(), [], []
        self.closing = threading.Event()
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_address[1]}"
        self.hosts = ",".join(f"{self.url}/{name}" for name in behaviours)

    def finish_request(self, request, client_address):
        with (
            contextlib.suppress(OSError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as sock,
        ):
            super().finish_request(sock, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def by_behaviour(run):
    """A run's episodes by the behaviour that each met."""
    return {episode["host"].rpartition("/")[2]: episode for episode in run.episodes}


def kinds(run):
    return {name: (e["failure"] or {}).get("kind", e["outcome"]) for name, e in by_behaviour(run).items()}
