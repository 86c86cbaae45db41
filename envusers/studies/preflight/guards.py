"""Stops a part of a preflight before the server runs out of memory, or a stalled call uses up the time."""

import math
import time

from envusers.core.text import duration
from envusers.runs.directory import TIMESERIES
from envusers.runs.load import read_lines
from envusers.studies.launcher import CutShort, Launcher
from envusers.studies.server_reader import ServerReader

_POLL_S = 2.0


class Guards:
    def __init__(self, launcher: Launcher) -> None:
        self.stall_s = math.inf
        """A call that has waited for this long counts as stalled."""
        self.stalled: str | None = None
        """A clause that describes the latest call that stalled."""
        self._launcher = launcher
        self._server = ServerReader(launcher)
        self._next_look = 0.0

    def look(self, *, memory: bool, stalls: bool) -> None:
        """Raise CutShort if the current run must stop. This is cheap enough to call ten times a second."""
        if due := time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _POLL_S
        if memory and (self._server.local or due) and (self._server.spare_bytes() or 0) < 0:
            raise CutShort("the server's machine was nearly out of memory")
        for row in read_lines(self._launcher.run_directories[-1], TIMESERIES)[-1:] if stalls and due else ():
            for op, waited_s in row["longest_wait_s"].items():
                if waited_s > self.stall_s:
                    self.stalled = f"one {op} call had gone unanswered for {duration(waited_s * 1000)}"
                    raise CutShort("a call stalled")
