"""Runs one generator against one fresh server, each pinned to a core of its own, and reads what it used."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GENERATOR_CORE, SERVER_CORE = sorted(os.sched_getaffinity(0))[:2]
_LONGEST_RUN_S = "400"


def prepare() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def pinned(core: int, command: Sequence[object]) -> list[str]:
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def stats(self) -> dict[str, Any]:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/stats") as reply:
            return json.load(reply)


@contextlib.contextmanager
def serve(*options: object) -> Iterator[Server]:
    """The bundled benchmark env. A saturated peer can take many seconds between connecting and its handshake."""
    options = ("--port", 0, "--exit-with-stdin", "--keep-alive", 600, *options)
    command = [sys.executable, "-m", "envusers", "serve", "--env", "benchmark", *options]
    with subprocess.Popen(
        pinned(SERVER_CORE, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Server(process.stdout.readline().split()[-1], process.pid)


@dataclass(frozen=True)
class Used:
    cpu_s: float
    """User and system time of the generator and of the helper processes that it waited for."""
    rss_bytes: int
    summary: dict[str, Any] | None
    rows: list[dict[str, Any]]


def measure(command: Sequence[str], environment: Mapping[str, str] = {}) -> Used:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        limited = pinned(GENERATOR_CORE, ["timeout", _LONGEST_RUN_S, *command])
        process = subprocess.Popen(
            limited, cwd=folder, env={**os.environ, **environment}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read().decode()[-3000:]}")
        run = Path(folder, "run")
        summary = json.loads((run / "summary.json").read_text()) if run.exists() else None
        rows = [json.loads(line) for line in (run / "timeseries.jsonl").read_text().splitlines()] if summary else []
    return Used(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, summary, rows)
