"""Decides whether growth is a leak, from the waves that are played once it has shown. Nothing here does I/O.

A warm-up, an allocator and a cache that expires all level off, and a leak does not. Each of these waves plays every
ending twice in a row. The first of the two steps finds the heap as another ending left it, so only the second one says
what its own ending leaks.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from envusers.studies.soak.growth import Growth, fit_line
from envusers.studies.soak.latency import judge_latency
from envusers.studies.soak.leaks import (
    RESOURCES,
    Trend,
    WaveStep,
    attribute,
    by_wave,
    fit_waves,
    is_sustained,
    judge_resource,
    least_growth,
    ran_out_of_slots,
    totals,
)

REPEATS = 2
FEWEST_WAVES = 3

_WAVES_IN_CACHE_LIFE = 8
_LATE_SHARE = 0.2
"""Growth must go on for this share of the cache life, after that life has passed."""
_SLACK = 1.1
_WORTH_FINDING = 5
"""A leak of this many times the least rate must be found."""
_SWINGS = 2
_SAME_RATE = 0.7
_VISIBLE = 3
"""The waves that show no growth must be enough for this many times the least growth, at the suspected rate."""


class Pace(NamedTuple):
    episodes: int
    """The episodes in each step."""
    step_s: float
    """The least time from the start of one step to that of the next. A cache grows again whenever the rate rises."""


def suspects(waves: Sequence[WaveStep]) -> list[Trend]:
    """Return what grew in the first waves, unless it is beyond doubt because the server has run out of it."""
    if ran_out_of_slots(waves):
        return []
    trends = [judge_resource(resource, waves) for resource in RESOURCES]
    grown = [each for each in trends if each.status in ("leaks", "unclear") and each.growth and not each.too_short]
    return grown + [trend for trend in [judge_latency(waves).trend] if trend.status == "leaks"]


def pace(trends: Sequence[Trend], waves: Sequence[WaveStep], cache_life_s: float) -> Pace:
    """Play no more than it takes to see the growth clearly, so that a large leak does not exhaust the server."""
    batch, endings = waves[0].episodes + waves[0].refused, len({step.ending for step in waves})
    affordable = min(
        (
            (128e6 if each.resource == "memory" else 600) / each.growth.per_episode
            for each in trends
            if each.growth and each.resource != "latency"
        ),
        default=float("inf"),
    )
    steps = REPEATS * endings
    episodes = int(max(1, min(batch, affordable / (steps * (_WAVES_IN_CACHE_LIFE + FEWEST_WAVES)))))
    earlier_s = (waves[-1].began_s - waves[0].began_s) / (len(waves) - 1)
    frugal_s = cache_life_s * min(1 / _WAVES_IN_CACHE_LIFE / steps, episodes / affordable)
    return Pace(episodes, max(_SLACK * earlier_s, frugal_s))


def endings_that_fit(trends: Sequence[Trend], waves: Sequence[WaveStep], most_steps: float) -> list[str]:
    """The endings to go on with: all, or else one for each likely leak, or none if even those take too long."""
    every = list(dict.fromkeys(step.ending for step in waves))
    few = list(dict.fromkeys((each.endings or every)[0] for each in trends if each.status == "leaks"))
    return next((some for some in (every, few) if FEWEST_WAVES * REPEATS * len(some) <= most_steps), [])


def confirm(suspect: Trend, first: Sequence[WaveStep], steps: Sequence[WaveStep], cache_life_s: float) -> Trend:
    """Return `steady` or `leaks` if the steps that follow the `first` ones have decided, and otherwise `unclear`."""
    found = _judge(suspect, steps, cache_life_s)
    if {step.ending for step in first} <= {step.ending for step in steps}:
        return found
    # Some of the endings can show that growth goes on, but neither that it has ended nor which of them cause it.
    goes_on = found.status == "leaks" and (found.per_episode or 0) >= _SAME_RATE * (suspect.per_episode or math.inf)
    return suspect if goes_on else _undecided(suspect)


def _undecided(suspect: Trend) -> Trend:
    return replace(suspect, status="unclear", unconfirmed=suspect.status == "leaks")


def _judge(suspect: Trend, steps: Sequence[WaveStep], cache_life_s: float) -> Trend:
    resource = suspect.resource
    waves = by_wave([step for step in steps if resource == "latency" or step.change(resource) is not None])
    if len(waves) < FEWEST_WAVES:
        return _undecided(suspect)
    if resource == "latency":
        return suspect if judge_latency(steps).trend.status == "leaks" else replace(suspect, status="steady")
    assert suspect.growth is not None
    floor, least = least_growth(resource)
    levels = [step.after[resource] or 0 for wave in waves for step in wave]
    # A garbage collector makes the heap rise and fall by this much, whether it leaks or not.
    swing = max(highest - level for highest, level in zip(accumulate(levels, max), levels, strict=True))
    swing = swing if resource == "memory" and swing > least else 0

    def fit(some: Sequence[Sequence[WaveStep]]) -> Growth:
        growth = _fit_levels(resource, some) if swing and len(some) >= FEWEST_WAVES else fit_waves(resource, some)
        assert growth is not None
        return growth

    visible = (_VISIBLE * least + _SWINGS * swing) / max(suspect.growth.per_episode, _WORTH_FINDING * floor)
    count = max(FEWEST_WAVES, math.ceil(visible / max(1, totals(resource, waves[-1])[0])))
    if count <= len(waves) and (growth := fit(waves[-count:])).per_episode < floor:
        return Trend(resource, "steady", growth)
    late = [wave for wave in waves if wave[0].began_s >= cache_life_s]
    if len(late) < FEWEST_WAVES or late[-1][-1].began_s < (1 + _LATE_SHARE) * cache_life_s:
        return _undecided(suspect)
    growth, earlier = fit(late), waves[: -len(late)][-len(late) :]
    if growth.per_episode < floor and not swing:
        return Trend(resource, "steady", growth)
    has_halved = len(earlier) > 1 and growth.per_episode < fit(earlier).per_episode / 2
    is_even = growth.low >= growth.per_episode / 3 if swing else is_sustained(resource, growth)
    if has_halved or not is_even or growth.per_episode < floor or growth.total < max(least, swing):
        return Trend(resource, "unclear", growth)
    # The first waves tell the endings apart as well as the late ones, unless a cache was still filling then.
    apart = late if growth.per_episode < _SAME_RATE * fit(waves).per_episode else waves
    leak = attribute(resource, growth, [step for wave in apart for step in wave[REPEATS - 1 :: REPEATS]])
    if 0 < len(leak.endings) < len(waves[0]) // REPEATS:
        return leak
    return replace(leak, per_episode=growth.per_episode, interval=(growth.low, growth.high))


def _fit_levels(resource: str, waves: Sequence[Sequence[WaveStep]]) -> Growth:
    """The changes of a level that swings cancel each other, so a line through its means is the surer fit."""
    served = list(accumulate(max(1, totals(resource, wave)[0]) for wave in waves))
    return fit_line(served, [fmean(step.after[resource] or 0 for step in wave) for wave in waves])
