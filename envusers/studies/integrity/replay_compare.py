"""Sorts the replayed episodes that differ from their log by what they do when they are played alone."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from envusers.analysis.replay import same_reward
from envusers.core.records import ReplayRecord

_CHANCE = 0.005


@dataclass(frozen=True)
class Play:
    """One ok episode of a run."""

    index: int
    replay: ReplayRecord


@dataclass
class ReplayRuns:
    seed: int | None = None
    logged_episodes: int = 0
    summaries: dict[str, Any] = field(default_factory=dict)
    """The summaries of the runs `loaded`, `alone` and `control`."""
    loaded: list[Play] = field(default_factory=list)
    alone: list[Play] = field(default_factory=list)


@dataclass
class ReplayComparison:
    """Each list holds plays under load."""

    under_load: list[Play] = field(default_factory=list)
    """Their reward is not the one that they always get alone, or a reply departs from the log only under load."""
    alone_too: list[Play] = field(default_factory=list)
    """Their reward is not the log's, and they always get that same reward alone."""
    varies_alone: list[Play] = field(default_factory=list)
    """Their reward is not the log's, and alone it is not always the same."""
    unchecked: list[Play] = field(default_factory=list)
    """They differ from the log, and were not played to their end alone twice."""
    alone_rewards: dict[int, float | None] = field(default_factory=dict)
    """The first reward of each logged episode alone, by its position."""
    may_be_chance: bool = False
    """Whether an env that goes wrong at random, whatever the load, could well have given `under_load`."""


def reward_differs(play: Play) -> bool:
    logged = play.replay["logged_reward"]
    return logged is not None and not same_reward(logged, play.replay["reward"])


def differs_from_log(play: Play) -> bool:
    return reward_differs(play) or play.replay["departure"] is not None


def compare_with_alone(runs: ReplayRuns) -> ReplayComparison:
    found = ReplayComparison()
    by_position: defaultdict[int, list[ReplayRecord]] = defaultdict(list)
    for play in runs.alone:
        by_position[play.replay["position"]].append(play.replay)
        found.alone_rewards.setdefault(play.replay["position"], play.replay["reward"])
    for play in filter(differs_from_log, runs.loaded):
        alone = by_position[play.replay["position"]]
        if len(alone) < 2:
            found.unchecked.append(play)
        elif not all(same_reward(each["reward"], alone[0]["reward"]) for each in alone):
            found.varies_alone += [play] * reward_differs(play)
        elif not same_reward(play.replay["reward"], alone[0]["reward"]) or all(
            _calls_as_logged(each) > _calls_as_logged(play.replay) for each in alone
        ):
            found.under_load.append(play)
        elif reward_differs(play):
            found.alone_too.append(play)
    # This is the probability that all the differences fall among the plays under load, if the load has no effect.
    loaded = len(runs.loaded)
    alone_count = sum(len(by_position[position]) for position in {each.replay["position"] for each in found.under_load})
    chance = math.prod((loaded - taken) / (loaded + alone_count - taken) for taken in range(len(found.under_load)))
    found.may_be_chance = chance > _CHANCE or bool(found.varies_alone)
    return found


def _calls_as_logged(replay: ReplayRecord) -> float:
    """Return the number of calls before the first that departs from the log."""
    return math.inf if replay["departure"] is None else replay["departure"]["call"] - 1
