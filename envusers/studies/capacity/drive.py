"""Plays a capacity search: one session alone, the trials, a search for the cause, and resets alone."""

import math
from dataclasses import dataclass

from envusers.core.text import counted
from envusers.studies.base import StudyData
from envusers.studies.capacity.landing import find_steady_size, may_land_unevenly, steady_row
from envusers.studies.capacity.limit import ResetRate, Saturation, saturating_users
from envusers.studies.capacity.log import TrialLog
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.runs import CLIENT_TIMEOUT_S, Runs
from envusers.studies.capacity.search import Trial, bracket, landed_unevenly, met_a_rate_limit, was_too_slow
from envusers.studies.capacity.trials import Search
from envusers.studies.context import Context


@dataclass
class CapacityData(StudyData, TrialLog):
    must_hold: int | None = None
    """A larger study sets this to the sessions that it needs. A limit below them is then a failure."""
    refine_until: float = math.inf
    """After this time on the monotonic clock, a rough answer ends the search."""
    most_users: int = 0
    """The largest trial allowed, in whole groups."""
    one_group: int = 1
    sessions_beside: int = 0
    """The sessions that other parts of a larger study held open throughout the search."""
    pool_users: int | None = None
    """How many users a server with a fixed pool of envs has room for."""
    failed_alone: Trial | None = None
    """The run of one session alone, if it did not pass."""
    search_complete: bool = False
    met_after_search: bool = False
    """Whether `halt` showed only in the runs that follow the trials."""
    awaits_landings: bool = False
    """Whether the size has yet to be played for many RL steps."""
    saturation: Saturation | None = None
    resets: ResetRate | None = None
    own_think_s: float | None = None
    """The mean think time of the locustfile or the logs, if the trials replaced it with a shorter one."""
    deadline_s: float = CLIENT_TIMEOUT_S


def drive(context: Context, options: CapacityOptions, data: CapacityData) -> None:
    context.choose_locustfile()
    runs = Runs(context, options.max_memory, data)
    search, most, data.one_group = Search(runs), options.max_users, runs.one_group
    thinks_s = [user.think_mean_s for user in context.classes]
    if all(thinks_s) and runs.spec.settings.think_max != context.spec.settings.think_max:
        data.own_think_s = min(thinks_s)
    data.deadline_s = runs.spec.settings.client_timeout
    if context.traits.pool_size is not None:
        data.pool_users = context.traits.pool_size // context.episodes_per_user
        most = min(most, data.pool_users)
    most = data.most_users = context.whole_groups(most)
    context.say(f"envusers capacity: up to {counted(most, 'user')} on {context.targets[0].name}")
    alone = search.measure_baseline()
    if met_a_rate_limit((first := runs.played[0][1]).summary) and (halt := search.failures.explain(first)):
        data.halt = halt
        return
    if alone.outcome not in ("pass", "fail", "generator") or not data.baseline["episodes"]["ok"]:
        data.failed_alone = alone
        return
    context.say(f"A trial passes with {data.pass_rule}.")
    search.search(options.start, most, data.refine_until)
    data.search_complete, data.sessions_beside = True, context.sessions_beside
    if data.halt:
        return
    ends, searched = bracket(data.trials), len(runs.played)
    users = ends.users
    if may_land_unevenly(runs):
        if landed_unevenly(data.trials):
            users = context.whole_groups(min(trial.held for trial in data.trials if trial.full == "session_cap"))
        if users > runs.one_group:
            data.awaits_landings = True
            context.say("Playing many RL steps, since sessions may land unevenly")
            find_steady_size(runs, users, data.refine_until)
            data.awaits_landings = False
            users = row["users"] if (row := steady_row(data)) else 0
    if ends.high is not None and was_too_slow(ends.high, data.summaries[ends.high]):
        slow = (trial for trial in data.trials if trial.outcome == "fail" and not trial.full)
        worst = max(slow, key=lambda trial: trial.users)
        data.saturation = search.saturate(saturating_users(worst.users, data.summaries[worst]))
    if users and runs.meter.is_slow:
        runs.meter.add_memory(search.hold_open(users * context.episodes_per_user))
    if users:
        # In a pool, new sessions do not land where the last ones left, so a fleet needs some free slots.
        data.resets = search.measure_resets(users // 2 if data.landings and ends.high else users)
    # These runs make more calls in a second than any trial did, and add to the calls so far.
    limited = [run for _, run in runs.played[searched:] if met_a_rate_limit(run.summary)]
    data.halt = search.failures.frozen() or (search.failures.explain(limited[0]) if limited else None)
    data.met_after_search = bool(data.halt)
    if not data.halt:
        runs.meter.measure_idle()
