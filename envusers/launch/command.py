"""Builds the command line that starts Locust with our locustfile and defaults."""

import argparse
import contextlib
import random
import socket
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from envusers.core.errors import SetupError, did_you_mean
from envusers.launch.configuration import configuration_files, configured_options
from envusers.launch.limits import automatic_processes
from envusers.patching import without_patching

LOCUSTFILES = (
    "episodes",
    "awm",
    "benchmark",
    "openenv_http",
    "mcp_tools",
    "vector",
    "ors",
    "nemo_gym",
    "swe_rex",
    "python_env",
)
SPELLINGS = {"--scale": "--users", "--concurrency": "--reset-concurrency", "--url": "--host"}
_PORTS_BELOW_EPHEMERAL = range(10_000, 32_768)
_DASHED_VALUES = ("--fixture",)


def locust_command(argv: Sequence[str]) -> list[str]:
    """The command line for `envusers run ARGV`. Raises SetupError for an unknown locustfile or an unreadable file.

    If the first word names no locustfile, the new process chooses one: see `harness/default_locustfile.py`.
    """
    name, arguments = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)
    configuration_files(arguments)  # Locust's own message would not name the file or the cause.
    arguments = _with_processes_chosen(respell(arguments))
    given = {argument.partition("=")[0] for argument in arguments}
    defaults = [] if name is None else ["-f", find_locustfile(name)]
    if "--web" in given:
        arguments.remove("--web")
    elif "--worker" not in given:
        defaults.append("--headless")
    if "--processes" in given and not given & {"--worker", "--master-bind-host", "--master-bind-port", "--master-port"}:
        # Locust's default is one fixed port on every interface, with no authentication.
        port = str(free_port())
        defaults += ["--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port]
    return [sys.executable, "-P", "-m", "envusers.harness.main", *defaults, *arguments]


def _with_processes_chosen(arguments: list[str]) -> list[str]:
    """Replace `--processes auto` with a number, or leave it out if one process is enough."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--processes", nargs="?")
    given, others = parser.parse_known_args(arguments)
    if given.processes != "auto":
        return arguments
    parser.add_argument("-u", "--users", nargs="?", default=configured_options(arguments).get("--users"))
    unknown = None if {"--web", "--worker"} & set(arguments) else 1
    users = str(parser.parse_known_args(arguments)[0].users)
    processes = automatic_processes(int(users) if users.isdecimal() else unknown)
    return [*others, "--processes", str(processes)] if processes > 1 else others


def respell(arguments: Sequence[str]) -> list[str]:
    """Replace our own spellings of options with the ones that Locust's parser knows."""
    respelt: list[str] = []
    for argument in arguments:
        if respelt and respelt[-1] in _DASHED_VALUES:
            respelt[-1] += f"={argument}"
        else:
            option, equals, value = argument.partition("=")
            respelt.append(SPELLINGS.get(option, option) + equals + value)
    return respelt


def find_locustfile(name: str) -> str:
    """The path for a shipped locustfile's name, a protocol's key, or the user's own paths. Raises SetupError."""
    if name in LOCUSTFILES:
        return path_of_module(f"envusers.locustfiles.{name}")
    parts = [Path(part) for part in name.split(",")]
    if all(part.is_file() and part.suffix == ".py" for part in parts):
        return name
    from envusers.protocols.registry import protocols  # The clients are slow to load, and most runs need none here.

    # A key comes before a folder, because the source of a protocol's package often lies in a folder of that name.
    if name in protocols():
        return path_of_module(protocols()[name].locustfile)
    if name and all(part.is_dir() or (part.is_file() and part.suffix == ".py") for part in parts):
        return name
    known = [*LOCUSTFILES, *protocols()]
    hint = did_you_mean(name, known) or f"; give a .py file or one of {', '.join(LOCUSTFILES)}"
    raise SetupError(f"there is no locustfile {name!r}{hint}")


def path_of_module(module: str) -> str:
    """The file of a locustfile that is installed as a module. Raises SetupError if it is not installed."""
    # Finding a module imports its package, which may import Locust.
    with without_patching(), contextlib.suppress(ImportError, ValueError):
        if (spec := find_spec(module)) and spec.origin:
            return spec.origin
    raise SetupError(f"the locustfile {module!r} is not installed: fix the package that registers its protocol")


def free_port() -> int:
    """Find a loopback port that another process can bind soon.

    It lies below the range that the system gives to outgoing connections, so none of those can take it first.
    """
    for port in random.SystemRandom().sample(_PORTS_BELOW_EPHEMERAL, 200):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise SetupError("no free port was found on loopback: check that its interface is up")
