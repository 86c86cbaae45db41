"""Estimates how long a run will take and how much of it is over."""

from envusers.core.results import TimeRow
from envusers.core.text import elapsed
from envusers.harness.master.prepared_run import PreparedRun
from envusers.workload.plans import Plan, PlanTemplate

_SAMPLED_EPISODES = 100
_SAMPLED_TURNS = 100
_NOTICEABLE_S = 5.0


def when_episodes_end(prepared: PreparedRun) -> str | None:
    """Say how long the first episodes will think. Returns None if that is short, or if a `wait_time` decides it."""
    if any(template.think is None for template in prepared.templates):
        return None
    episodes = range(min(prepared.users * prepared.episodes_per_user, _SAMPLED_EPISODES))
    think_s = prepared.replay.think_s if prepared.replay else _think_s
    times_s = [think_s(template, index) for template in prepared.templates for index in episodes]
    if max(times_s, default=0) < _NOTICEABLE_S:
        return None
    shortest, longest = elapsed(min(times_s)), elapsed(max(times_s))
    span = shortest if shortest == longest else f"{shortest} to {longest}"
    return f"The first episodes think for {span} in all, and the env's time comes on top."


def _think_s(template: PlanTemplate, index: int) -> float:
    plan = Plan(template, index, index)
    thinks_s = [plan.next_turn(1, float)[0] for _ in range(min(plan.turns, _SAMPLED_TURNS))]
    return sum(thinks_s) * plan.turns / len(thinks_s) if thinks_s else 0.0


def share_done(prepared: PreparedRun, run_time_s: float | None, row: TimeRow) -> float | None:
    """Return how near the run is to the first of its limits, from 0 to 1. Returns None if it has no limit."""
    schedule, started = prepared.schedule, row["episodes"]["started"]
    shares = []
    if run_time_s:
        shares.append(row["t_s"] / run_time_s)
    if turns := prepared.settings.stop_after_turns:
        shares.append(row["turns"] / turns)
    if total := schedule.episodes or (schedule.steps or 0) * prepared.users * prepared.episodes_per_user:
        ended = sum(row["episodes"].values()) - started
        # Turns show progress long before the first episode ends.
        shares.append(max(ended, started * row["turns"] / (row["turns_planned"] or 1)) / total)
    return min(1.0, max(shares)) if shares else None
