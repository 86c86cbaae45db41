"""Opens the directory of a study, for `envusers report`."""

import pkgutil
from pathlib import Path
from typing import Any

from envusers import studies
from envusers.runs.load import expecting_a_run, read_document
from envusers.runs.upgrade import upgrade_study

_PARTS_OF_A_PREFLIGHT = ("step", "long", "rewards", "groups")
"""These parts are not studies of their own."""


def rewrite_study_page(directory: Path) -> bool:
    """Return False if the directory is not a study's. Raises OSError, or its subclass UnreadableRun."""
    names = [module.name for module in pkgutil.iter_modules(studies.__path__) if module.ispkg]
    for name in (*names, *_PARTS_OF_A_PREFLIGHT):
        summary: Any = read_document(directory / f"{name}.json")
        if summary is not None:
            # These are slow to load, and the report of a run needs none of them.
            from envusers.studies.base import study_named
            from envusers.studies.files import write_study_page
            from envusers.studies.preflight.results import run_links

            with expecting_a_run(directory):
                upgrade_study(summary)
                write_study_page(directory, summary, study_named(name).report if name in names else run_links)
            return True
    return False
