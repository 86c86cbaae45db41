"""A package that registers a protocol gets `run`, `check`, `capacity` and `soak` with no change to envusers."""

import http.server
import itertools
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from running import FAST, turns

SLOTS = 6


class Games(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        about = {"/about": {"protocol": "toy"}, "/stats": {"total_sessions": len(self.server.games)}}
        self.answer(200 if self.path in about else 404, about.get(self.path, {}))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        server = self.server
        with server.lock:
            match self.path.split("/")[2:]:
                case [] if len(server.games) >= SLOTS:
                    return self.answer(503, {"error": "every table is taken"})
                case []:
                    server.games.add(game := str(next(server.ids)))
                case [game, "end"] if not server.leaks:
                    server.games.discard(game)
                case [game, action]:
                    server.moves += action == "moves"
        self.answer(200, {"id": game, "score": 1})

    def answer(self, status, message):
        body = json.dumps(message).encode()
        self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))


class GameServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    leaks, moves = False, 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Games)
        self.games, self.ids, self.lock = set(), itertools.count(), threading.Lock()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    source = shutil.copytree(Path(__file__).parent / "toy_package", folder / "source")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    return folder / "site"


@pytest.fixture
def server():
    with GameServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def ask(cli, site, server):
    def ask(command, *arguments):
        host = f"127.0.0.1:{server.server_port}"
        process = cli.run(*arguments, "--host", host, command=command, env={"PYTHONPATH": str(site)}, cold=True)
        name = "summary" if command == "run" else command
        return process, json.loads((process.out / f"{name}.json").read_text())

    return ask


@pytest.mark.parametrize("name", [(), ("toy",)], ids=["detected", "named"])
def test_run(ask, server, name):
    process, summary = ask("run", *name, "-u", 3, *FAST, *turns(4))
    assert (process.code, summary["reward"]["mean"], server.moves, server.games) == (0, 4, 12, set())
    assert ("Detected the toy protocol" in process.output) == (not name)


def test_check(ask, server):
    process, result = ask("check", "--idle-max", 1)
    assert (process.code, result["verdict"], server.games) == (0, "pass", set())
    assert "the toy protocol" in process.output and server.moves


def test_capacity_finds_the_servers_limit(ask):
    process, result = ask("capacity", "--start", 4, "--max-users", 8, *FAST)
    assert (process.code, result["max_sessions"]) == (0, SLOTS)


def test_soak_finds_the_slots_that_are_never_freed(ask, server):
    server.leaks = True
    process, result = ask("soak", "--waves", 4, "-u", 1, "--endings", "normal", *FAST)
    assert (process.code, [leak["resource"] for leak in result["leaks"]]) == (1, ["slots"])
