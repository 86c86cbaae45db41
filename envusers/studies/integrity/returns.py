"""Compares the return of each play with that of the same script alone, and with that in its log."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from envusers.analysis.replay import same_reward
from envusers.studies.integrity.compare import CHANCE, chance_of
from envusers.studies.integrity.trace import Trace, by_script, real_differences


@dataclass
class Returns:
    """Only plays that ended ok are compared, because a failure is counted as a failure."""

    alone: dict[int, float | None] = field(default_factory=dict)
    """The first return of each script alone."""
    repeated: set[int] = field(default_factory=set)
    """The scripts that were played alone at least twice."""
    unrepeatable: set[int] = field(default_factory=set)
    """Those of them that get different returns, or miss their logged one while their replies vary."""
    under_load: list[Trace] = field(default_factory=list)
    """The plays under load whose return is not the one that their script always gets alone."""
    is_sure: bool = False
    """Whether those are too many for an env that goes wrong at random, whatever the load."""
    alone_too: list[Trace] = field(default_factory=list)
    """The plays under load whose return is not the log's, and is the one that they always get alone."""
    lost: list[Trace] = field(default_factory=list)
    """The plays that earned less than their log, without those of unrepeatable scripts."""


def logged_reward(trace: Trace) -> float | None:
    return trace["replay"]["logged_reward"] if trace["ok"] and trace["replay"] else None


def differs_from_log(trace: Trace) -> bool:
    return (logged := logged_reward(trace)) is not None and not same_reward(logged, trace["reward"])


def earned_less(trace: Trace) -> bool:
    return differs_from_log(trace) and (trace["reward"] or 0) < (logged_reward(trace) or 0)


def compare_returns(
    alone: Sequence[Trace], loaded: Sequence[Trace], ignored: Sequence[str], changed: Collection[int]
) -> Returns:
    """`changed` holds the scripts whose return changed once and for all. That does not make them unrepeatable."""
    plays = by_script(trace for trace in alone if trace["ok"])
    found = Returns({script: each[0]["reward"] for script, each in plays.items()})
    found.repeated = {script for script, each in plays.items() if len(each) > 1}
    steady = {
        script
        for script in found.repeated
        if all(same_reward(play["reward"], found.alone[script]) for play in plays[script])
    }
    varying = {
        script: {
            path for play in plays[script][1:] for _, path, *_ in real_differences(plays[script][0], play, ignored)
        }
        for script in steady
        if logged_reward(plays[script][0]) is not None
    }
    # A field that also varies in episodes that keep their reward does not explain why others lose theirs.
    kept = (script for script in varying if found.alone[script] and not differs_from_log(plays[script][0]))
    harmless = {path for script in kept for path in varying[script]}
    other_task = {
        script for script, paths in varying.items() if paths - harmless and differs_from_log(plays[script][0])
    }
    found.unrepeatable = (found.repeated - steady - set(changed)) | other_task
    steady -= other_task
    for play in (trace for trace in loaded if trace["ok"] and trace["script"] in steady):
        if not same_reward(play["reward"], found.alone[play["script"]]):
            found.under_load.append(play)
        elif differs_from_log(play):
            found.alone_too.append(play)
    if suspects := len({play["script"] for play in found.under_load}):
        # In a random env, any of the scripts that vary could have seemed steady in its few plays alone.
        choices = math.comb(suspects + len(found.unrepeatable), suspects)
        found.is_sure = choices * chance_of(found.under_load, len(loaded), plays) <= CHANCE
    found.lost = [play for play in (*loaded, *alone) if earned_less(play) and play["script"] not in found.unrepeatable]
    return found
