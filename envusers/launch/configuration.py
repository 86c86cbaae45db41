"""Reads the options that Locust takes from its variables and configuration files, without importing Locust."""

import argparse
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

from configargparse import ConfigFileParserException, DefaultConfigFileParser

from envusers.core.errors import SetupError

DEFAULT_FILES = ("~/.locust.conf", "locust.conf", "pyproject.toml")
"""These are Locust's own, in its order. A later file overrides an earlier one."""


def configured_options(arguments: Sequence[str]) -> dict[str, str | list[str]]:
    """Return the options that come from variables and files, as in {"--host": "localhost:8000"}.

    A LOCUST_ variable overrides the files. A flag that a file turns off is left out. Raises SetupError.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    given = parser.parse_known_args(arguments)[0].config
    paths = [path for name in DEFAULT_FILES if (path := Path(name).expanduser()).is_file()]
    options = {name: value for path in [*paths, *([Path(given)] if given else [])] for name, value in _read(path)}
    for name, value in dict(os.environ).items():
        if name.startswith("LOCUST_"):
            options["--" + name.removeprefix("LOCUST_").lower().replace("_", "-")] = value
    return {name: value for name, value in options.items() if str(value).lower() != "false"}


def _read(path: Path) -> list[tuple[str, str | list[str]]]:
    try:
        if path.suffix == ".toml":
            items = tomllib.loads(path.read_text()).get("tool", {}).get("locust", {})
        else:
            with path.open() as file:
                items = DefaultConfigFileParser().parse(file)
    except (OSError, ValueError, ConfigFileParserException) as error:
        raise SetupError(f"the configuration file {str(path)!r} cannot be read ({error})") from None
    return [
        ("--" + name.lstrip("-"), list(map(str, value)) if isinstance(value, list) else str(value))
        for name, value in items.items()
    ]
