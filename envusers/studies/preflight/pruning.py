"""Keeps the folder of a preflight small enough to attach to a ticket."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from envusers.launch.handle import RunHandle
from envusers.runs.directory import EPISODES

_MOST_BYTES = 9_500_000
"""With the preflight's own page and JSON file, that makes 10 MB."""


def prune_episodes(directory: Path, runs: Iterable[RunHandle]) -> None:
    """Remove the largest lists of episodes of runs that passed, as far as needed. Their summaries and pages stay."""
    passed = (run.directory / EPISODES for run in runs if run.result and run.result["verdict"] == "pass")
    with contextlib.suppress(OSError):
        excess = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) - _MOST_BYTES
        for size, path in sorted(((path.stat().st_size, path) for path in passed if path.exists()), reverse=True):
            if excess > 0:
                path.unlink()
                excess -= size
