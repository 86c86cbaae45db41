"""Writes the values of the Python functions' keywords as a person would type them on the command line."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import orjson

from envusers.core.errors import SetupError
from envusers.core.settings import JSON_OPTIONS
from envusers.launch.warm import KeywordValue


def as_text(keywords: Mapping[str, Any]) -> dict[str, KeywordValue]:
    """A keyword whose value is None is left out. Raises SetupError."""
    return {name: _value(name, value) for name, value in keywords.items() if value is not None}


def _value(name: str, value: object) -> KeywordValue:
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple | set | range) and name not in JSON_OPTIONS:
        return [_text(name, item) for item in value]
    return _text(name, value)


def _text(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if name in JSON_OPTIONS:
        return _json(name, value)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    # Options that take whole numbers refuse "8.0".
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _json(name: str, value: object) -> str:
    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise SetupError(f"{name} must be a dict or a list of dicts that JSON can hold ({error})") from None
    if not text.startswith((b"{", b"[")):
        raise SetupError(f"{name} must be a dict, a list of dicts, or the path of a file")
    return text.decode()
