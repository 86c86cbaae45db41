"""Works out how much time the env added to each RL step, and the mean over all steps."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from envusers.analysis.returns import StepReturns
from envusers.core.records import EpisodeRecord
from envusers.core.results import StepSummary
from envusers.workload.schedule import Schedule
from envusers.workload.shapes import Step

_PART_OF_OPERATION = {
    "connect": "connect",
    "reset": "reset",
    "list_tools": "reset",
    "tool_call": "turns",
    "step": "turns",
    "state": "turns",
    "verify": "verify",
    "done": "done",
    "close": "done",
}
PARTS = ("queue", "connect", "reset", "turns", "verify", "done", "think", "generator")


class StepTotals:
    """Sums up the episodes of one RL step as they end, so that their records need not be kept."""

    def __init__(self, schedule: Schedule) -> None:
        self.outcomes: Counter[str] = Counter()
        self._schedule = schedule
        self._op_s: defaultdict[str, float] = defaultdict(float)
        self._longest_think_s = 0.0
        self._longest_by_turn_s: list[float] = []
        """In lockstep, this has the longest think time of each turn."""
        self._planned_thinks_s = array("d")
        """When oversampling, this has the whole think time of each episode that could have been kept."""
        self._damaged_groups: set[int] = set()
        self._returns = StepReturns()

    def add(self, episodes: Sequence[EpisodeRecord]) -> None:
        op_s, in_lockstep = self._op_s, self._schedule.shape == "lockstep"
        self.outcomes.update([episode["outcome"] for episode in episodes])
        self._returns.add(episodes)
        self._longest_think_s = max(self._longest_think_s, *[episode.get("think_s", 0.0) for episode in episodes])
        for episode in episodes:
            for op, seconds in episode.get("op_s", {}).items():
                op_s[op] += seconds
            if episode["outcome"] == "failed":
                self._damaged_groups.add(episode["group"])
            elif self._schedule.keep is not None and episode["outcome"] != "incomplete":
                self._planned_thinks_s.append(episode.get("think_planned_s", episode.get("think_s", 0.0)))
            if in_lockstep:
                by_turn = zip_longest(self._longest_by_turn_s, episode.get("thinks_s", ()), fillvalue=0.0)
                self._longest_by_turn_s = list(map(max, by_turn))

    def describe(self, step: Step) -> StepSummary:
        """Return one entry of the summary's `rl_steps`. The parts of `split_s` add up to `wall_s - ideal_s`.

        `think` is the think time of the episode that ended last, minus the ideal time. It is negative when the env
        made an episode with little think time end last. `generator` is the time that no measured latency explains,
        and is not part of `env_cost_s`.
        """
        last, in_lockstep = step.last_episode, self._schedule.shape == "lockstep"
        assert last is not None
        wall_s = last["end_s"] - step.start_s
        ideal_s = self._ideal_s()
        split = dict.fromkeys(PARTS, 0.0)
        # In lockstep the step waits for every call of every episode.
        for op, seconds in (self._op_s if in_lockstep else last.get("op_s", {})).items():
            split[_PART_OF_OPERATION[op]] += seconds
        if not in_lockstep:
            split["queue"] = last["queue_s"] * self._env_share_of_permits(step)
            split["think"] = last.get("think_s", 0.0) - ideal_s
        explained_s = sum(split.values())
        split["generator"] = wall_s - ideal_s - explained_s
        return {
            "step": step.number,
            "start_s": step.start_s,
            "wall_s": wall_s,
            "ideal_s": ideal_s,
            "env_cost_s": max(0.0, min(explained_s, wall_s - ideal_s)),
            "split_s": split,
            "held_by": {key: last.get(key) for key in ("index", "user", "scenario", "outcome", "turns", "slowest")},
            "episodes": self.outcomes.total(),
            "failed": self.outcomes["failed"],
            "groups": step.groups,
            "groups_damaged": len(self._damaged_groups),
            "reward_mean": self._returns.mean,
            "groups_all_zero": self._returns.all_zero_groups,
        }

    def _ideal_s(self) -> float:
        keep = self._schedule.keep
        if self._schedule.shape == "lockstep":
            return float(sum(self._longest_by_turn_s))
        if keep is None or len(self._planned_thinks_s) < keep:
            return self._longest_think_s
        return sorted(self._planned_thinks_s)[keep - 1]

    def _env_share_of_permits(self, step: Step) -> float:
        """Return the share of the time for which reset permits were held that was spent waiting for the env."""
        opening_s = self._op_s["connect"] + self._op_s["reset"]
        return min(1.0, opening_s / step.permit_s) if step.permit_s else 0.0


def step_cost(steps: Sequence[Mapping[str, Any]], gpus: int | None) -> dict[str, Any] | None:
    """Return the means over the completed steps. `overhead` is the env's cost as a share of the wall time."""
    if not steps:
        return None
    wall_s, ideal_s, cost_s = (fmean(step[key] for step in steps) for key in ("wall_s", "ideal_s", "env_cost_s"))
    return {
        "wall_mean_s": wall_s,
        "ideal_mean_s": ideal_s,
        "env_cost_mean_s": cost_s,
        "overhead": cost_s / wall_s if wall_s else None,
        "gpus": gpus,
        "idle_gpu_hours_per_1000_steps": gpus * cost_s * 1000 / 3600 if gpus else None,
    }
