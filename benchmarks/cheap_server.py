"""A server that answers every step with the same 10 MB, which it has encoded once. It stops when stdin closes.

The bundled server spends about as long on such a reply as envusers does, so requests would queue up in it.
"""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from mock_server import TEXT, MockServer, frame, http

RESULT = {"observation": {"screenshot": "x" * 10**7}, "reward": 1.0, "done": False}
ON_WEBSOCKET = frame(TEXT, json.dumps({"type": "observation", "data": RESULT}).encode())
ON_HTTP = http(200, json.dumps(RESULT).encode())


def step(peer, _):
    peer.send(ON_WEBSOCKET if peer.websocket else ON_HTTP)


with MockServer({"large": {"turn": step}}) as server:
    print("listening on", server.hosts, flush=True)
    sys.stdin.read()
