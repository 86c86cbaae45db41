"""What `check` and `sweep` both read: times on the command line, and the episodes of their runs."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from envusers.core.units import parse_quantity
from envusers.runs.directory import RUN
from envusers.runs.load import load_run

_DAY_S = 86_400


def seconds(least_s: float) -> Callable[[str], float]:
    """An argparse type."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if least_s <= (value := parse_quantity(text, "s")) <= _DAY_S:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a time from {least_s:g} s to 24 h, as in 0.5 or 2m")

    return parse


def read_episodes(directory: Path) -> list[dict[str, Any]]:
    """Those that a run has recorded, however it ended. None at all if it was stopped before it began."""
    return list(load_run(directory).episodes()) if (directory / RUN).exists() else []
