"""`envusers run` starts Locust with our locustfile and defaults."""

import argparse
import os
import subprocess
import sys

from envusers.launch.command import LOCUSTFILES, locust_command


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        _parser().print_help()
        return 0
    command = locust_command(argv)
    if sys.platform == "win32":
        return subprocess.call(command)
    # This process is replaced by Locust's, so signals and exit codes do not have to be passed on.
    sys.stdout.flush()
    os.execv(command[0], command)


def _parser() -> argparse.ArgumentParser:
    """This parser only prints the help. Locust prints its own help before our options have been added."""
    from envusers.core.settings import Settings  # Loading pydantic would delay every run by a tenth of a second.

    parser = argparse.ArgumentParser(
        prog="envusers run",
        usage="envusers run [NAME|FILE] [options]",
        description="Play episodes against a server. With no limit given, this is one RL step of -u episodes; "
        "-t or --episodes runs a pool.",
        epilog="Every other option of Locust is passed on: see `locust --help`. "
        "Exit codes: 0 pass, 1 fail, 2 could not start, 3 invalid.",
    )
    parser.add_argument(
        "NAME|FILE",
        nargs="?",
        help=f"A locustfile, or one of {', '.join(LOCUSTFILES)}. With none, the host's protocol is detected.",
    )
    parser.add_argument(
        "-H", "--host", "--url", metavar="URL", help="The server. With none, the bundled one is started."
    )
    parser.add_argument("-u", "--users", "--scale", metavar="N", help="Users, each playing one episode at a time (1).")
    parser.add_argument("-t", "--run-time", metavar="TIME", help="Stop after this long, as in 30s or 2h.")
    parser.add_argument("--processes", metavar="N", help="Worker processes on this machine: a number, or auto.")
    parser.add_argument("--web", action="store_true", help="Open Locust's web UI and wait for Start.")
    parser.add_argument("--verbose", action="store_true", help="Print more detail, and Locust's tables and log lines.")
    parser.add_argument("--concurrency", metavar="N", help="Another spelling of --reset-concurrency.")
    Settings.add_to(parser)
    return parser
