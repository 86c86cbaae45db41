"""Compares the latencies of two runs, for each operation and tool."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from envusers.analysis.compare.changes import (
    STALL_MS,
    WIDE_FLOORS,
    Change,
    Figure,
    Kind,
    Limits,
    Side,
    ratio_change,
    share_figure,
)
from envusers.core.histogram import Histogram
from envusers.core.records import OPERATIONS, TURN_OPERATIONS
from envusers.core.tally import CallTally
from envusers.core.text import duration

_DEVIATIONS = 3.0
"""The half-width of an interval, in standard errors. It is wide because a comparison tests dozens of figures."""
_FEWEST_FOR_A_MEAN = 13
_BURST_INTERVALS = 5
"""An operation whose calls all fall in fewer seconds than this is a burst."""
_BURST_FACTOR = 3
_UNQUEUED_PERCENT = 10
_SLOW_FACTOR = 4
_SLOW_SIGNIFICANCE = 0.001
"""This is stricter because the share of slow calls is tested for every operation and tool."""


class Interval(NamedTuple):
    low: float
    value: float
    high: float


def latency_figures(a: Side, b: Side, limits: Limits) -> Iterator[Figure]:
    def figures(name: str, kind: Kind, before: CallTally, after: CallTally) -> Iterator[Figure]:
        op = "tool_call" if kind == "tool" else name
        burst = any(0 < side.intervals.get(op, 0) < _BURST_INTERVALS for side in (a, b))
        wide = replace(limits, floor_ms=limits.floor_ms * WIDE_FLOORS)
        # One pause of the machine can delay every call of a burst, unless each episode makes several in a row.
        usual = wide if burst and op not in TURN_OPERATIONS else limits
        median = _latency_change(before, after, _ESTIMATES["p50"], usual, burst)
        failing = ratio_change((before.failed, before.ms.count), (after.failed, after.ms.count), 0.0) == "worse"
        found, statistics = [], (before.ms.statistics(), after.ms.statistics())
        for statistic, estimate in _ESTIMATES.items():
            change = _latency_change(before, after, estimate, usual, burst)
            if change != median:
                change = _latency_change(before, after, estimate, wide, burst)
            first, second = (each[statistic] for each in statistics)
            has_doubled = (second or 0) > max(2, 1 + limits.tolerance) * (first or 0) + limits.stall_ms
            is_suspect = has_doubled and kind == "operation" and statistic in ("p50", "mean") and change != "new"
            found.append(Figure(name, statistic, kind, first, second, change, is_suspect=is_suspect))
        for figure in (*found, *_slow_calls(name, kind, before.ms, after.ms, limits)):
            # A call that fails is often quicker than one that works.
            yield replace(figure, change="unclear") if failing and figure.change == "better" else figure

    for op in OPERATIONS:
        if op in a.tally.ops or op in b.tally.ops:
            yield from figures(op, "operation", *(side.tally.ops.get(op, CallTally()) for side in (a, b)))
    for tool in sorted({*a.tally.tools, *b.tally.tools}):
        yield from figures(tool, "tool", *(side.tally.tools.get(tool, CallTally()) for side in (a, b)))


def _slow_calls(name: str, kind: Kind, before: Histogram, after: Histogram, limits: Limits) -> Iterator[Figure]:
    """Compare the shares of calls that are far slower than usual. This needs fewer calls than a high percentile."""
    if before.count and after.count:
        usual_ms = min(values.percentile(50) or 0.0 for values in (before, after))
        limit_ms = _SLOW_FACTOR * usual_ms + limits.stall_ms
        first, second = (
            (values.count - max((seen for ms, seen in values.cumulative() if ms <= limit_ms), default=0), values.count)
            for values in (before, after)
        )
        if first[0] or second[0]:
            statistic = f"calls over {duration(limit_ms)}"
            yield share_figure(name, statistic, kind, first, second, limits.tolerance, _SLOW_SIGNIFICANCE)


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
        margin_ms += min(queueing_ms, _BURST_FACTOR * quick.value + STALL_MS)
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
