"""Decides whether a server's calls get slower with the number of episodes that it has served."""

import statistics
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from envusers.core.records import EpisodeRecord, turn_operations
from envusers.studies.soak.growth import Growth, fit_line
from envusers.studies.soak.leaks import Status, Trend, WaveStep

OPERATIONS = ("turn", "reset")

_LEAST_STEPS = 4
_FEW_STEPS = 8
"""Fewer readings than this often rise by chance, so they must lie closer to their line."""
_LEAST_GROWTH_MS = 1.0
_LEAKING_SHARE = 0.2
_UNCLEAR_SHARE = 0.05


class Slowdown(NamedTuple):
    trend: Trend
    """Its growth is in milliseconds for each episode served."""
    operation: str | None = None
    first_ms: float | None = None
    last_ms: float | None = None


def step_latencies_ms(episodes: Sequence[EpisodeRecord]) -> dict[str, float]:
    """Return the latency of a turn and of a reset in one step, for those of the two that the episodes made.

    Each is the lower quartile over the episodes, which waiting behind other calls disturbs less than the median.
    """
    played = [episode for episode in episodes if episode["outcome"] != "failed" and "op_s" in episode]
    ops = turn_operations({op for episode in played for op in episode["op_s"]})
    turns_s = [sum(e["op_s"].get(op, 0) for op in ops) / max(1, e["turns"]) for e in played]
    seconds = {
        "turn": [each for each in turns_s if each],
        "reset": [e["op_s"]["reset"] for e in played if "reset" in e["op_s"]],
    }
    return {name: 1000 * sorted(values)[len(values) // 4] for name, values in seconds.items() if any(values)}


def judge_latency(steps: Sequence[WaveStep]) -> Slowdown:
    """Return the trend for turns, unless the one for resets is worse."""
    worst_first = ("leaks", "unclear", "steady", "unmeasured")
    return min((_judge(name, steps) for name in OPERATIONS), key=lambda found: worst_first.index(found.trend.status))


def _judge(operation: str, steps: Sequence[WaveStep]) -> Slowdown:
    served = accumulate(step.episodes for step in steps)
    timed = [(count, step) for count, step in zip(served, steps, strict=True) if operation in step.latency_ms]
    # The first steps are slow for other reasons, so the warm-up counts only as far as the fit needs more points.
    timed = timed[-max(_LEAST_STEPS, sum(step.wave > 0 for _, step in timed)) :]
    if len(timed) < _LEAST_STEPS:
        return Slowdown(Trend("latency", "unmeasured"))
    levels = [step.latency_ms[operation] for _, step in timed]
    growth = fit_line([count for count, _ in timed], levels)
    trend = Trend("latency", _status(growth, levels), growth, (), growth.per_episode, (growth.low, growth.high))
    return Slowdown(trend, operation, levels[0], levels[-1])


def _status(growth: Growth, levels: Sequence[float]) -> Status:
    third = len(levels) // 3
    early, middle, late = map(statistics.median, (levels[:third], levels[third:-third], levels[-third:]))
    # Other load on the machine makes latency jump once, whereas a leak raises it throughout the soak.
    if growth.low <= 0 or min(middle - early, late - middle) < (late - early) / 4:
        return "steady"
    surely_grew_ms = growth.total * growth.low / growth.per_episode
    if surely_grew_ms < max(_LEAST_GROWTH_MS, _UNCLEAR_SHARE * early):
        return "steady"
    # Other load that rises for a while also gives a slope, but with the readings scattered widely around it.
    even = growth.low >= growth.per_episode * (0.8 if len(levels) < _FEW_STEPS else 0.5)
    return "leaks" if even and surely_grew_ms >= _LEAKING_SHARE * early else "unclear"
