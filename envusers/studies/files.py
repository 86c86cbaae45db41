"""A study's JSON file and its page. The file is kept current while the study plays, so a kill loses little."""

import contextlib
import shlex
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypedDict

import orjson

from envusers.core.findings import Outcome
from envusers.core.options import option_words
from envusers.core.results import FORMAT
from envusers.core.secrets import as_stored
from envusers.core.versions import version
from envusers.launch.locustfiles import shortest_name
from envusers.runs.directory import REPORT, replace_file
from envusers.runs.page import Section, write_page
from envusers.runs.wording import describe_hosts
from envusers.studies.context import Context
from envusers.studies.options import StudyOptions

Report = Callable[[Any], Sequence[Section]]

_SPARE_BYTES = 2**20
_CHECKPOINT_S = 1.0
_CHECKPOINT_SHARE = 0.02


class StudyDescription(TypedDict):
    format: int
    command: str
    command_line: str | None
    started_at: str | None
    version: str | None
    hosts: list[str]
    bundled_server: bool


class StudySummary(StudyDescription, Outcome):
    """The keys that every study's JSON file has."""

    interrupted: bool
    headline: str
    answer: list[str]
    not_tested: list[str]
    workload_plan: str | None


def describe_study(
    name: str, options: StudyOptions, context: Context, *, takes_locustfile: bool = True
) -> StudyDescription:
    own = options.model_dump(include=options.own_names(), exclude_unset=True, exclude_none=True)
    words = ["envusers", name, *filter(None, [shortest_name(context.asked.locustfile) if takes_locustfile else None])]
    words += [word for option, value in own.items() for word in option_words(option, as_stored(value))]
    return {
        "format": FORMAT,
        "command": name,
        "command_line": shlex.join([*words, *stored_words(context.asked.words)]),
        "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": version("envusers"),
        "hosts": [target.name for target in context.targets],
        "bundled_server": context.is_bundled,
    }


def stored_words(words: Sequence[str]) -> list[str]:
    """The user's arguments without their secrets and their inline data, and without `--out`."""
    pairs = (word.partition("=") if word.startswith("--") else ("", "", word) for word in words)
    return [f"{option}{equals}{as_stored(value)}" for option, equals, value in pairs if option != "--out"]


class StudyFiles:
    def __init__(self, directory: Path, name: str, report: Report) -> None:
        self._directory, self._path, self._report = directory, directory / f"{name}.json", report
        self._spare = contextlib.ExitStack()

    def __enter__(self) -> Self:
        """Take some disk space, which is given back for the last writes in case the runs have filled the disk."""
        with contextlib.suppress(OSError):
            self._spare.enter_context(tempfile.TemporaryFile(dir=self._directory, buffering=0)).write(
                bytes(_SPARE_BYTES)
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._spare.close()

    def checkpoints(self, summarise: Callable[[], StudySummary]) -> Callable[[], None]:
        """Return a function that saves the study so far, unless the last save was too recent for its cost."""
        thread, due = threading.current_thread(), 0.0

        def checkpoint() -> None:
            nonlocal due
            if (began := time.monotonic()) >= due and threading.current_thread() is thread:
                with contextlib.suppress(OSError):
                    self._write_json(summarise())
                due = began + max(_CHECKPOINT_S, (time.monotonic() - began) / _CHECKPOINT_SHARE)

        return checkpoint

    def write(self, summary: StudySummary, chart_library: Path | None) -> None:
        """Raises OSError."""
        self._spare.close()
        self._write_json(summary)
        write_study_page(self._directory, summary, self._report, chart_library)

    def _write_json(self, summary: StudySummary) -> None:
        replace_file(self._path, orjson.dumps(summary, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def write_study_page(directory: Path, summary: StudySummary, report: Report, chart_library: Path | None = None) -> None:
    """Raises OSError."""
    about = {
        "Date": summary["started_at"] and f"{datetime.fromisoformat(summary['started_at']):%Y-%m-%d %H:%M} UTC",
        "Command": summary["command_line"],
        "Workload": summary["workload_plan"],
        "Version": summary["version"] and f"envusers {summary['version']}",
    }
    write_page(
        directory / REPORT,
        f"envusers {summary['command']}: {describe_hosts(summary['hosts'], bundled=summary['bundled_server'])}",
        summary,
        summary["headline"],
        summary["answer"],
        report(summary),
        about=[(label, value) for label, value in about.items() if value],
        not_tested=summary["not_tested"],
        chart_library=chart_library,
    )
