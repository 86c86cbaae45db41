"""`envusers compare` says whether run B is worse than run A."""

import argparse
from pathlib import Path

from envusers.analysis.compare import Limits, compare
from envusers.core.errors import ExitCode, SetupError
from envusers.core.units import Unit, parse_quantity
from envusers.runs.comparison import format_comparison, side_of, write_comparison
from envusers.runs.load import UnreadableRun, expecting_a_run, load_run

_PAGE = "compare.html"
_EXIT_CODES = {"no regression": ExitCode.PASS, "regression": ExitCode.FAIL, "cannot judge": ExitCode.INVALID}


def main(argv: list[str]) -> int:
    """Raises SetupError for a bad option, a run that cannot be read, or a page that cannot be written."""
    options = _parser().parse_args(argv)
    limits = Limits(_amount("--tolerance", options.tolerance, "ratio"), _amount("--floor", options.floor, "ms"))
    if limits.tolerance >= 1 and "%" not in options.tolerance:
        raise SetupError(f"--tolerance {options.tolerance!r} needs a unit: write {options.tolerance}%")
    page: Path = options.out or options.b / _PAGE
    if page.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"--out {str(page)!r} is not the name of a page: give one such as {_PAGE}")
    a, b = load_run(options.a), load_run(options.b)
    with expecting_a_run(a.path, b.path):
        comparison = compare(side_of(a), side_of(b), limits)
        print(format_comparison(a, b, comparison))
        try:
            page.parent.mkdir(parents=True, exist_ok=True)
            write_comparison(page, a, b, comparison)
        except UnreadableRun:
            raise
        except OSError as error:
            raise SetupError(f"cannot write {str(page)!r} ({error.strerror}): choose another --out") from None
    print(f"Report: {page}")
    return _EXIT_CODES[comparison.outcome] if options.fail_on_regression else ExitCode.PASS


def _amount(option: str, text: str, unit: Unit) -> float:
    try:
        amount = parse_quantity(text, unit)
    except ValueError as error:
        raise SetupError(f"{option}: {error}") from None
    if amount < 0:
        raise SetupError(f"{option} {text!r} is negative: give 0 or more")
    return amount


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers compare", description="Compare two runs of one workload, and tell a change from noise."
    )
    parser.add_argument("a", type=Path, metavar="A", help="the directory of the baseline run")
    parser.add_argument("b", type=Path, metavar="B", help="the directory of the run to judge")
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"the HTML report (default: B/{_PAGE})")
    parser.add_argument(
        "--fail-on-regression", action="store_true", help="exit with 1 on a regression, and 3 if it cannot be judged"
    )
    parser.add_argument(
        "--tolerance",
        default=f"{Limits.tolerance:.0%}",
        metavar="SHARE",
        help="the relative change that is accepted (default: %(default)s)",
    )
    parser.add_argument(
        "--floor",
        default=f"{Limits.floor_ms:g}ms",
        metavar="TIME",
        help="the accepted change of a latency; five times this if the median has not moved (default: %(default)s)",
    )
    return parser
