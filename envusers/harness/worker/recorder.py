"""A worker's measurements between two reports: its calls, and its own lag, CPU and memory."""

import time
from collections import defaultdict
from typing import Any

import gevent
import psutil

from envusers.analysis.error_rows import ErrorRows
from envusers.analysis.odd_replies import ReplyKey
from envusers.analysis.python_env import Sightings
from envusers.core.histogram import Histogram
from envusers.core.tally import CallTally, bounded

_LAG_INTERVAL_S = 0.02

CallKey = tuple[str, str | None, str, str | None]
"""The operation, the tool, the host and the replica that the reply named."""


class Calls:
    """Plain lists and counters, which are cheap to add to. They become histograms when reported."""

    __slots__ = (
        "agent_errors",
        "answered_at",
        "by_timer",
        "delays_ms",
        "failed",
        "held_back",
        "latencies_ms",
        "longest_silence_s",
        "sizes",
        "unanswered",
    )

    def __init__(self) -> None:
        self.latencies_ms: list[float] = []
        self.delays_ms: list[float] = []
        self.sizes: list[int] = []
        self.failed = self.agent_errors = self.unanswered = self.by_timer = self.held_back = 0
        self.longest_silence_s = 0.0
        self.answered_at = 0.0
        """When the last call that did not fail ended, on the monotonic clock."""

    def tally(self) -> CallTally:
        return CallTally(
            Histogram(self.latencies_ms),
            Histogram(self.delays_ms),
            self.failed,
            self.agent_errors,
            self.unanswered,
            self.by_timer,
            sum(self.sizes),
            max(self.sizes, default=0),
            self.held_back,
            self.longest_silence_s,
        )


class _CallsByKey(dict[CallKey, Calls]):
    def __missing__(self, key: CallKey) -> Calls:
        calls = self[key] = Calls()
        return calls


class Usage:
    """This process's CPU time and memory."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._cpu_s, self._at = time.process_time(), time.monotonic()

    def take(self) -> tuple[float, float, int]:
        """CPU seconds since the last call, the seconds that have passed, and the resident bytes now."""
        before_s, since = self._cpu_s, self._at
        self._cpu_s, self._at = time.process_time(), time.monotonic()
        return self._cpu_s - before_s, self._at - since, self._process.memory_info().rss


class Recorder:
    def __init__(self) -> None:
        self.calls = _CallsByKey()
        self.errors = ErrorRows()
        self.replies: defaultdict[ReplyKey, int] = defaultdict(int)
        self.sightings = Sightings()
        self.waiting: dict[object, tuple[str, float]] = {}
        """For each session that waits for a reply: the operation and when it began. The oldest comes first."""
        self.turns = 0
        self.turns_planned = 0
        self.longest_unanswered_s: dict[str, float] = {}
        self.notes: dict[str, str] = {}
        """Notes for the summary, by topic. Only the first note on each topic is kept."""
        self.tool_names: set[str] = set()
        """The tools that servers have listed since the last report."""
        self.tools_left_out: set[str] = set()
        """The tools that generated calls leave out, because they may do harm."""
        self.passed_over: list[str] = []
        """A replica's name for each time that a load balancer has given up on it and tried another."""
        self._measures: dict[str, list[float]] = {}
        self._lags_ms: list[float] = []
        self._usage = Usage()
        self._lag_meter: gevent.Greenlet[..., None] | None = None

    def measure(self, name: str, value: float) -> None:
        try:
            self._measures[name].append(value)
        except KeyError:
            self._measures.setdefault(bounded(name, self._measures), []).append(value)

    def watch_lag(self) -> None:
        """Start measuring lag.

        Call this at the first episode, because spawning users blocks the loop but delays no load.
        """
        if self._lag_meter is None:
            self._lag_meter = gevent.spawn(self._measure_lag)

    def stop_watching_lag(self) -> None:
        if self._lag_meter is not None:
            self._lag_meter.kill(block=False)

    def _measure_lag(self) -> None:
        due = time.monotonic()
        while True:
            # A stall gives one sample for every tick that it made late. A single sample would not move the percentiles.
            while due <= (now := time.monotonic()):
                self._lags_ms.append((now - due) * 1000)
                due += _LAG_INTERVAL_S
            gevent.sleep(due - now)

    def report(self) -> dict[str, Any]:
        """Return all that is new since the last report, as plain data."""
        calls, self.calls = self.calls, _CallsByKey()
        errors, self.errors = self.errors, ErrorRows()
        sightings, self.sightings = self.sightings, Sightings()
        replies, self.replies = self.replies, defaultdict(int)
        measures, self._measures = self._measures, {}
        tool_names, self.tool_names = self.tool_names, set()
        passed_over, self.passed_over = self.passed_over, []
        lags_ms, self._lags_ms = self._lags_ms, []
        turns, planned, self.turns, self.turns_planned = self.turns, self.turns_planned, 0, 0
        now = time.monotonic()
        return {
            "calls": [(*key, values.tally().dump()) for key, values in calls.items()],
            "measures": {name: Histogram(values).dump() for name, values in measures.items()},
            "answered_ago_s": [
                (host, replica, op, time.monotonic() - values.answered_at)
                for (op, _, host, replica), values in calls.items()
                if values.answered_at
            ],
            "passed_over": passed_over,
            "errors": errors.dump(),
            "replies": [(*key, count) for key, count in replies.items()],
            "sightings": sightings.dump(),
            "turns": turns,
            "turns_planned": planned,
            "in_flight": len(self.waiting),
            "longest_wait_s": {op: now - began for op, began in dict(reversed(self.waiting.values())).items()},
            "longest_unanswered_s": self.longest_unanswered_s,
            "notes": self.notes,
            "tool_names": list(tool_names),
            "tools_left_out": list(self.tools_left_out),
            "lag_ms": Histogram(lags_ms).dump(),
            "usage": self._usage.take(),
        }
