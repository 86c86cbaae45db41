"""`envusers compare` says whether run B is worse than run A."""

import argparse
from pathlib import Path

from envusers.analysis.compare.changes import Limits
from envusers.core.errors import EXIT_CODES, ExitCode
from envusers.runs.comparison import PAGE, compare_runs, format_comparison, read_limits
from envusers.runs.load import load_run


def main(argv: list[str]) -> int:
    """Raises SetupError for a bad option, a run that cannot be read, or a page that cannot be written."""
    options = _parser().parse_args(argv)
    limits = read_limits(options.tolerance, options.floor)
    a, b = load_run(options.a), load_run(options.b)
    page = options.out or b.path / PAGE
    comparison = compare_runs(a, b, page, limits, strict=options.strict, waive=options.waive)
    print(f"{format_comparison(a, b, comparison)}\nReport: {page}")
    return EXIT_CODES[comparison.outcome["verdict"]] if options.fail_on_regression else ExitCode.PASS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers compare", description="Compare two runs of one workload, and tell a change from noise."
    )
    parser.add_argument("a", type=Path, metavar="A", help="the directory of the baseline run")
    parser.add_argument("b", type=Path, metavar="B", help="the directory of the run to judge")
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"the HTML report (default: B/{PAGE})")
    parser.add_argument(
        "--fail-on-regression", action="store_true", help="exit with 1 on a regression, and 3 if it cannot be judged"
    )
    add_limits(parser)
    parser.add_argument("--strict", action="store_true", help="count any warning as a regression")
    parser.add_argument(
        "--waive", action="append", default=[], metavar="CODE", help="do not let this finding decide; repeatable"
    )
    return parser


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        default=f"{Limits.tolerance:.0%}",
        metavar="SHARE",
        help="the relative change that a comparison accepts (default: %(default)s)",
    )
    parser.add_argument(
        "--floor",
        default=f"{Limits.floor_ms:g}ms",
        metavar="TIME",
        help="the accepted change of a latency; five times this if the median has not moved (default: %(default)s)",
    )
