"""Reads the options that Locust takes from its variables and configuration files, without importing Locust."""

import argparse
import io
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
    options = {name: value for path, text in configuration_files(arguments) for name, value in _parse(path, text)}
    for name, value in dict(os.environ).items():
        if name.startswith("LOCUST_"):
            options["--" + name.removeprefix("LOCUST_").lower().replace("_", "-")] = value
    return {name: value for name, value in options.items() if str(value).lower() != "false"}


def configuration_files(arguments: Sequence[str]) -> list[tuple[Path, str]]:
    """Return the files that a run with these arguments reads, with their text. Raises SetupError."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    given = parser.parse_known_args(arguments)[0].config
    paths = [path for name in DEFAULT_FILES if (path := Path(name).expanduser()).is_file()]
    return [(path, _text(path)) for path in [*paths, *([Path(os.path.expanduser(given))] if given else [])]]


def _text(path: Path) -> str:
    try:
        text = path.read_text()
    except UnicodeDecodeError:
        raise _unreadable(path, "it is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    if text.startswith("\ufeff"):
        raise _unreadable(path, "Locust does not accept its byte order mark; save it as UTF-8 without one")
    return text


def _parse(path: Path, text: str) -> list[tuple[str, str | list[str]]]:
    try:
        if path.suffix == ".toml":
            items = tomllib.loads(text).get("tool", {}).get("locust", {}).items()
        else:
            items = DefaultConfigFileParser().parse(io.StringIO(text)).items()
    except AttributeError:
        raise _unreadable(path, "`tool.locust` must be a table") from None
    except (ValueError, ConfigFileParserException) as error:
        raise _unreadable(path, error) from None
    return [
        ("--" + name.lstrip("-"), list(map(str, value)) if isinstance(value, list) else str(value))
        for name, value in items
    ]


def _unreadable(path: Path, cause: object) -> SetupError:
    return SetupError(f"the configuration file {str(path)!r} cannot be read ({cause})")
