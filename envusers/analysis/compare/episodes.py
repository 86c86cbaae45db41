"""Compares what the episodes of two runs came to: failures, returns, the server's memory and the cost per step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median, pvariance

from envusers.analysis.compare.changes import Change, Counts, Figure, Limits, Side, ratio_change, share_figure
from envusers.core.records import turn_operations

_SURE_Z, _LIKELY_Z = 2.33, 1.64
"""These are one-sided chances of 1% and 5%."""
_LIKELY = 0.05
_LEAST_MEMORY_SHARE, _LEAST_MEMORY_BYTES = 0.2, 32e6
"""The memory of one server differs by up to this much from run to run."""
_MANY_TIMES = 3
_PAUSE_S = 0.25


def episode_figures(a: Side, b: Side, limits: Limits) -> Iterator[Figure]:
    yield from _ratios(a, b, limits.tolerance)
    yield from _returns(a, b, limits.tolerance)
    yield from _memory(a, b, limits.tolerance)
    yield from _step_cost(a, b, limits)


def _ratios(a: Side, b: Side, tolerance: float) -> Iterator[Figure]:
    def failures(side: Side) -> Counts:
        episodes = side.summary["episodes"]
        return episodes["failed"], episodes["ok"] + episodes["failed"]

    def agent_errors(side: Side) -> Counts:
        turns = [side.tally.ops[op] for op in turn_operations(side.tally.ops)]
        return sum(calls.agent_errors for calls in turns), sum(calls.ms.count for calls in turns)

    failed = share_figure("episodes", "failed", "ratio", failures(a), failures(b), tolerance)
    yield replace(failed, is_suspect=ratio_change(failures(a), failures(b), 1, _LIKELY) == "worse")
    # A server that refuses actions, or answers with an error or nothing, is quick. That is no gain in speed.
    yield share_figure("turns", "with an agent error", "ratio", agent_errors(a), agent_errors(b), tolerance)
    for kind, words in (("errors", "with an error in the reply"), ("empty", "with an empty reply")):
        before, after = (
            (sum(n[kind] for n in replies), sum(n["count"] for n in replies))
            for replies in (side.summary["replies"].values() for side in (a, b))
        )
        if before[1] and (before[0] or after[0]):
            # The turns of one episode resemble each other, so only a doubling counts.
            yield share_figure("turns", words, "ratio", before, after, max(1, tolerance))


def _returns(a: Side, b: Side, tolerance: float) -> Iterator[Figure]:
    """The episodes of a group play one task, so a group is one observation."""
    first, second = ({group: fmean(values) for group, values in side.returns.items()} for side in (a, b))
    before, after = (fmean(groups.values()) if groups else None for groups in (first, second))
    figure = Figure("mean", "return", "returns", before, after, "unchanged", "number")
    if before is None or after is None:
        if before or after:
            yield replace(figure, change="new" if before is None else "missing", is_suspect=before is not None)
        return
    if abs(after - before) <= tolerance * abs(before) or math.isclose(before, after, abs_tol=1e-9):
        yield figure
        return
    # With one seed or one log, the groups of the same number made the same calls.
    same_calls = a.description["seed"] == b.description["seed"] or a.description["settings"]["replay"]
    if same_calls and 2 * len(first.keys() & second.keys()) >= max(len(first), len(second)):
        z = _paired_z(first, second)
    else:
        z = _z(list(first.values()), list(second.values()))
    change: Change = "worse" if z <= -_SURE_Z else "higher" if z >= _SURE_Z else "unclear"
    yield replace(figure, change=change, is_suspect=z <= -_LIKELY_Z and before - after > abs(before) / 2)


def _memory(a: Side, b: Side, tolerance: float) -> Iterator[Figure]:
    for kind in ("pss", "rss"):
        before, after = (side.summary["server"][f"{kind}_peak_bytes"] for side in (a, b))
        if before and after:
            low, high = sorted((before, after))
            change: Change = "unchanged" if high <= low * (1 + tolerance) else "unclear"
            if high - low > max(_LEAST_MEMORY_BYTES, low * max(tolerance, _LEAST_MEMORY_SHARE)):
                change = "worse" if after > before else "better"
            yield Figure("server", f"{kind.upper()} peak", "memory", before, after, change, "bytes")
            return


def _step_cost(a: Side, b: Side, limits: Limits) -> Iterator[Figure]:
    """A step waits for its slowest episode. With few steps, the episodes show whether such waits became common."""
    first, second = ([step["env_cost_s"] for step in side.summary["rl_steps"]] for side in (a, b))
    if not (first and second):
        return
    before, after = fmean(first), fmean(second)
    low, high = sorted((before, after))
    figure = Figure("env cost", "per step", "cost", before, after, "unchanged", "s")
    if high - low <= max(low * limits.tolerance, limits.floor_ms / 1000):
        yield figure
        return
    is_large = high > max(_MANY_TIMES, 1 + limits.tolerance) * low + _PAUSE_S + limits.stall_ms / 1000
    is_sure = abs(_z(first, second)) >= _SURE_Z and high - low > limits.stall_ms / 1000
    if is_large and a.env_s and b.env_s:
        slow_s = min(median(a.env_s), median(b.env_s)) + (high - low) / 2
        slow = [(sum(seconds > slow_s for seconds in side.env_s), len(side.env_s)) for side in (a, b)]
        is_sure |= ratio_change(slow[0], slow[1], 1, _LIKELY) == ("worse" if after > before else "better")
    change: Change = "unclear" if not is_sure else "worse" if after > before else "better"
    yield replace(figure, change=change, is_suspect=is_large and after > before)


def _z(first: Sequence[float], second: Sequence[float]) -> float:
    """The rise of the mean, in standard deviations of the rises that shuffling the values between the runs gives."""
    count = len(first) + len(second)
    variance = pvariance([*first, *second]) * count / (count - 1) * (1 / len(first) + 1 / len(second))
    return (fmean(second) - fmean(first)) / math.sqrt(variance) if variance else 0.0


def _paired_z(first: Mapping[int, float], second: Mapping[int, float]) -> float:
    """The same for pairs, where chance decides only which of the two values is in which run."""
    rises = [second[key] - first[key] for key in first.keys() & second.keys()]
    return sum(rises) / math.hypot(*rises) if any(rises) else 0.0
