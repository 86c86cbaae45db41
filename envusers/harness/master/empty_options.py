"""Refuses empty options.

An unset shell variable gives one, and the run would then test another server or check less.
"""

import argparse
from collections.abc import Sequence
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.options import flag

_NAMING_THE_SERVER = ("host", "hosts", "env", "server_command")
_NEVER_EMPTY = (*_NAMING_THE_SERVER, "threshold", "reset_data", "action", "replay", "exclude_tools")


def refuse_empty(options: argparse.Namespace, user_classes: Sequence[Any]) -> None:
    """Raises SetupError. Call this only at the start, because an empty field of the web form means "not given"."""
    for name in _NEVER_EMPTY:
        given = getattr(options, name, None)
        if any(map(_is_empty, given if isinstance(given, list) else [given])):
            without = " to test the bundled server" if name in _NAMING_THE_SERVER else ""
            raise SetupError(f"{flag(name)} is empty: give it a value, or leave it out{without}")
    for user_class in () if options.hosts else user_classes:
        if _is_empty(user_class.host):
            raise SetupError(
                f"{user_class.__name__}.host is empty: give it a value, or None to test the bundled server"
            )


def _is_empty(value: object) -> bool:
    return isinstance(value, str) and not value.replace(",", "").strip()
