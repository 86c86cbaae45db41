"""Reads a run directory, whether the run ended or was killed."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from envusers.core.errors import SetupError
from envusers.core.records import EpisodeRecord
from envusers.core.results import FORMAT, RunDescription, Summary, TimeRow
from envusers.core.tally import CallTally, Tally
from envusers.core.text import one_line
from envusers.runs import directory as files
from envusers.runs.recovery import recover_summary
from envusers.runs.upgrade import upgrade, upgrade_description, upgrade_episode

_BLOCK_BYTES = 2**20
_RESTORE = "restore it from a copy, or repeat the run"


class UnreadableRun(SetupError, OSError):
    """The run directory cannot be read.

    A command reports it as bad input, and a run as a failed write of its report.
    """


@dataclass(frozen=True)
class SavedRun:
    """A run directory. Its two JSONL files can be large, so they are read a line at a time, and again on every call."""

    path: Path
    description: RunDescription
    """The content of `run.json`."""
    summary: Summary
    """If the run did not end, this is made from what is on disk and has the verdict `invalid`."""
    tally: Tally
    """The histograms of operations and tools."""

    def rows(self) -> Iterator[TimeRow]:
        return _lines(self.path / files.TIMESERIES)

    def episodes(self) -> Iterator[EpisodeRecord]:
        """Yield the episodes in the order in which they ended."""
        return _episodes(self.path)

    def count_rows(self) -> int:
        path = self.path / files.TIMESERIES
        with _reading(path), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return sum(block.count(b"\n") for block in iter(lambda: file.read(_BLOCK_BYTES), b""))
        return 0


def load_run(path: str | os.PathLike[str]) -> SavedRun:
    """Raises UnreadableRun for a directory that is not a run, is damaged, or has a newer format."""
    path = Path(path).expanduser()
    description: Any = read_document(path / files.RUN)
    if description is None:
        cause = f"it holds no {files.RUN}" if path.is_dir() else "there is no such directory"
        raise UnreadableRun(f"{str(path)!r} is not a run: {cause}; give the directory that `envusers run` printed")
    with expecting_a_run(path):
        if description["format"] > FORMAT:
            raise UnreadableRun(
                f"{str(path)!r} has format {description['format']}, and this envusers reads up to {FORMAT}: "
                "upgrade envusers"
            )
        upgrade_description(description)
        summary: Any = read_document(path / files.SUMMARY)
        if summary is not None:
            upgrade(summary, lambda: _episodes(path))
            tally = _tally(read_document(path / files.HISTOGRAMS))
        else:
            checkpoint = read_document(path / files.CHECKPOINT) or {}
            tally = _tally(checkpoint.get("histograms"))
            if checkpoint:
                upgrade(checkpoint["summary"], list)
            lines = _episodes(path), _lines(path / files.TIMESERIES)
            summary = recover_summary(description, checkpoint.get("summary"), *lines)
        summary["notes"] += [
            f"{file.name} is missing, so what comes from it is not shown."
            for file in (_episodes_file(path), path / files.TIMESERIES)
            if not file.exists()
        ]
        return SavedRun(path, description, summary, tally)


def read_episodes(directory: Path) -> list[dict[str, Any]]:
    """The whole lines of a run's episodes.jsonl, which may be missing or still growing."""
    return list(_lines(_episodes_file(directory)))


@contextlib.contextmanager
def expecting_a_run(*paths: Path) -> Iterator[None]:
    """Raise UnreadableRun in place of the errors that valid JSON with the wrong content causes."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else f"a value is wrong: {error}"
        names = " or ".join(repr(str(path)) for path in paths)
        raise UnreadableRun(f"{names} is damaged ({one_line(cause)}): {_RESTORE}") from error


def _episodes(directory: Path) -> Iterator[Any]:
    return map(upgrade_episode, _lines(_episodes_file(directory)))


def _episodes_file(directory: Path) -> Path:
    packed = directory / files.PACKED_EPISODES
    return packed if packed.exists() else directory / files.EPISODES


def _tally(histograms: dict[str, Any] | None) -> Tally:
    if histograms is None:
        return Tally()
    ops, tools = ({name: CallTally.load(calls) for name, calls in histograms[key].items()} for key in ("ops", "tools"))
    return Tally(ops, tools)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableRun:
        raise
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UnreadableRun(f"{str(path)!r} is damaged ({error}): {_RESTORE}") from None
    except OSError as error:
        raise UnreadableRun(
            f"cannot read {str(path)!r} ({error.strerror}): check the path and its permissions"
        ) from None


def read_document(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if the file does not exist. Raises UnreadableRun."""
    with _reading(path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if (data := _object(path.read_bytes())) is None:
            raise UnreadableRun(f"{str(path)!r} is damaged (it is not a JSON object): {_RESTORE}")
        return data
    return None


def _lines(path: Path) -> Iterator[Any]:
    """Blank lines are passed over, and so is a last line that its writer has not finished."""
    open_file = gzip.open if path.suffix == ".gz" else open
    with _reading(path), contextlib.suppress(FileNotFoundError), open_file(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if (data := _object(line)) is not None:
                yield data
            elif not line.endswith(b"\n"):
                return
            elif line.strip():
                raise UnreadableRun(f"{str(path)!r} is damaged (line {number} is not a JSON object): delete that line")


def _object(text: bytes) -> dict[str, Any] | None:
    try:
        data = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    return data if isinstance(data, dict) else None
