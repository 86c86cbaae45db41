"""Finds what changed for good: a script that always got one reply or reward at first, and then always another."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from envusers.analysis.replay import same_reward
from envusers.core.findings import Finding, finding
from envusers.core.text import counted
from envusers.studies.integrity.compare import CHANCE, Mismatch
from envusers.studies.integrity.examples import RETURN, describe_mismatch, example_of
from envusers.studies.integrity.trace import Trace, by_script, real_differences

_FEWEST_PLAYS_SINCE = 4
"""A clock agrees with itself in two quick plays, and these show that the new value stays."""


class _Switch(NamedTuple):
    """One script's change in one field."""

    first: Mismatch
    before: int
    since: int


@dataclass(frozen=True)
class Change:
    field: str
    switches: list[_Switch]

    @property
    def scripts(self) -> set[int]:
        return {each.first.trace["script"] for each in self.switches}

    @property
    def fell(self) -> list[Mismatch]:
        """The scripts whose return is lower than it was."""
        firsts = (each.first for each in self.switches if self.field == RETURN)
        return [first for first in firsts if (first.found or 0) < (first.expected or 0)]

    @property
    def may_be_warm_up(self) -> bool:
        """Whether just one play was different, and that was not for the better."""
        return sum(each.before for each in self.switches) == 1 and not self.fell

    @property
    def is_sure(self) -> bool:
        """Whether an env that is only random would hardly put all plays of the one kind before those of the other."""
        orders = math.prod(math.comb(each.before + each.since, each.before) for each in self.switches)
        return 1 / orders <= CHANCE and max(each.since for each in self.switches) >= _FEWEST_PLAYS_SINCE


def changes_in(alone: Sequence[Trace], ignored: Sequence[str]) -> list[Change]:
    """`alone` is in the order of playing. The return comes first, and then the fields that take the fewest calls."""
    switches: dict[str, list[_Switch]] = defaultdict(list)
    random_fields = set()
    for plays in by_script(trace for trace in alone if trace["ok"]).values():
        differences = [_differences(plays[0], play, ignored) for play in plays]
        for field in {field for each in differences for field in each}:
            before = next(number for number, each in enumerate(differences) if field in each)
            if any(field in _differences(plays[before], play, ignored) for play in plays[before + 1 :]):
                random_fields.add(field)
            else:
                switches[field].append(_Switch(differences[before][field], before, len(plays) - before))
    changes = [Change(field, found) for field, found in switches.items() if field not in random_fields]
    return sorted(changes, key=lambda change: (change.field != RETURN, change.switches[0].first.position, change.field))


def _differences(reference: Trace, trace: Trace, ignored: Sequence[str]) -> dict[str, Mismatch]:
    """The first difference in each field."""
    found: dict[str, Mismatch] = {}
    for position, path, one, other in real_differences(reference, trace, ignored):
        found.setdefault(path, Mismatch("value", trace, position, trace["calls"][position]["turn"], path, one, other))
    if not same_reward(reference["reward"], trace["reward"]):
        found[RETURN] = return_mismatch(trace, reference["reward"])
    return found


def return_mismatch(trace: Trace, expected: float | None) -> Mismatch:
    turn = trace["calls"][-1]["turn"] if trace["calls"] else 0
    return Mismatch("value", trace, len(trace["calls"]), turn, RETURN, expected, trace["reward"])


def change_example(changes: Sequence[Change]) -> dict[str, Any] | None:
    sure = (change for change in changes if change.is_sure and not change.may_be_warm_up)
    return next((example_of((change.fell or [change.switches[0].first])[0]) for change in sure), None)


def change_findings(changes: Sequence[Change]) -> Iterator[Finding]:
    """Yield at most one finding, since one broken thing shows in many fields."""
    ranked = (change for change in changes if change.is_sure or change.fell)
    if (change := min(ranked, key=lambda each: (not each.is_sure, each.may_be_warm_up), default=None)) is None:
        return
    first = (change.fell or [change.switches[0].first])[0]
    example = describe_mismatch(example_of(first), ("at first", "ever after"))
    scripts = counted(len(change.fell or change.switches), "episode")
    if not change.is_sure:
        message = f"{scripts} earned less later than at first, in too few plays to rule out chance: {example}."
        yield finding("integrity_unclear", message, remedy="Raise --time-limit, so that they are played more often.")
    elif change.fell:
        message = f"{scripts} earned a reward at first, and less from some point on, even alone: {example}."
        remedy = "Look for a quota that ran out, or for state that an episode broke. Restart the server to test again."
        yield finding("rewards_lost", message, remedy=remedy)
    else:
        message = f"{scripts} got other replies from some point on, even alone and on new sessions: {example}."
        yield finding("state_corrupted", message, severity="warning" if change.may_be_warm_up else None)
