"""Growth per episode, with a confidence interval."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t for a two-sided 95% interval, by degrees of freedom from 1.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


@dataclass(frozen=True)
class Growth:
    per_episode: float
    low: float
    high: float
    total: float
    lately: float
    """Per episode, in the later half. Far below `per_episode` for a cache or an allocator that is filling up."""
    typical: float
    """Per episode, in the median step. Far below `per_episode` if the growth came in a few lumps."""


def fit_growth(steps: Sequence[tuple[int, float]]) -> Growth | None:
    """From pairs of episodes played and the change that they left. None with fewer than two that had episodes.

    A line through the levels would take one jump for a trend, and claim a narrow interval for it. The changes are
    nearer to independent, so the interval comes from their scatter.
    """
    played = [(episodes, change) for episodes, change in steps if episodes]
    if (count := len(played)) < 2:
        return None
    rate, freedom = _rate(played), count - 1
    scatter = math.sqrt(sum((change - rate * episodes) ** 2 for episodes, change in played) / freedom)
    t = _T_95[freedom - 1] if freedom <= len(_T_95) else 1.96 + 2.7 / freedom
    margin = t * scatter * math.sqrt(count) / sum(episodes for episodes, _ in played)
    total, lately = sum(change for _, change in played), _rate(played[count // 2 :])
    typical = statistics.median_low(change / episodes for episodes, change in played)
    return Growth(rate, rate - margin, rate + margin, total, lately, typical)


def _rate(steps: Sequence[tuple[int, float]]) -> float:
    return sum(change for _, change in steps) / sum(episodes for episodes, _ in steps)
