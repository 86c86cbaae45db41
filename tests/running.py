"""Runs the real commands as processes. Tests never import Locust, which would patch the test process."""

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest
from servers import wait_for

from envusers.core.errors import SetupError
from envusers.launch.command import locust_command
from envusers.launch.handle import Fork
from envusers.launch.warm import WarmProcess
from envusers.servers.ports import free_port as free_port

ROOT = Path(__file__).parent.parent
FAST = ("--think-min", "0", "--think-max", "0")

WARM = WarmProcess()
"""The tests of one process share it."""


def turns(count):
    return ("--min-turns", count, "--max-turns", count)


def think(seconds):
    return ("--think-min", seconds, "--think-max", seconds)


def read_lines(path):
    """The whole lines of a JSONL file that may still be growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class _ForkedRun:
    """Locust in a fork of the warm process, as a study starts it. This has what the tests use of a `Popen`."""

    def __init__(self, command, cwd, environment, output):
        self.args = command
        with contextlib.chdir(cwd), mock.patch.dict(os.environ, environment, clear=True):
            arguments = locust_command(command[command.index("run") + 1 :])[4:]
            self._fork = Fork(WARM.fork(output, "envusers.harness.main:main", arguments))
        self.pid = self._fork.pid

    @property
    def returncode(self):
        return self._fork.exit_code

    def poll(self):
        return self.returncode

    def wait(self, timeout=math.inf):
        deadline = time.monotonic() + timeout
        while self._fork.poll(1):
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _launch(command, cwd, environment, log, forked):
    with log.open("wb") as output:
        # The real command reports a mistake in its first word.
        with contextlib.suppress(SetupError):
            if forked:
                return _ForkedRun(command, cwd, environment, output)
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True, **streams)


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, words, cwd, log, env=None, forked=False):
        self.log = log
        # Tests share the machine, so lag is judged only where a test passes --max-lag-ms itself.
        environment = {**os.environ, "LOCUST_MAX_LAG_MS": "0", "PYTHONUNBUFFERED": "1", **(env or {})}
        self.process = _launch([str(word) for word in words], cwd, environment, log, forked)
        self.pid = self.process.pid
        self.out = None

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def words(self):
        """The output on one line. The console may wrap a sentence at any space."""
        return " ".join(self.output.split())

    @property
    def code(self):
        return self.process.returncode

    def wait(self, timeout_s=90, traceback=False):
        self.process.wait(timeout_s)
        assert traceback or "Traceback" not in self.output
        return self

    def wait_for_output(self, text):
        wait_for(lambda: text in self.output or self.process.poll() is not None, timeout_s=60)
        assert text in self.output

    def send(self, number):
        self.process.send_signal(number)

    def send_to_group(self, number):
        """As a terminal sends Ctrl-C."""
        os.killpg(self.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.send_to_group(signal.SIGKILL)
        self.process.wait()

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def episodes(self):
        return sorted(read_lines(self.out / "episodes.jsonl"), key=lambda episode: episode["index"])

    @property
    def rows(self):
        return read_lines(self.out / "timeseries.jsonl")

    def wait_for_row(self, condition):
        """Wait until the latest row of the time series meets the condition."""
        wait_for(lambda: any(map(condition, self.rows[-1:])), timeout_s=60)


class Commands:
    """The `cli` fixture. Every process works in the test's own folder and is ended with the test."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def spawn(self, *command, env=None, cwd=None, forked=False):
        process = Process(command, cwd or self.folder, self.folder / f"{len(self.processes)}.log", env, forked)
        self.processes.append(process)
        return process

    def command(self, *arguments, env=None, prefix=(), cold=False):
        """Start `envusers ARGUMENTS`. A run is a fork of the warm process, unless it is `cold` or has a `prefix`."""
        forked = arguments[:1] == ("run",) and not (cold or prefix or {"-h", "--help"} & set(arguments))
        return self.spawn(*prefix, sys.executable, "-P", "-m", "envusers", *arguments, env=env, forked=forked)

    def start(self, *arguments, command="run", **options):
        """Start `envusers run ARGUMENTS`, or another command that takes --out, with a fresh directory."""
        out = self.folder / f"out{len(self.processes)}"
        process = self.command(command, *arguments, "--out", out, **options)
        process.out = out
        return process

    def run(self, *arguments, traceback=False, **options):
        return self.start(*arguments, **options).wait(traceback=traceback)

    def write(self, name, text):
        path = self.folder / name
        path.write_text(textwrap.dedent(text))
        return path

    def close(self):
        for process in self.processes:
            process.kill()
            print(f"--- {' '.join(process.process.args)}\n{process.output[-6000:]}")


def find_tool(*names):
    """The path of a program that some tests need. Without it they skip visibly, or fail in CI."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("ENVUSERS_REQUIRE_TOOLS") else pytest.skip)(f"{names[0]} is not installed")
    return path
