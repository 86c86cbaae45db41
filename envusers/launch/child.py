"""Plays one run in a child process, for the studies, the suites and the Python functions."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

import orjson

from envusers.core.errors import ExitCode
from envusers.core.text import one_line
from envusers.launch.command import locust_command
from envusers.patching import child_environment
from envusers.runs.directory import SUMMARY, check_unused

LOG = "console.log"
PARENT_VARIABLE = "ENVUSERS_PARENT_PID"

_POLL_S = 0.1
_STOP_S = 75.0


@dataclass(frozen=True)
class ChildRun:
    directory: Path
    exit_code: int
    summary: dict[str, Any] | None
    """This is None if the run could not start, or was killed."""
    stopped: bool
    """Whether the time limit or `should_stop` ended it."""

    @property
    def error(self) -> str:
        """The error message of a run that wrote no summary, or else its last line of output."""
        lines = (self.directory / LOG).read_text(errors="replace").strip().splitlines() or ["it said nothing"]
        ours = [line for line in lines if line.startswith("envusers: ") or ": error: " in line]
        words = one_line((ours or lines)[-1].removeprefix("envusers: "), 600)
        if ours or self.exit_code == ExitCode.CANNOT_START:
            return words
        ending = f"was killed by signal {-self.exit_code}" if self.exit_code < 0 else f"exited with {self.exit_code}"
        return f"the run {ending} before it had written its results. Its last line was: {words}"

    @property
    def could_not_start(self) -> bool:
        return self.exit_code == ExitCode.CANNOT_START or (self.summary is None and not self.stopped)


def run_child(
    argv: Sequence[str],
    directory: Path,
    *,
    limit_s: float | None = None,
    should_stop: Callable[[], bool] | None = None,
    env: Mapping[str, str] = {},
    cwd: Path | None = None,
    say: Callable[[str], None] | None = None,
) -> ChildRun:
    """Run `envusers run ARGV --out DIRECTORY`, with its output in `console.log` there.

    `should_stop` is asked ten times a second, and `say` is given each line of the output. A run that is stopped, also
    by a Ctrl-C here, still closes its sessions and writes its results. The KeyboardInterrupt is then raised again.
    """
    directory = directory.absolute()
    check_unused(directory)
    directory.mkdir(parents=True, exist_ok=True)
    command = locust_command([*argv, "--out", str(directory)])
    environment = {**child_environment(), **env, PARENT_VARIABLE: str(os.getpid())}
    deadline, stopped = None if limit_s is None else monotonic() + limit_s, False
    with (directory / LOG).open("wb") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, cwd=cwd, start_new_session=True
        )
    with (directory / LOG).open("rb") as output:
        try:
            while not stopped and process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_S)
                _relay(output, say)
                overdue = deadline is not None and monotonic() > deadline
                stopped = process.poll() is None and (overdue or (should_stop is not None and should_stop()))
        finally:
            _stop(process)
            _relay(output, say)
    summary = directory / SUMMARY
    return ChildRun(
        directory, process.returncode, orjson.loads(summary.read_bytes()) if summary.exists() else None, stopped
    )


def _relay(output: BinaryIO, say: Callable[[str], None] | None) -> None:
    """Pass on the whole lines that have been written since the last call."""
    while say and (line := output.readline()):
        if not line.endswith(b"\n"):
            output.seek(-len(line), os.SEEK_CUR)
            return
        say(line.decode(errors="replace").rstrip())


def _stop(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
