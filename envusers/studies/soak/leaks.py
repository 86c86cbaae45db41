"""Decides from a soak's readings what leaks, by which way of ending, and when it will run out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import median
from typing import Literal, NamedTuple, TypedDict

from envusers.core.text import size
from envusers.studies.soak.growth import Growth, fit_growth, t_95

ENDINGS = ("normal", "close", "fin", "rst", "mid_call", "silent")
RESOURCES = ("memory", "slots", "descriptors", "threads", "children", "zombies")

Reading = dict[str, int | None]
"""This is the level of each resource when the server was quiet. It is None if it was not measured."""

Status = Literal["leaks", "steady", "unclear", "unmeasured"]

_FEWEST_EPISODES = 20
_SUSPECT_MEMORY_BYTES = 5_000
_SUSPECT_COUNT = 0.25
_SHARE_OF_WORST = 0.25


@dataclass(frozen=True)
class WaveStep:
    """This is one step of a wave, whose episodes all end in the same way."""

    wave: int
    """Measured waves count from 1. Those of the warm-up are 0 and below."""
    ending: str
    episodes: int
    """This counts only the episodes that were admitted."""
    refused: int
    before: Reading
    after: Reading
    freed_late: int = 0
    """This is the number of slots, threads or children that the server freed only after the first look."""
    cleanup_s: float = 0.0
    """This is how long the soak waited for the server to be quiet."""
    latency_ms: Mapping[str, float] = field(default_factory=dict)
    """This is the latency of a `turn` and of a `reset` during the step."""
    began_s: float = 0.0
    """The time from the soak's first episode."""
    confirms: bool = False
    """Whether it was played to confirm growth that the first waves had shown."""
    other_sessions: int = 0
    """The sessions that other parts of a preflight had open after it."""

    def change(self, resource: str) -> int | None:
        before, after = self.before[resource], self.after[resource]
        return None if before is None or after is None else after - before


@dataclass(frozen=True)
class Trend:
    resource: str
    status: Status
    growth: Growth | None = None
    """This is fitted over all the episodes of the waves, whatever their ending."""
    endings: tuple[str, ...] = ()
    """These endings leak. There are none if they cannot be told apart."""
    per_episode: float | None = None
    """This is the growth for an episode that ends in one of `endings`, or for any episode if there are none."""
    interval: tuple[float, float] | None = None
    too_short: bool = False
    """Whether the status is `unclear` because the soak played too few episodes to see a leak."""
    unconfirmed: bool = False
    """Whether the status is `unclear` because the soak ended while it still grew like a leak."""


class Room(NamedTuple):
    """How much of a resource a fresh server has to spare, and the name of the limit that decides this."""

    spare: float
    limit: str


class Leak(TypedDict):
    """This is an entry of `leaks` in `soak.json`."""

    resource: str
    per_episode: float
    interval: tuple[float, float] | None
    endings: list[str]
    every_ending: bool
    per_step: float
    runs_out_at_step: int | None
    limit: str | None


def amount(resource: str, value: float) -> str:
    """Format a quantity of a resource in its unit."""
    return size(value) if resource == "memory" else f"{value:.2g}" + " ms" * (resource == "latency")


def least_growth(resource: str) -> tuple[float, float]:
    """Growth is too small to act on below the first of these for each episode, or below the second in all."""
    return (2_000, 1_000_000) if resource == "memory" else (0.01, 3)


def by_wave(steps: Sequence[WaveStep]) -> list[list[WaveStep]]:
    """Return the steps of each wave that was played in full."""
    waves = [list(group) for _, group in groupby(steps, lambda step: step.wave)]
    return [wave for wave in waves if len(wave) == len(waves[0])]


def fit_waves(resource: str, waves: Sequence[Sequence[WaveStep]]) -> Growth | None:
    return fit_growth([totals(resource, wave) for wave in waves])


def judge_resource(resource: str, steps: Sequence[WaveStep]) -> Trend:
    """Growth is a leak if its interval is above zero, it is large enough to act on, and it has not slowed down."""
    measured = [step for step in steps if step.change(resource) is not None]
    # The warm-up is left out because caches and pools fill up in it. Slots must be freed from the first episode on.
    waves = [step for step in measured if step.wave > 0 or resource == "slots"]
    growth, (floor, least) = fit_waves(resource, by_wave(waves)), least_growth(resource)
    grew = growth is not None and growth.per_episode >= floor and growth.total >= least
    ran_out = resource == "slots" and ran_out_of_slots(steps) and totals(resource, waves)[1] > 0
    if ran_out or (growth and grew and is_sustained(resource, growth)):
        return attribute(resource, growth, waves, exact=ran_out)
    if not measured:
        return Trend(resource, "unmeasured")
    if growth is None or grew:
        return Trend(resource, "unclear", growth)
    too_short = _needs_more_episodes(resource, growth, totals(resource, waves)[0])
    return Trend(resource, "unclear" if too_short else "steady", growth, too_short=too_short)


def _needs_more_episodes(resource: str, growth: Growth, episodes: int) -> bool:
    """Whether a leak that matters could lie behind growth that is, in total, too small to prove one."""
    if resource == "memory":
        # A heap has some free room, in which the first few leaked objects do not show.
        return episodes < _FEWEST_EPISODES or growth.per_episode >= _SUSPECT_MEMORY_BYTES
    return growth.per_episode >= _SUSPECT_COUNT


def is_sustained(resource: str, growth: Growth) -> bool:
    half = growth.per_episode / 2
    # A healthy heap grows in jumps too, so jumps count only when there are enough of them for a narrow interval.
    even = resource != "memory" or max(growth.typical, growth.low) >= half
    return growth.low > 0 and growth.lately >= half and even


def ran_out_of_slots(steps: Sequence[WaveStep]) -> bool:
    """Whether a step was refused that the server had admitted in full at first."""
    return bool(steps) and not steps[0].refused and any(step.refused for step in steps)


def judge_admission(steps: Sequence[WaveStep], admitted_at_end: int | None) -> Trend:
    """Judge a server that does not count its slots. If a step has fewer sessions admitted, the one before leaked."""
    if admitted_at_end is None or not steps:
        return Trend("slots", "unmeasured")
    if admitted_at_end >= steps[0].episodes:
        return Trend("slots", "unclear" if ran_out_of_slots(steps) else "steady")
    following = [*(step.episodes for step in steps[1:]), admitted_at_end]
    drops = [(step, step.episodes - then) for step, then in zip(steps, following, strict=True) if then < step.episodes]
    endings = tuple(ending for ending in ENDINGS if any(step.ending == ending for step, _ in drops))
    rate = sum(lost for _, lost in drops) / sum(step.episodes for step, _ in drops)
    return Trend("slots", "leaks", None, endings, rate)


def describe_leak(trend: Trend, steps: Sequence[WaveStep], batch: int, room: Room | None) -> Leak:
    """Project when the leak uses up `room`, if a training step has `batch` episodes."""
    assert trend.per_episode is not None
    played = {step.ending for step in steps if step.ending != "silent" or "silent" in trend.endings}
    share = len(trend.endings) / len(played) if trend.endings else 1
    every_ending = set(trend.endings) >= played - {"silent"} and len(trend.endings) > 1
    # Most episodes of a training end normally.
    per_step = trend.per_episode * (1 if "normal" in trend.endings else share) * batch
    return {
        "resource": trend.resource,
        "per_episode": trend.per_episode,
        "interval": trend.interval,
        "endings": list(trend.endings),
        "every_ending": every_ending,
        "per_step": per_step,
        "runs_out_at_step": None if room is None else math.floor(max(0, room.spare) / per_step) + 1,
        "limit": room.limit if room else None,
    }


def attribute(resource: str, growth: Growth | None, waves: Sequence[WaveStep], *, exact: bool = False) -> Trend:
    """Return the trend of a resource that leaks, with the endings that cause it if these steps tell them apart."""
    by_ending = {ending: [step for step in waves if step.ending == ending and step.episodes] for ending in ENDINGS}
    rates = {ending: _rate(resource, steps) for ending, steps in by_ending.items() if steps}
    endings = [ending for ending, rate in rates.items() if rate >= _SHARE_OF_WORST * max(rates.values())]
    if not (exact or _are_told_apart(resource, [step for step in waves if step.episodes], rates, endings)):
        endings = []
    leaking = [step for step in waves if step.ending in endings or not endings]
    fit = fit_growth([totals(resource, list(wave)) for _, wave in groupby(leaking, lambda step: step.wave)])
    interval = (fit.low, fit.high) if fit else None
    return Trend(resource, "leaks", growth, tuple(endings), _rate(resource, leaking), interval)


def _are_told_apart(
    resource: str, steps: Sequence[WaveStep], rates: Mapping[str, float], endings: Sequence[str]
) -> bool:
    """Whether these endings leak more than the others, or each of all does, by more than single steps scatter."""
    if len(rates) == 1:
        return True
    if (freedom := len(steps) - len(rates)) < 1:
        return False
    squares = sum((_rate(resource, [step]) - rates[step.ending]) ** 2 for step in steps)
    margin = t_95(freedom) * math.sqrt(squares / freedom)
    leaking, others = ([step for step in steps if (step.ending in endings) == it] for it in (True, False))
    if not others:
        return min(rates.values()) > margin * math.sqrt(len(rates) / len(steps))
    if not leaking:
        return False
    # A few collections of garbage can cancel the sum of an ending that leaks, but they leave its median.
    usual, usual_elsewhere = (median(_rate(resource, [step]) for step in group) for group in (leaking, others))
    gap = _rate(resource, leaking) - _rate(resource, others)
    return usual_elsewhere <= _SHARE_OF_WORST * usual and gap > margin * math.sqrt(1 / len(leaking) + 1 / len(others))


def with_silence(trend: Trend, silent: WaveStep, waves: Sequence[WaveStep]) -> Trend:
    """Add what the silent step left behind. It is played once, so its change must far exceed those of other steps."""
    resource, least = trend.resource, least_growth(trend.resource)[1]
    changes = [step.change(resource) or 0 for step in waves] or [0]
    threshold = 1.5 * max(least, 2 * (max(changes) - min(changes))) if resource == "memory" else silent.episodes / 4
    if not silent.episodes or (silent.change(resource) or 0) < max(least, threshold):
        return trend
    if trend.status == "leaks":
        return replace(trend, endings=(*trend.endings, "silent")) if trend.endings else trend
    # A heap may grow once for any reason, so one step confirms no leak of memory.
    status: Status = "unclear" if resource == "memory" else "leaks"
    return Trend(resource, status, trend.growth, ("silent",), _rate(resource, [silent]))


def totals(resource: str, steps: Sequence[WaveStep]) -> tuple[int, float]:
    return sum(step.episodes for step in steps), sum(step.change(resource) or 0 for step in steps)


def _rate(resource: str, steps: Sequence[WaveStep]) -> float:
    episodes, change = totals(resource, steps)
    return change / episodes
