"""What logs hold, in counts. It has none of their content apart from the names of tools."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from envusers.core.text import counted
from envusers.inputs.rollouts.digests import UNKNOWN_RESULT
from envusers.inputs.rollouts.episodes import LoggedEpisode

_LISTED_PROBLEMS = 10


@dataclass
class Spread:
    """The count, the least, the mean and the most of some numbers."""

    count: int = 0
    total: float = 0.0
    least: float = float("inf")
    most: float = float("-inf")

    def add(self, number: float | None) -> None:
        if number is not None:
            self.count += 1
            self.total += number
            self.least, self.most = min(self.least, number), max(self.most, number)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    def to_plain(self) -> dict[str, float | None] | None:
        if not self.count:
            return None
        return {"count": self.count, "min": self.least, "mean": self.mean, "max": self.most}


class LogSummary:
    def __init__(self) -> None:
        self.formats: Counter[str] = Counter()
        """The episodes in each format."""
        self.files = 0
        """How many files gave episodes."""
        self.episodes = 0
        self.calls = 0
        self.text_moves = 0
        """How many of the calls are plain text."""
        self.tools: Counter[str] = Counter()
        """The calls of each tool."""
        self.turns = Spread()
        """The policy's replies that have calls or are moves, for each episode."""
        self.rewards = Spread()
        self.think_s = Spread()
        self.duration_s = Spread()
        self.groups = 0
        self.episodes_with_reset = 0
        self.episodes_without_calls = 0
        self.final_answers = 0
        self.unmatched_episodes = 0
        """How many episodes found no row in `--reset-data`."""
        self.cut_episodes = 0
        self.malformed_calls = 0
        self.unrun_calls = 0
        self.refused_calls = 0
        self.untyped_calls = 0
        self.comparable_results = 0
        """How many calls have their whole result in the log."""
        self.caveats: Counter[str] = Counter()
        """The episodes to which each of the readers' sentences applies."""
        self.problem_count = 0
        self.problems: list[str] = []
        """The first few messages about input that was left out, each with its file and line."""
        self.notes: list[str] = []
        """Sentences about files that are not logs, and about how `--reset-data` was read."""
        self.digest = ""
        """A hash of the episodes in their order. File names do not affect it, so an export has the same digest."""

    @property
    def format(self) -> str:
        """The format that most episodes are in."""
        return max(self.formats, key=self.formats.__getitem__, default="")

    @property
    def has_think_times(self) -> bool:
        return self.think_s.count > 0

    @property
    def has_rewards(self) -> bool:
        return self.rewards.count > 0

    def add_episode(self, episode: LoggedEpisode, format_name: str, caveat: str | None) -> None:
        self.formats[format_name] += 1
        self.episodes += 1
        self.episodes_with_reset += episode.reset is not None
        self.episodes_without_calls += not episode.calls and episode.final_answer is None
        self.final_answers += episode.final_answer is not None
        self.cut_episodes += episode.cut
        self.malformed_calls += episode.malformed_calls
        self.unrun_calls += episode.unrun_calls
        self.calls += len(episode.calls)
        self.turns.add(sum(not call.same_turn for call in episode.calls))
        self.rewards.add(episode.reward)
        self.duration_s.add(episode.duration_s)
        if caveat:
            self.caveats[caveat] += 1
        for call in episode.calls:
            if call.name is not None:
                self.tools[call.name] += 1
            if not call.same_turn:
                self.think_s.add(call.think_s)
            self.text_moves += call.text is not None
            self.refused_calls += call.refused
            self.untyped_calls += call.untyped
            self.comparable_results += call.result_digest not in (None, UNKNOWN_RESULT)

    def add_problem(self, message: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _LISTED_PROBLEMS:
            self.problems.append(message)

    def problem_messages(self) -> list[str]:
        unlisted = self.problem_count - len(self.problems)
        return self.problems + [f"The list leaves out {counted(unlisted, 'more problem')}."] * (unlisted > 0)

    def left_out(self) -> Iterator[str]:
        """Say which parts of the logs a replay does not play."""
        yield from (f"--replay left out a part of {problem}" for problem in self.problems)
        if unlisted := self.problem_count - len(self.problems):
            yield f"--replay left out {counted(unlisted, 'more part')} of the logs."
        if self.malformed_calls:
            yield f"--replay leaves out {counted(self.malformed_calls, 'malformed call')}."

    def missing_for_rewards(self) -> list[str]:
        """Say what the logs lack that a replay needs in order to earn their rewards and compare them."""
        episodes = self.episodes, "episode"
        return _sentences(
            (
                self.episodes - self.episodes_with_reset,
                episodes,
                "The task is missing for {}. Give the tasks with --reset-data, and their key with --join-on.",
            ),
            (self.unmatched_episodes, episodes, "No row of --reset-data has the key of {}."),
            (
                self.episodes - self.rewards.count,
                episodes,
                "The reward is missing for {}. If the log has it under another name, give that with --reward-field.",
            ),
            *((count, episodes, caveat) for caveat, count in self.caveats.items()),
        )

    def missing(self) -> list[str]:
        """Say what the logs lack that a replay needs or could use."""
        episodes, calls = (self.episodes, "episode"), (self.calls, "call")
        return self.missing_for_rewards() + _sentences(
            (self.episodes_without_calls, episodes, "There is no call to play and no answer to verify in {}."),
            (
                int(self.turns.total) - self.think_s.count,
                (int(self.turns.total), "turn"),
                "The think time is missing for {}.",
            ),
            (
                self.untyped_calls,
                calls,
                "The arguments of {} are text without types, because the log has no schema for the tool.",
            ),
            (
                max(0, self.calls - self.text_moves - self.comparable_results),
                calls,
                "The result of {} is missing or shortened, so a live result cannot be compared with it.",
            ),
        )

    def to_plain(self) -> dict[str, Any]:
        """What `envusers rollouts --json` prints."""
        return {
            "format": self.format,
            "formats": dict(self.formats),
            "files": self.files,
            "episodes": self.episodes,
            "groups": self.groups,
            "calls": self.calls,
            "text_moves": self.text_moves,
            "tools": dict(self.tools.most_common()),
            "turns": self.turns.to_plain(),
            "reward": self.rewards.to_plain(),
            "think_s": self.think_s.to_plain(),
            "duration_s": self.duration_s.to_plain(),
            "episodes_with_reset": self.episodes_with_reset,
            "cut_episodes": self.cut_episodes,
            "malformed_calls": self.malformed_calls,
            "unrun_calls": self.unrun_calls,
            "refused_calls": self.refused_calls,
            "untyped_calls": self.untyped_calls,
            "missing": self.missing(),
            "problem_count": self.problem_count,
            "problems": self.problems,
            "notes": self.notes,
            "digest": self.digest,
        }


def _sentences(*gaps: tuple[int, tuple[int, str], str]) -> list[str]:
    """Each gap has a count, the whole of which it is a part, and a sentence with a place for that part."""
    return [sentence.format(_part_of(count, *whole)) for count, whole, sentence in gaps if count]


def _part_of(count: int, whole: int, noun: str) -> str:
    return f"every {noun}" if count == whole else f"{count:,} of {counted(whole, noun)}"
