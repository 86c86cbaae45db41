"""Stands in for many workers of one master. They send the real messages, and open no session.

    python stand_in_workers.py MASTER_PORT WORKERS

Each episode takes its reset permit, waits at the barrier of --hold, and ends at once. The last line of output is JSON.
"""

import locust  # isort: skip

import json
import random
import sys
import time

import gevent
from gevent.lock import Semaphore
from locust.rpc import Message, rpc
from locust.stats import RequestStats

from envusers.harness.worker.connection import DOWN, UP
from envusers.harness.worker.outbox import Outbox, packed
from envusers.harness.worker.recorder import Recorder

OPERATIONS = ("connect", "reset", "step", "close")
HOST = "http://127.0.0.1:8000"


def random_record() -> dict:
    op_s = {op: random.uniform(0, 0.01) for op in OPERATIONS}
    slowest = {"op": "step", "tool": None, "turn": 1, "ms": op_s["step"] * 1000}
    counts = {"turns": 1, "turns_planned": 1, "reward": 1.0, "agent_errors": 0, "think_s": 0.0}
    return {"host": HOST, "scenario": "shop", **counts, "op_s": op_s, "slowest": slowest, "failure": None}


RECORDS = [random_record() for _ in range(2000)]
# The stand-ins share a process. They end their episodes one after another, so that heartbeats go out in between.
ending = Semaphore()
seen = {"permits": 0, "most_permits": 0, "last_arrival": 0.0, "last_release": 0.0, "ended": 0}


class StandIn:
    def __init__(self, port: int, number: int, workers: int) -> None:
        self.name = f"stand-in-{number}"
        self.socket = rpc.Client("127.0.0.1", port, self.name)
        self.outbox = Outbox(self.send_events, workers)
        self.recorder = Recorder()
        self.state, self.run, self.users = "ready", None, {}
        self.waiting: list[tuple[int, int]] = []

    def send(self, kind: str, data: object = None) -> None:
        self.socket.send(Message(kind, data, self.name))

    def send_events(self, events: list) -> None:
        # A permit counts as held until its release has really been sent.
        if arrivals := sum(event[0] == "release" for event in events):
            seen["permits"] -= arrivals
            seen["last_arrival"] = time.monotonic()
        self.send(UP, {"run": self.run, "events": packed(events)})

    def beat(self) -> None:
        while True:
            self.send("heartbeat", {"state": self.state, "current_cpu_usage": 0, "current_memory_usage": 0})
            gevent.sleep(1)

    def work(self) -> None:
        self.send("client_ready", locust.__version__)
        heart = gevent.spawn(self.beat)
        while (message := self.socket.recv()).type != "quit":
            if message.type == "spawn":
                self.spawn(message.data["user_classes_count"])
            elif message.type == DOWN:
                self.run = message.data["run"]
                self.obey(message.data)
        heart.kill()

    def spawn(self, users: dict[str, int]) -> None:
        self.state, self.users = "running", users
        self.send(UP, {"hello": True})
        self.send("spawning_complete", {"user_classes_count": users, "user_count": sum(users.values())})
        nothing = RequestStats().total.get_stripped_report()
        self.send("stats", {"stats": [], "stats_total": nothing, "errors": {}, "user_classes_count": users})

    def obey(self, message: dict) -> None:
        post, [(name, users)] = self.outbox.post, self.users.items()
        if "config" in message:
            for user in range(users):
                post("join", user, name, 1)
        elif "drain" in message:
            for user in range(users):
                post("leave", user, False)
            post("report", self.recorder.report())
            post("drained")
        for verb, *arguments in message.get("commands", ()):
            if verb == "go":
                seen["permits"] += 1
                seen["most_permits"] = max(seen["most_permits"], seen["permits"])
                self.waiting.append(tuple(arguments))
                post("sessions", 1, HOST, None)
                post("release", arguments[1])
                post("wait", arguments[1])
            elif verb == "go_all":
                seen["last_release"] = time.monotonic()
                # The pause lets the other stand-ins see their own release first.
                gevent.spawn_later(1, self.end_episodes)
            elif verb == "report":
                post("report", self.recorder.report())

    def end_episodes(self) -> None:
        with ending:
            for user, index in self.waiting:
                self.outbox.post("sessions", -1, HOST, None)
                self.outbox.post("end", index, "ok", RECORDS[user % len(RECORDS)])
                self.outbox.post("ready", user)
            gevent.sleep(0.02)
        for op in OPERATIONS:
            calls = self.recorder.calls[op, None, HOST, None]
            calls.latencies_ms += [5.0] * len(self.waiting)
        self.recorder.turns += len(self.waiting)
        seen["ended"] += len(self.waiting)
        self.waiting = []


if __name__ == "__main__":
    master_port, count = map(int, sys.argv[1:])
    gevent.joinall([gevent.spawn(StandIn(master_port, n, count).work) for n in range(count)], raise_error=True)
    print(json.dumps({**seen, "barrier_s": seen["last_release"] - seen["last_arrival"]}))
