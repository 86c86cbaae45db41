"""The load generators that are compared. Each plays the same sessions: connect, reset, steps, close."""

import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
_LOCUSTFILES = {"plain Locust": "peer_locust.py", "floor": "peer_floor.py"}


@dataclass(frozen=True)
class Load:
    sessions: int
    turns: int = 1
    wait_s: float = 0.0
    think_s: float = 0.0

    def as_environment(self, url: str) -> dict[str, str]:
        figures = {"SESSIONS": self.sessions, "TURNS": self.turns, "WAIT_S": self.wait_s, "THINK_S": self.think_s}
        return {"URL": url.replace("http", "ws") + "/ws", **{name: str(value) for name, value in figures.items()}}


def envusers(load: Load, url: str, *options: object, locustfile: object = "benchmark") -> list[str]:
    shape = ("-u", load.sessions, "--min-turns", load.turns, "--max-turns", load.turns, "--wait", load.wait_s)
    think = ("--think-min", load.think_s, "--think-max", load.think_s)
    command = (sys.executable, "-m", "envusers", "run", locustfile, "--host", url, *shape, *think, "--max-lag-ms", 0)
    return [str(word) for word in (*command, "--out", "run", *options)]


def command(peer: str, load: Load, url: str, k6: str, *options: object) -> list[str]:
    """`options` go to envusers alone. The others read the load from the environment."""
    if peer == "k6":
        return [k6, "run", "--quiet", "--no-usage-report", "--address", "127.0.0.1:0", str(HERE / "peer_k6.js")]
    if peer in _LOCUSTFILES:
        users = str(load.sessions)
        locustfile = str(HERE / _LOCUSTFILES[peer])
        quietly = ("--headless", "--only-summary", "-u", users, "-r", users)
        return [sys.executable, "-m", "locust", "-f", locustfile, *quietly]
    if peer == "asyncio":
        return [sys.executable, str(HERE / "peer_asyncio.py")]
    return envusers(load, url, "--ws-engine", peer, *options)
