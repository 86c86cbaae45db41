"""The search for the most sessions that a server holds: which size to try next, given the trials so far."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any, Literal

from envusers.core.failures import GENERATOR_FAILURES, RATE_FAILURES
from envusers.core.records import turn_operations
from envusers.core.results import FailureRow
from envusers.core.server_figures import peak_memory

TrialOutcome = Literal["pass", "fail", "generator", "invalid", "memory"]
"""`generator` and `invalid` say nothing about the server. `memory` means that the trial took too much memory."""

TOLERANCE = 0.05
COLLAPSE_FACTOR = 2
COLLAPSE_MARGIN_MS = 250
ADMISSION = ("connect", "reset", "list_tools")
"""The operations with which a session starts."""

_ROUGH_TOLERANCE = 0.25
_MOST_GUESSES = 3
_OUT_OF_DESCRIPTORS = 0.95
_CAP_CODES = ("session_limit", "one_session")
_EASY_SHARE = 0.5


@dataclass(frozen=True)
class Trial:
    users: int
    outcome: TrialOutcome
    held: int = 0
    """Sessions that were open at the same moment."""
    full: Literal["session_cap", "descriptors"] | None = None
    """Why the others were not admitted, if that is known."""
    memory_bytes: int | None = None
    easy: bool = False
    """Whether it passed with every operation taking a small part of the default margin."""


@dataclass(frozen=True)
class Bracket:
    low: Trial | None
    """The largest size that passes, below `high`."""
    high: Trial | None
    """The smallest size that does not pass."""

    @property
    def users(self) -> int:
        return self.low.users if self.low else 0


def default_thresholds(baseline: Mapping[str, Any]) -> list[str]:
    """Derive a limit on the turns' p95 from that of one session alone.

    The margin keeps jitter from failing a fast env.
    """
    alone = {op: baseline["ops"][op]["ms"]["p95"] for op in turn_operations(baseline["ops"])}
    return [
        f"{op}.p95<{math.ceil(COLLAPSE_FACTOR * ms + COLLAPSE_MARGIN_MS)}ms"
        for op, ms in alone.items()
        if ms is not None
    ]


def generator_failed(summary: Mapping[str, Any], max_lag_ms: float) -> bool:
    generator = summary["generator"]
    return (
        0 < max_lag_ms < (generator["lag_p99_ms"] or 0)
        or any(worker["lost"] for worker in generator["workers"])
        or any(row["code"] in GENERATOR_FAILURES for row in summary["failure_rows"])
    )


def main_failure(summary: Mapping[str, Any]) -> FailureRow:
    row: FailureRow = max(summary["failure_rows"], key=itemgetter("count"))
    return row


def met_a_rate_limit(summary: Mapping[str, Any]) -> bool:
    return bool(summary["failure_rows"]) and main_failure(summary)["code"] in RATE_FAILURES


def refusals(summary: Mapping[str, Any]) -> int:
    """Count the sessions that the server did not admit. A call that is refused later says nothing about a cap."""
    rows = summary["failure_rows"]
    return sum(
        row["count"]
        for row in rows
        if row["kind"] == "capacity" and (row["phase"] in ADMISSION or row["code"] in _CAP_CODES)
    )


def needs_explaining(trial: Trial, summary: Mapping[str, Any]) -> bool:
    """Whether episodes failed in a way that need not have to do with the number of sessions."""
    if trial.outcome != "fail" or trial.full == "descriptors" or not summary["failure_rows"]:
        return False
    missed = [each["metric"] for each in summary["thresholds"] if not each["passed"]]
    is_allowed = any("fail_ratio" in each["metric"] for each in summary["thresholds"]) and not any(
        "fail" in each for each in missed
    )
    is_killed = any(found["code"] == "server_oom_kill" for found in summary["findings"])
    return not (is_allowed or is_killed or any(row["code"] in _CAP_CODES for row in summary["failure_rows"]))


def landed_unevenly(trials: Sequence[Trial]) -> bool:
    """Whether the server refused sessions of a size that it has also admitted."""
    most = max((trial.held for trial in trials), default=0)
    return any(trial.full == "session_cap" and trial.users <= most for trial in trials)


def read_trial(users: int, summary: Mapping[str, Any], max_lag_ms: float) -> Trial:
    """Judge a trial that was played to its end. If the server refused a session, it fails whatever the thresholds."""
    server, held = summary["server"], summary["sessions"]["peak"]
    full: Literal["session_cap", "descriptors"] | None = None
    if refusals(summary):
        full = "session_cap"
    elif summary["episodes"]["failed"] and (server["descriptors_used_peak_ratio"] or 0) >= _OUT_OF_DESCRIPTORS:
        full = "descriptors"
    outcome: TrialOutcome = "fail" if full or summary["verdict"] == "fail" else "pass"
    if summary["verdict"] == "invalid" and not any(found["code"] == "server_frozen" for found in summary["findings"]):
        outcome = "generator" if generator_failed(summary, max_lag_ms) else "invalid"
    slowest_ms = max((calls["ms"]["p95"] or 0 for calls in summary["ops"].values()), default=0)
    easy = outcome == "pass" and slowest_ms < _EASY_SHARE * COLLAPSE_MARGIN_MS
    return Trial(users, outcome, held, full, peak_memory(server), easy)


def was_too_slow(trial: Trial, summary: Mapping[str, Any]) -> bool:
    """Whether a trial of several users failed because the server was slow, and not because it refused or raised."""
    if trial.outcome != "fail" or trial.full or trial.users == 1:
        return False
    missed_threshold = any(
        not threshold["passed"] and threshold["value"] is not None and "fail" not in threshold["metric"]
        for threshold in summary["thresholds"]
    )
    return missed_threshold or not summary["failure_rows"] or bool(summary["failures"]["timeout"])


def bracket(trials: Sequence[Trial]) -> Bracket:
    """Each size is judged by the majority of its valid trials, and a tie counts against it."""
    low = None
    for users in sorted({trial.users for trial in trials}):
        votes = _votes(trials, users)
        outcome: TrialOutcome = "pass" if votes["pass"] > votes["fail"] else "fail"
        if votes["memory"]:
            outcome = "memory"
        elif not votes[outcome]:
            outcome = "generator" if votes["generator"] else "invalid"
        latest = next(trial for trial in reversed(trials) if (trial.users, trial.outcome) == (users, outcome))
        if outcome == "pass":
            low = latest
        elif outcome in ("fail", "memory") or not any(t.users > users and t.outcome == "pass" for t in trials):
            return Bracket(low, latest)
    return Bracket(low, None)


def is_confirmed(trials: Sequence[Trial]) -> bool:
    return _votes(trials, bracket(trials).users)["pass"] >= 2


def later_failures(trials: Sequence[Trial]) -> list[tuple[Trial, Trial]]:
    """Pair each trial that failed with the largest earlier one that passed, if that was at least as large."""
    pairs = []
    for number, trial in enumerate(trials):
        passed = max(
            (each for each in trials[:number] if each.outcome == "pass"), key=attrgetter("users"), default=None
        )
        if trial.outcome == "fail" and passed is not None and passed.users >= trial.users:
            pairs.append((passed, trial))
    return pairs


def next_size(
    trials: Sequence[Trial], start: int, most: int, affordable: float = math.inf, unit: int = 1
) -> int | None:
    """Return the size of the next trial, or None when the search is over.

    The size doubles until a trial fails, or grows fourfold after an easy one. It is then bisected, and is tried again
    to confirm it. Each size is a multiple of `unit`, and no new one is above `most` or `affordable`.
    """
    if unit > 1:
        in_units = [replace(trial, users=trial.users // unit, held=trial.held // unit) for trial in trials]
        return unit * (next_size(in_units, max(1, start // unit), max(1, most // unit), affordable / unit) or 0) or None
    found = bracket(trials)
    low, high = found.users, found.high
    if high is None:
        size = int(min(max(start, (4 if found.low and found.low.easy else 2) * low), most, affordable))
        if size > low and (size == most or size > low * (1 + TOLERANCE)):
            return size
    elif (inside := _narrow(trials, low, high)) is not None:
        return inside
    votes = _votes(trials, low)
    return low if votes["pass"] == 1 and votes.total() < 3 else None


def has_rough_answer(trials: Sequence[Trial], most: int) -> bool:
    """Whether more trials would only confirm the answer or narrow it. A cap is exact, so it has no rough answer."""
    found = bracket(trials)
    if found.high is None:
        return found.users == most
    return found.low is not None and found.high.outcome == "fail" and not found.high.full


def affordable_size(trials: Sequence[Trial], idle_bytes: float | None, budget_bytes: float | None) -> float:
    """Return how many users fit in the memory budget, if each takes as much as in the largest trial that passed."""
    measured = [trial for trial in trials if trial.memory_bytes and trial.outcome == "pass"]
    if idle_bytes is None or budget_bytes is None or not measured:
        return math.inf
    largest = max(measured, key=lambda trial: (trial.users, trial.memory_bytes))
    grown = (largest.memory_bytes or 0) - idle_bytes
    return largest.users * (budget_bytes - idle_bytes) / grown if grown > 0 else math.inf


def _narrow(trials: Sequence[Trial], low: int, high: Trial) -> int | None:
    votes = _votes(trials, high.users)
    guessed = sum(trial.full is not None for trial in trials) > _MOST_GUESSES
    if high.full and not guessed and low < high.held < high.users:
        return high.held
    if high.full == "session_cap" and low == high.held < high.users - 1:
        return low + 1
    unjudged = high.outcome in ("generator", "invalid")
    if (unjudged and votes.total() < 2) or (high.outcome == "fail" and votes["pass"] == 1 and votes.total() < 3):
        return high.users
    if high.users - low > max(1, low * (_ROUGH_TOLERANCE if unjudged else TOLERANCE)):
        return (low + high.users) // 2
    # A single failure may have been chance, so it is tried again. A refusal by the server needs no second trial.
    failures = sum(trial.outcome == "fail" and trial.users >= high.users for trial in trials)
    return high.users if high.outcome == "fail" and not high.full and failures < 2 and votes.total() < 3 else None


def _votes(trials: Sequence[Trial], users: int) -> Counter[str]:
    return Counter(trial.outcome for trial in trials if trial.users == users)
