"""Holds the episodes of logs for the master of a run, on disk."""

from array import array
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Self

from envusers.inputs.rollouts.options import RolloutOptions
from envusers.inputs.rollouts.reading import LogReading, Paths
from envusers.inputs.rollouts.spool import Spool


class RolloutStore:
    """The episodes of logs by position. A group's episodes are adjacent, at the place of the group's first episode.

    The logs are read once, on construction, which raises SetupError. `pause` is called after every few milliseconds of
    that work. Afterwards the logs may change or go, and only offsets stay in memory.
    """

    def __init__(
        self, paths: Paths, options: RolloutOptions | None = None, pause: Callable[[], object] | None = None
    ) -> None:
        reading = LogReading(paths, options, pause)
        self.summary = reading.summary
        self._spool = Spool()
        # A block is a group, or one episode that has no group.
        self._block_starts = array("I")
        self._block_is_group = bytearray()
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

    def group_at(self, position: int) -> range | None:
        """The positions of the episodes in this position's group, or None if the episode has no group."""
        block = bisect_right(self._block_starts, range(len(self))[position]) - 1
        return range(*self._block_starts[block : block + 2]) if self._block_is_group[block] else None

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fill(self, reading: LogReading) -> "array[int]":
        """Spool the episodes in the order of the logs, and return the block of each."""
        blocks, sizes, block_of_group = array("I"), array("I"), array("I")
        for episode in reading.episodes():
            self._spool.append(episode.to_plain() | {"file": episode.file, "line": episode.line})
            block = len(sizes)
            if episode.group is not None:
                if (group := reading.group_numbers[episode.group]) == len(block_of_group):
                    block_of_group.append(block)
                block = block_of_group[group]
            if block == len(sizes):
                sizes.append(0)
                self._block_is_group.append(episode.group is not None)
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
