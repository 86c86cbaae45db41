"""Decides whether run B is worse than run A by more than noise. `docs/compare.md` explains the method."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from envusers.core.histogram import Histogram
from envusers.core.options import flag
from envusers.core.records import OPERATIONS, TURN_OPERATIONS
from envusers.core.tally import CallTally, Tally
from envusers.core.text import duration, listed, one_line

Change = Literal["worse", "better", "unchanged", "unclear", "too few", "missing", "new"]
"""A figure is unchanged if it moved by less than the limits, and unclear if it moved further but noise may be why."""
Kind = Literal["ratio", "operation", "tool"]
Outcome = Literal["regression", "no regression", "cannot judge"]
Counts = tuple[int, int]
"""The number of bad cases, and the number of all cases."""

_DEVIATIONS = 3.0
"""The half-width of an interval, in standard errors. It is wide because a comparison tests dozens of figures."""
_FEWEST_FOR_A_MEAN = 13
_WIDE_FLOORS = 5
"""A figure whose median is unchanged must move by this many floors, since one pause of the machine can move it."""
_BURST_INTERVALS = 5
"""An operation whose calls all fall in fewer seconds than this is a burst."""
_BURST_FACTOR = 3
_STALL_MS = 50.0
"""A busy machine can delay many calls at once by this much."""
_UNQUEUED_PERCENT = 10
_SLOW_FACTOR = 4
_SIGNIFICANCE = 0.01
_SLOW_SIGNIFICANCE = 0.001
"""This is stricter because the share of slow calls is tested for every operation and tool."""
_WORKLOAD_OPTIONS = (
    "think",
    "reset_data",
    "action",
    "text_field",
    "tool_weights",
    "exclude_tools",
    "allow_destructive",
    "empty_args",
    "replay",
    "official_client",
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
    """For each operation, the number of rows of the time series that hold a call. It may be empty."""


@dataclass(frozen=True)
class Limits:
    """A change counts only if it is above both of these."""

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
    unit: Literal["ms", "ratio"] = "ms"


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
        doubts += _gaps(findings, limits)
    return Comparison(findings, doubts)


def workload_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each way in which two `run.json` ask for different loads. Seeds and hosts may differ."""

    def workload(description: Mapping[str, Any]) -> dict[str, Any]:
        users = (f"{user['name']} ({user['protocol']}, {user['plan']})" for user in description["users"])
        # An older run lacks the newer options, which is the same as leaving them out.
        options = {flag(name): description["settings"].get(name) or None for name in _WORKLOAD_OPTIONS}
        return {"the plan": description["plan"], "the users": ", ".join(users), **options}

    def shown(value: object) -> str:
        return "not given" if value is None else "given" if value is True else one_line(value, 120)

    before, after = workload(a), workload(b)
    if before == after and "data_digest" in a and "data_digest" in b and a["data_digest"] != b["data_digest"]:
        return ["The workloads differ in the content of the data files."]
    return [
        f"The workloads differ in {name}. A: {shown(before[name])}. B: {shown(after[name])}."
        for name in before
        if before[name] != after[name]
    ]


def _gaps(findings: list[Finding], limits: Limits) -> Iterator[str]:
    """Yield the reasons why the runs cannot be judged, even though no figure was found to be worse."""
    medians = [finding for finding in findings if finding.statistic == "p50"]
    if missing := [finding.subject for finding in medians if finding.change == "missing"]:
        yield f"Run B has no answered call of {', '.join(missing)}, which run A has."
    ops = [finding for finding in medians if finding.kind == "operation"]
    turns = [finding for finding in ops if finding.subject in TURN_OPERATIONS]
    if not missing and not any(finding.change in ("unchanged", "unclear", "better") for finding in turns or ops):
        yield "There are too few calls to compare. Play more episodes."
    elif suspects := [
        f"{finding.subject} {finding.statistic}"
        for finding in findings
        if (finding.kind, finding.statistic) in (("operation", "p50"), ("operation", "mean"))
        and finding.change in ("unclear", "too few")
        and (finding.after or 0) > max(2, 1 + limits.tolerance) * (finding.before or 0) + _stall_margin_ms(limits)
    ]:
        yield f"{listed(suspects)} more than doubled, but these runs cannot tell that from noise. Play more episodes."


def _stall_margin_ms(limits: Limits) -> float:
    return _STALL_MS + _WIDE_FLOORS * limits.floor_ms


def _ratios(a: Side, b: Side, tolerance: float) -> Iterator[Finding]:
    def failures(side: Side) -> Counts:
        episodes = side.summary["episodes"]
        return episodes["failed"], episodes["ok"] + episodes["failed"]

    def agent_errors(side: Side) -> Counts:
        turns = [side.tally.ops[op] for op in TURN_OPERATIONS if op in side.tally.ops]
        return sum(calls.agent_errors for calls in turns), sum(calls.ms.count for calls in turns)

    # A server that refuses actions answers quickly, so a rise in agent errors must not look like a gain in speed.
    for subject, statistic, count in (("episodes", "failed", failures), ("turns", "with an agent error", agent_errors)):
        yield _share_finding(subject, statistic, "ratio", count(a), count(b), tolerance, _SIGNIFICANCE)


def _share_finding(
    subject: str, statistic: str, kind: Kind, before: Counts, after: Counts, tolerance: float, significance: float
) -> Finding:
    first, second = (part / whole if whole else None for part, whole in (before, after))
    change = ratio_change(before, after, tolerance, significance)
    return Finding(subject, statistic, kind, first, second, change, "ratio")


def ratio_change(before: Counts, after: Counts, tolerance: float, significance: float = _SIGNIFICANCE) -> Change:
    if not before[1] or not after[1]:
        return "too few"
    low, high = sorted((before, after), key=lambda counts: counts[0] / counts[1])
    if high[0] / high[1] <= low[0] / low[1] * (1 + tolerance):
        return "unchanged"
    if fisher_p(low, high) >= significance:
        return "unclear"
    return "worse" if high is after else "better"


def fisher_p(low: Counts, high: Counts) -> float:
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
        # One pause of the machine can delay every call of a burst, unless each episode makes several in a row.
        usual = wide if burst and op not in TURN_OPERATIONS else limits
        median = _latency_change(before, after, _ESTIMATES["p50"], usual, burst)
        failing = ratio_change((before.failed, before.ms.count), (after.failed, after.ms.count), 0.0) == "worse"
        found, statistics = [], (before.ms.statistics(), after.ms.statistics())
        for statistic, estimate in _ESTIMATES.items():
            change = _latency_change(before, after, estimate, usual, burst)
            if change != median:
                change = _latency_change(before, after, estimate, wide, burst)
            found.append(Finding(name, statistic, kind, statistics[0][statistic], statistics[1][statistic], change))
        for finding in (*found, *_slow_calls(name, kind, before.ms, after.ms, limits)):
            # A call that fails is often quicker than one that works.
            yield replace(finding, change="unclear") if failing and finding.change == "better" else finding

    for op in OPERATIONS:
        if op in a.tally.ops or op in b.tally.ops:
            yield from findings(op, "operation", *(side.tally.ops.get(op, CallTally()) for side in (a, b)))
    for tool in sorted({*a.tally.tools, *b.tally.tools}):
        yield from findings(tool, "tool", *(side.tally.tools.get(tool, CallTally()) for side in (a, b)))


def _slow_calls(name: str, kind: Kind, before: Histogram, after: Histogram, limits: Limits) -> Iterator[Finding]:
    """Compare the shares of calls that are far slower than usual. This needs fewer calls than a high percentile."""
    if before.count and after.count:
        usual_ms = min(values.percentile(50) or 0.0 for values in (before, after))
        limit_ms = _SLOW_FACTOR * usual_ms + _stall_margin_ms(limits)
        first, second = (
            (values.count - max((seen for ms, seen in values.cumulative() if ms <= limit_ms), default=0), values.count)
            for values in (before, after)
        )
        if first[0] or second[0]:
            statistic = f"calls over {duration(limit_ms)}"
            yield _share_finding(name, statistic, kind, first, second, limits.tolerance, _SLOW_SIGNIFICANCE)


def _latency_change(
    before: CallTally, after: CallTally, estimate: Callable[[Histogram], Interval | None], limits: Limits, burst: bool
) -> Change:
    if not before.ms.count:
        return "new"
    if (first := estimate(before.ms)) is None:
        return "too few"
    if not after.ms.count:
        return "missing"
    if (second := estimate(after.ms)) is None:
        return "too few"
    quick, slow, slow_calls = (first, second, after) if second.value > first.value else (second, first, before)
    if slow.value - quick.value <= limits.floor_ms or slow.value <= quick.value * (1 + limits.tolerance):
        return "unchanged"
    margin_ms = limits.floor_ms
    if burst:
        # The calls of a burst queue behind each other, so they are not independent as the interval assumes.
        queueing_ms = max(0.0, slow.value - _unqueued_ms(slow_calls))
        margin_ms += min(queueing_ms, _BURST_FACTOR * quick.value + _STALL_MS)
    if slow.low - quick.high <= margin_ms:
        return "unclear"
    return "worse" if slow is second else "better"


def _unqueued_ms(calls: CallTally) -> float:
    """The latency of the first calls of a burst. Calls that were refused may have taken no time, and are skipped."""
    refused = min(1.0, (calls.failed + calls.agent_errors) / calls.ms.count)
    return calls.ms.percentile(100 * refused + _UNQUEUED_PERCENT * (1 - refused)) or 0.0


def percentile_interval(values: Histogram, percent: float) -> Interval | None:
    """Return a confidence interval from ranks, which assumes no distribution, or None if there are too few values."""
    count, share = values.count, percent / 100
    spread = _DEVIATIONS * math.sqrt(count * share * (1 - share))
    low, high = math.floor(count * share - spread), math.ceil(count * share + spread) + 1
    if low < 1 or high > count:
        return None
    low_value, value, high_value = (
        values.percentile(p) or 0.0 for p in (100 * low / count, percent, 100 * high / count)
    )
    return Interval(low_value, value, high_value)


def mean_interval(values: Histogram) -> Interval | None:
    """Return a confidence interval from the standard error, or None if there are too few values."""
    if values.count < _FEWEST_FOR_A_MEAN:
        return None
    mean, squares, counted = values.sum / values.count, 0.0, 0
    for value, seen in values.cumulative():
        squares, counted = squares + (seen - counted) * (value - mean) ** 2, seen
    spread = _DEVIATIONS * math.sqrt(squares / (values.count - 1) / values.count)
    return Interval(mean - spread, mean, mean + spread)


_ESTIMATES: dict[str, Callable[[Histogram], Interval | None]] = {
    **{f"p{percent}": partial(percentile_interval, percent=percent) for percent in (50, 95, 99)},
    "mean": mean_interval,
}
