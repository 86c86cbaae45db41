"""Turns the keywords of the Python functions into the options of the commands."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import orjson

from envusers.core.errors import SetupError, did_you_mean
from envusers.core.options import flag
from envusers.core.settings import Settings
from envusers.core.text import one_line
from envusers.launch.command import LOCUSTFILES, SPELLINGS, find_locustfile
from envusers.patching import child_environment

_ROWS = ("reset_data", "action")
_FORM_OF_ACTION = {"store_true": "flag", "append": "repeated", None: "value"}
_USUAL_LOCUST_OPTIONS = ("--host", "--users", "--run-time", "--processes", "--spawn-rate")
_LONGEST_ARGUMENT = 16_000
_LOAD_TIMEOUT_S = 120


def split_keywords(
    keywords: Mapping[str, Any], own: Collection[str], locustfile: str | None, scratch: Path
) -> tuple[dict[str, Any], list[str]]:
    """Return the keywords that are in `own`, and the others as arguments of `envusers run`. Raises SetupError.

    Rows that are too long for a command line are written to a file in `scratch`.
    """
    forms = dict.fromkeys(_USUAL_LOCUST_OPTIONS, "value")
    forms.update({flag(name): _FORM_OF_ACTION[how.get("action")] for name, how in Settings.arguments()})
    if any(_name_of(keyword, own, forms) is None for keyword in keywords):
        forms.update(_all_options(locustfile))
    taken: dict[str, Any] = {}
    arguments: list[str] = []
    for keyword, value in keywords.items():
        if (name := _name_of(keyword, own, forms)) is None:
            known = [*own, *(option[2:].replace("-", "_") for option in forms)]
            raise SetupError(f"unknown keyword {keyword!r}{did_you_mean(keyword, known) or '; see docs/python.md'}")
        if value is None:
            continue
        if name in own:
            plain = isinstance(value, str | int | float | list | tuple) and name != "fixture"
            taken[name] = value if plain else _text(name, value, scratch)
        else:
            arguments += _arguments(name, forms[flag(name)], value, scratch)
    return taken, arguments


def _name_of(keyword: str, own: Collection[str], forms: Mapping[str, str]) -> str | None:
    """The option that a keyword stands for. One that can be repeated may be in the plural, as in `thresholds`."""
    name = SPELLINGS.get(flag(keyword), flag(keyword))[2:].replace("-", "_")
    if name in own or flag(name) in forms:
        return name
    return name[:-1] if name.endswith("s") and forms.get(flag(name[:-1])) == "repeated" else None


def _all_options(locustfile: str | None) -> dict[str, str]:
    """Ask a child process for Locust's options and the locustfile's own, since loading either would patch this one."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "envusers.harness.list_options",
        find_locustfile(locustfile or LOCUSTFILES[0]),
    ]
    try:
        listed = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=child_environment(), timeout=_LOAD_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"{locustfile} did not load within {_LOAD_TIMEOUT_S} s") from None
    if listed.returncode:
        said = (listed.stderr.strip().splitlines() or [b"it exited"])[-1]
        raise SetupError(f"{locustfile} cannot be loaded: {one_line(said)}")
    return dict(json.loads(listed.stdout.splitlines()[-1]))


def _arguments(name: str, form: str, value: object, scratch: Path) -> Iterator[str]:
    if form == "flag":
        if value not in (True, False):
            raise SetupError(f"{name} is True or False, not {one_line(value)!r}")
        yield from [flag(name)] if value else []
    elif form == "value":
        yield f"{flag(name)}={_text(name, value, scratch)}"
    else:
        items = [_text(name, item, scratch) for item in (value if isinstance(value, list | tuple) else [value])]
        yield from [flag(name), *items] if form == "words" else (f"{flag(name)}={item}" for item in items)


def _text(name: str, value: object, scratch: Path) -> str:
    """A value as a person would type it on the command line."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if name in _ROWS:
        return _rows(name, value, scratch)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list | tuple | set | range):
        items = [_text(name, item, scratch) for item in value]
        return shlex.join(items) if name == "fixture" else ",".join(items)
    # Options that take whole numbers refuse "8.0".
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _rows(name: str, value: object, scratch: Path) -> str:
    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise SetupError(f"{name} must be a dict or a list of dicts that JSON can hold ({error})") from None
    if not text.startswith((b"{", b"[")):
        raise SetupError(f"{name} must be a dict, a list of dicts, or the path of a file")
    if len(text) <= _LONGEST_ARGUMENT:
        return text.decode()
    path = scratch / f"{name}.json"
    path.write_bytes(text)
    return str(path)
