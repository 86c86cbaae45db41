"""Checks that Locust can read its configuration files, because its own message would not name the file or the cause."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from envusers.core.errors import SetupError

DEFAULT_FILES = ("~/.locust.conf", "locust.conf", "pyproject.toml")
"""These are Locust's own, in its order. A later file overrides an earlier one."""


def check_configuration_files(arguments: Sequence[str]) -> None:
    """Raises SetupError if a run with these arguments would read a file that is not UTF-8 text."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    given = parser.parse_known_args(arguments)[0].config
    paths = [path for name in DEFAULT_FILES if (path := Path(name).expanduser()).is_file()]
    for path in [*paths, *([Path(os.path.expanduser(given))] if given else [])]:
        _check(path)


def _check(path: Path) -> None:
    try:
        text = path.read_text()
    except UnicodeDecodeError:
        raise _unreadable(path, "it is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    if text.startswith("\ufeff"):
        raise _unreadable(path, "Locust does not accept its byte order mark; save it as UTF-8 without one")


def _unreadable(path: Path, cause: object) -> SetupError:
    return SetupError(f"the configuration file {str(path)!r} cannot be read ({cause})")
