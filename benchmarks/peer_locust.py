"""A Locust user as people write one: websocket-client at its defaults, and a timer around each call."""

import json
import os
import time

import gevent
import websocket
from locust import User, task

finished = []


class Plain(User):
    @task
    def episode(self):
        self.socket = websocket.create_connection(os.environ["URL"])
        self.call("reset", {})
        for _ in range(int(os.environ["TURNS"])):
            if think_s := float(os.environ["THINK_S"]):
                gevent.sleep(think_s)
            self.call("step", {"wait_seconds": float(os.environ["WAIT_S"])})
        self.socket.send(json.dumps({"type": "close"}))
        self.socket.close()
        if os.environ["REPEATS"]:
            return
        finished.append(self)
        if len(finished) == int(os.environ["SESSIONS"]):
            gevent.spawn(self.environment.runner.quit)
        gevent.sleep(600)

    def call(self, name, data):
        began = time.perf_counter()
        self.socket.send(json.dumps({"type": name, "data": data}))
        text = self.socket.recv()
        took_ms = (time.perf_counter() - began) * 1000
        assert json.loads(text)["type"] == "observation"
        self.environment.events.request.fire(
            request_type="WS", name=name, response_time=took_ms, response_length=len(text), exception=None
        )
