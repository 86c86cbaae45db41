"""Turns what the host of a Python env has seen and measured into findings."""

from collections.abc import Iterator, Mapping

from envusers.core.findings import Finding, finding
from envusers.core.histogram import Histogram
from envusers.core.text import counted, duration

SPLIT_OPERATIONS = ("step", "tool_call", "verify", "reset")
"""Each of these has the measures `OP_in_env_ms` and `OP_wait_ms`."""

_MOST_PLACES = 100
_LEAST_HOLDS = 3
"""A first call may set things up, and a busy machine may stop any call, so one or two at a place prove nothing."""
_LEAST_LOSS_MS = 1.0
"""A smaller loss for each call of the run does not matter."""
_LEAST_WAIT_MS = 20.0
_LEAST_CALLS = 16

_WORDS = {
    "env_blocks_loop": "The env held the event loop {times}, and so stopped all episodes for {lost}: {place}.",
    "env_holds_gil": "The env's threads shared one core, which delayed a call {times}, by {lost} in all: {place}.",
    "env_needs_main_thread": "The env tried {times} to set a signal handler off the main thread, which Python refuses: "
    "{place}. If it catches that error, it may score 0.",
    "env_shares_random": "The env seeds the process-wide random generator ({place}) and draws from it later, "
    "so episodes that run together change each other.",
    "env_shares_state": "All episodes in a process share {place}, and it changed while they played.",
}


class Sightings:
    """For each code and place in the env: how often it was seen, and the seconds that were lost."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str], tuple[int, float]] = {}

    def add(self, code: str, place: str, count: int, lost_s: float) -> None:
        if (before := self.rows.get((code, place))) or len(self.rows) < _MOST_PLACES:
            self.rows[code, place] = (count + before[0], lost_s + before[1]) if before else (count, lost_s)

    def dump(self) -> list[tuple[str, str, int, float]]:
        return [(*key, *totals) for key, totals in self.rows.items()]


def env_findings(sightings: Sightings, measures: Mapping[str, Histogram]) -> Iterator[Finding]:
    calls = sum(each.count for name, each in measures.items() if name.endswith("_in_env_ms"))
    explained = False
    for code, words in _WORDS.items():
        rows = [(lost_s, count, place) for (each, place), (count, lost_s) in sightings.rows.items() if each == code]
        count, lost_ms = sum(row[1] for row in rows), 1000 * sum(row[0] for row in rows)
        if rows and (
            not lost_ms or (max(row[1] for row in rows) >= _LEAST_HOLDS and lost_ms >= calls * _LEAST_LOSS_MS)
        ):
            explained |= bool(lost_ms)
            place = max(rows)[2] or "a line that was not seen"
            message = words.format(times=counted(count, "time"), lost=duration(lost_ms), place=place)
            yield finding(code, message, count=count, place=place)
    in_env_ms, wait_ms = (
        sum(measures[name].sum for op in SPLIT_OPERATIONS if (name := f"{op}_{part}_ms") in measures) / (calls or 1)
        for part in ("in_env", "wait")
    )
    if not explained and calls >= _LEAST_CALLS and wait_ms > max(_LEAST_WAIT_MS, in_env_ms):
        message = f"The mean call took {duration(in_env_ms)} in the env, and waited {duration(wait_ms)} for others."
        yield finding("env_calls_wait", message)
