"""The least that a Locust user on the `websockets` protocol can do: no deadline, no kernel clock, no records."""

import os
import socket
import time

import gevent
import orjson
from locust import User, task
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

URI = parse_uri(os.environ["URL"])
finished = []


class Floor(User):
    @task
    def episode(self):
        self.socket = socket.create_connection((URI.host, URI.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.protocol = ClientProtocol(URI)
        self.protocol.send_request(self.protocol.connect())
        self.exchange()
        self.call("reset", {})
        wait_s = float(os.environ["WAIT_S"])
        for _ in range(int(os.environ["TURNS"])):
            self.call("step", {"wait_seconds": wait_s})
        self.protocol.send_text(b'{"type":"close"}')
        self.exchange()
        self.socket.close()
        if os.environ["REPEATS"]:
            return
        finished.append(None)
        if len(finished) == int(os.environ["SESSIONS"]):
            gevent.spawn(self.environment.runner.quit)
        gevent.sleep(600)

    def exchange(self):
        self.socket.sendall(b"".join(self.protocol.data_to_send()))
        while not (events := self.protocol.events_received()):
            self.protocol.receive_data(self.socket.recv(65536))
        return events[0]

    def call(self, name, data):
        began = time.perf_counter()
        self.protocol.send_text(orjson.dumps({"type": name, "data": data}))
        while (frame := self.exchange()).opcode != 1:
            pass
        took_ms = (time.perf_counter() - began) * 1000
        assert orjson.loads(frame.data)["type"] == "observation"
        self.environment.events.request.fire(
            request_type="WS", name=name, response_time=took_ms, response_length=len(frame.data), exception=None
        )
