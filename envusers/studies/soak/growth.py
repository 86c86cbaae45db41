"""Fits growth per episode, with a 95% confidence interval."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

# These are Student's t for a two-sided 95% interval, by degrees of freedom from 1.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


@dataclass(frozen=True)
class Growth:
    per_episode: float
    low: float
    high: float
    total: float
    lately: float
    """This is the growth per episode in the later half. It is far lower for a cache that is filling up."""
    typical: float
    """This is the growth per episode in the median step. It is far lower if the growth came in a few jumps."""


def fit_growth(steps: Sequence[tuple[int, float]]) -> Growth | None:
    """Fit pairs of episodes played and the change that they left. Return None if fewer than two had episodes.

    This is for what accumulates, such as memory. A line fitted to its levels would mistake one jump for a trend with a
    narrow interval. The changes are nearly independent, so the interval is computed from their scatter.
    """
    played = [(episodes, change) for episodes, change in steps if episodes]
    if (count := len(played)) < 2:
        return None
    rate, freedom = _rate(played), count - 1
    scatter = math.sqrt(sum((change - rate * episodes) ** 2 for episodes, change in played) / freedom)
    margin = t_95(freedom) * scatter * math.sqrt(count) / sum(episodes for episodes, _ in played)
    return _growth(rate, margin, played)


def fit_line(served: Sequence[int], levels: Sequence[float]) -> Growth:
    """Fit three or more levels against the rising number of episodes served.

    This is for a level such as latency, whose noise is new in every reading and does not accumulate.
    """
    slope, intercept = statistics.linear_regression(served, levels)
    points, freedom = list(zip(served, levels, strict=True)), len(served) - 2
    scatter = math.sqrt(sum((level - intercept - slope * count) ** 2 for count, level in points) / freedom)
    margin = t_95(freedom) * scatter / (statistics.pstdev(served) * math.sqrt(len(served)))
    return _growth(slope, margin, [(x - last_x, y - last_y) for (last_x, last_y), (x, y) in pairwise(points)])


def _growth(rate: float, margin: float, steps: Sequence[tuple[int, float]]) -> Growth:
    total, lately = rate * sum(episodes for episodes, _ in steps), _rate(steps[len(steps) // 2 :])
    typical = statistics.median_low(change / episodes for episodes, change in steps)
    return Growth(rate, rate - margin, rate + margin, round(total, 6), lately, typical)


def t_95(freedom: int) -> float:
    return _T_95[freedom - 1] if freedom <= len(_T_95) else 1.96 + 2.7 / freedom


def _rate(steps: Sequence[tuple[int, float]]) -> float:
    return sum(change for _, change in steps) / sum(episodes for episodes, _ in steps)
