"""SQLite databases in the temporary folder, for what is too large to keep in memory while logs are read."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from envusers.core.errors import SetupError


def temporary_database(schema: str, path: str = "") -> sqlite3.Connection:
    """Create a database that need not survive a crash. Without a path, its file has no name."""
    database = sqlite3.connect(path, check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {schema}")
    return database


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise no_room(error) from None


def no_room(cause: object) -> SetupError:
    return SetupError(
        f"cannot keep the logged episodes in a temporary file ({cause}); set TMPDIR to a folder with room"
    )


class DiskMap:
    """A mapping from text to text, bytes or numbers. Logs can have millions of groups, and gigabytes of tasks."""

    def __init__(self) -> None:
        self._database = temporary_database("CREATE TABLE map (key TEXT PRIMARY KEY, value)")
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def get(self, key: str) -> Any:
        row = self._database.execute("SELECT value FROM map WHERE key = ?", (key,)).fetchone()
        return row and row[0]

    def add(self, key: str, value: str | bytes | int) -> None:
        """A key that is already there keeps its first value."""
        self._length += self._database.execute("INSERT OR IGNORE INTO map VALUES (?, ?)", (key, value)).rowcount

    def close(self) -> None:
        self._database.close()
