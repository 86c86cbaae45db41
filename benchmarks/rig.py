"""Starts load generators and servers, each kind pinned to a core of its own, and reads what they used."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

GENERATOR_CORE, SERVER_CORE = sorted(os.sched_getaffinity(0))[:2]
_LONGEST_RUN_S = 300


def raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def pinned(core: int, command: Sequence[object]) -> list[str]:
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


def cpu_s(pid: int) -> float:
    """The CPU time of a running process and its children, in user space and in the kernel."""
    root = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:4]) for process in (root, *root.children(recursive=True)))


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def stats(self) -> dict[str, Any]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url.removesuffix('/mcp')}/stats") as reply:
            return json.load(reply)

    def turns(self) -> int:
        served = self.stats()["served"]
        return served["step"] + served["tool_call"]


def serve(*options: object) -> contextlib.AbstractContextManager[Server]:
    """Start the bundled server. It sends no pings and closes no idle connection, since a generator may be paused."""
    patient = ("--keep-alive", 600, "--ping-interval", 0)
    command = [sys.executable, "-m", "envusers", "serve", "--env", "benchmark", "--port", 0, "--exit-with-stdin"]
    return start_server([*command, *patient, *options])


@contextlib.contextmanager
def start_server(command: Sequence[object]) -> Iterator[Server]:
    """The server must print its URL when it is ready, and stop when its stdin closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(pinned(SERVER_CORE, command), text=True, **pipes) as process:
        yield Server(process.stdout.readline().split()[-1], process.pid)


@dataclass(frozen=True)
class Used:
    cpu_s: float
    """The CPU time of the generator and of the processes that it waited for."""
    rss_bytes: int
    summary: dict[str, Any] | None
    """This and `rows` are the results of an envusers run. Other generators have none."""
    rows: list[dict[str, Any]]


class Generator:
    """A running load generator. Leaving its `with` block ends it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str] = {}, core: int = GENERATOR_CORE) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                pinned(core, ["timeout", _LONGEST_RUN_S, *command]),
                cwd=self._folder.name,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            self._signal(signal.SIGKILL)
            self._process.wait()
        self._folder.cleanup()

    def _signal(self, number: int) -> None:
        os.killpg(self._process.pid, number)

    def _failed(self) -> SystemExit:
        return SystemExit(f"{' '.join(self._process.args)} failed:\n{self._log.read_text()[-3000:]}")

    def wait_for_turns(self, server: Server, turns: int) -> None:
        """Let it run until the server has counted this many turns."""
        while server.turns() < turns:
            if self._process.poll() is not None:
                raise self._failed()
            time.sleep(0.1)

    def warm_up(self, server: Server, turns: int) -> None:
        """Let it play this many turns, and then pause it."""
        self.wait_for_turns(server, turns)
        self._signal(signal.SIGSTOP)

    def _run_for(self, seconds: float) -> None:
        self._signal(signal.SIGCONT)
        time.sleep(seconds)
        self._signal(signal.SIGSTOP)

    def cpu_s_per_turn(self, server: Server, seconds: float) -> float:
        """Let it run for a while and pause it again. The turns are counted by the server."""
        # After a pause, a generator first does the periodic work that it has missed.
        self._run_for(0.25)
        cpu_before_s, turns_before = cpu_s(self._process.pid), server.turns()
        self._run_for(seconds)
        turns = server.turns() - turns_before
        if not turns or self._process.poll() is not None or server.stats()["agent_errors"]:
            raise self._failed()
        return (cpu_s(self._process.pid) - cpu_before_s) / turns

    def finish(self) -> Used:
        _, status, usage = os.wait4(self._process.pid, 0)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        if self._process.returncode:
            raise self._failed()
        run = Path(self._folder.name, "run")
        summary = json.loads((run / "summary.json").read_text()) if run.exists() else None
        rows = [json.loads(line) for line in (run / "timeseries.jsonl").read_text().splitlines()] if summary else []
        return Used(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, summary, rows)


def measure(command: Sequence[str], environment: Mapping[str, str] = {}) -> Used:
    """Run a generator to its end."""
    with Generator(command, environment) as generator:
        return generator.finish()
