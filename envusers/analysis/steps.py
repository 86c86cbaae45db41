"""What the env cost one RL step, and all of them."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from envusers.analysis.returns import describe_returns
from envusers.core.records import EpisodeRecord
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


def describe_step(step: Step, schedule: Schedule) -> dict[str, Any]:
    """One entry of the summary's `rl_steps`. The parts of `split_s` add up to `wall_s - ideal_s`.

    `think` is the holder's think time less the ideal. It is negative when the env turned a short episode into
    the last one. `generator` is what no measured latency explains, and is not in `env_cost_s`.
    """
    holder, episodes = step.holder, step.episodes
    assert holder is not None
    wall_s = holder["end_s"] - step.start_s
    ideal_s = _ideal_s(episodes, schedule)
    split = dict.fromkeys(PARTS, 0.0)
    # In lockstep every call of every episode holds the step.
    for episode in episodes if schedule.shape == "lockstep" else [holder]:
        for op, seconds in episode.get("op_s", {}).items():
            split[_PART_OF_OPERATION[op]] += seconds
    if schedule.shape != "lockstep":
        split["queue"] = holder["queue_s"] * _env_share_of_permits(step)
        split["think"] = holder.get("think_s", 0.0) - ideal_s
    explained_s = sum(split.values())
    split["generator"] = wall_s - ideal_s - explained_s
    failed = [episode for episode in episodes if episode["outcome"] == "failed"]
    return {
        "step": step.number,
        "start_s": step.start_s,
        "wall_s": wall_s,
        "ideal_s": ideal_s,
        "env_cost_s": max(0.0, min(explained_s, wall_s - ideal_s)),
        "split_s": split,
        "held_by": {key: holder.get(key) for key in ("index", "user", "scenario", "outcome", "turns", "slowest")},
        "episodes": len(episodes),
        "failed": len(failed),
        "groups": len({episode["group"] for episode in episodes}),
        "groups_damaged": len({episode["group"] for episode in failed}),
        **describe_returns(episodes),
    }


def _ideal_s(episodes: Sequence[EpisodeRecord], schedule: Schedule) -> float:
    if schedule.shape == "lockstep":
        return float(sum(map(max, zip_longest(*(episode.get("thinks_s", ()) for episode in episodes), fillvalue=0.0))))
    thinks_s = [episode.get("think_s", 0.0) for episode in episodes]
    candidates = [episode for episode in episodes if episode["outcome"] in ("ok", "aborted")]
    if schedule.keep is None or len(candidates) < schedule.keep:
        return max(thinks_s)
    return sorted(episode.get("think_planned_s", episode.get("think_s", 0.0)) for episode in candidates)[
        schedule.keep - 1
    ]


def _env_share_of_permits(step: Step) -> float:
    """The queue moves as permits come back. Only the share of their time spent waiting on the env is its cost."""
    opening_s = sum(episode.get("op_s", {}).get(op, 0.0) for episode in step.episodes for op in ("connect", "reset"))
    return min(1.0, opening_s / step.permit_s) if step.permit_s else 0.0


def step_cost(steps: Sequence[Mapping[str, Any]], gpus: int | None) -> dict[str, Any] | None:
    """Means over the completed steps. `overhead` is the env's cost as a share of the wall time."""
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
