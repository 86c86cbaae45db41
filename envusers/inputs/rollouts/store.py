"""Holds the episodes of logs for the master of a run, on disk."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise, starmap
from typing import Any, Self

from envusers.inputs.rollouts.options import RolloutOptions
from envusers.inputs.rollouts.reading import LogReading, Paths
from envusers.inputs.rollouts.spool import Spool


class RolloutStore:
    """The episodes of logs by position. A group's episodes are adjacent, at the place of the group's first episode.

    The logs are read once, on construction, which raises SetupError. `pause` is called regularly during
    that work. Afterwards the logs may change or go, and only offsets stay in memory.
    """

    def __init__(
        self, paths: Paths, options: RolloutOptions | None = None, pause: Callable[[], object] | None = None
    ) -> None:
        reading = LogReading(paths, options, pause)
        self.summary = reading.summary
        self.tools_of_first_scenario: set[str] = set()
        """The tools that are called in the first episode's scenario. Each scenario may have tools of its own."""
        self._spool = Spool()
        # A block is a group, or one episode that has no group.
        self._block_starts = array("I")
        self._spool_indexes = array("I")
        try:
            self._order(self._fill(reading), reading.pause_if_due)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._spool)

    def episode_at(self, position: int) -> dict[str, Any]:
        """A fresh copy of an episode, as plain data that `LoggedEpisode.from_plain` takes. Raises IndexError."""
        plain: dict[str, Any] = self._spool[self._spool_indexes[position]]
        return plain

    def packed_at(self, position: int) -> bytes:
        """Return what `episode_at` does, as JSON."""
        return self._spool.packed(self._spool_indexes[position])

    def group_at(self, position: int) -> range:
        """Return the positions of the episodes in this one's group. An episode that has no group is alone in it."""
        block = bisect_right(self._block_starts, position) - 1
        return range(*self._block_starts[block : block + 2])

    def groups(self) -> Iterator[range]:
        return starmap(range, pairwise(self._block_starts))

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fill(self, reading: LogReading) -> "array[int]":
        """Spool the episodes in the order of the logs, and return the block of each."""
        blocks, sizes, block_of_group = array("I"), array("I"), array("I")
        first_scenario = None
        for episode in reading.episodes():
            scenario = (episode.reset or {}).get("scenario")
            first_scenario = first_scenario if blocks else scenario
            if scenario == first_scenario:
                self.tools_of_first_scenario.update(call.name for call in episode.calls if call.name)
            self._spool.append(episode.to_plain() | {"file": episode.file, "line": episode.line})
            block = len(sizes)
            if episode.group is not None:
                if (group := reading.group_numbers.number_of(episode.group)) == len(block_of_group):
                    block_of_group.append(block)
                block = block_of_group[group]
            if block == len(sizes):
                sizes.append(0)
            sizes[block] += 1
            blocks.append(block)
        for start in accumulate(sizes, initial=0):
            self._block_starts.append(start)
            reading.pause_if_due()
        return blocks

    def _order(self, blocks: "array[int]", pause_if_due: Callable[[], None]) -> None:
        next_positions = self._block_starts[:]
        self._spool_indexes = blocks[:]
        for index, block in enumerate(blocks):
            self._spool_indexes[next_positions[block]] = index
            next_positions[block] += 1
            pause_if_due()
