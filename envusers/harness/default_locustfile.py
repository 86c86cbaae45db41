"""Chooses the locustfile for an `envusers run` whose first word names none."""

import argparse
import contextlib
import filecmp
import sys
from importlib import import_module
from pathlib import Path

from locust.argument_parser import get_parser

from envusers.core.errors import SetupError
from envusers.launch.locustfiles import LOCUSTFILES, find_locustfile, path_of_module


def with_locustfile(arguments: list[str]) -> list[str]:
    """Locust's arguments with `-f`. If no locustfile is named, it is that of the protocol that the host speaks."""
    if any(word.startswith(("-f", "--locustfile")) for word in arguments):
        return arguments
    named, arguments = named_locustfile(arguments)
    detected = named or _detect(get_parser().parse_known_args(arguments)[0])
    return ["-f", detected or find_locustfile(LOCUSTFILES[0]), *arguments]


def named_locustfile(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Return the locustfile that stands among the options, or else the configured one, and the other arguments."""
    # This adds our options to Locust's parser, which must know which words are their values.
    import_module("envusers.harness.listeners")
    parser = get_parser()
    parser.set_defaults(locustfile=None)
    options, unknown = parser.parse_known_args(arguments)
    default = find_locustfile(LOCUSTFILES[0])
    # The repository's own configuration names the default file, for the sake of plain `locust`.
    # After `pip install .` that is a copy of the installed one, so the contents are compared.
    is_default = Path(options.locustfile or "").is_file() and filecmp.cmp(options.locustfile, default, shallow=False)
    configured = options.locustfile and not is_default
    # The configured file may add options of its own, and their values would look like names here.
    for word in () if configured and unknown else (*options.user_classes, *unknown):
        if word in arguments and not word.startswith("-") and (path := _locustfile_named(word)):
            return path, _without(word, arguments, parser)
    return options.locustfile if configured else None, arguments


def _locustfile_named(word: str) -> str | None:
    """Returns None for a word that may be the name of a user class."""
    if word.endswith(".py"):
        return find_locustfile(word)
    with contextlib.suppress(SetupError):
        return find_locustfile(word)
    return None


def _without(word: str, arguments: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """Remove `word` where it stands alone. It may also be the value of an option, as in `--out awm awm`."""
    takes_value = {name for action in parser._actions if action.nargs != 0 for name in action.option_strings}
    before = ["", *arguments]
    place = next(i for i, each in enumerate(arguments) if each == word and before[i] not in takes_value)
    return arguments[:place] + arguments[place + 1 :]


def _detect(options: argparse.Namespace) -> str | None:
    """The locustfile for the protocol that the host speaks. Returns None if there is no host or no answer."""
    # Every run imports this module, and a run of plain Locust users needs none of these.
    from envusers.core.settings import Settings
    from envusers.harness.master.prepared_run import started_for_detection
    from envusers.inputs.option_files import read_files
    from envusers.protocols.registry import DEFAULT
    from envusers.servers.server import open_server

    if options.env:
        return find_locustfile("python_env")
    starts = bool(options.server_command)
    if not (starts or options.hosts or options.host) or (starts and options.worker):
        return None
    try:
        settings = Settings.from_options(vars(options))
        ca_pem = read_files(Settings(ca_file=settings.ca_file)).ca_pem
        server = open_server(settings, options.host, ca_pem=ca_pem, watch=False)
    except SetupError:
        if starts:
            raise
        # The run meets the same mistake and reports it. With --web, the server may be started later.
        return None
    started_for_detection.extend([server] * starts)
    found, target = server.protocol, server.targets[0]
    line = (
        f"Detected {found.title} at {target.name}."
        if found
        else f"No protocol was detected at {target.name}, so the run tries {DEFAULT.title}."
    )
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    return path_of_module(found.locustfile) if found else None
