"""Judges calls whose replies were held back, because the server could not send more until the generator read.

The latency of such a call is only an upper bound on the server's.
"""

from collections.abc import Iterator, Mapping, Sequence

from envusers.analysis.thresholds import Threshold
from envusers.core.findings import Finding, finding
from envusers.core.results import ThresholdResult
from envusers.core.tally import CallTally

_MANY = 0.05
_OTHER_METRICS_WITH_LATENCY = ("episode", "overhead", "rl_step")


def upper_bound_warnings(ops: Mapping[str, CallTally]) -> Iterator[Finding]:
    if shares := [f"{calls.held_back / calls.ms.count:.0%} of {op}" for op, calls in ops.items() if _many(calls)]:
        yield finding(
            "latency_upper_bound",
            f"The replies to {' and '.join(shares)} calls were too large to arrive while the generator was busy, so "
            f"their latency includes its delay and the server may be quicker than shown.",
        )


def undecided_thresholds(
    thresholds: Sequence[Threshold], results: Sequence[ThresholdResult], ops: Mapping[str, CallTally]
) -> Iterator[Finding]:
    """Yield a finding for each threshold whose result would change if the held-back calls had taken no time."""
    for threshold, result in zip(thresholds, results, strict=True):
        value = result["value"]
        if value is not None and threshold.holds(_lowest(threshold, value, ops)) != result["passed"]:
            yield finding(
                "threshold_undecided",
                f"The threshold {threshold.text} cannot be judged, because {result['shown']} includes time that large "
                f"replies waited for the generator.",
                about=threshold.text,
            )


def _many(calls: CallTally) -> bool:
    return calls.held_back > _MANY * calls.ms.count


def _lowest(threshold: Threshold, value: float, ops: Mapping[str, CallTally]) -> float:
    """Return the lowest value that the threshold's metric could have had with a generator that is never busy."""
    subject, _, statistic = threshold.name.partition(".")
    if subject in _OTHER_METRICS_WITH_LATENCY:
        return 0.0 if any(map(_many, ops.values())) else value
    if threshold.metric.unit != "ms" or (calls := ops.get(subject)) is None or not calls.held_back:
        return value
    share = calls.held_back / calls.ms.count
    if statistic == "mean":
        return max(0.0, value - share * calls.ms.max)
    percent = 0.0 if statistic == "min" else 100.0 if statistic == "max" else float(statistic.removeprefix("p"))
    return (calls.ms.percentile(percent - 100 * share) or 0.0) if percent > 100 * share else 0.0
