"""What a comparison takes and gives, and the test for a share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from envusers.core.records import EpisodeRecord
from envusers.core.tally import Tally
from envusers.core.units import Unit

Change = Literal["worse", "better", "higher", "unchanged", "unclear", "too few", "missing", "new"]
"""A figure is unchanged if it moved by less than the limits, and unclear if it moved further but noise may be why."""
Kind = Literal["ratio", "returns", "memory", "cost", "operation", "tool"]
Counts = tuple[int, int]
"""The number of bad cases, and the number of all cases."""

SIGNIFICANCE = 0.01
WIDE_FLOORS = 5
"""A figure whose median is unchanged must move by this many floors, since one pause of the machine can move it."""
STALL_MS = 50.0
"""A busy machine can delay many calls at once by this much."""


@dataclass
class Side:
    """One of the two runs."""

    description: Mapping[str, Any]
    summary: Mapping[str, Any]
    tally: Tally
    intervals: Mapping[str, int]
    """For each operation, the number of rows of the time series that hold a call. It may be empty."""
    returns: dict[int, list[float]] = field(default_factory=dict)
    """The returns of the ok episodes, by group."""
    env_s: list[float] = field(default_factory=list)
    """For each episode that was played to its end, the time that its calls took."""

    def add(self, episodes: Iterable[EpisodeRecord]) -> None:
        for episode in episodes:
            if episode["outcome"] in ("ok", "failed"):
                self.env_s.append(sum(episode.get("op_s", {}).values()))
            if episode["outcome"] == "ok" and (reward := episode.get("reward")) is not None:
                self.returns.setdefault(episode["group"], []).append(reward)


@dataclass(frozen=True)
class Limits:
    """A change counts only if it is above both of these."""

    tolerance: float = 0.1
    floor_ms: float = 2.0

    @property
    def stall_ms(self) -> float:
        return STALL_MS + WIDE_FLOORS * self.floor_ms


@dataclass(frozen=True)
class Figure:
    """One figure of both runs, and how it has changed."""

    subject: str
    statistic: str
    kind: Kind
    before: float | None
    after: float | None
    change: Change
    unit: Unit = "ms"
    is_suspect: bool = False
    """Whether it has got so much worse that the comparison cannot pass, although noise may be the cause."""

    @property
    def name(self) -> str:
        return f"{'tool ' * (self.kind == 'tool')}{self.subject} {self.statistic}"


def share_figure(
    subject: str,
    statistic: str,
    kind: Kind,
    before: Counts,
    after: Counts,
    tolerance: float,
    significance: float = SIGNIFICANCE,
) -> Figure:
    first, second = (part / whole if whole else None for part, whole in (before, after))
    change = ratio_change(before, after, tolerance, significance)
    return Figure(subject, statistic, kind, first, second, change, "ratio")


def ratio_change(before: Counts, after: Counts, tolerance: float, significance: float = SIGNIFICANCE) -> Change:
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
