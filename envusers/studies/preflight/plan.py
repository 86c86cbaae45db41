"""Shares a preflight's time out among its parts, and sizes each part to fit. Nothing here does I/O."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

PartName = Literal["check", "capacity", "step", "integrity", "soak", "idle"]

USUAL_GAP_S = 60.0
"""A long generation can leave a session idle for this long, whatever the usual think time."""
LEAST_GAP_S = 10.0
"""An idle test that is shorter than this, or than the workload's think times, does not count as passed."""


class _Need(NamedTuple):
    share: float
    """The part of the time limit that is kept for the part while earlier parts play."""
    most_s: float
    """No more than this is kept, however long the time limit."""


_NEEDS: dict[PartName, _Need] = {
    "check": _Need(0.03, 20),
    "capacity": _Need(0.19, 200),
    "step": _Need(0.08, 300),
    "integrity": _Need(0.07, 60),
    "soak": _Need(0.2, 180),
    "idle": _Need(0.43, 75),
}
PARTS = tuple(_NEEDS)
"""The parts in the order in which they are played. The last two can leave sessions behind on a faulty server.

The idle test is played while the soak waits for its silent sessions to end, so its share covers that wait."""

_OVERRUN_SHARE = 0.5
_RL_STEPS = 3
_SLOWEST_EPISODE = 1.4
"""The episode that ends a step thinks about this much longer than its turns times the mean."""
_SOAK_ENDINGS = 5
_SOAK_STEP_S = 0.45
_SOAK_WAVES = (3, 16)
_IDLE_TESTS = 10
_IDLE_TESTS_IN_GAPS = 5.2
"""All idle tests together last this many times the longest gap."""


@dataclass(frozen=True)
class Workload:
    most_turns: int
    think_mean_s: float
    think_long_s: float
    """Of 100 think times, 99 are no longer than this."""


class Latency(NamedTuple):
    """The p95 of the largest trial that passed, and what a run takes apart from its load."""

    reset_s: float
    turn_s: float
    run_start_s: float

    def of_episode(self, turns: int) -> float:
        return self.reset_s + turns * self.turn_s


class TimeShare(NamedTuple):
    planned_s: float
    """The part is sized to take this long."""
    most_s: float
    """The part is stopped after this long, which still leaves the later parts something."""


@dataclass(frozen=True)
class StepPlan:
    users: int
    steps: int
    think_max_s: float | None
    """If this is not None, the workload's think times do not fit, and times from 0 to this replace them."""


def time_share(part: PartName, left_s: float, limit_s: float, run_start_s: float, think_long_s: float) -> TimeShare:
    """Time that earlier parts did not use passes to the later ones, and a shortage is shared among them all."""
    needs = {**_NEEDS, "idle": _Need(_NEEDS["idle"].share, _NEEDS["idle"].most_s + think_long_s)}
    needs_s = [min(need.share * limit_s, need.most_s) for need in needs.values()][PARTS.index(part) :]
    later_s = sum(needs_s[1:]) * min(1.0, left_s / sum(needs_s))
    if part == "soak":
        # The soak ends after the idle test, so only its waves are sized to leave that test its share.
        return TimeShare(left_s - later_s, left_s)
    # The idle test is the last part, and needs time to start its run.
    idle_s = 0 if part == PARTS[-1] else min(LEAST_GAP_S + 3 * run_start_s, left_s / 2)
    return TimeShare(left_s - max(later_s, idle_s), left_s - max((1 - _OVERRUN_SHARE) * later_s, idle_s))


def plan_step(users: int, workload: Workload, latency: Latency, planned_s: float) -> StepPlan:
    """Play the workload's own think times if one step fits, and otherwise shorten them."""
    env_s, planned_s = latency.of_episode(workload.most_turns), planned_s - latency.run_start_s
    own_s = env_s + _SLOWEST_EPISODE * workload.most_turns * workload.think_mean_s
    if own_s <= planned_s or not workload.think_mean_s:
        return StepPlan(users, max(1, min(_RL_STEPS, int(planned_s / max(own_s, 0.001)))), None)
    steps = _RL_STEPS if 2 * _RL_STEPS * env_s <= planned_s else 1
    mean_s = max(0.0, planned_s / steps - env_s) / (_SLOWEST_EPISODE * max(1, workload.most_turns))
    return StepPlan(users, steps, round(2 * mean_s, 3))


def plan_soak(latency: Latency, planned_s: float) -> int:
    """Return the number of waves."""
    wave_s = _SOAK_ENDINGS * (_SOAK_STEP_S + latency.of_episode(3))
    # A soak that runs out of time cannot tell, so the plan allows for waves that take twice as long as expected.
    waves_s = (planned_s - latency.run_start_s) / 2
    # A soak warms up with one wave, and one more for every four that it measures.
    return max(_SOAK_WAVES[0], min(_SOAK_WAVES[1], math.floor((waves_s / wave_s - 1) / 1.25)))


def plan_idle(sessions: int, workload: Workload, latency: Latency, planned_s: float) -> float:
    """Return the longest gap to try. With fewer sessions than tests, some tests wait for others."""
    gaps = 1 if sessions >= _IDLE_TESTS else min(_IDLE_TESTS_IN_GAPS, 1 + _IDLE_TESTS_IN_GAPS / sessions)
    fitting_s = (planned_s - 2 * latency.run_start_s - 3 * latency.of_episode(3)) / gaps
    return math.floor(min(max(USUAL_GAP_S, 2 * workload.think_long_s), fitting_s))
