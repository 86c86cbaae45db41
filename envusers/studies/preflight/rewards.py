"""The part `rewards`: whether episodes earn at the end of the preflight what they earned at its start."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from envusers.core.findings import Finding, finding
from envusers.core.text import counted
from envusers.studies.base import Conclusion, StudyData
from envusers.studies.context import Context
from envusers.studies.integrity.witness import Witness
from envusers.studies.preflight.results import part_study

_FEWEST_ZEROS = 30
_FEWEST_EARNED = 5
_CHANCE = 1e-6


@dataclass
class RewardsData(StudyData):
    witness: Witness = field(default_factory=Witness)
    """It has played its episodes once, before any load."""
    rewards: Sequence[tuple[int, float]] = ()
    """The turns and the reward of every ok episode that had a reward, in the order of their runs."""

    @property
    def has_earned(self) -> bool:
        return any(reward for _, reward in self.rewards)


def _drive(context: Context, data: RewardsData) -> None:
    data.witness.play(context, "last")
    # The long episodes began first and ended last.
    runs = (run for run in context.whole.handles if run.directory.parent.name not in ("check", "idle", "long"))
    episodes = (each for run in runs for each in run.episodes if each["outcome"] == "ok")
    data.rewards = [(each["turns"], reward) for each in episodes if (reward := each.get("reward")) is not None]


def judge(data: RewardsData) -> Conclusion:
    findings = [*_stopped(data.rewards), *data.witness.findings()]
    headline = "Rewards were earned until the end"
    if any(each["severity"] == "fail" for each in findings):
        headline = "The same episodes ended otherwise after the load than before it"
    elif not data.has_earned:
        headline = "No episode earned a reward" + ", so only their replies were compared" * bool(data.witness.plays)
    return Conclusion(headline, [], findings, {})


def _stopped(rewards: Sequence[tuple[int, float]]) -> Iterator[Finding]:
    """Notice that every reward has been 0 since some point, although episodes of the same lengths earned before."""
    last = max((position for position, (_, reward) in enumerate(rewards) if reward), default=-1)
    before, since = rewards[: last + 1], rewards[last + 1 :]
    played, earned = Counter(turns for turns, _ in before), Counter(turns for turns, reward in before if reward)
    # Adding one to the count keeps a length that was played only a few times from being taken as sure to earn.
    chance = math.prod(1 - earned[turns] / (played[turns] + 1) for turns, _ in since)
    if len(since) >= _FEWEST_ZEROS and earned.total() >= _FEWEST_EARNED and chance < _CHANCE:
        yield finding(
            "rewards_stopped",
            f"Rewards stopped with no error: {earned.total():,} of the first {counted(len(before), 'episode')} earned "
            f"one, and all {len(since):,} after them got 0.",
        )


REWARDS = part_study("rewards", RewardsData, _drive, judge)
