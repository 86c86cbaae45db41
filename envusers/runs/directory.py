"""Writes a run directory. `docs/files.md` describes the files."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import orjson

from envusers.core.errors import SetupError

RUN = "run.json"
SUMMARY = "summary.json"
HISTOGRAMS = "histograms.json"
TIMESERIES = "timeseries.jsonl"
EPISODES = "episodes.jsonl"
PACKED_EPISODES = f"{EPISODES}.gz"
"""A large preflight has this in place of `EPISODES`."""
CHECKPOINT = "checkpoint.json"
STACKS = "stacks.json"
REPORT = "report.html"
_RESULT_FILES = (RUN, SUMMARY, HISTOGRAMS, TIMESERIES, EPISODES, PACKED_EPISODES, CHECKPOINT, REPORT)


def claim_directory(out: str | None, name: str, *own_files: str, numbered: bool = False) -> Path:
    """Make a directory for results, and create the first of `own_files` so that no other command can claim it.

    A directory is taken if it holds one of `own_files` or a file of a run. With no `out`, or when `numbered`, a taken
    name gets a number. Otherwise this raises SetupError.
    """
    wanted = out or f"runs/{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_.-]+', '_', name)[:60]}"
    for attempt in itertools.count(1):
        try:
            path = Path(wanted if attempt == 1 else f"{wanted.rstrip('/')}-{attempt}").expanduser()
            path.mkdir(parents=True, exist_ok=True)
            if (taken := _first_present(path, own_files)) is None:
                (path / own_files[0]).touch(exist_ok=False)
                return path
        except FileExistsError as error:
            if not path.is_dir():
                raise _unwritable(wanted, error) from None
            taken = own_files[0]
        except (OSError, ValueError, RuntimeError) as error:
            raise _unwritable(wanted, error) from None
        if out and not numbered:
            break
    raise _taken(wanted, taken)


def check_unused(path: Path) -> None:
    """Raises SetupError if the directory holds a file that a run would write."""
    if taken := _first_present(path, ()):
        raise _taken(str(path), taken)


def _first_present(path: Path, own_files: Iterable[str]) -> str | None:
    return next((name for name in (*own_files, *_RESULT_FILES) if os.path.lexists(path / name)), None)


def _taken(directory: str, file: str | None) -> SetupError:
    return SetupError(
        f"{directory!r} already holds results ({file}), which are never overwritten: choose another --out"
    )


def _unwritable(directory: str, error: Exception) -> SetupError:
    return SetupError(f"cannot write to {directory!r} ({_cause(error)}): choose another --out")


def replace_file(path: Path, *pieces: bytes) -> None:
    """Write a file so that a reader never sees half of it. If this raises OSError, the old file is unchanged."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class RunDirectory:
    """Writes the files of one run. A failed write does not stop the run, but is kept in `error` for the verdict."""

    def __init__(self, out: str | None, name: str, description: dict[str, Any], *, numbered: bool) -> None:
        self.path = claim_directory(out, name, RUN, numbered=numbered)
        self.error: str | None = None
        self.write(RUN, description)
        for lines in (EPISODES, TIMESERIES):
            self.append(lines, ())
        if self.error:
            self.remove(RUN)
            raise SetupError(f"{self.error}: free some space or choose another --out")

    def write(self, name: str, data: object) -> None:
        text = orjson.dumps(data, option=orjson.OPT_INDENT_2 * (name in (RUN, SUMMARY)))
        try:
            replace_file(self.path / name, text, b"\n")
        except OSError as error:
            self.failed(name, error)

    def append(self, name: str, rows: Iterable[object]) -> None:
        try:
            with (self.path / name).open("ab") as file:
                file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
        except OSError as error:
            self.failed(name, error)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()

    def failed(self, name: str, error: OSError) -> None:
        self.error = self.error or f"cannot write {self.path / name} ({_cause(error)})"


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
