"""Builds the command line that starts Locust with our locustfile and defaults."""

import sys
from collections.abc import Sequence

from envusers.launch.configuration import check_configuration_files
from envusers.launch.locustfiles import find_locustfile

SPELLINGS = {"--scale": "--users", "--concurrency": "--reset-concurrency", "--url": "--host", "--urls": "--hosts"}
_DASHED_VALUES = ("--fixture",)


def locust_command(argv: Sequence[str]) -> list[str]:
    """The command line for `envusers run ARGV`. Raises SetupError for an unknown locustfile or an unreadable file.

    If the first word names no locustfile, the new process chooses one: see `harness/default_locustfile.py`.
    """
    name, arguments = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)
    check_configuration_files(arguments)
    locustfile = [] if name is None else ["-f", find_locustfile(name)]
    return [sys.executable, "-P", "-m", "envusers.harness.main", *locustfile, *locust_arguments(respell(arguments))]


def locust_arguments(words: Sequence[str]) -> list[str]:
    """`envusers run` is headless unless it is given `--web`, which Locust does not know."""
    return [*["--headless"] * {"--web", "--worker"}.isdisjoint(words), *(word for word in words if word != "--web")]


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
