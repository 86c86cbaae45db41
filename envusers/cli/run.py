"""`envusers run`: Locust with our locustfile and defaults."""

import argparse
import contextlib
import os
import random
import socket
import subprocess
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from envusers.core.errors import SetupError, did_you_mean

LOCUSTFILES = ("episodes", "awm", "benchmark", "openenv_http", "mcp_tools", "vector")

_SPELLINGS = {"--scale": "--users", "--concurrency": "--reset-concurrency", "--url": "--host"}
_QUIET_PORTS = range(10_000, 32_768)
_DASHED_VALUES = ("--fixture",)


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        _parser().print_help()
        return 0
    command = locust_command(argv)
    if sys.platform == "win32":
        return subprocess.call(command)
    # Becoming Locust, and not its parent, means that signals and exit codes need no relaying.
    sys.stdout.flush()
    os.execv(command[0], command)


def locust_command(argv: Sequence[str]) -> list[str]:
    """The command line for `envusers run ARGV`. Raises SetupError for an unknown locustfile."""
    name, arguments = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)
    arguments = respell(arguments)
    given = {argument.partition("=")[0] for argument in arguments}
    defaults = [] if given & {"-f", "--locustfile"} and not name else ["-f", find_locustfile(name or "episodes")]
    if "--web" in given:
        arguments.remove("--web")
    elif "--worker" not in given:
        defaults.append("--headless")
    if "--processes" in given and not given & {"--worker", "--master-bind-host", "--master-bind-port", "--master-port"}:
        # Locust's default is one fixed port on every interface, with no authentication.
        port = str(free_port())
        defaults += ["--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port]
    return [sys.executable, "-P", "-m", "envusers.harness.launch", *defaults, *arguments]


def respell(arguments: Sequence[str]) -> list[str]:
    """Our spellings as Locust's parser needs them."""
    respelt: list[str] = []
    for argument in arguments:
        if respelt and respelt[-1] in _DASHED_VALUES:
            respelt[-1] += f"={argument}"
        else:
            option, equals, value = argument.partition("=")
            respelt.append(_SPELLINGS.get(option, option) + equals + value)
    return respelt


def find_locustfile(name: str) -> str:
    if name in LOCUSTFILES:
        return str(files("envusers.locustfiles") / f"{name}.py")
    if all(Path(part).is_dir() or (Path(part).is_file() and part.endswith(".py")) for part in name.split(",")):
        return name
    hint = did_you_mean(name, LOCUSTFILES) or f"; give a .py file or one of {', '.join(LOCUSTFILES)}"
    raise SetupError(f"there is no locustfile {name!r}{hint}")


def free_port() -> int:
    """A loopback port for another process to bind soon.

    It lies below the range that the system hands out, where any outgoing connection could take it first.
    """
    for port in random.SystemRandom().sample(_QUIET_PORTS, 200):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SetupError("no free port was found on loopback: check that its interface is up")


def _parser() -> argparse.ArgumentParser:
    """For --help alone. Locust's own help is printed before it has seen our options."""
    from envusers.core.options import add_options  # Loading pydantic would delay every run by a tenth of a second.

    parser = argparse.ArgumentParser(
        prog="envusers run",
        usage="envusers run [NAME|FILE] [options]",
        description="Play episodes against a server. With no limit given, this is one RL step of -u episodes; "
        "-t or --episodes runs a pool.",
        epilog="Every other option of Locust is passed on: see `locust --help`. "
        "Exit codes: 0 pass, 1 fail, 2 could not start, 3 invalid.",
    )
    parser.add_argument(
        "NAME|FILE", nargs="?", help=f"A locustfile, or one of {', '.join(LOCUSTFILES)}. The first is the default."
    )
    parser.add_argument(
        "-H", "--host", "--url", metavar="URL", help="The server. With none, the bundled one is started."
    )
    parser.add_argument("-u", "--users", "--scale", metavar="N", help="Users, each playing one episode at a time (1).")
    parser.add_argument("-t", "--run-time", metavar="TIME", help="Stop after this long, as in 30s or 2h.")
    parser.add_argument("--processes", metavar="N", help="Worker processes on this machine.")
    parser.add_argument("--web", action="store_true", help="Open Locust's web UI and wait for Start.")
    parser.add_argument("--concurrency", metavar="N", help="Another spelling of --reset-concurrency.")
    add_options(parser)
    return parser
