"""Plays a capacity search: one session alone, the trials, a search for the cause, and resets alone."""

import math
from dataclasses import dataclass

from envusers.core.text import counted
from envusers.studies.base import StudyData
from envusers.studies.capacity.limit import ResetRate, Saturation, saturating_users
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.search import Trial, bracket, was_too_slow
from envusers.studies.capacity.trials import CLIENT_TIMEOUT_S, Search, TrialLog
from envusers.studies.launcher import Launcher


@dataclass
class CapacityData(StudyData, TrialLog):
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


def drive(launcher: Launcher, options: CapacityOptions, data: CapacityData, refine_until: float = math.inf) -> None:
    launcher.choose_locustfile()
    search, most = Search(launcher, options.max_memory, data), options.max_users
    gave, thinks_s = launcher.arguments.gave, [user.think_mean_s for user in launcher.classes]
    if not gave("--think", "--think-min", "--think-max") and all(thinks_s):
        data.own_think_s = min(thinks_s)
    if gave("--client-timeout"):
        data.deadline_s = launcher.settings.client_timeout
    if launcher.traits.pool_size is not None:
        data.pool_users = launcher.traits.pool_size // launcher.episodes_per_user
        most = min(most, data.pool_users)
    launcher.say(f"envusers capacity: up to {counted(most, 'user')} on {launcher.targets[0].name}")
    alone = search.measure_baseline()
    # A threshold may be one that only a load can meet, such as a rate, so only the trials are judged by thresholds.
    if alone.outcome not in ("pass", "fail", "generator") or not data.baseline["episodes"]["ok"]:
        data.failed_alone = alone
        return
    launcher.say(f"A trial passes with {data.pass_rule}.")
    search.search(options.start, most, refine_until)
    data.search_complete = True
    ends = bracket(data.trials)
    if ends.high is not None and was_too_slow(ends.high, data.summaries[ends.high]):
        slow = (trial for trial in data.trials if trial.outcome == "fail" and not trial.full)
        worst = max(slow, key=lambda trial: trial.users)
        data.saturation = search.saturate(saturating_users(worst.users, data.summaries[worst]))
    if ends.low is not None:
        data.resets = search.measure_resets(ends.users)
