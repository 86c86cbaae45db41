"""Finds out whether a reset obeys its seed, and whether it clears what the last episode left behind."""

import glob
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice, pairwise
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from envusers.studies.integrity.compare import Mismatch, compare, foreign_sightings
from envusers.studies.integrity.trace import Trace, by_script, pair_fields, real_differences, really_differs

_LEAST_VALUES_OF_A_COUNTER = 6

SeedEffect = Literal["repeatable", "ignored", "none"]
"""The same seed gave the same reset, or it gave different ones, or all seeds gave the same one."""


class SeedResult(NamedTuple):
    effect: SeedEffect | None
    """This is None if no script was reset twice with a seed."""
    example: dict[str, Any] | None = None
    """For a seed that is ignored, this holds the `seed`, the `turn`, the `field` and two of its `values`."""


def judge_seed(alone: Sequence[Trace], ignored: Sequence[str]) -> SeedResult:
    """`alone` holds the scripts that were played alone, in the order of playing.

    The same seed and calls must give the same replies throughout, since many games hide their board at the reset.
    """
    seeded = [trace for trace in alone if trace["seed"] is not None and trace["calls"]]
    ignored, repeats = [*ignored, *_counters(seeded)], [plays for plays in by_script(seeded).values() if plays[1:]]
    # If sessions share state, that explains why later replies differ.
    last_position = 0 if foreign_sightings(alone) else math.inf
    found = (
        (position, first, path, values)
        for first, *others in repeats
        for other in others
        for position, path, *values in islice(real_differences(first, other, ignored), 1)
        if position <= last_position
    )
    if earliest := min(found, key=itemgetter(0), default=None):
        position, trace, path, values = earliest
        turn = trace["calls"][position]["turn"]
        return SeedResult("ignored", {"seed": trace["seed"], "turn": turn, "field": path, "values": values})
    if not repeats:
        return SeedResult(None)
    resets: list[Trace] = [{**trace, "calls": [{**trace["calls"][0], "request": None}]} for trace in seeded]
    all_alike = not any(any(real_differences(resets[0], reset, ignored)) for reset in resets)
    return SeedResult("none" if all_alike and len({repr(trace["seed"]) for trace in seeded}) > 1 else "repeatable")


class ReuseResult(NamedTuple):
    """Each list holds the first difference of some episodes on a reused session, the clearest first."""

    kept_state: list[Mismatch]
    other_reset: list[Mismatch]
    """Here the reply to the reset differed. The env may have kept state, or may have moved on to its next task."""
    unconfirmed: list[Mismatch]


def judge_reuse(alone: Sequence[Trace], reused: Sequence[Trace], ignored: Sequence[str]) -> ReuseResult:
    """Compare the scripts that were played one after another on one session with those that each had a new one."""
    found = compare(alone, reused, ignored, really_differs)
    by_trace = {id(mismatch.trace): mismatch for mismatch in found.mismatches if mismatch.kind == "value"}
    # If fresh sessions also see the markers of others, then all sessions share state, and reuse is not the cause.
    if not foreign_sightings(alone):
        for trace, position in reversed(foreign_sightings(reused)):
            call = trace["calls"][position]
            by_trace[id(trace)] = Mismatch(
                "marker", trace, position, call["turn"], call["op"], None, call["foreign"][0]
            )
    clearest_first = sorted(by_trace.values(), key=lambda mismatch: (mismatch.kind != "marker", mismatch.position))
    result = ReuseResult([], [], found.unconfirmed)
    for mismatch in clearest_first:
        in_reset = mismatch.kind == "value" and mismatch.position == 0
        (result.other_reset if in_reset else result.kept_state).append(mismatch)
    return result


def _counters(traces: Sequence[Trace]) -> list[str]:
    """Return patterns for the fields that rose with every play, as a count of episodes or an uptime does."""
    numbers = defaultdict(list)
    for trace in traces:
        fields = (field for call in trace["calls"] for field in pair_fields(call["reply"], call["reply"], call["op"]))
        for path, value in {path: value for path, value, _ in fields if isinstance(value, int | float)}.items():
            numbers[path].append(value)
    return [
        glob.escape(path)
        for path, values in numbers.items()
        if len(values) >= _LEAST_VALUES_OF_A_COUNTER and all(before < after for before, after in pairwise(values))
    ]
