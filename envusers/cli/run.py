"""`envusers run` starts Locust with our locustfile and defaults."""

import argparse
import os
import subprocess
import sys

from envusers.launch.command import locust_command
from envusers.launch.locustfiles import LOCUSTFILES


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        help_parser().print_help()
        return 0
    command = locust_command(argv)
    if sys.platform == "win32":
        return subprocess.call(command)
    # This process is replaced by Locust's, so signals and exit codes do not have to be passed on.
    sys.stdout.flush()
    os.execv(command[0], command)


def help_parser() -> argparse.ArgumentParser:
    """This parser only prints the help. Locust prints its own help before our options have been added."""
    from envusers.core.settings import USUAL_IN_RUN, Settings  # Pydantic would delay every run by a tenth of a second.

    parser = argparse.ArgumentParser(
        prog="envusers run",
        usage="envusers run [NAME|FILE] [options]",
        description="Play episodes against an env. With no limit given, this is one RL step of -u episodes; "
        "-t or --episodes runs a pool. Defaults are in brackets.",
        epilog=f"NAME|FILE is a locustfile, or one of {', '.join(LOCUSTFILES)}. With none, the protocol is detected. "
        "Every other option of Locust is passed on: see `locust --help`. "
        "Exit codes: 0 pass, 1 fail, 2 could not start, 3 invalid.",
        add_help=False,
    )
    usual = parser.add_argument_group("The usual options")
    usual.add_argument("-H", "--host", "--url", metavar="URL", help="The server (the bundled one).")
    usual.add_argument("-u", "--users", "--scale", metavar="N", help="Users, each playing one episode at a time (1).")
    usual.add_argument("-t", "--run-time", metavar="TIME", help="Stop after this long, as in 30s or 2h.")
    Settings.add_to(usual, USUAL_IN_RUN)
    for heading, names in Settings.by_heading().items():
        Settings.add_to(parser.add_argument_group(heading), set(names) - USUAL_IN_RUN)
    add = parser.add_argument_group("Other options").add_argument
    add("--processes", metavar="N", help="Worker processes on this machine: a number, or auto.")
    add("--web", action="store_true", help="Open Locust's web UI and wait for Start.")
    add("--verbose", action="store_true", help="Print more detail, and Locust's tables and log lines.")
    add("--concurrency", metavar="N", help="Another spelling of --reset-concurrency.")
    add("-h", "--help", action="help", help="Show this help.")
    return parser
