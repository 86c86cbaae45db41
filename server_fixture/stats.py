"""Keeps the counts for ``/stats`` in memory that all workers share. Each worker writes only its own row."""

import contextlib
import math
import mmap
import multiprocessing
from bisect import bisect_left
from itertools import accumulate
from typing import Any

_GROUPS = {
    "served": ("reset", "list_tools", "tool_call", "step", "state", "verify", "done", "close"),
    "faults": ("error", "hang", "disconnect", "malformed", "reset_error"),
    "field_faults": (
        *("late_reply", "slow_verify", "silent_reset", "burst_drop", "idle_drop", "masked_verify"),
        *("zero_reward", "drop_all"),
    ),
    "ended": ("close", "fin", "rst", "ping_timeout", "server"),
}
_PLAIN = (
    *("total_sessions", "sessions_opened", "sessions_refused", "ended_mid_call"),
    *("in_flight", "agent_errors", "unauthorized"),
)
ENV_COUNTS = {"vector": ("env_resets", "env_steps", "reset_all"), "ors": ("pings", "resumed_calls")}
"""These are the counts that only one ``--env`` reports."""
_NAMES = (
    *_PLAIN,
    *(name for names in ENV_COUNTS.values() for name in names),
    *(f"{group}.{key}" for group, keys in _GROUPS.items() for key in keys),
    "peak_sessions",
    "service_ns",
)
_COLUMN = {name: column for column, name in enumerate(_NAMES)}
_FIRST_BUCKET = len(_NAMES)
# Service times are counted in buckets that are 0.5% wide and range from one nanosecond to more than a day.
_BUCKETS_PER_E = 200
_WIDTH = _FIRST_BUCKET + 33 * _BUCKETS_PER_E


class SharedCounts:
    """This holds one row of counts for each worker. Create it before the workers are forked."""

    def __init__(self, workers: int) -> None:
        cells = memoryview(mmap.mmap(-1, workers * _WIDTH * 8)).cast("q")
        self.rows = [cells[index * _WIDTH : (index + 1) * _WIDTH] for index in range(workers)]
        self.lock: contextlib.AbstractContextManager[Any] = (
            multiprocessing.get_context("fork").Lock() if workers > 1 else contextlib.nullcontext()
        )

    def total(self, name: str) -> int:
        return sum(row[_COLUMN[name]] for row in self.rows)

    def snapshot(self) -> dict[str, Any]:
        """Return the counts that every env reports, totalled over the workers."""
        return {
            **{name: self.total(name) for name in _PLAIN},
            "peak_sessions": max(row[_COLUMN["peak_sessions"]] for row in self.rows),
            **{group: {key: self.total(f"{group}.{key}") for key in keys} for group, keys in _GROUPS.items()},
            "service_ms": self._service_ms(),
        }

    def _service_ms(self) -> dict[str, float | None]:
        cumulative = list(accumulate(map(sum, zip(*(row[_FIRST_BUCKET:] for row in self.rows), strict=True))))
        count = cumulative[-1]
        if not count:
            return {"p50": None, "p99": None, "mean": None, "count": 0}

        def percentile(share: float) -> float:
            return math.exp((bisect_left(cumulative, share * count) + 0.5) / _BUCKETS_PER_E) / 1e6

        mean = self.total("service_ns") / count / 1e6
        return {"p50": percentile(0.5), "p99": percentile(0.99), "mean": mean, "count": count}


class WorkerCounts:
    """This writes one worker's row of the shared counts."""

    def __init__(self, shared_counts: SharedCounts, index: int) -> None:
        self.shared_counts = shared_counts
        self._row = shared_counts.rows[index]

    def add(self, name: str, amount: int = 1) -> None:
        self._row[_COLUMN[name]] += amount

    def add_sessions(self, amount: int) -> None:
        """Change the number of open sessions. The lock makes the peak over all workers exact."""
        peak = _COLUMN["peak_sessions"]
        with self.shared_counts.lock:
            self.add("total_sessions", amount)
            self._row[peak] = max(self._row[peak], self.shared_counts.total("total_sessions"))

    def add_service_time(self, elapsed_ns: int) -> None:
        row = self._row
        row[_COLUMN["service_ns"]] += elapsed_ns
        row[min(_FIRST_BUCKET + int(math.log(elapsed_ns + 1) * _BUCKETS_PER_E), _WIDTH - 1)] += 1
