"""`envusers report`: rebuilds the page of a run or a study from its directory."""

import argparse
from pathlib import Path

from envusers.core.errors import SetupError
from envusers.runs.directory import REPORT
from envusers.runs.load import UnreadableRun
from envusers.runs.report import write_report
from envusers.studies.stored import rewrite_study_page


def main(argv: list[str]) -> int:
    """Returns 0 whatever the run's verdict. Raises SetupError if the directory cannot be read or written."""
    parser = argparse.ArgumentParser(
        prog="envusers report",
        description=f"Rebuild {REPORT} in the directory of a run or a study, also if it was killed or is still going.",
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="the directory")
    directory: Path = parser.parse_args(argv).directory
    try:
        if not rewrite_study_page(directory.expanduser()):
            write_report(directory)
    except UnreadableRun:
        raise
    except OSError as error:
        raise SetupError(
            f"cannot write {str(directory / REPORT)!r} ({error.strerror}): "
            "free some space, or copy the run to a folder that you can write to"
        ) from None
    print(f"Report: {directory / REPORT}")
    return 0
