"""Conditions for passing.

threshold = metric comparison quantity       reset.p95<2s
metric    = a name from the catalogue, or an operation with any percentile: reset.p99.9, reset.p(99.9)
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from envusers.core.catalogue import METRICS, Metric
from envusers.core.errors import SetupError, did_you_mean
from envusers.core.records import OPERATIONS
from envusers.core.results import ThresholdResult
from envusers.core.tally import CallTally
from envusers.core.text import amount
from envusers.core.units import parse_quantity

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_THRESHOLD = re.compile(r"([^<>=!]+)(<=|>=|==|!=|<|>)([^<>=!]+)")
_PERCENTILE = re.compile(r"(\w+)\.p(\d{1,3}(?:\.\d+)?)", re.ASCII)
_K6_STATISTICS = {"avg": "mean", "med": "p50"}


@dataclass(frozen=True)
class Threshold:
    text: str
    name: str
    metric: Metric
    comparison: str
    limit: float
    percentile: float | None = None
    """This is set for a percentile that the summary lacks, which is then read from the histogram."""

    def holds(self, value: float) -> bool:
        return _COMPARISONS[self.comparison](value, self.limit)

    def judge(self, summary: Mapping[str, Any], ops: Mapping[str, CallTally]) -> ThresholdResult:
        """Return one entry of the summary's `thresholds`. A threshold on a metric with no data fails."""
        value: Any = summary
        if self.percentile is None:
            for key in self.metric.path:
                value = (value or {}).get(key)
        else:
            value = ops.get(self.metric.path[1], CallTally()).ms.percentile(self.percentile)
        passed = value is not None and self.holds(value)
        shown = "no data" if value is None else amount(value, self.metric.unit)
        return {"threshold": self.text, "metric": self.name, "value": value, "shown": shown, "passed": passed}


def parse_thresholds(texts: Iterable[str]) -> list[Threshold]:
    """Raises a SetupError that names every malformed threshold."""
    thresholds, mistakes = [], []
    for text in texts:
        try:
            thresholds.append(_parse(text))
        except ValueError as error:
            mistakes.append(f"--threshold {text!r}: {error}")
    if mistakes:
        raise SetupError("; ".join(mistakes))
    return thresholds


def allows_failures(text: str) -> bool:
    """Whether this threshold replaces the rule that no episode may fail."""
    return _parse(text).name == "episodes.fail_ratio"


def _parse(text: str) -> Threshold:
    match = _THRESHOLD.fullmatch(text.strip())
    if match is None:
        raise ValueError("write a metric, a comparison and a value, in quotes, as in 'reset.p95<2s'")
    name = re.sub(r"p\(\s*([\d.]+)\s*\)", r"p\1", match[1].strip().lower())
    subject, _, statistic = name.partition(".")
    if statistic in _K6_STATISTICS:
        name = f"{subject}.{_K6_STATISTICS[statistic]}"
    metric, percentile = METRICS.get(name), None
    if metric is None:
        other = _PERCENTILE.fullmatch(name)
        if other is None or other[1] not in OPERATIONS or not 0 < float(other[2]) <= 100:
            hint = did_you_mean(name, METRICS) or "; metrics look like reset.p95 or episodes.fail_ratio"
            raise ValueError(f"unknown metric {name!r}{hint}")
        metric, percentile = METRICS[f"{other[1]}.p99"], float(other[2])
    limit = parse_quantity(match[3], metric.unit)
    if name.endswith("ratio") and limit > 1:
        raise ValueError(
            f"a ratio is at most 1; for a percentage write {match[3].strip().removesuffix('%')}% up to 100%"
        )
    return Threshold(text.strip(), name, metric, match[2], limit, percentile)
