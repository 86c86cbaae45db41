"""Plays a capacity search: one session alone, the trials, a search for the cause, and resets alone."""

import math
from dataclasses import dataclass

from envusers.core.text import counted
from envusers.studies.base import StudyData
from envusers.studies.capacity.limit import ResetRate, Saturation, saturating_users
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.search import Trial, bracket, was_too_slow
from envusers.studies.capacity.trials import CLIENT_TIMEOUT_S, Search, TrialLog
from envusers.studies.context import Context


@dataclass
class CapacityData(StudyData, TrialLog):
    must_hold: int | None = None
    """A larger study sets this to the sessions that it needs. A limit below them is then a failure."""
    refine_until: float = math.inf
    """After this time on the monotonic clock, a rough answer ends the search."""
    pool_users: int | None = None
    """How many users a server with a fixed pool of envs has room for."""
    failed_alone: Trial | None = None
    """The run of one session alone, if it did not pass."""
    search_complete: bool = False
    saturation: Saturation | None = None
    resets: ResetRate | None = None
    own_think_s: float | None = None
    """The mean think time of the locustfile or the logs, if the trials replaced it with a shorter one."""
    deadline_s: float = CLIENT_TIMEOUT_S


def drive(context: Context, options: CapacityOptions, data: CapacityData) -> None:
    context.choose_locustfile()
    search, most = Search(context, options.max_memory, data), options.max_users
    thinks_s = [user.think_mean_s for user in context.classes]
    if all(thinks_s) and search.spec.settings.think_max != context.spec.settings.think_max:
        data.own_think_s = min(thinks_s)
    data.deadline_s = search.spec.settings.client_timeout
    if context.traits.pool_size is not None:
        data.pool_users = context.traits.pool_size // context.episodes_per_user
        most = min(most, data.pool_users)
    context.say(f"envusers capacity: up to {counted(most, 'user')} on {context.targets[0].name}")
    alone = search.measure_baseline()
    # A threshold may be one that only a load can meet, such as a rate, so only the trials are judged by thresholds.
    if alone.outcome not in ("pass", "fail", "generator") or not data.baseline["episodes"]["ok"]:
        data.failed_alone = alone
        return
    context.say(f"A trial passes with {data.pass_rule}.")
    search.search(options.start, most, data.refine_until)
    data.search_complete = True
    ends = bracket(data.trials)
    if ends.high is not None and was_too_slow(ends.high, data.summaries[ends.high]):
        slow = (trial for trial in data.trials if trial.outcome == "fail" and not trial.full)
        worst = max(slow, key=lambda trial: trial.users)
        data.saturation = search.saturate(saturating_users(worst.users, data.summaries[worst]))
    if ends.low is not None:
        data.resets = search.measure_resets(ends.users)
