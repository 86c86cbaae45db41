"""Compares scripts played among other sessions with the same scripts played alone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

from envusers.studies.integrity.trace import Call, Trace, pair_fields

_CHANCE = 0.005
# A lone session may meet the same worker and the same timings every time, so replaying cannot reveal these.
_INCIDENTAL = re.compile(
    r"\.(pid|host(name|_url)?|worker(_id)?|timestamp|(elapsed|duration|latency)(_time)?(_m?s|_seconds)?)$"
)
_SIGNS_OF_RESET: dict[str, Callable[[Any, Any], bool]] = {
    "episode_id": lambda before, after: before != after,
    "step_count": lambda before, after: isinstance(before, int) and isinstance(after, int) and after < before,
}


@dataclass(frozen=True)
class Mismatch:
    """The first thing that went wrong in one session."""

    kind: str
    """`value`, `silent_reset` or `late_reply`."""
    trace: Trace
    position: int
    """In the trace's calls."""
    turn: int
    field: str
    expected: Any
    found: Any


@dataclass(frozen=True)
class Comparison:
    mismatches: list[Mismatch]
    """Smallest first."""
    unconfirmed: list[Mismatch]
    """Differences so rare that the env's own randomness could have spared the sessions played alone."""
    varying: list[str]
    """Fields that differ between sessions played alone, and are not compared."""
    compared: int
    """Values in the replies to turns, besides the done flags."""
    rewards_compared: int
    sessions_compared: int
    resets_watched: bool


def compare(alone: Sequence[Trace], loaded: Sequence[Trace], ignored: Sequence[str] = ()) -> Comparison:
    """`ignored` holds patterns for the ends of field paths."""
    references: dict[int, Trace] = {}
    for trace in sorted(alone, key=lambda trace: -len(trace["calls"])):
        references.setdefault(trace["script"], trace)
    replays = [trace for trace in alone if trace is not references[trace["script"]]]
    varying = {path for t in replays for _, path, one, other in _fields(references[t["script"]], t) if one != other}
    repeated = {trace["script"] for trace in replays}
    differences: list[list[Mismatch]] = []
    compared: Counter[int] = Counter()
    rewards = 0
    for trace in loaded:
        differences.append([])
        fields = _fields(references[trace["script"]], trace) if trace["script"] in repeated else ()
        for position, path, expected, found in fields:
            if path in varying or _INCIDENTAL.search(path) or any(fnmatchcase(path, f"*{end}") for end in ignored):
                continue
            call = trace["calls"][position]
            if call["is_turn"] and expected is not None and path != f"{call['op']}.done":
                compared[len(differences)] += 1
                rewards += path == f"{call['op']}.reward"
            if expected != found:
                differences[-1].append(Mismatch("value", trace, position, call["turn"], path, expected, found))
    confirmed = _beyond_chance(differences, len(loaded), len(alone))
    signs = [name for name in _SIGNS_OF_RESET if _holds_alone(name, alone)]
    mismatches, unconfirmed = [], []
    for trace, differing in [*zip(loaded, differences, strict=True), *((trace, []) for trace in alone)]:
        certain = [*_late_replies(trace), *_resets(trace, signs), *(d for d in differing if d.field in confirmed)]
        if certain:
            mismatches.append(min(certain, key=lambda mismatch: mismatch.position))
        elif differing:
            unconfirmed.append(differing[0])
    for found_ones in (mismatches, unconfirmed):
        found_ones.sort(key=lambda mismatch: (mismatch.position, len(str(mismatch.found))))
    return Comparison(mismatches, unconfirmed, sorted(varying), compared.total(), rewards, len(compared), bool(signs))


def foreign_sightings(traces: Sequence[Trace]) -> list[tuple[Trace, int]]:
    """Each reply that held another session's marker, as its trace and position. Earliest first."""
    seen = [(trace, position) for trace in traces for position, call in enumerate(trace["calls"]) if call["foreign"]]
    return sorted(seen, key=lambda sighting: sighting[1])


def _fields(reference: Trace, trace: Trace) -> Iterator[tuple[int, str, Any, Any]]:
    for position, (expected, found) in enumerate(zip(reference["calls"], trace["calls"], strict=False)):
        # An action chosen from an observation follows that observation's randomness, and so does all that comes after.
        if (expected["op"], expected["request"]) != (found["op"], found["request"]):
            return
        for path, one, other in pair_fields(expected["reply"], found["reply"], found["op"]):
            yield position, path, one, other


def _beyond_chance(differences: Sequence[Sequence[Mismatch]], loaded: int, alone: int) -> set[str]:
    """The fields that differed in so many loaded sessions, and in no lone one, that chance is no explanation."""
    sessions = Counter(path for differing in differences for path in {mismatch.field for mismatch in differing})
    return {path for path, count in sessions.items() if (loaded / (loaded + alone)) ** count <= _CHANCE}


def _state_changes(trace: Trace, name: str) -> Iterator[tuple[int, Call, Any, Any]]:
    """One field of the state, from each look at it to the next, until the env says `done`."""
    looks = []
    for position, call in enumerate(trace["calls"]):
        if call["reply"]["done"]:
            break
        if call["op"] == "state" and (value := call["reply"]["observation"].get(name)) is not None:
            looks.append((position, call, value))
    for (_, _, before), (position, call, after) in pairwise(looks):
        yield position, call, before, after


def _holds_alone(name: str, alone: Sequence[Trace]) -> bool:
    """Whether the env keeps this field as a state should. Some make up a new episode id at every look."""
    signs = [_SIGNS_OF_RESET[name](*change[2:]) for trace in alone for change in _state_changes(trace, name)]
    return 2 * sum(signs) < len(signs)


def _resets(trace: Trace, names: Sequence[str]) -> Iterator[Mismatch]:
    for name in names:
        for position, call, before, after in _state_changes(trace, name):
            if _SIGNS_OF_RESET[name](before, after):
                yield Mismatch("silent_reset", trace, position, call["turn"], name, before, after)


def _late_replies(trace: Trace) -> Iterator[Mismatch]:
    if (turn := trace["late_turn"]) is not None:
        yield Mismatch("late_reply", trace, len(trace["calls"]), turn, "reply", "the state", "the previous reply")
