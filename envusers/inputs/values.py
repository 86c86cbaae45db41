"""Takes values out of JSON that others wrote, in which any field may be missing or of an unexpected type."""

import json
from datetime import UTC, datetime
from typing import Any

import orjson

from envusers.workload.think import MAX_THINK_S

_LARGEST_NUMBER = 1e100


def decoded(value: Any) -> Any:
    """Parse `value` if it is JSON text, and otherwise return it unchanged."""
    if isinstance(value, str):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_number(value: Any) -> float | None:
    """A finite number, or None. A boolean counts as 0 or 1, and a number may be in quotes."""
    value = decoded(value)
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER else None


def as_key(value: Any) -> str | None:
    """`value` as text to group or join by, or None if it is missing. 3, 3.0 and "3" all give "3"."""
    if value is None or isinstance(value, str):
        return value and valid_unicode(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True, default=str)


def as_seconds(value: Any) -> float | None:
    """A length of time, or None if it is missing, negative or too long to be a think time."""
    seconds = as_number(value)
    return round(seconds, 6) if seconds is not None and 0 <= seconds <= MAX_THINK_S else None


def seconds_between(start: Any, end: Any) -> float | None:
    """The time between two timestamps, each in seconds or in ISO 8601."""
    start_s, end_s = _timestamp_s(start), _timestamp_s(end)
    return None if start_s is None or end_s is None else as_seconds(end_s - start_s)


def _timestamp_s(value: Any) -> float | None:
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return as_number(value)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def text_of(content: Any) -> str:
    """The text of a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in objects_in(content) if isinstance(block.get("text"), str))


def valid_unicode(text: str) -> str:
    """Replace each lone surrogate in `text` with a question mark, so that the text can be encoded."""
    return text.encode(errors="replace").decode()


def find(value: Any, path: str) -> Any:
    """The value at a dotted path such as `info.tasks.0.id`, or None. The path may lead into JSON text."""
    value = decoded(value)
    if isinstance(value, dict) and path in value:
        return value[path]
    step, _, rest = path.partition(".")
    try:
        inner = value[int(step)] if isinstance(value, list) else as_object(value)[step]
    except (LookupError, ValueError):
        return None
    return find(inner, rest) if rest else inner


def can_be_sent(value: Any) -> bool:
    """Whether JSON and MessagePack carry `value` unchanged, also inside the few levels of a message."""
    wrapped = [[[[[[[[value]]]]]]]]
    try:
        # orjson refuses integers over 64 bits, broken Unicode and deep nesting, and writes NaN as null.
        return bool(orjson.loads(orjson.dumps(wrapped)) == wrapped)
    except TypeError:
        return False
