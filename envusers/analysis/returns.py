"""Follows the returns of a run: counts all-zero groups, and notices when returns shift."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median_low

from envusers.analysis.change_point import find_change_point
from envusers.core.findings import Finding, finding
from envusers.core.records import EpisodeRecord
from envusers.core.text import counted

_MOST_BLOCKS = 128
_CHANCE = 0.001
_LEAST_RELATIVE_CHANGE = 0.1


def return_of(episode: EpisodeRecord) -> float | None:
    """Return None unless the episode was ok, because a failure is not a reward of zero."""
    return episode.get("reward") if episode["outcome"] == "ok" else None


class StepReturns:
    """This sums up the returns of one RL step."""

    def __init__(self) -> None:
        self._count = 0
        self._total = 0.0
        self._is_all_zero: dict[int, bool] = {}
        """This has an entry for each group in which some episode has a return."""

    def add(self, episodes: Sequence[EpisodeRecord]) -> None:
        for episode in episodes:
            if (value := return_of(episode)) is not None:
                self._count += 1
                self._total += value
                self._is_all_zero[episode["group"]] = not value and self._is_all_zero.get(episode["group"], True)

    @property
    def mean(self) -> float | None:
        return self._total / self._count if self._count else None

    @property
    def all_zero_groups(self) -> int | None:
        return sum(self._is_all_zero.values()) if self._count else None


@dataclass(slots=True)
class _Block:
    """This sums up the returns of neighbouring groups. The step is that of the first episode."""

    first_index: int
    step: int | None
    last_start_s: float
    scenario: str | None
    """This is None if the episodes have no scenario, or several."""
    count: int
    zeros: int
    total: float

    def __add__(self, other: "_Block") -> "_Block":
        first = self if self.first_index < other.first_index else other
        return _Block(
            first.first_index,
            first.step,
            max(self.last_start_s, other.last_start_s),
            self.scenario if self.scenario == other.scenario else None,
            self.count + other.count,
            self.zeros + other.zeros,
            self.total + other.total,
        )

    @property
    def mean(self) -> float:
        return self.total / self.count


def _joined(blocks: Sequence[_Block]) -> _Block:
    return sum(blocks[1:], blocks[0])


class _History:
    """This holds the returns of one user class in the order in which its groups started, in a bounded size.

    The order of ending would mislead, because short episodes end first and tend to earn less. A block is made of whole
    groups, because the episodes of a group play the same task and so are not independent.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._groups_per_block = 1

    def add(self, episode: EpisodeRecord, value: float) -> None:
        key, index, scenario = episode["group"] // self._groups_per_block, episode["index"], episode.get("scenario")
        # This is the usual case, and it runs for every episode of a run.
        if (block := self._blocks.get(key)) and block.first_index < index and block.scenario in (scenario, None):
            block.last_start_s = max(block.last_start_s, episode["start_s"])
            block.count += 1
            block.zeros += value == 0
            block.total += value
            return
        self._put(key, _Block(index, episode["step"], episode["start_s"], scenario, 1, value == 0, value))
        if len(self._blocks) > _MOST_BLOCKS:
            narrower, self._blocks = self._blocks, {}
            self._groups_per_block *= 2
            for key, each in narrower.items():
                self._put(key // 2, each)

    def _put(self, key: int, block: _Block) -> None:
        self._blocks[key] = self._blocks[key] + block if key in self._blocks else block

    def blocks(self, started_by_s: float) -> list[_Block]:
        blocks = [block for _, block in sorted(self._blocks.items()) if block.last_start_s <= started_by_s]
        if len({block.scenario for block in blocks}) < 2:
            return blocks
        # Some scenarios are harder than others, so neighbouring blocks of one scenario count as a single block.
        stretches = groupby(blocks, lambda block: block.scenario or block.first_index)
        return [_joined(list(stretch)) for _, stretch in stretches]


class ReturnHistory:
    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._by_class: defaultdict[str, _History] = defaultdict(_History)
        self._open_groups: defaultdict[int, list[float | None]] = defaultdict(list)
        self._all_zero_groups = 0
        self._longest_s = 0.0
        self._last_end_s = 0.0

    def add(self, episode: EpisodeRecord) -> None:
        value, group = return_of(episode), episode["group"]
        if self._group_size > 1:
            self._open_groups[group].append(value)
            if len(self._open_groups[group]) == self._group_size:
                self._all_zero_groups += _all_zero(self._open_groups.pop(group))
        else:
            self._all_zero_groups += value == 0
        if value is not None:
            start_s, end_s = episode["start_s"], episode["end_s"]
            self._longest_s, self._last_end_s = max(self._longest_s, end_s - start_s), max(self._last_end_s, end_s)
            self._by_class[episode["user"]].add(episode, value)

    def all_zero_groups(self) -> int | None:
        """Count the groups in which every return so far is 0. Return None if no episode has a return."""
        return self._all_zero_groups + sum(map(_all_zero, self._open_groups.values())) if self._by_class else None

    def warnings(self, *, all_ended: bool) -> Iterator[Finding]:
        """`all_ended` says that no episode is still running or was cut off by the end of the run."""
        # Of the episodes that started last, only the short ones have ended. They would look like a shift.
        started_by_s = self._last_end_s - (0 if all_ended else self._longest_s)
        for name, history in self._by_class.items():
            if shift := _find_shift(history.blocks(started_by_s)):
                yield finding("reward_shift", _describe(*shift, f" of {name}" if len(self._by_class) > 1 else ""))


def _all_zero(returns: Sequence[float | None]) -> bool:
    return 0 in returns and not any(returns)


def _find_shift(blocks: Sequence[_Block]) -> tuple[_Block, _Block] | None:
    """Return the episodes before and after the clearest shift, if chance does not explain it and it is not small."""
    # The episodes of one RL step start together, so a shift in time can only lie between two steps.
    positions = {i for i in range(1, len(blocks)) if blocks[i].step is None or blocks[i].step != blocks[i - 1].step}
    if not positions:
        return None
    means = [block.mean for block in blocks]
    median = median_low(means)
    is_zero = [block.zeros == block.count for block in blocks]
    is_high = min(
        ([mean > median for mean in means], [mean >= median for mean in means]),
        key=lambda values: abs(2 * sum(values) - len(values)),
    )
    for values in (is_zero, is_high):
        change = find_change_point(values, positions)
        if change and change.chance <= _CHANCE:
            before, after = _joined(blocks[: change.position]), _joined(blocks[change.position :])
            if abs(after.mean - before.mean) >= _LEAST_RELATIVE_CHANGE * max(abs(before.mean), abs(after.mean)):
                return before, after
    return None


def _describe(before: _Block, after: _Block, whose: str) -> str:
    place = f"episode {after.first_index:,}" if after.step is None else f"RL step {after.step:,}"
    return (
        f"The mean return{whose} went from {before.mean:.3g} to {after.mean:.3g} at about {place}, which chance does "
        f"not explain. The return was 0 in {before.zeros:,} of {counted(before.count, 'episode')} before that, and in "
        f"{after.zeros:,} of {after.count:,} from then on."
    )
