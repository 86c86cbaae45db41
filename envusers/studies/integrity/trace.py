"""What a script records of each call, in a form that can be compared between sessions."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypedDict

import orjson

from envusers.core.records import EpisodeRecord, ReplayRecord

_MARKER = re.compile(r"zq[0-9a-f]{10}qz", re.I)
_MASK = "<marker>"
_LONGEST_TEXT = 2000
_LONGEST_LIST = 200
_DEEPEST = 30
# A session that plays alone may get the same worker and timings every time, so these fields never seem to vary.
_INCIDENTAL = re.compile(
    r"\.(pid|host(name|_url)?|worker(_id)?|timestamp|(elapsed|duration|latency)(_time)?(_m?s|_seconds)?)$"
)
# Fields with these names, and values of these forms, describe a session, a moment or the server, and not the task.
_IDENTIFYING_NAME = re.compile(
    r"(episode|session|request|trace|run|container|sandbox|instance|env)_?(id|hash|name|index|num(ber)?|count)$"
    r"|[._](resets|reset_count|uuid|ur[il]|port|path|\w*dir|cwd|token|nonce|time|at|m?s|seconds|uptime|rss|[kmg]b)$"
    r"|[._](cached?|warm|cold)(_[a-z]+)?$",
    re.I,
)
_IDENTIFYING_TEXT = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{8,}\b(\.\d+)?|\d{1,2}:\d\d(:\d\d[.\d]*)?|/tmp/\S+", re.I
)
_EARLIEST_TIMESTAMP = 1.5e9


class TracedCall(TypedDict):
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


class ProbeTrace(TypedDict):
    """What the probe records of one episode."""

    script: int
    """Episodes with the same number make the same calls, if they get the same replies."""
    group: int
    """The number by which `Scripts` plays this script again, with the others of its group."""
    seed: Any
    """The seed that the reset was given, or None."""
    marker: str
    marked: bool
    """Whether the server accepted a call that held the marker."""
    calls: list[TracedCall]
    late_call: dict[str, Any] | None
    """The `turn`, `op` and `request` of a call whose reply came only in answer to the next request."""


class Trace(ProbeTrace):
    """One play of a script."""

    index: int
    step: int | None
    ok: bool
    reward: float | None
    """The return. For a logged episode it is the figure that is compared with the log."""
    replay: ReplayRecord | None


def traces_of(episodes: Iterable[EpisodeRecord]) -> list[Trace]:
    return [
        {
            **episode["info"]["integrity"],  # type: ignore[typeddict-item]
            "index": episode["index"],
            "step": episode["step"],
            "ok": episode["outcome"] == "ok",
            "reward": episode.get("replay", episode).get("reward"),
            "replay": episode.get("replay"),
        }
        for episode in episodes
        if "integrity" in episode.get("info", {})
    ]


def by_script(traces: Iterable[Trace]) -> dict[int, list[Trace]]:
    plays = defaultdict(list)
    for trace in traces:
        plays[trace["script"]].append(trace)
    return dict(plays)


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


def without_text(value: Any) -> Any:
    """Replace each text in a `comparable` value with a digest, because a reply may quote the user's log."""
    if isinstance(value, dict):
        return {key: without_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_text, value))
    return f"<text {digest_of(_IDENTIFYING_TEXT.sub('', value))}>" if isinstance(value, str) and value else value


def digest_of(value: Any) -> str:
    """The space in it keeps it from being taken for an id."""
    digest = _digest(_encoded(value))
    return f"{digest[:6]} {digest[6:12]}"


def is_left_out(path: str, ignored: Sequence[str]) -> bool:
    """`ignored` holds the user's patterns for the ends of field paths."""
    return bool(_INCIDENTAL.search(path)) or any(fnmatchcase(path, f"*{end}") for end in ignored)


def really_differs(path: str, one: Any, other: Any) -> bool:
    """Whether two values differ in more than ids and times."""
    if one == other or _IDENTIFYING_NAME.search(path):
        return False
    if isinstance(one, str) and isinstance(other, str):
        return _IDENTIFYING_TEXT.sub("", one) != _IDENTIFYING_TEXT.sub("", other)
    return not all(isinstance(value, int | float) and value >= _EARLIEST_TIMESTAMP for value in (one, other))


def paired_replies(reference: Trace, trace: Trace) -> Iterator[tuple[int, str, Any, Any]]:
    """Yield the position of the call, the path and both values of each field in two plays of a script."""
    for position, (expected, found) in enumerate(zip(reference["calls"], trace["calls"], strict=False)):
        # An action that is chosen from a random observation differs between sessions, and so does every later reply.
        if (expected["op"], expected["request"]) != (found["op"], found["request"]):
            return
        for path, one, other in pair_fields(expected["reply"], found["reply"], found["op"]):
            yield position, path, one, other


def real_differences(reference: Trace, trace: Trace, ignored: Sequence[str]) -> Iterator[tuple[int, str, Any, Any]]:
    """Those of the `paired_replies` in which the task itself differs."""
    for position, path, one, other in paired_replies(reference, trace):
        if really_differs(path, one, other) and not (path.startswith("state.") or is_left_out(path, ignored)):
            yield position, path, one, other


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
    text = _IDENTIFYING_TEXT.sub("", _MARKER.sub(_MASK, _encoded(value).decode()))
    return f"<{'text' if isinstance(value, str) else f'{len(value)} items'}, digest {digest_of(text)}>"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
