"""The command line of every study: it parses the arguments, handles signals, and prints."""

import argparse
from collections.abc import Sequence

from envusers.cli.console import say, signals_as_interrupts
from envusers.core.errors import EXIT_CODES
from envusers.launch.command import LOCUSTFILES, respell
from envusers.runs.directory import REPORT
from envusers.studies.base import run_study, study_named
from envusers.studies.console import answer_lines


def study_main(name: str, argv: Sequence[str]) -> int:
    study = study_named(name)
    takes_file = not study.own_locustfile
    about_files = (
        f"NAME|FILE is a locustfile, or one of {', '.join(LOCUSTFILES)}. With a host and no locustfile, the protocol "
        "is detected. Other options are passed on to the runs: see `envusers run --help`. "
    )
    parser = argparse.ArgumentParser(
        prog=f"envusers {name}",
        usage=f"envusers {name} {'[NAME|FILE] ' * takes_file}[options]",
        description=study.description,
        epilog=about_files * takes_file + study.epilog,
        allow_abbrev=False,
    )
    study.options.add_to(parser)
    parsed, words = parser.parse_known_args(respell(argv))
    with signals_as_interrupts():
        summary, directory = run_study(study, study.options.from_options(vars(parsed)), words, {}, say)
    say(f"\nResults: {directory / f'{name}.json'} and {REPORT} beside it\n")
    say("\n".join(answer_lines(summary)))
    return EXIT_CODES[summary["verdict"]]
