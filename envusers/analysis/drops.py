"""Notices when many sessions are lost within one second, which points to a cause that they share."""

import math
from collections import deque
from collections.abc import Iterator

from envusers.core.findings import Finding, finding
from envusers.core.records import EpisodeRecord

_WINDOW_S = 1.0
_LEAST_SESSIONS = 5
_LEAST_SHARE_OF_PEAK = 0.1
_CHANCE = 0.001


class SessionDrops:
    def __init__(self) -> None:
        self._recent_s: deque[float] = deque()
        self._drops = 0
        self._most = 0
        self._most_at_s = 0.0
        self._session_s = 0.0

    def add(self, episode: EpisodeRecord) -> None:
        """Episodes must be added in the order in which they ended."""
        end_s, failure = episode["end_s"], episode.get("failure")
        self._session_s += end_s - episode["start_s"]
        if not failure or failure["kind"] not in ("disconnected", "session_lost") or failure["phase"] == "connect":
            return
        self._drops += 1
        self._recent_s.append(end_s)
        while self._recent_s[0] < end_s - _WINDOW_S:
            self._recent_s.popleft()
        if len(self._recent_s) > self._most:
            self._most, self._most_at_s = len(self._recent_s), self._recent_s[0]

    def warnings(self, peak_sessions: int) -> Iterator[Finding]:
        most, others = self._most, self._drops - self._most
        if most >= max(_LEAST_SESSIONS, _LEAST_SHARE_OF_PEAK * peak_sessions) and self._stands_out(peak_sessions):
            yield finding(
                "sessions_dropped_together",
                f"{most:,} sessions were lost within one second, {self._most_at_s:,.1f} s into the run, and {others:,} "
                "in all the rest of it.",
                count=most,
            )

    def _stands_out(self, peak_sessions: int) -> bool:
        """Return whether independent drops, at the rate of the rest of the run, would hardly ever come so close."""
        most, others = self._most, self._drops - self._most
        if not others:
            return True
        expected = others / self._session_s * peak_sessions * _WINDOW_S
        # This is the Chernoff bound on the tail of a Poisson distribution. Any drop could have begun such a second.
        log_chance = most - expected + most * math.log(expected / most) + math.log(self._drops)
        return most > expected and log_chance < math.log(_CHANCE)
