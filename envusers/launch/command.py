"""Builds the command line that starts Locust with our locustfile and defaults."""

import contextlib
import random
import socket
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from envusers.core.errors import SetupError, did_you_mean

LOCUSTFILES = ("episodes", "awm", "benchmark", "openenv_http", "mcp_tools", "vector")
_SPELLINGS = {"--scale": "--users", "--concurrency": "--reset-concurrency", "--url": "--host"}
_QUIET_PORTS = range(10_000, 32_768)
_DASHED_VALUES = ("--fixture",)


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
    return [sys.executable, "-P", "-m", "envusers.harness.main", *defaults, *arguments]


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
