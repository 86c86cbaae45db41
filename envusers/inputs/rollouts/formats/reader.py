"""The interface of the readers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from envusers.inputs.rollouts.episodes import LoggedEpisode
from envusers.inputs.rollouts.files import LogFiles

Fields = dict[str, Any]


class Caveat(NamedTuple):
    """Something that the user should know about an episode before a replay."""

    sentence: str
    """Fixed text, in which `{}` stands for words such as "3 of 8 episodes"."""
    about: Literal["reset", "reward"] | None = None
    """The caveat does not apply if an option supplies this part of the episode."""


class Found(NamedTuple):
    episode: LoggedEpisode
    fields: Fields
    """Where `--reward-field` and `--join-on` look: the record, and what its companion files add."""
    caveat: Caveat | None = None


class BadRecord(Exception):
    """A record of a known format cannot be used. The text gives the cause and the remedy, and quotes no value."""


class Reader(ABC):
    """Turns the records of one file into episodes."""

    name: ClassVar[str]
    groups_span_files: ClassVar[bool] = False
    """Whether a group's name means the same in every file. The number of a task comes again in each training step."""
    joins_on_prompt: ClassVar[bool] = False
    """Whether `PromptJoin` can pair a record with its row of `--reset-data` when the user names no key."""

    def __init__(self, path: Path, files: LogFiles) -> None:
        self.path = path
        self.files = files

    @abstractmethod
    def recognizes(self, record: Fields) -> bool: ...

    @abstractmethod
    def read(self, record: Fields, line: int) -> Iterator[Found]:
        """Yield the episodes that this record completes. May raise BadRecord."""

    def finish(self) -> Iterator[Found]:
        """Yield the episodes that only the end of the file completes."""
        yield from ()

    def close(self) -> None:  # noqa: B027
        """Release what the reader holds."""
