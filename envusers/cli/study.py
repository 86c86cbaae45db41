"""The command line of every study: it parses the arguments, handles signals, and prints."""

import argparse
from collections.abc import Sequence

from envusers.cli.console import say, signals_as_interrupts
from envusers.core.errors import EXIT_CODES
from envusers.launch.command import LOCUSTFILES, respell
from envusers.runs.console import wrapped
from envusers.runs.directory import REPORT
from envusers.studies.base import run_study, study_named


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
    locustfile = argv[0] if argv and not argv[0].startswith("-") else None
    parsed, run_arguments = parser.parse_known_args(respell(argv[bool(locustfile) :]))
    with signals_as_interrupts():
        summary, directory = run_study(study, study.options.from_options(vars(parsed)), locustfile, run_arguments, say)
    say(f"\nResults: {directory / f'{name}.json'} and {REPORT} beside it\n")
    if summary["bundled_server"]:
        say("This answer is about the bundled demo server. Use --host to test your own.")
    for warning in () if study.composite else summary["warnings"]:
        say(f"Warning ({warning['code']}): {warning['message']}")
    say("\n".join(wrapped(line, indent="   ") if study.composite else line for line in summary["answer"]))
    return EXIT_CODES[summary["verdict"]]
