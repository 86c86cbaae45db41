"""Keeps the folder of a preflight small enough to attach to a ticket, and loses no data."""

import contextlib
import gzip
from collections.abc import Iterable
from pathlib import Path

from envusers.launch.handle import RunHandle
from envusers.runs.directory import EPISODES, PACKED_EPISODES, REPORT, replace_file

_MOST_BYTES = 9_500_000
"""With the preflight's own page and JSON file, that stays under 10 MB."""


def prune(directory: Path, runs: Iterable[RunHandle]) -> None:
    """Of the runs that did not fail, remove the pages that nothing links to, and then compress the episodes."""
    folders = [run.directory for run in runs if run.result and run.result["verdict"] != "fail"]
    with contextlib.suppress(OSError):
        excess = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) - _MOST_BYTES
        for page in _largest_first(run / REPORT for run in folders if not _is_linked(run)):
            if excess > 0:
                excess -= page.stat().st_size
                page.unlink()
        for episodes in _largest_first(run / EPISODES for run in folders):
            if excess > 0:
                packed = gzip.compress(episodes.read_bytes(), 6)
                replace_file(episodes.with_name(PACKED_EPISODES), packed)
                excess -= episodes.stat().st_size - len(packed)
                episodes.unlink()


def _largest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted((path for path in paths if path.exists()), key=lambda path: (path.stat().st_size, path), reverse=True)


def _is_linked(run: Path) -> bool:
    page = run.parent / REPORT
    return not page.exists() or f"./{run.name}/{REPORT}".encode() in page.read_bytes()
