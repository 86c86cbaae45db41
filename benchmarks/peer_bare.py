"""The least work that reads large WebSocket replies: `recv_into` one buffer that is used again, and `orjson.loads`."""

import os
import socket
from urllib.parse import urlsplit

import orjson

URL = urlsplit(os.environ["URL"])
BUFFER = memoryview(bytearray(2**25))
HANDSHAKE = (
    f"GET /ws HTTP/1.1\r\nHost: {URL.netloc}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


def send(sock, name, data):
    text = orjson.dumps({"type": name, "data": data})
    # A mask of four zeros leaves the text as it is.
    sock.sendall(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text)


def read(sock, count):
    # A read returns early if the benchmark pauses this process.
    filled = 0
    while filled < count:
        more = sock.recv_into(BUFFER[filled:count], 0, socket.MSG_WAITALL)
        assert more
        filled += more
    return BUFFER[:count]


def receive(sock):
    if (length := read(sock, 2)[1]) >= 126:
        length = int.from_bytes(read(sock, 2 if length == 126 else 8))
    assert orjson.loads(read(sock, length))["type"] == "observation"


sockets = [socket.create_connection((URL.hostname, URL.port)) for _ in range(int(os.environ["SESSIONS"]))]
for sock in sockets:
    sock.sendall(HANDSHAKE.encode())
    assert sock.recv(4096).startswith(b"HTTP/1.1 101")
    send(sock, "reset", {})
for _ in range(int(os.environ["TURNS"])):
    for sock in sockets:
        receive(sock)
        send(sock, "step", {"wait_seconds": 0.0})
