"""Stops a part of a preflight before the server runs out of memory, or a call that hangs uses up the time."""

import math
import time

from envusers.core.findings import Finding, finding
from envusers.core.text import counted, duration
from envusers.launch.handle import RunHandle
from envusers.studies.context import Context

_POLL_S = 2.0
_LEAST_STALL_S = 15.0
_PROBE_S = 5.0
_RECOVERY_S = 20.0


class Guards:
    def __init__(self, context: Context) -> None:
        self.stalled: str | None = None
        """A sentence that describes the latest call that stalled."""
        self._context, self._server = context, context.server
        self._stall_s = self._mute_s = self._lone_s = math.inf
        self._backlog_s = 0.0
        """How long a blocked event loop may answer nothing while it works through one call of each session."""
        self._next_look = 0.0

    def allow_for(self, slowest_s: float, sessions: int, limit_s: float) -> None:
        """`slowest_s` is a call's latency without load. A server that takes all calls one by one has not stalled."""
        self._backlog_s = 1.5 * sessions * slowest_s
        self._lone_s = max(_LEAST_STALL_S, 5 * slowest_s)
        self._mute_s = max(self._lone_s, self._backlog_s)
        self._stall_s = max(_LEAST_STALL_S, limit_s / 10, 3 * sessions * slowest_s)

    def look(self, run: RunHandle, *, memory: bool, stalls: bool) -> str | None:
        """Return why the run must stop, if it must. This is cheap enough to call ten times a second."""
        if memory and self._server.memory_is_short():
            return "the server's machine was nearly out of memory"
        if time.monotonic() < self._next_look or not run.rows:
            return None
        self._next_look = time.monotonic() + _POLL_S
        if memory and not self._server.is_local and (self._server.spare_bytes() or 0) < 0:
            return "the server's machine was nearly out of memory"
        last = run.rows[-1]
        op, waited_s = max(last["longest_wait_s"].items(), key=lambda pair: pair[1], default=("", 0))
        is_silent = waited_s > self._mute_s and not any(
            calls["count"]
            for row in run.rows
            if row["t_s"] > last["t_s"] - self._mute_s
            for calls in row["ops"].values()
        )
        if (stalls and waited_s > self._stall_s) or (is_silent and not self._server.answers(_PROBE_S)):
            self.stalled = (
                f"One {op} call had gone unanswered for {duration(waited_s * 1000)} when its part was stopped."
            )
            return "a call stalled"
        return None

    def look_for_freeze(self, part: Context) -> Finding | None:
        """After calls have hung or timed out, see whether the server plays even one episode with no load."""
        context, server = self._context, self._server
        turns = sum(each.get("turns", 0) for run in context.whole.handles for each in run.episodes)
        part.say("Calls went unanswered. Looking whether the server still answers")
        if server.answers(min(_RECOVERY_S + self._backlog_s, max(1, context.seconds_left))):
            spec = context.short_episodes((1, 1), (0, 0), always=True).changed(users=context.whole_groups(1))
            spec = spec.changed(client_timeout=self._lone_s, connect_timeout=self._lone_s, threshold=None)
            run = part.play("alone-afterwards", spec.thinking(0, 0), keep=lambda found: False)
            if run.summary["failures"]["timeout"] < max(1, run.summary["episodes"]["started"]):
                return None
            how = "It answers a plain HTTP request, but not one episode alone"
        elif server.refusing():
            return None
        else:
            how = "With no load at all, it does not answer even a plain HTTP request"
        where = f" Its stacks stand at {line}." if (line := server.where_it_waits()) else ""
        return finding("server_frozen", f"The server froze after about {counted(turns, 'turn')}. {how}.{where}")
