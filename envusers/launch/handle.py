"""A run that is playing in another process, and its result.

The run writes one JSON line for each event to a socket, and reads one byte from it for each release. When the socket
closes, the run stops and writes its results, so it cannot outlive the process that started it.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import orjson

from envusers.core.errors import SetupError
from envusers.core.records import EpisodeRecord
from envusers.core.results import Summary, TimeRow
from envusers.core.text import one_line

Event = Literal["pid", "row", "episodes", "waiting", "refused", "result", "exit"]
LOG = "console.log"

_STOP_S = 75.0


@dataclass(frozen=True)
class PlayedRun:
    directory: Path
    summary: Summary
    episodes: list[EpisodeRecord] = field(default_factory=list)
    """They are in the order in which they ended."""
    rows: list[TimeRow] = field(default_factory=list)
    stopped: bool = False
    """Whether `RunHandle.stop` ended it."""


class Fork:
    """A process that was forked from the warm one. A thread takes in its events as they come."""

    def __init__(self, channel: socket.socket) -> None:
        self.exit_code: int | None = None
        self.result: Any = None
        self.refusal: SetupError | None = None
        """Why it could not start, if it said so."""
        self.stopped = False
        self._channel = channel
        self._lines = channel.makefile("rb")
        self._news = threading.Condition()
        self._unseen = False
        self._killer = threading.Timer(_STOP_S, self._signal, [signal.SIGKILL])
        self._killer.daemon = True
        first = b""
        with contextlib.suppress(ConnectionError):
            first = self._lines.readline()
        if not first:
            raise SetupError("the process that starts the runs has exited: check that `python -m locust -V` works")
        self.pid: int = orjson.loads(first)[1]
        threading.Thread(target=self._read, daemon=True).start()

    def poll(self, timeout_s: float | None = 0.0) -> bool:
        """Wait until there is news or the time is up. Return whether the process is still running."""
        with self._news:
            self._news.wait_for(lambda: self._unseen or self.exit_code is not None, timeout_s)
            self._unseen = False
            return self.exit_code is None

    def stop(self) -> None:
        """Ask the process to end. A run closes its sessions and writes its results, and is killed if that hangs."""
        if self.exit_code is None and not self.stopped:
            self.stopped = True
            self._signal(signal.SIGTERM)
            self._killer.start()

    def join(self) -> None:
        """Wait for the end of the process. After a KeyboardInterrupt it is stopped and waited for first."""
        try:
            while self.poll(None):
                pass
        except KeyboardInterrupt:
            self.stop()
            while self.poll(None):
                pass
            raise

    def why_no_result(self, output: bytes) -> SetupError:
        """Explain an end without a result. `output` is what the process printed."""
        if self.refusal:
            return self.refusal
        code, said = self.exit_code or 0, (output.strip().splitlines() or [b"none"])[-1]
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        return SetupError(f"the run {ending} before it had any results. Its last line was: {one_line(said, 600)}")

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.exit_code is None:
                os.kill(self.pid, number)

    def _read(self) -> None:
        code = -signal.SIGKILL.value
        with self._channel, self._lines, contextlib.suppress(OSError):
            for line in self._lines:
                # A process that is killed may leave half a line.
                with contextlib.suppress(orjson.JSONDecodeError), self._news:
                    event, content = orjson.loads(line)
                    if event == "exit":
                        code = content
                        break
                    self._take(event, content)
                    self._unseen = True
                    self._news.notify_all()
        self._killer.cancel()
        with self._news:
            self.exit_code = code
            self._news.notify_all()

    def _take(self, event: Event, content: Any) -> None:
        if event == "result":
            self.result = content
        elif event == "refused":
            self.refusal = SetupError(content["message"], code=content["code"])


class RunHandle(Fork):
    """The lists grow as the run plays, about once a second. They are complete whenever the run waits at a gate."""

    def __init__(self, channel: socket.socket, directory: Path) -> None:
        self.directory = directory
        self.began_at = time.monotonic()
        """The time on the monotonic clock from which the times of the rows and the episodes count."""
        self.episodes: list[EpisodeRecord] = []
        self.rows: list[TimeRow] = []
        self.waiting_before: int | None = None
        """The number of the RL step, from 1, for whose release a gated run is waiting."""
        super().__init__(channel)

    def release(self) -> None:
        """Let a gated run go on, to its next step or to its end."""
        self.waiting_before = None
        with contextlib.suppress(OSError):
            self._channel.sendall(b"r")

    def wait(self) -> PlayedRun:
        """Wait for the end of the run. Raises SetupError if it could not start, or died without results."""
        self.join()
        if self.result is None or self.refusal:
            raise self.why_no_result((self.directory / LOG).read_bytes())
        return PlayedRun(self.directory, self.result, self.episodes, self.rows, self.stopped)

    def _take(self, event: Event, content: Any) -> None:
        match event:
            case "row":
                self.began_at = self.began_at if self.rows else time.monotonic() - content["t_s"]
                self.rows.append(content)
            case "episodes":
                self.episodes += content
            case "waiting":
                self.waiting_before = content
            case _:
                super()._take(event, content)
