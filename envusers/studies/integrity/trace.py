"""This module defines what a script records of each call, in a form that can be compared between sessions."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, TypedDict

import orjson

_MARKER = re.compile(r"zq[0-9a-f]{10}qz", re.I)
_MASK = "<marker>"
_LONGEST_TEXT = 2000
_LONGEST_LIST = 200
_DEEPEST = 30


class Call(TypedDict):
    op: str
    """This is the operation, or for a tool call the tool's name."""
    turn: int
    is_turn: bool
    """Whether it was an action that the env accepted. This is False for a reset or a request for the state."""
    request: Any
    reply: dict[str, Any]
    """This holds `observation`, `reward` and `done`."""
    foreign: list[str]
    """These are the markers of other episodes that the reply held."""


class Trace(TypedDict):
    script: int
    marker: str
    marked: bool
    """Whether the server accepted a call that held the marker."""
    calls: list[Call]
    late_turn: int | None
    """This is the turn whose reply came only in answer to the next request."""


def make_marker(salt: str, index: int) -> str:
    """Return a text that is unique to an episode. All markers have the same form, so an env treats them alike."""
    return f"zq{_digest(f'{salt} {index}'.encode())[:10]}qz"


def markers_in(value: Any) -> list[str]:
    return sorted({marker.lower() for marker in _MARKER.findall(_encoded(value).decode())})


def comparable(value: Any, depth: int = 0) -> Any:
    """Return `value` with markers masked, JSON inside text parsed, and each large part replaced by its digest."""
    if isinstance(value, str):
        value = _MARKER.sub(_MASK, value)
        if value.startswith(("{", "[")) and depth < _DEEPEST:
            try:
                return comparable(orjson.loads(value), depth + 1)
            except ValueError:
                pass
        return value if len(value) <= _LONGEST_TEXT else _shortened(value)
    if isinstance(value, dict | list | tuple) and (depth >= _DEEPEST or len(value) > _LONGEST_LIST):
        return _shortened(value)
    if isinstance(value, dict):
        return {_MARKER.sub(_MASK, str(key)): comparable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item, depth + 1) for item in value]
    return value


def pair_fields(one: Any, other: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield each field's path with its value on both sides. The items of a list share one path."""
    if isinstance(one, dict) and isinstance(other, dict):
        if one.keys() != other.keys():
            yield f"{path}(keys)", sorted(one), sorted(other)
        for key in one:
            if key in other:
                yield from pair_fields(one[key], other[key], f"{path}.{key}")
    elif isinstance(one, list) and isinstance(other, list):
        yield f"{path}(length)", len(one), len(other)
        for items in zip(one, other, strict=False):
            yield from pair_fields(*items, f"{path}[]")
    else:
        yield path, one, other


def _encoded(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=str, option=orjson.OPT_NON_STR_KEYS)
    except TypeError:
        return repr(value).encode(errors="replace")


def _shortened(value: Any) -> str:
    return f"<{len(value)} long, digest {_digest(_MARKER.sub(_MASK, _encoded(value).decode()).encode())[:16]}>"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
