"""A server that answers every step with the same 10 MB, which it has encoded once. It stops when stdin closes.

The bundled server spends about as long on such a reply as envusers does, so requests would queue up in it.
When it stops, it writes to the file named by its argument how many milliseconds a reply waited, on average, for
room in the client's socket. Linux measures that time.
"""

import json
import socket
import struct
import sys
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from mock_server import TEXT, MockServer, frame, http

RESULT = {"observation": {"screenshot": "x" * 10**7}, "reward": 1.0, "done": False}
ON_WEBSOCKET = frame(TEXT, json.dumps({"type": "observation", "data": RESULT}).encode())
ON_HTTP = http(200, json.dumps(RESULT).encode())
RWND_LIMITED_US = struct.Struct("176xQ")
"""This picks a field out of `struct tcp_info`: the total time for which the client's window has stopped the sender."""

waits_ms = []


def step(peer, _):
    # A reply may still be waiting after `send` has returned, so its wait is read at the next request.
    info = peer.request.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, RWND_LIMITED_US.size)
    (waited_us,) = RWND_LIMITED_US.unpack(info)
    if hasattr(peer, "waited_us"):
        waits_ms.append((waited_us - peer.waited_us) / 1000)
    peer.waited_us = waited_us
    peer.send(ON_WEBSOCKET if peer.websocket else ON_HTTP)


with MockServer({"large": {"turn": step}}) as server:
    print("listening on", server.hosts, flush=True)
    sys.stdin.read()
Path(sys.argv[1]).write_text(str(fmean(waits_ms)))
