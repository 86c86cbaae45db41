"""Compares the rewards of replayed episodes with those in their log."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from envusers.core.findings import Finding, finding
from envusers.core.records import EpisodeRecord, ReplayRecord
from envusers.core.results import ReplayMismatch, ReplaySummary
from envusers.core.text import counted

LISTED_MISMATCHES = 10
# Trainers keep rewards as 32-bit floats, which have about seven digits.
_TOLERANCE = 1e-6


def same_reward(one: float | None, other: float | None) -> bool:
    """A trainer logs 0 for an episode in which the server gave no reward, so those two are the same."""
    return math.isclose(one or 0.0, other or 0.0, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def ranking_changed(rewards: Iterable[tuple[float, float]]) -> bool:
    """Whether the logged and the live rewards of a group, given in pairs, put its episodes in different orders.

    A tie that is broken, or a new tie, is a change too: either one changes the sign of some advantage.
    """
    return any(
        same_reward(logged, next_logged) != same_reward(live, next_live)
        or (next_live < live and not same_reward(live, next_live))
        for (logged, live), (next_logged, next_live) in pairwise(sorted(rewards))
    )


class ReplayTotals:
    """Only ok episodes are compared, because a failure is counted as a failure and is not a reward."""

    def __init__(self) -> None:
        self._compared = self._mismatched = self._lost = self._departed = 0
        self._is_rewarded = False
        self._first_loss: ReplayMismatch | None = None
        self._groups_compared = self._groups_reranked = 0
        self._mismatches: list[ReplayMismatch] = []
        self._open_groups: dict[int, list[tuple[float, float] | None]] = {}

    def add(self, records: Iterable[EpisodeRecord]) -> None:
        for record in records:
            if (replay := record.get("replay")) is None:
                continue
            rewards = None
            if record["outcome"] == "ok":
                self._is_rewarded |= replay["reward"] is not None
                self._departed += replay["departure"] is not None
                rewards = self._compare(record["index"], replay)
            if replay["group_size"] > 1:
                members = self._open_groups.setdefault(replay["group"], [])
                members.append(rewards)
                if len(members) == replay["group_size"]:
                    compared, reranked = _judge_groups([self._open_groups.pop(replay["group"])])
                    self._groups_compared += compared
                    self._groups_reranked += reranked

    def _compare(self, index: int, replay: ReplayRecord) -> tuple[float, float] | None:
        """Count the episode, and return its logged and live rewards if they can be compared."""
        logged, live = replay["logged_reward"], replay["reward"]
        if logged is None:
            return None
        self._compared += 1
        if not same_reward(logged, live):
            self._mismatched += 1
            if (live or 0.0) < logged:
                self._lost += 1
                self._first_loss = self._first_loss or describe_mismatch(index, replay)
            if len(self._mismatches) < LISTED_MISMATCHES:
                self._mismatches.append(describe_mismatch(index, replay))
        return logged, live or 0.0

    def summarise(self) -> ReplaySummary:
        compared, reranked = _judge_groups(self._open_groups.values())
        return {
            "compared": self._compared,
            "mismatched": self._mismatched,
            "mismatch_ratio": self._mismatched / self._compared if self._compared else None,
            "lost": self._lost,
            "lost_ratio": self._lost / self._compared if self._compared else None,
            "departed": self._departed,
            "groups_compared": self._groups_compared + compared,
            "groups_reranked": self._groups_reranked + reranked,
            "mismatches": list(self._mismatches),
        }

    def findings(self, *, has_threshold: bool) -> Iterator[Finding]:
        """With a threshold on the differences, the user has said how many may be lost."""
        lost, compared = self._lost, self._compared
        of_all, reranking = f"of {counted(compared, 'replayed episode')}", reranking_in_words(self.summarise())
        if self._first_loss is None or has_threshold:
            if self._mismatched:
                message = f"{self._mismatched:,} {of_all} got another reward than the log has. {reranking}"
                yield finding("reward_differs_from_log", message.rstrip(), count=self._mismatched, of=compared)
        elif not self._is_rewarded:
            yield finding(
                "rewards_lost",
                f"The server gave no reward at all, although {lost:,} {of_all} earned one in the log.",
                severity="invalid",
                remedy="If a verifier must be called, add --verify. If the trainer computes the rewards itself, add "
                "--waive rewards_lost.",
                count=lost,
                of=compared,
            )
        else:
            more = f", and {gained:,} earned more" if (gained := self._mismatched - lost) else ""
            sentences = (f"{lost:,} {of_all} earned less than their log{more}.", reranking)
            message = " ".join(filter(None, (*sentences, mismatch_in_words(self._first_loss))))
            yield finding("rewards_lost", message, count=lost, of=compared)


def _judge_groups(groups: Iterable[Sequence[tuple[float, float] | None]]) -> tuple[int, int]:
    """Count the groups that have two or more compared episodes, and those of them whose ranking changed."""
    compared = [rewards for group in groups if len(rewards := list(filter(None, group))) > 1]
    return len(compared), sum(map(ranking_changed, compared))


def describe_mismatch(index: int, replay: ReplayRecord) -> ReplayMismatch:
    return {
        "index": index,
        "file": replay["file"],
        "line": replay["line"],
        "logged_reward": replay["logged_reward"],
        "reward": replay["reward"],
        "departure": replay["departure"],
    }


def mismatch_in_words(mismatch: ReplayMismatch) -> str:
    """Say what one episode earned, and where it first departed from its log."""
    words = (
        f"Episode {mismatch['index']} ({mismatch['file']}, line {mismatch['line']}) got "
        f"{reward_in_words(mismatch['reward'])}, and the log has {reward_in_words(mismatch['logged_reward'])}."
    )
    if (departure := mismatch["departure"]) is None:
        return words
    how = {
        "result": "its result is not the logged one",
        "refused": "the server refused it, and the log shows no refusal",
        "accepted": "the server accepted it, and the log shows a refusal",
        "not_played": "the env had already ended the episode",
    }[departure["kind"]]
    tool = f" ({departure['tool']})" if departure["tool"] else ""
    return f"{words} It first departs from the log at call {departure['call']}{tool}: {how}."


def reward_in_words(reward: float | None) -> str:
    return "no reward" if reward is None else f"the reward {reward:.7g}"


def reranking_in_words(replay: ReplaySummary) -> str:
    """Return a sentence on the groups, or the empty string if no group was compared."""
    if not (groups := replay["groups_compared"]):
        return ""
    return f"The ranking changed in {replay['groups_reranked']:,} of {counted(groups, 'group')}."
