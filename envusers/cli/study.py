"""The command line of every study: it parses the arguments, handles signals, and prints."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from envusers.core.errors import EXIT_CODES
from envusers.launch.command import LOCUSTFILES, respell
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
    for warning in summary["warnings"]:
        say(f"Warning ({warning['code']}): {warning['message']}")
    say("\n".join(summary["answer"]))
    return EXIT_CODES[summary["verdict"]]


def say(line: str) -> None:
    """Print a line. If the terminal or pipe has closed, the command goes on without output and writes its files."""
    try:
        print(line, flush=True)
    except OSError:
        # Python flushes the stream again at exit, and would change the exit code if that failed.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Treat the first SIGTERM or SIGHUP as Ctrl-C. Later ones are ignored, since they often arrive in pairs."""
    raised = False

    def interrupt(*_: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            # `nohup` makes a command ignore SIGHUP, and that must stay so.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
