"""This module decides from a soak's readings what leaks, by which way of ending, and when it will run out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple, TypedDict

from envusers.core.text import size
from envusers.studies.soak.growth import Growth, fit_growth

ENDINGS = ("normal", "close", "fin", "rst", "mid_call", "silent")
RESOURCES = ("memory", "slots", "descriptors", "threads", "children", "zombies")

Reading = Mapping[str, int | None]
"""This is the level of each resource when the server was quiet. It is None if it was not measured."""

Status = Literal["leaks", "steady", "unclear", "unmeasured"]

_MEMORY_FLOOR_BYTES = 2_000
_LEAST_MEMORY_BYTES = 1_000_000
_COUNT_FLOOR = 0.01
_LEAST_COUNT = 3
_FEWEST_EPISODES = 20
_SUSPECT_MEMORY_BYTES = 5_000
_SUSPECT_COUNT = 0.25
_SHARE_OF_WORST = 0.25


@dataclass(frozen=True)
class Part:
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
    other_sessions: int = 0
    """This is the number of sessions that a preflight opened and closed for another test during the step."""

    def change(self, resource: str) -> int | None:
        before, after = self.before[resource], self.after[resource]
        return None if before is None or after is None else after - before


@dataclass(frozen=True)
class Finding:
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


def judge_resource(resource: str, parts: Sequence[Part]) -> Finding:
    """Growth is a leak if its interval is above zero, it is large enough to act on, and it has not slowed down."""
    measured = [part for part in parts if part.change(resource) is not None]
    # The warm-up is left out because caches and pools fill up in it. Slots must be freed from the first episode on.
    waves = [part for part in measured if part.ending != "silent" and (part.wave > 0 or resource == "slots")]
    by_wave = [list(group) for _, group in groupby(waves, lambda part: part.wave)]
    growth = fit_growth([_totals(resource, wave) for wave in by_wave if len(wave) == len(by_wave[0])])
    floor, least = (_MEMORY_FLOOR_BYTES, _LEAST_MEMORY_BYTES) if resource == "memory" else (_COUNT_FLOOR, _LEAST_COUNT)
    grew = growth is not None and growth.per_episode >= floor and growth.total >= least
    silent = [part for part in measured if part.ending == "silent" and _stands_out(resource, part, waves, least)]
    ran_out = resource == "slots" and ran_out_of_slots(parts) and _totals(resource, waves)[1] > 0
    if ran_out or (growth and grew and _is_sustained(resource, growth)):
        return _attribute(resource, growth, waves, silent, exact=ran_out)
    if silent:
        return Finding(resource, "leaks", growth, ("silent",), _rate(resource, silent))
    if not measured:
        return Finding(resource, "unmeasured")
    if growth is None or grew:
        return Finding(resource, "unclear", growth)
    too_short = _needs_more_episodes(resource, growth, _totals(resource, waves)[0])
    return Finding(resource, "unclear" if too_short else "steady", growth, too_short=too_short)


def _needs_more_episodes(resource: str, growth: Growth, episodes: int) -> bool:
    """Whether a leak that matters could lie behind growth that is, in total, too small to prove one."""
    if resource == "memory":
        # A heap has some free room, in which the first few leaked objects do not show.
        return episodes < _FEWEST_EPISODES or growth.per_episode >= _SUSPECT_MEMORY_BYTES
    return growth.per_episode >= _SUSPECT_COUNT


def _is_sustained(resource: str, growth: Growth) -> bool:
    half = growth.per_episode / 2
    # A healthy heap grows in jumps too, so jumps count only when there are enough of them for a narrow interval.
    even = resource != "memory" or max(growth.typical, growth.low) >= half
    return growth.low > 0 and growth.lately >= half and even


def ran_out_of_slots(parts: Sequence[Part]) -> bool:
    """Whether a step was refused that the server had admitted in full at first."""
    return bool(parts) and not parts[0].refused and any(part.refused for part in parts)


def judge_admission(parts: Sequence[Part], admitted_at_end: int | None) -> Finding:
    """Judge a server that does not count its slots. If a step has fewer sessions admitted, the one before leaked."""
    if admitted_at_end is None or not parts:
        return Finding("slots", "unmeasured")
    if admitted_at_end >= parts[0].episodes:
        return Finding("slots", "unclear" if ran_out_of_slots(parts) else "steady")
    following = [*(part.episodes for part in parts[1:]), admitted_at_end]
    drops = [(part, part.episodes - then) for part, then in zip(parts, following, strict=True) if then < part.episodes]
    endings = tuple(ending for ending in ENDINGS if any(part.ending == ending for part, _ in drops))
    rate = sum(lost for _, lost in drops) / sum(part.episodes for part, _ in drops)
    return Finding("slots", "leaks", None, endings, rate)


def describe_leak(finding: Finding, parts: Sequence[Part], batch: int, room: Room | None) -> Leak:
    """Project when the leak uses up `room`, if a training step has `batch` episodes."""
    assert finding.per_episode is not None
    played = {part.ending for part in parts}
    share = len(finding.endings) / len(played) if finding.endings else 1
    per_step = finding.per_episode * share * batch
    return {
        "resource": finding.resource,
        "per_episode": finding.per_episode,
        "interval": finding.interval,
        "endings": list(finding.endings),
        "every_ending": set(finding.endings) >= played - {"silent"} and len(finding.endings) > 1,
        "per_step": per_step,
        "runs_out_at_step": None if room is None else math.floor(max(0, room.spare) / per_step) + 1,
        "limit": room.limit if room else None,
    }


def _attribute(
    resource: str, growth: Growth | None, waves: Sequence[Part], silent: Sequence[Part], *, exact: bool
) -> Finding:
    by_ending = {ending: [part for part in waves if part.ending == ending and part.episodes] for ending in ENDINGS}
    rates = {ending: _rate(resource, parts) for ending, parts in by_ending.items() if parts}
    endings = [ending for ending, rate in rates.items() if rate >= _SHARE_OF_WORST * max(rates.values())]
    fits = [fit_growth([_totals(resource, [part]) for part in by_ending[ending]]) for ending in endings]
    if not (exact or len(endings) == len(rates) or all(fit and fit.low > 0 for fit in fits)):
        endings = []
    leaking = [part for part in waves if part.ending in endings or not endings]
    fit = fit_growth([_totals(resource, list(wave)) for _, wave in groupby(leaking, lambda part: part.wave)])
    named = (*endings, "silent") if endings and silent else tuple(endings)
    return Finding(resource, "leaks", growth, named, _rate(resource, leaking), (fit.low, fit.high) if fit else None)


def _stands_out(resource: str, part: Part, waves: Sequence[Part], least: float) -> bool:
    """The silent step is played once and has no interval, so its change must far exceed those of the other steps."""
    changes = [other.change(resource) or 0 for other in waves]
    spread = 0 if not changes or resource != "memory" else max(changes) - min(changes)
    threshold = max(1.5 * least, 2 * spread) if resource == "memory" else max(least, part.episodes / 4)
    worst_rate = max([0, *(_rate(resource, [other]) for other in waves if other.episodes)])
    return part.episodes > 0 and (part.change(resource) or 0) >= threshold + worst_rate * part.other_sessions


def _totals(resource: str, parts: Sequence[Part]) -> tuple[int, float]:
    return sum(part.episodes for part in parts), sum(part.change(resource) or 0 for part in parts)


def _rate(resource: str, parts: Sequence[Part]) -> float:
    episodes, change = _totals(resource, parts)
    return change / episodes
