"""The command `envusers suite`, which runs the experiments of YAML files and writes results for CI."""

import argparse
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from envusers.cli.compare import add_limits
from envusers.cli.console import say, signals_as_interrupts
from envusers.core.secrets import without_credentials
from envusers.core.text import counted, one_line
from envusers.runs.comparison import read_limits
from envusers.suite.baseline import Baseline
from envusers.suite.experiments import Experiment, load_suites
from envusers.suite.results import (
    exit_code,
    format_results,
)
from envusers.suite.runner import JUNIT, RESULTS, Suite, secrets_of
from envusers.transport.headers import auth_headers


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    auth_headers(os.environ)  # This refuses malformed headers now, since they would stop every experiment.
    experiments = load_suites(options.paths)
    if options.list:
        say("\n".join(map(_describe, experiments)))
        return 0
    limits = read_limits(options.tolerance, options.floor)
    baseline = Baseline(options.baseline.expanduser() / RESULTS, limits) if options.baseline else None
    suite = Suite(experiments, options.out, options.junit, say, baseline)
    say(f"envusers suite: {counted(len(experiments), 'experiment')}, results in {suite.directory}")
    try:
        with signals_as_interrupts():
            suite.run()
    finally:
        say("\n".join(["", *format_results(suite.results)]))
    return exit_code(suite.results)


def _describe(experiment: Experiment) -> str:
    def lines() -> Iterator[str]:
        host = [f"--host={without_credentials(experiment.host)}"] if experiment.host else []
        yield shlex.join(["envusers", "run", experiment.run, *experiment.arguments, *host])
        if experiment.server:
            yield f"server: {experiment.server.command}"
        if experiment.retries:
            yield f"retries: {experiment.retries}"

    return "\n  ".join([experiment.name, *(one_line(line, 2000, secrets_of(experiment)) for line in lines())])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="envusers suite",
        description="Run the experiments of YAML files, one after another. All files are checked before any load.",
        epilog=f"An experiment has the keys run, options, thresholds, matrix, server, retries and stop. {RESULTS} is "
        "also written to $TEST_OUTPUT_JSON. Exit codes: 0 all passed, 1 one failed, 2 a bad file or one could not "
        "start, 3 one was invalid.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="A suite, or a folder: every *tests.yaml below it.")
    parser.add_argument("--out", metavar="DIR", help="Where the results and all runs go (runs/<time>-suite).")
    parser.add_argument("--junit", metavar="FILE", help=f"Where the JUnit XML goes ({JUNIT} in that directory).")
    parser.add_argument(
        "--baseline", type=Path, metavar="DIR", help="An earlier suite's --out. A run that is worse than there fails."
    )
    add_limits(parser)
    parser.add_argument("--list", "--dry-run", action="store_true", help="Check the files and show what would run.")
    return parser
