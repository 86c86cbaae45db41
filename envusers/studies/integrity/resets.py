"""This module finds out whether a reset obeys its seed, and whether it clears what the last episode left behind."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from envusers.studies.integrity.compare import Mismatch, compare, foreign_sightings, is_left_out
from envusers.studies.integrity.trace import Call, Trace, pair_fields

# Fields with these names, and values of these forms, identify a session or a moment. No seed is meant to fix them.
_IDENTIFYING_NAME = re.compile(
    r"(episode|session|request|trace|run|container|sandbox|instance|env)_?(id|hash|name|index|num(ber)?|count)$"
    r"|[._](resets|reset_count|uuid|ur[il]|port|path|\w*dir|cwd|token|nonce|time|at|m?s|seconds)$",
    re.I,
)
_IDENTIFYING_TEXT = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{8,}\b|\d{1,2}:\d\d:\d\d[.\d]*|/tmp/\S+", re.I
)
_EARLIEST_TIMESTAMP = 1.5e9
_LEAST_VALUES_OF_A_COUNTER = 6

SeedEffect = Literal["repeatable", "ignored", "none"]
"""The same seed gave the same reset, or it gave different ones, or all seeds gave the same one."""


class SeedFinding(NamedTuple):
    effect: SeedEffect | None
    """This is None if no script was reset twice with a seed."""
    example: dict[str, Any] | None = None
    """For a seed that is ignored, this holds the `seed`, the `field` and two of its `values`."""


def judge_seed(alone: Sequence[Trace], ignored: Sequence[str]) -> SeedFinding:
    """`alone` holds the scripts that were played alone, in the order of playing."""
    resets = [call for trace in alone for call in trace["calls"][:1] if call["op"] == "reset" and _has_seed(call)]
    counters = _counters(resets)

    def differences(one: Call, other: Call) -> list[tuple[str, Any, Any]]:
        fields = pair_fields(one["reply"], other["reply"], "reset")
        return [f for f in fields if _really_differs(*f) and f[0] not in counters and not is_left_out(f[0], ignored)]

    first_by_request: dict[str, Call] = {}
    for reset in resets:
        first = first_by_request.setdefault(repr(reset["request"]), reset)
        for path, *values in differences(first, reset):
            return SeedFinding("ignored", {"seed": reset["request"]["seed"], "field": path, "values": values})
    if len(first_by_request) == len(resets):
        return SeedFinding(None)
    several_seeds = len({repr(reset["request"]["seed"]) for reset in resets}) > 1
    all_alike = not any(differences(resets[0], reset) for reset in resets)
    return SeedFinding("none" if several_seeds and all_alike else "repeatable")


class ReuseFinding(NamedTuple):
    """Each list holds the first difference of some episodes on a reused session, the clearest first."""

    kept_state: list[Mismatch]
    other_reset: list[Mismatch]
    """Here the reply to the reset differed. The env may have kept state, or may have moved on to its next task."""
    unconfirmed: list[Mismatch]


def judge_reuse(alone: Sequence[Trace], reused: Sequence[Trace], ignored: Sequence[str]) -> ReuseFinding:
    """Compare the scripts that were played one after another on one session with those that each had a new one."""
    found = compare(alone, reused, ignored, _really_differs)
    by_trace = {id(mismatch.trace): mismatch for mismatch in found.mismatches if mismatch.kind == "value"}
    # If fresh sessions also see the markers of others, then all sessions share state, and reuse is not the cause.
    if not foreign_sightings(alone):
        for trace, position in reversed(foreign_sightings(reused)):
            call = trace["calls"][position]
            by_trace[id(trace)] = Mismatch(
                "marker", trace, position, call["turn"], call["op"], None, call["foreign"][0]
            )
    clearest_first = sorted(by_trace.values(), key=lambda mismatch: (mismatch.kind != "marker", mismatch.position))
    finding = ReuseFinding([], [], found.unconfirmed)
    for mismatch in clearest_first:
        in_reset = mismatch.kind == "value" and mismatch.position == 0
        (finding.other_reset if in_reset else finding.kept_state).append(mismatch)
    return finding


def _has_seed(reset: Call) -> bool:
    return isinstance(reset["request"], dict) and reset["request"].get("seed") is not None


def _really_differs(path: str, one: Any, other: Any) -> bool:
    if one == other or _IDENTIFYING_NAME.search(path):
        return False
    if isinstance(one, str) and isinstance(other, str):
        return _IDENTIFYING_TEXT.sub("", one) != _IDENTIFYING_TEXT.sub("", other)
    return not all(isinstance(value, int | float) and value >= _EARLIEST_TIMESTAMP for value in (one, other))


def _counters(resets: Sequence[Call]) -> set[str]:
    """Return the fields that rose with every reset, as a count of episodes or an uptime does."""
    if len(resets) < _LEAST_VALUES_OF_A_COUNTER:
        return set()
    rose = [
        {
            path
            for path, before, after in pair_fields(one["reply"], other["reply"], "reset")
            if isinstance(before, int | float) and isinstance(after, int | float) and before < after
        }
        for one, other in pairwise(resets)
    ]
    return set.intersection(*rose)
