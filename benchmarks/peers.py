"""The load generators that are compared. Those of one table all play the same load."""

import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
ENGINES = ("websocket-client", "websockets")
"""These are envusers on each of its WebSocket engines."""

_K6_SCRIPTS = {"k6": "peer_k6.js", "k6 HTTP": "peer_k6_http.js"}
_LOCUSTFILES = {"plain Locust": "peer_locust.py", "floor": "peer_floor.py", "FastHttpUser": "peer_fast_http.py"}
_PYTHON_SCRIPTS = {"asyncio": "peer_asyncio.py", "bare socket": "peer_bare.py"}


@dataclass(frozen=True)
class Load:
    sessions: int
    turns: int = 1
    wait_s: float = 0.0
    think_s: float = 0.0
    repeats: bool = False
    """Whether each user starts a new session when one has ended. Only envusers and the Locust users can."""

    def as_environment(self, url: str) -> dict[str, str]:
        figures = {"SESSIONS": self.sessions, "TURNS": self.turns, "WAIT_S": self.wait_s, "THINK_S": self.think_s}
        urls = {"URL": url.replace("http", "ws") + "/ws", "HTTP_URL": url}
        return {**urls, "REPEATS": "yes" * self.repeats, **{name: str(value) for name, value in figures.items()}}


def envusers(load: Load, url: str, *options: object, locustfile: object = "benchmark") -> list[str]:
    shape = ("-u", load.sessions, "--min-turns", load.turns, "--max-turns", load.turns, "--wait", load.wait_s)
    think = ("--think-min", load.think_s, "--think-max", load.think_s)
    command = (sys.executable, "-m", "envusers", "run", locustfile, "--host", url, *shape, *think, "--max-lag-ms", 0)
    pool = ("--episodes", 10**9) * load.repeats
    return [str(word) for word in (*command, *pool, "--out", "run", *options)]


def command(peer: str, load: Load, url: str, k6: str, *options: object) -> list[str]:
    """Only envusers gets the `options`. The other peers read the load from their environment."""
    if peer in _K6_SCRIPTS:
        return [k6, "run", "--quiet", "--no-usage-report", "--address", "127.0.0.1:0", str(HERE / _K6_SCRIPTS[peer])]
    if peer in _LOCUSTFILES:
        users = str(load.sessions)
        quietly = ("--headless", "--only-summary", "-u", users, "-r", users)
        return [sys.executable, "-m", "locust", "-f", str(HERE / _LOCUSTFILES[peer]), *quietly]
    if peer in _PYTHON_SCRIPTS:
        return [sys.executable, str(HERE / _PYTHON_SCRIPTS[peer])]
    if peer in ENGINES:
        return envusers(load, url, "--ws-engine", peer, *options)
    user = "StreamedCaller" if url.endswith("/mcp") else "JsonCaller"
    return envusers(load, url, *options, user, locustfile=HERE / "http_users.py")
