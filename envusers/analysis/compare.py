"""Is run B worse than run A, by more than noise? `docs/reports.md` explains the method."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from envusers.core.histogram import Histogram
from envusers.core.options import flag
from envusers.core.records import OPERATIONS, TURN_OPERATIONS
from envusers.core.tally import CallTally, Tally
from envusers.core.text import one_line

Change = Literal["worse", "better", "unchanged", "too few", "missing", "new"]
Kind = Literal["ratio", "operation", "tool"]
Outcome = Literal["regression", "no regression", "cannot judge"]

_PERCENTS = (50, 95, 99)
_DEVIATIONS = 3.0
"""The half-width of a percentile's interval. It is wide, because a comparison tests dozens of them."""
_WIDE_FLOORS = 5
"""For a tail that moves without its median: one time slice lost to another process is enough for that."""
_BURST_INTERVALS = 5
_BURST_FACTOR = 3
_BURST_NOISE_MS = 50.0
_UNQUEUED_PERCENT = 10
_SIGNIFICANCE = 0.01
_WORKLOAD_OPTIONS = (
    "think",
    "reset_data",
    "action",
    "tool_weights",
    "exclude_tools",
    "empty_args",
    "verify",
    "wait",
    "reuse_sessions",
    "abort_style",
    "stop_after_turns",
    "envs_per_user",
    "attach_session",
    "new_connection_per_call",
    "ws_compression",
)


class Interval(NamedTuple):
    low: float
    value: float
    high: float


@dataclass(frozen=True)
class Side:
    """One of the two runs."""

    description: Mapping[str, Any]
    summary: Mapping[str, Any]
    tally: Tally
    intervals: Mapping[str, int]
    """By operation: how many rows of the time series hold a call. It may be empty."""


@dataclass(frozen=True)
class Limits:
    """A change counts when it is above both."""

    tolerance: float = 0.1
    floor_ms: float = 2.0


@dataclass(frozen=True)
class Finding:
    subject: str
    statistic: str
    kind: Kind
    before: float | None
    after: float | None
    change: Change


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding]
    doubts: list[str]
    """Why the runs cannot be judged against each other, as sentences."""

    @property
    def outcome(self) -> Outcome:
        if self.doubts:
            return "cannot judge"
        return "regression" if any(finding.change == "worse" for finding in self.findings) else "no regression"


def compare(a: Side, b: Side, limits: Limits) -> Comparison:
    findings = [*_ratios(a, b, limits.tolerance), *_latencies(a, b, limits)]
    doubts = [
        f"Run {name} is invalid. {' '.join(side.summary['reasons'][:1])}"
        for name, side in (("A", a), ("B", b))
        if side.summary["verdict"] == "invalid"
    ]
    doubts += workload_differences(a.description, b.description)
    # Failures often remove later calls. That gap must not hide the regression that caused it.
    if not any(finding.change == "worse" for finding in findings):
        doubts += _gaps(findings)
    return Comparison(findings, doubts)


def workload_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """A sentence for each way in which two `run.json` ask for different loads. Seeds and hosts may differ."""

    def workload(description: Mapping[str, Any]) -> dict[str, Any]:
        users = (f"{user['name']} ({user['protocol']}, {user['plan']})" for user in description["users"])
        options = {flag(name): description["settings"].get(name) for name in _WORKLOAD_OPTIONS}
        return {"the plan": description["plan"], "the users": ", ".join(users), **options}

    def shown(value: object) -> str:
        return "not given" if value is None or value is False else "given" if value is True else one_line(value, 120)

    before, after = workload(a), workload(b)
    if before == after and "data_digest" in a and "data_digest" in b and a["data_digest"] != b["data_digest"]:
        return ["The workloads differ in the content of the data files."]
    return [
        f"The workloads differ in {name}. A: {shown(before[name])}. B: {shown(after[name])}."
        for name in before
        if before[name] != after[name]
    ]


def _gaps(findings: list[Finding]) -> Iterator[str]:
    medians = [finding for finding in findings if finding.statistic == "p50"]
    if missing := [finding.subject for finding in medians if finding.change == "missing"]:
        yield f"Run B has no answered call of {', '.join(missing)}, which run A has."
    ops = [finding for finding in medians if finding.kind == "operation"]
    turns = [finding for finding in ops if finding.subject in TURN_OPERATIONS]
    if not missing and not any(finding.change in ("unchanged", "better") for finding in turns or ops):
        yield "There are too few calls to compare. Play more episodes."


def _ratios(a: Side, b: Side, tolerance: float) -> Iterator[Finding]:
    def failures(side: Side) -> tuple[int, int]:
        episodes = side.summary["episodes"]
        return episodes["failed"], episodes["ok"] + episodes["failed"]

    def agent_errors(side: Side) -> tuple[int, int]:
        turns = [side.tally.ops[op] for op in TURN_OPERATIONS if op in side.tally.ops]
        return sum(calls.agent_errors for calls in turns), sum(calls.ms.count for calls in turns)

    # A server that refuses actions answers quickly, so more agent errors must not pass for more speed.
    for subject, statistic, count in (("episodes", "failed", failures), ("turns", "with an agent error", agent_errors)):
        before, after = count(a), count(b)
        shares = (part / whole if whole else None for part, whole in (before, after))
        yield Finding(subject, statistic, "ratio", next(shares), next(shares), ratio_change(before, after, tolerance))


def ratio_change(before: tuple[int, int], after: tuple[int, int], tolerance: float) -> Change:
    """Each is a count of bad cases and a count of all."""
    if not before[1] or not after[1]:
        return "too few"

    def above(low: tuple[int, int], high: tuple[int, int]) -> bool:
        return high[0] / high[1] > low[0] / low[1] * (1 + tolerance) and fisher_p(low, high) < _SIGNIFICANCE

    return "worse" if above(before, after) else "better" if above(after, before) else "unchanged"


def fisher_p(low: tuple[int, int], high: tuple[int, int]) -> float:
    """Fisher's exact test, one-sided: the chance that `high` gets this many of the bad cases, or more, by luck."""

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    bad = low[0] + high[0]
    log_ways = log_choose(low[1] + high[1], bad)
    return sum(
        math.exp(log_choose(high[1], k) + log_choose(low[1], bad - k) - log_ways)
        for k in range(high[0], min(bad, high[1]) + 1)
    )


def _latencies(a: Side, b: Side, limits: Limits) -> Iterator[Finding]:
    def findings(name: str, kind: Kind, before: CallTally, after: CallTally) -> Iterator[Finding]:
        op = "tool_call" if kind == "tool" else name
        burst = any(0 < side.intervals.get(op, 0) < _BURST_INTERVALS for side in (a, b))
        wide = replace(limits, floor_ms=limits.floor_ms * _WIDE_FLOORS)
        # One stall of the machine can meet every call of a burst, unless each episode makes several in a row.
        usual = wide if burst and op not in TURN_OPERATIONS else limits
        median = _latency_change(before, after, 50, usual, burst)
        failing = ratio_change((before.failed, before.ms.count), (after.failed, after.ms.count), 0.0) == "worse"
        for percent in _PERCENTS:
            change = _latency_change(before, after, percent, usual, burst)
            if change != median:
                change = _latency_change(before, after, percent, wide, burst)
            # Failing is often quicker than working.
            if change == "better" and failing:
                change = "unchanged"
            values = before.ms.percentile(percent), after.ms.percentile(percent)
            yield Finding(name, f"p{percent}", kind, *values, change)

    for op in OPERATIONS:
        if op in a.tally.ops or op in b.tally.ops:
            yield from findings(op, "operation", *(side.tally.ops.get(op, CallTally()) for side in (a, b)))
    for tool in sorted({*a.tally.tools, *b.tally.tools}):
        yield from findings(tool, "tool", *(side.tally.tools.get(tool, CallTally()) for side in (a, b)))


def _latency_change(before: CallTally, after: CallTally, percent: float, limits: Limits, burst: bool) -> Change:
    if not before.ms.count:
        return "new"
    if (first := percentile_interval(before.ms, percent)) is None:
        return "too few"
    if not after.ms.count:
        return "missing"
    if (second := percentile_interval(after.ms, percent)) is None:
        return "too few"
    quick, slow, slow_calls = (first, second, after) if second.value > first.value else (second, first, before)
    margin_ms = limits.floor_ms
    if burst:
        # The calls of a burst queue behind each other and share its luck, which the interval knows nothing of.
        queueing_ms = max(0.0, slow.value - _unqueued_ms(slow_calls))
        margin_ms += min(queueing_ms, _BURST_FACTOR * quick.value + _BURST_NOISE_MS)
    if slow.low - quick.high <= margin_ms or slow.value <= quick.value * (1 + limits.tolerance):
        return "unchanged"
    return "worse" if slow is second else "better"


def _unqueued_ms(calls: CallTally) -> float:
    """The latency at the head of a burst. Calls that were refused may have taken no time, and are skipped."""
    refused = min(1.0, (calls.failed + calls.agent_errors) / calls.ms.count)
    return calls.ms.percentile(100 * refused + _UNQUEUED_PERCENT * (1 - refused)) or 0.0


def percentile_interval(values: Histogram, percent: float) -> Interval | None:
    """A confidence interval from ranks, which assumes no distribution. None if there are too few values for one."""
    count, share = values.count, percent / 100
    spread = _DEVIATIONS * math.sqrt(count * share * (1 - share))
    low, high = math.floor(count * share - spread), math.ceil(count * share + spread) + 1
    if low < 1 or high > count:
        return None
    low_value, value, high_value = (
        values.percentile(p) or 0.0 for p in (100 * low / count, percent, 100 * high / count)
    )
    return Interval(low_value, value, high_value)
