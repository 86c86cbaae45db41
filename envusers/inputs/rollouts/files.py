"""Finds the log files among the paths that the user gave, and the files that belong to each."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from envusers.core.errors import SetupError
from envusers.inputs.rollouts.records import Record, Unreadable, read_records
from envusers.inputs.values import as_object

_LOG_NAME = re.compile(r"\.(json|jsonl|ndjson|traj|parquet|eval)(\.gz)?$", re.IGNORECASE)
# NeMo Gym's inputs and failures, Agent World Model's verdicts, and Harbor's continuations and summaries, and the
# totals of SkyRL.
_COMPANION_NAME = re.compile(
    r".*_(materialized_inputs|failures|reward_profiling)\.jsonl|verify\.\w+\.json"
    r"|trajectory\.(cont|summarization)-.*\.json|aggregated_results\.jsonl"
)
_EVENT_NAME = re.compile(r"(event-\d+-[\w-]+|\d+)\.json")


class LogFile(NamedTuple):
    path: Path
    was_named: bool
    """Whether the user named the file itself, and not just a folder that holds it."""


class LogFiles:
    """The files of one reading. It remembers each file that it has seen, so that none is overwritten."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]], on_progress: Callable[[], None]) -> None:
        self.on_progress = on_progress
        self.problems: list[tuple[Path, Unreadable]] = []
        """What could not be read in folders and companion files. The reading takes them from here."""
        self._seen: set[tuple[int, int]] = set()
        found = [file for path in paths for file in self._files_at(Path(os.path.expanduser(path)))]
        # A file that is named twice is read once.
        found = [file for file in found if self.remember(file.path)]
        logs = [file for file in found if not _COMPANION_NAME.fullmatch(file.path.name.removesuffix(".gz"))]
        self.logs = logs or found

    def remember(self, path: Path) -> bool:
        """Count `path` as an input. Returns False if it was one already."""
        self.on_progress()
        identity = _identity(path)
        is_new = identity not in self._seen
        if identity is not None:
            self._seen.add(identity)
        return is_new

    def is_input(self, path: Path) -> bool:
        return _identity(path) in self._seen

    def records(self, path: Path) -> Iterator[Record | Unreadable]:
        """Yield the records of a log. In a folder of events, a record's line is the number of its file."""
        if not path.is_dir():
            yield from read_records(path, self.on_progress)
            return
        for number, name in enumerate(filter(_EVENT_NAME.fullmatch, _visible_in_order(os.listdir(path))), 1):
            self.remember(path / name)
            yield from (record._replace(line=number) for record in read_records(path / name, self.on_progress))

    def companion_records(self, path: Path) -> Iterator[Any]:
        """Yield the values in a file that belongs to a log, plain or with `.gz` added. There may be no such file."""
        for candidate in (path, Path(f"{path}.gz")):
            if os.path.isfile(candidate):
                self.remember(candidate)
                for record in read_records(candidate, self.on_progress):
                    if not isinstance(record, Record):
                        self.problems.append((candidate, record))
                        return
                    yield record.value
                return

    def companion(self, path: Path) -> dict[str, Any]:
        """The object in a file that belongs to a log. It is empty if there is no such file."""
        return as_object(next(self.companion_records(path), None))

    def _files_at(self, path: Path) -> Iterator[LogFile]:
        if not os.path.exists(path):
            raise SetupError(f"{str(path)!r} does not exist; give the path of a rollout log, or of a folder of logs")
        if not path.is_dir():
            yield LogFile(path, was_named=True)
            return
        for folder, folders, names in os.walk(path, onerror=self._cannot_list):
            if "all" in folders and "effective" in folders:
                folders.remove("effective")  # prime-rl repeats there the episodes that it trained on.
            if os.path.basename(folder) == "agent" and "trajectory.json" in names:
                # Harbor keeps the agent's own logs of the same episode beside its trajectory.
                folders[:], names = [], ["trajectory.json"]
            elif os.path.basename(folder) == "events" and any(map(_EVENT_NAME.fullmatch, names)):
                yield LogFile(Path(folder), was_named=False)  # OpenHands writes each event to a file of its own.
                continue
            folders[:] = _visible_in_order(folders)
            if os.path.basename(folder) == "steps":
                # From one step of a Harbor trial, its reader finds the others.
                steps = [name for name in folders if os.path.isfile(Path(folder, name, "agent", "trajectory.json"))]
                folders[:] = steps[:1] or folders
            for name in _visible_in_order(names):
                self.on_progress()
                if _may_be_log(file := Path(folder, name)):
                    yield LogFile(file, was_named=False)

    def _cannot_list(self, error: OSError) -> None:
        problem = f"the folder cannot be read ({error.strerror}); check its permissions"
        self.problems.append((Path(error.filename), Unreadable(1, problem)))


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _visible_in_order(names: list[str]) -> list[str]:
    """Numbers are ordered by their value, so that `2.jsonl` comes before `10.jsonl`."""
    visible = (name for name in names if not name.startswith("."))
    return sorted(visible, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def _may_be_log(path: Path) -> bool:
    """A trainer's folder also holds checkpoints and text logs, which are not worth a message."""
    if not os.path.isfile(path):
        return False
    if _LOG_NAME.search(path.name):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(1) == b"{"
    except OSError:
        return False
