"""Turns a difference into an example for the result file, and an example into words."""

from collections.abc import Mapping
from typing import Any

import orjson

from envusers.core.text import one_line
from envusers.studies.integrity.compare import Mismatch
from envusers.studies.integrity.trace import Trace

RETURN = "the return"
"""This stands in the place of a field's path for the sum of an episode's rewards."""

_EXCERPT = 80


def example_of(mismatch: Mismatch) -> dict[str, Any]:
    example = {key: value for key, value in vars(mismatch).items() if key not in ("trace", "position")}
    return {**example, **_script(mismatch.trace, mismatch.position)}


def marker_example(trace: Trace, position: int) -> dict[str, Any]:
    call = trace["calls"][position]
    markers = {"own_marker": trace["marker"], "foreign_marker": call["foreign"][0]}
    return {"turn": call["turn"], "op": call["op"], **markers, **_script(trace, position)}


def _script(trace: Trace, position: int) -> dict[str, Any]:
    calls: list[Any] = [call for call in trace["calls"][: position + 1] if call["op"] != "state"]
    calls += [trace["late_call"]] if trace["late_call"] and position >= len(trace["calls"]) else []
    shown = [{key: call[key] for key in ("turn", "op", "request")} for call in calls]
    log = {"log": f"{replay['file']}, line {replay['line']}"} if (replay := trace["replay"]) else {}
    return {"script": trace["script"], **log, "calls": shown}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else orjson.dumps(value, default=str).decode()


def excerpts(one: object, other: object, limit: int = _EXCERPT) -> tuple[str, str]:
    """Shorten two values so that the place where they first differ stays in view."""
    texts = as_text(one), as_text(other)
    if one_line(texts[0], 10**9) == one_line(texts[1], 10**9):
        # They differ only in white space or in type.
        texts = repr(one), repr(other)
    same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = 0 if max(map(len, texts)) <= limit else max(0, same - limit // 4)
    first, second = (
        "…" * bool(start) + one_line(text[start : start + limit], 2 * limit) + "…" * (len(text) > start + limit)
        for text in texts
    )
    return first, second


def place_of(example: Mapping[str, Any]) -> str:
    script = f"the episode of {example['log']}" if "log" in example else f"script {example['script']}"
    return f"in {script}" if example.get("field") == RETURN else f"at turn {example['turn']} of {script}"


def describe_mismatch(example: Mapping[str, Any], sides: tuple[str, str] = ("alone", "under load")) -> str:
    """Return a clause. `sides` says when the expected value was seen, and when the other."""
    place, field = place_of(example), one_line(example["field"], _EXCERPT)
    expected, found = excerpts(example["expected"], example["found"])
    return {
        "late_reply": f"{place} a reply was held back and then answered the next request",
        "silent_reset": f"{place} the episode was silently reset: its {field} went from {expected} to {found}",
        "marker": f"{place}, the reply to {field} held text that an earlier episode had sent",
        "value": f"{place}, {field} was {expected} {sides[0]} and {found} {sides[1]}",
    }[example["kind"]]
