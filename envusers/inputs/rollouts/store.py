"""Holds the episodes of logs in an SQLite file, for the runs that replay them."""

import os
import sqlite3
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import orjson

from envusers.inputs.rollouts.database import explaining_a_full_disk, no_room, temporary_database
from envusers.inputs.rollouts.options import RolloutOptions
from envusers.inputs.rollouts.reading import LogReading, Paths

_SCHEMA = """
    CREATE TABLE episodes (number INTEGER PRIMARY KEY, first_of_group INTEGER, json BLOB);
    CREATE INDEX episodes_by_group ON episodes (first_of_group);
    CREATE TABLE positions (position INTEGER PRIMARY KEY, number INTEGER);
    CREATE TABLE groups (start INTEGER PRIMARY KEY, stop INTEGER);
"""


class RolloutStore:
    """The episodes of logs by position. A group's episodes are adjacent, at the place of the group's first episode.

    The logs are read once, on construction, which raises SetupError. `pause` is called regularly during that work.
    Afterwards the logs may change or go. A pickled copy holds the database's path and the summary. It works in any
    process on this machine until the original is closed or collected, or its process ends.
    """

    def __init__(
        self, paths: Paths, options: RolloutOptions | None = None, pause: Callable[[], object] | None = None
    ) -> None:
        reading = LogReading(paths, options, pause)
        self.summary = reading.summary
        self.tools_of_first_scenario: set[str] = set()
        """The tools that are called in the first episode's scenario. Each scenario may have tools of its own."""
        self.path, self._remove = _file_that_goes_with(self)
        try:
            with explaining_a_full_disk(), closing(temporary_database(_SCHEMA, self.path)) as database:
                self._add_episodes(database, reading)
                _add_positions(database, reading.pause_if_due)
                database.commit()
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")} | {"_remove": None}

    def __len__(self) -> int:
        return self.summary.episodes

    def episode_at(self, position: int) -> dict[str, Any]:
        """A fresh copy of an episode, as plain data that `LoggedEpisode.from_plain` takes."""
        plain: dict[str, Any] = orjson.loads(self.packed_at(position))
        return plain

    def packed_at(self, position: int) -> bytes:
        """Return what `episode_at` does, as JSON."""
        query = "SELECT json FROM positions JOIN episodes USING (number) WHERE position = ?"
        packed: bytes = self._database.execute(query, (position,)).fetchone()[0]
        return packed

    def group_at(self, position: int) -> range:
        """Return the positions of the episodes in this one's group. An episode that has no group is alone in it."""
        query = "SELECT start, stop FROM groups WHERE start <= ? ORDER BY start DESC LIMIT 1"
        return range(*self._database.execute(query, (position,)).fetchone())

    def groups(self) -> Iterator[range]:
        return (range(*row) for row in self._database.execute("SELECT start, stop FROM groups ORDER BY start"))

    def close(self) -> None:
        if "_database" in vars(self):
            self._database.close()
        if self._remove is not None:
            self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _database(self) -> sqlite3.Connection:
        # SQLite takes no locks on an immutable file, so a forked process can go on using the connection.
        return sqlite3.connect(f"{Path(self.path).as_uri()}?immutable=1&mode=ro", uri=True, check_same_thread=False)

    def _add_episodes(self, database: sqlite3.Connection, reading: LogReading) -> None:
        first_scenario = None
        for number, episode in enumerate(reading.episodes()):
            scenario = (episode.reset or {}).get("scenario")
            first_scenario = first_scenario if number else scenario
            if scenario == first_scenario:
                self.tools_of_first_scenario.update(call.name for call in episode.calls if call.name)
            first = number if episode.group is None else reading.first_of_group.get(episode.group)
            packed = orjson.dumps(episode.to_plain() | {"file": episode.file, "line": episode.line})
            database.execute("INSERT INTO episodes VALUES (?, ?, ?)", (number, first, packed))


def _add_positions(database: sqlite3.Connection, pause_if_due: Callable[[], None]) -> None:
    position = 0
    rows = database.execute("SELECT first_of_group, number FROM episodes ORDER BY first_of_group, number")
    for _, group in groupby(rows, key=lambda row: row[0]):
        start = position
        for _, number in group:
            database.execute("INSERT INTO positions VALUES (?, ?)", (position, number))
            position += 1
            pause_if_due()
        database.execute("INSERT INTO groups VALUES (?, ?)", (start, position))


def _file_that_goes_with(owner: object) -> tuple[str, Callable[[], object] | None]:
    """Create a private file, and return its path and the function that removes it. It goes with `owner` at the latest.

    SQLite cannot open a file that has no name. So a shell waits on a pipe from this process and then removes the file,
    which also works when this process is killed.
    """
    try:
        descriptor, path = tempfile.mkstemp(prefix="envusers-rollouts-", suffix=".sqlite")
    except OSError as error:
        raise no_room(error.strerror) from None
    os.close(descriptor)
    shell = subprocess.Popen(
        ["/bin/sh", "-c", 'read line; command -p rm -f "$0"', path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    creator = os.getpid()
    return path, weakref.finalize(owner, lambda: os.getpid() == creator and shell.communicate(b"\n"))
