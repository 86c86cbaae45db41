"""Shares a preflight's time and sessions out among its parts, and sizes each part to fit. Nothing here does I/O."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple, get_args

from envusers.launch.spec import UserClass
from envusers.studies.integrity.scripts import TURNS as SCRIPT_TURNS

PartName = Literal["check", "capacity", "step", "integrity", "soak", "idle", "long", "rewards", "groups"]
PARTS: tuple[PartName, ...] = get_args(PartName)

TIME_LIMIT_S = 900
USUAL_GAP_S = 60.0
"""A long generation can leave a session idle for this long, whatever the usual think time."""


class _Need(NamedTuple):
    share: float
    """The part of the time limit that is kept for the part while earlier parts play."""
    most_s: float
    """No more than this is kept, however long the time limit."""
    starts: int
    """At least as long is kept as this many runs take to start, which is much on a busy machine."""


_NEEDS: dict[PartName, _Need] = {
    "check": _Need(0.03, 20, 4),
    "soak": _Need(0.5, 450, 0),
    "integrity": _Need(0.1, 90, 12),
    "capacity": _Need(0.15, 200, 16),
    "step": _Need(0.05, 60, 6),
    "rewards": _Need(0.03, 20, 6),
    "groups": _Need(0.2, 130, 4),
}
"""The parts that are played one after another, in their order. `long` and `idle` are played beside them.

The soak comes before any large load, because a leak does not show while it fills the heap that such a load has left."""

_OVERRUN_SHARE = 0.5
_RL_STEPS = 3
_FEWEST_SCRIPT_TURNS = 3
_SLOWEST_EPISODE = 1.4
"""The episode that ends a step thinks about this much longer than its turns times the mean."""
_P99_DEVIATIONS = 2.33
_MOST_LONG_SESSIONS = 3
_MOST_SOAK_SESSIONS = 32


class ThinkingEpisodes(NamedTuple):
    """The turns and think times of the user's own episodes."""

    most_turns: int = 0
    think_mean_s: float = 0.0
    think_long_s: float = 0.0
    """Of 100 think times, 99 are no longer than this."""

    @classmethod
    def of(cls, classes: Sequence[UserClass]) -> "ThinkingEpisodes":
        mean_s, long_s = fmean(user.think_mean_s for user in classes), max(user.think_long_s for user in classes)
        return cls(max(user.most_turns for user in classes), mean_s, long_s)

    @property
    def longest_s(self) -> float:
        """The think times of an episode with the most turns, two deviations above their mean."""
        deviation_s = max(0, self.think_long_s - self.think_mean_s) / _P99_DEVIATIONS
        total_s = self.most_turns * self.think_mean_s + 2 * deviation_s * math.sqrt(self.most_turns)
        return min(total_s, self.most_turns * self.think_long_s)

    @property
    def longest_gap_s(self) -> float:
        """A session must survive a gap of this length."""
        return max(USUAL_GAP_S, self.think_long_s)


class TimeShare(NamedTuple):
    planned_s: float
    """The part is sized to take this long."""
    most_s: float
    """The part is stopped after this long, which still leaves the later parts something."""


def time_share(part: PartName, left_s: float, limit_s: float, run_start_s: float, *, has_groups: bool) -> TimeShare:
    """Time that earlier parts did not use passes to the later ones, and a shortage is shared among them all."""
    names = [name for name in list(_NEEDS)[list(_NEEDS).index(part) :] if has_groups or name != "groups"]
    needs = (_NEEDS[name] for name in names)
    needs_s = [max(min(need.share * limit_s, need.most_s), need.starts * run_start_s) for need in needs]
    later_s = sum(needs_s[1:]) * min(1.0, left_s / sum(needs_s))
    return TimeShare(left_s - later_s, left_s - (1 - _OVERRUN_SHARE) * later_s)


def script_turns(episodes: ThinkingEpisodes, turn_s: float, limit_s: float) -> int | None:
    """The turns with which `integrity` fits its share, or None if its usual ones do. It plays six episodes in a row."""
    turns = max(_FEWEST_SCRIPT_TURNS, int(_NEEDS["integrity"].share * limit_s / 6 / max(turn_s, 1e-6)))
    return turns if turns < min(episodes.most_turns, SCRIPT_TURNS[0]) else None


class SessionShare(NamedTuple):
    """The users of the three parts that are played at the same time."""

    long: int
    soak: int
    idle: int


def session_share(users: int, group: int) -> SessionShare:
    """`group` is the fewest users that can play. The soak has room for a second batch beside its silent one."""
    groups = max(1, users // group)
    long = 0 if groups < 3 else max(1, min(_MOST_LONG_SESSIONS // group, groups // 8))
    soak = max(1, min(_MOST_SOAK_SESSIONS // group, (groups - long) // 2))
    return SessionShare(long * group, soak * group, (groups - long - soak) * group)


class StepPlan(NamedTuple):
    steps: int
    think_max_s: float | None
    """If this is not None, the user's think times do not fit, and times from 0 to this replace them."""


def own_step_s(episodes: ThinkingEpisodes, env_s: float) -> float:
    """How long a step with the user's own think times takes. `env_s` is the time of an episode's calls."""
    return env_s + _SLOWEST_EPISODE * episodes.most_turns * episodes.think_mean_s


def plan_step(episodes: ThinkingEpisodes, env_s: float, planned_s: float) -> StepPlan:
    """Play the user's own think times if one step fits, and otherwise shorten them."""
    own_s = own_step_s(episodes, env_s)
    if own_s <= planned_s or not episodes.think_mean_s:
        return StepPlan(max(1, min(_RL_STEPS, int(planned_s / max(own_s, 0.001)))), None)
    steps = _RL_STEPS if 2 * _RL_STEPS * env_s <= planned_s else 1
    mean_s = max(0.0, planned_s / steps - env_s) / (_SLOWEST_EPISODE * max(1, episodes.most_turns))
    return StepPlan(steps, round(2 * mean_s, 3))
