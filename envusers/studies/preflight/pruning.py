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
        unlinked = [run / REPORT for run in folders if not _is_linked(run)]
        for paths in (unlinked, [run / EPISODES for run in folders]):
            for size, path in sorted(((path.stat().st_size, path) for path in paths if path.exists()), reverse=True):
                if excess > 0:
                    packed = gzip.compress(path.read_bytes(), 6) if path.name == EPISODES else b""
                    if packed:
                        replace_file(path.with_name(PACKED_EPISODES), packed)
                    path.unlink()
                    excess -= size - len(packed)


def _is_linked(run: Path) -> bool:
    page = run.parent / REPORT
    return not page.exists() or f"./{run.name}/{REPORT}".encode() in page.read_bytes()
