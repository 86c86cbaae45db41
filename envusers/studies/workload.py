"""Describes the episodes that a user class plays under --replay, so that a study can plan for them."""

from dataclasses import replace
from statistics import fmean

from envusers.core.settings import Settings
from envusers.inputs.rollouts.store import RolloutStore
from envusers.launch.locustfile import UserClass

_SAMPLED_EPISODES = 500


def as_replayed(user: UserClass, logs: RolloutStore, settings: Settings) -> UserClass:
    """Return the class with the turns and think times of the logs.

    The class's own think times count for each turn that has none in the log, and for all turns if an option set them.
    """
    positions = range(0, len(logs), 1 + len(logs) // _SAMPLED_EPISODES)
    turns = [call for at in positions for call in logs.episode_at(at)["calls"] if not call.get("same_turn")]
    logged_s = [None if settings.sets_think_time else call.get("think_s") for call in turns] or [None]
    means_s = [user.think_mean_s if think_s is None else think_s for think_s in logged_s]
    longs_s = sorted(user.think_long_s if think_s is None else think_s for think_s in logged_s)
    most_turns = int(logs.summary.turns.most)
    return replace(
        user,
        most_turns=most_turns if settings.max_turns is None else min(most_turns, settings.max_turns),
        think_mean_s=fmean(means_s),
        think_long_s=longs_s[len(longs_s) * 99 // 100],
    )
