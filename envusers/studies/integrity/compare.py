"""Compares scripts played among other sessions with the same scripts played alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from envusers.studies.integrity.trace import Trace, TracedCall, by_script, is_left_out, paired_replies

CHANCE = 0.005
"""A difference counts only if the env's own randomness would give it at most this often."""
_SIGNS_OF_RESET: dict[str, Callable[[Any, Any], bool]] = {
    "episode_id": lambda before, after: before != after,
    "step_count": lambda before, after: isinstance(before, int) and isinstance(after, int) and after < before,
}


@dataclass(frozen=True)
class Mismatch:
    """This is the first thing that went wrong in one session."""

    kind: str
    """This is `value`, `silent_reset`, `late_reply`, or `marker` for an earlier episode's marker."""
    trace: Trace
    position: int
    """This is the index of the call in the trace."""
    turn: int
    field: str
    expected: Any
    found: Any


@dataclass(frozen=True)
class TraceComparison:
    mismatches: list[Mismatch]
    """Those that took the fewest calls come first."""
    unconfirmed: list[Mismatch]
    """These differences are so rare that the env's own randomness could explain them."""
    varying: list[str]
    """These fields differ between sessions played alone, so they are not compared."""
    compared: int
    """This counts the values in the replies to turns, apart from the done flags."""
    rewards_compared: int
    sessions_compared: int
    resets_watched: bool


def compare(
    alone: Sequence[Trace],
    loaded: Sequence[Trace],
    ignored: Sequence[str] = (),
    differs: Callable[[str, Any, Any], bool] = lambda path, expected, found: expected != found,
) -> TraceComparison:
    repeated = {script: plays for script, plays in by_script(alone).items() if len(plays) > 1}
    references = {script: max(plays, key=lambda trace: len(trace["calls"])) for script, plays in repeated.items()}
    replays = (trace for plays in repeated.values() for trace in plays)
    varying = {
        path for t in replays for _, path, one, other in paired_replies(references[t["script"]], t) if one != other
    }
    differences: list[list[Mismatch]] = []
    compared: Counter[int] = Counter()
    rewards = 0
    for trace in loaded:
        differences.append([])
        fields = paired_replies(references[trace["script"]], trace) if trace["script"] in repeated else ()
        for position, path, expected, found in fields:
            if path in varying or is_left_out(path, ignored):
                continue
            call = trace["calls"][position]
            if call["is_turn"] and expected is not None and path != f"{call['op']}.done":
                compared[len(differences)] += 1
                rewards += path == f"{call['op']}.reward"
            if differs(path, expected, found):
                differences[-1].append(Mismatch("value", trace, position, call["turn"], path, expected, found))
    confirmed = _beyond_chance(differences, len(loaded), repeated)
    signs = [name for name in _SIGNS_OF_RESET if _is_stable_alone(name, alone)]
    mismatches, unconfirmed = [], []
    for trace, differing in [*zip(loaded, differences, strict=True), *((trace, []) for trace in alone)]:
        certain = [*_late_replies(trace), *_resets(trace, signs), *(d for d in differing if d.field in confirmed)]
        if certain:
            mismatches.append(min(certain, key=lambda mismatch: mismatch.position))
        elif differing:
            unconfirmed.append(differing[0])
    for found_ones in (mismatches, unconfirmed):
        found_ones.sort(key=lambda mismatch: (mismatch.position, len(str(mismatch.found))))
    return TraceComparison(
        mismatches, unconfirmed, sorted(varying), compared.total(), rewards, len(compared), bool(signs)
    )


def foreign_sightings(traces: Sequence[Trace]) -> list[tuple[Trace, int]]:
    """Return the trace and position of each reply that held another session's marker, the earliest first."""
    seen = [(trace, position) for trace in traces for position, call in enumerate(trace["calls"]) if call["foreign"]]
    return sorted(seen, key=lambda sighting: sighting[1])


def chance_of(differing: Sequence[Trace], loaded: int, alone: Mapping[int, Sequence[Trace]]) -> float:
    """How likely it is, if load has no effect, that all these plays are among the `loaded` ones and none was alone."""
    plays_alone = sum(len(alone[script]) for script in {trace["script"] for trace in differing})
    return math.prod((loaded - taken) / (loaded + plays_alone - taken) for taken in range(len(differing)))


def _beyond_chance(
    differences: Sequence[Sequence[Mismatch]], loaded: int, alone: Mapping[int, Sequence[Trace]]
) -> set[str]:
    """Return the fields that never differed alone, and differed under load too often for chance."""
    sessions = defaultdict(list)
    for differing in differences:
        for path in {mismatch.field for mismatch in differing}:
            sessions[path].append(differing[0].trace)
    return {path for path, traces in sessions.items() if chance_of(traces, loaded, alone) <= CHANCE}


def _state_changes(trace: Trace, name: str) -> Iterator[tuple[int, TracedCall, Any, Any]]:
    """Yield each pair of consecutive values of one field of the state, until the env says `done`."""
    readings = []
    for position, call in enumerate(trace["calls"]):
        if call["reply"]["done"]:
            break
        if call["op"] == "state" and (value := call["reply"]["observation"].get(name)) is not None:
            readings.append((position, call, value))
    for (_, _, before), (position, call, after) in pairwise(readings):
        yield position, call, before, after


def _is_stable_alone(name: str, alone: Sequence[Trace]) -> bool:
    """Return whether the field can reveal a reset. Some envs make up a new episode id in every reply."""
    signs = [_SIGNS_OF_RESET[name](*change[2:]) for trace in alone for change in _state_changes(trace, name)]
    return 2 * sum(signs) < len(signs)


def _resets(trace: Trace, names: Sequence[str]) -> Iterator[Mismatch]:
    for name in names:
        for position, call, before, after in _state_changes(trace, name):
            if _SIGNS_OF_RESET[name](before, after):
                yield Mismatch("silent_reset", trace, position, call["turn"], name, before, after)


def _late_replies(trace: Trace) -> Iterator[Mismatch]:
    if late := trace["late_call"]:
        yield Mismatch(
            "late_reply", trace, len(trace["calls"]), late["turn"], "reply", "the state", "the previous reply"
        )
