"""Reads the server before and after each run of a capacity search, to work out the cost of a session."""

import time
from typing import Any

from envusers.core.results import Summary
from envusers.launch.handle import PlayedRun
from envusers.servers.sample import TreeSample
from envusers.servers.server import Server
from envusers.studies.capacity.cost import CostReadings, CpuUse, OpenSessions
from envusers.studies.capacity.limit import episodes_reset

_IDLE_S = 0.4
_SLOW_SOURCE_S = 5
_IDLE_READINGS = 3
_ONE_CORE_PERCENT = 130
"""A process that was seen above this runs on several cores."""


class CostMeter:
    def __init__(self, server: Server, readings: CostReadings) -> None:
        self._server, self._readings = server, readings
        self.is_slow = server.sources.interval_s > _SLOW_SOURCE_S
        """Whether a new reading takes so long that none is waited for. CPU time is then not measured."""
        readings.at_rest = server.sample(fresh=not self.is_slow) or TreeSample()
        readings.unseen_because = "" if readings.at_rest.memory_bytes else server.unwatched
        self._began: tuple[float | None, float] = (None, 0.0)
        self._most_opened = 0

    def _sample(self) -> TreeSample:
        return (None if self.is_slow else self._server.sample(fresh=True)) or TreeSample()

    def start_cpu(self) -> None:
        self._began = (self._sample().cpu_s, time.monotonic())

    def cpu_since_start(self, summary: Summary | None = None) -> CpuUse | None:
        """`summary` is that of the run that was played meanwhile, if one was."""
        (before_s, began), after_s = self._began, self._sample().cpu_s
        if before_s is None or after_s is None or after_s < before_s:
            return None
        if summary is None:
            return CpuUse(0, after_s - before_s, time.monotonic() - began)
        # The run misses what the server does after its end. Our two samples miss children that nobody waited for.
        cpu_s = max(after_s - before_s, summary["server"]["cpu_s"] or 0)
        episodes = episodes_reset(summary)
        return CpuUse(episodes, cpu_s, time.monotonic() - began) if episodes else None

    def measure_idle(self) -> None:
        """Measure the idle CPU use a few times, or until it is zero, and keep the lowest so far.

        A server is busy for a while after its start or a run. Taking that for idle use would make episodes look cheap.
        """
        for _ in range(_IDLE_READINGS):
            known = self._readings.idle
            if self._readings.unseen_because or self.is_slow or (known and not known.cpu_s):
                return
            self.start_cpu()
            time.sleep(_IDLE_S)
            if (idle := self.cpu_since_start()) and (known is None or idle.cpu_s < known.cpu_s):
                self._readings.idle = idle

    def is_new_size(self, sessions: int) -> bool:
        """Whether this is the most sessions so far. A server may keep the memory of a larger run, and reuse it."""
        return not self._readings.unseen_because and sessions > self._most_opened

    def add_memory(self, *runs: PlayedRun) -> None:
        """Add the highest reading of runs that each had the same sessions open together."""
        summaries = [run.summary for run in runs]
        sessions, points = summaries[0]["sessions"]["peak"], self._readings.open_sessions
        # A session that failed may have gone before the others opened, or left work queued.
        only_refusals = all(each["episodes"]["failed"] == each["failures"]["capacity"] for each in summaries)
        if only_refusals and not any(run.stopped for run in runs) and self.is_new_size(sessions):
            if not points:
                for row in runs[0].rows[:1]:
                    points += _point(0, *map(row["server"].get, ("pss_bytes", "rss_bytes", "descriptors_used_ratio")))
                points += [] if points else _point(0, None, self._readings.at_rest.memory_bytes, None)
            keys = ("pss_peak_bytes", "rss_peak_bytes", "descriptors_used_peak_ratio")
            if points:
                points += _point(sessions, *(max(each["server"][key] or 0 for each in summaries) for key in keys))
        self._most_opened = max(self._most_opened, sessions)

    def add_cores(self, run: PlayedRun) -> None:
        """Work out how many cores the server would use if its busiest process filled one, which is Python's limit."""
        samples = [row["server"] for row in run.rows if row["server"].get("cpu_percent")]
        busiest = [sample["busiest_cpu_percent"] or 0 for sample in samples]
        if max(busiest, default=0) > _ONE_CORE_PERCENT:
            self._readings.most_cores = None
        elif any(busiest):
            self._readings.most_cores = max(1.0, sum(sample["cpu_percent"] for sample in samples) / sum(busiest))
        elif run.summary["server"]["children_peak"] == 0 and self._readings.at_rest.processes:
            self._readings.most_cores = self._readings.at_rest.processes


def _point(sessions: int, pss_bytes: Any, rss_bytes: Any, descriptors_ratio: Any) -> list[OpenSessions]:
    return [OpenSessions(sessions, pss_bytes or rss_bytes, descriptors_ratio or None)] if rss_bytes else []
