"""The command line of every study: it parses the arguments, handles signals, and prints."""

import argparse
from collections.abc import Sequence
from typing import Any

from envusers.cli.console import say, signals_as_interrupts
from envusers.core.errors import EXIT_CODES
from envusers.core.settings import USUAL_IN_STUDIES, Settings
from envusers.launch.command import respell
from envusers.launch.locustfiles import LOCUSTFILES
from envusers.runs.directory import REPORT
from envusers.studies.base import Study, run_study, study_named
from envusers.studies.console import answer_lines


def study_main(name: str, argv: Sequence[str]) -> int:
    study = study_named(name)
    if {"-h", "--help"} & set(argv):
        study_parser(study, for_help=True).print_help()
        return 0
    parsed, words = study_parser(study).parse_known_args(respell(argv))
    with signals_as_interrupts():
        summary, directory = run_study(study, study.options.from_options(vars(parsed)), words, {}, say)
    say(f"\nResults: {directory / f'{name}.json'} and {REPORT} beside it\n")
    say("\n".join(answer_lines(summary)))
    return EXIT_CODES[summary["verdict"]]


def study_parser(study: Study[Any, Any], *, for_help: bool = False) -> argparse.ArgumentParser:
    """The help also shows the usual options of a run. Otherwise those are left to the parser of the runs."""
    takes_file = not study.own_locustfile
    about_files = (
        f"NAME|FILE is a locustfile, or one of {', '.join(LOCUSTFILES)}. With none, the protocol is detected. "
    )
    parser = argparse.ArgumentParser(
        prog=f"envusers {study.name}",
        usage=f"envusers {study.name} {'[NAME|FILE] ' * takes_file}[options]",
        description=study.description,
        epilog=about_files * takes_file + study.epilog,
        allow_abbrev=False,
        add_help=False,
    )
    own = study.options.own_names()
    of_study = parser.add_argument_group(f"Options of {study.name}")
    study.options.add_to(of_study, own - {"time_limit"})
    study.options.add_to(of_study, {"time_limit"})
    of_study.add_argument("-h", "--help", action="help", help="Show this help.")
    of_runs = parser.add_argument_group("The usual options of its runs (`envusers run --help` has the rest)")
    study.options.add_to(of_runs, {"host"})
    if for_help and takes_file:
        Settings.add_to(of_runs, USUAL_IN_STUDIES - study.controlled.keys())
    study.options.add_to(of_runs, study.options.model_fields.keys() - own - {"host"})
    return parser
