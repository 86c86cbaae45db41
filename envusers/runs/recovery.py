"""Builds a summary for a run that was killed before it wrote one."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.summary import Measurements, summarise
from envusers.core.records import OUTCOMES
from envusers.core.settings import Settings
from envusers.core.text import counted, duration

_BATCH = 10_000
_ONLY_IN_A_CHECKPOINT = ("notes", "ops", "tools", "measures", "agent_errors", "generator", "arrivals", "rl_steps")
_ONLY_IN_CHECKPOINT_RATES = ("agent_error_ratio", "effective_concurrency")


def recover_summary(
    description: Mapping[str, Any],
    checkpoint: Mapping[str, Any] | None,
    episodes: Iterator[Any],
    rows: Iterable[Mapping[str, Any]],
) -> dict[str, Any]:
    """Episodes, turns and peaks come from the lines on disk, which can be newer than the `checkpoint` summary.

    Thresholds are not judged, because part of a run proves nothing about the whole.
    """
    totals = EpisodeTotals(description["settings"]["group_size"])
    while batch := list(islice(episodes, _BATCH)):
        totals.add(batch)
    measured = Measurements(totals)
    if checkpoint:
        measured.sessions_peak = checkpoint["sessions"]["peak"]
        measured.started, measured.turns = checkpoint["episodes"]["started"], checkpoint["turns"]["count"]
        measured.wall_s = checkpoint["wall_s"]
        measured.groups = checkpoint["groups"]["count"] if checkpoint["groups"] else 0
    for row in rows:
        measured.server.add(row["server"])
        measured.sessions_peak = max(measured.sessions_peak, row["sessions"])
        measured.started = max(measured.started, row["episodes"]["started"])
        measured.turns = max(measured.turns, row["turns"])
        measured.wall_s = max(measured.wall_s, row["t_s"])
    if checkpoint:
        measured.server.include(checkpoint["server"])
    # An episode is written just before the row that counts it, so the rows may be behind.
    measured.started = max(measured.started, totals.outcomes.total())
    # With several user classes some groups are short. Only the checkpoint counts those exactly.
    measured.groups = max(measured.groups, -(-measured.started // description["settings"]["group_size"]))

    summary = summarise(measured, Settings(), ())
    summary["generator"] = {**dict.fromkeys(summary["generator"]), "workers": []}
    summary["agent_errors"] = None
    if checkpoint:
        summary.update({key: checkpoint[key] for key in (*_ONLY_IN_A_CHECKPOINT, "step_cost")})
        summary["rates"].update({key: checkpoint["rates"][key] for key in _ONLY_IN_CHECKPOINT_RATES})
    known_hosts = checkpoint["hosts"] if checkpoint else {}
    summary["hosts"] = {
        host: {
            "episodes": {outcome: totals.hosts[host][outcome] for outcome in OUTCOMES},
            "ops": known_hosts[host]["ops"] if host in known_hosts else {},
        }
        for host in sorted({*known_hosts, *totals.hosts})
    }
    return {**summary, "verdict": "invalid", "reasons": _reasons(summary, checkpoint), "seed": description["seed"]}


def _reasons(summary: Mapping[str, Any], checkpoint: Mapping[str, Any] | None) -> list[str]:
    episodes = summary["episodes"]
    reasons = [
        "The run did not end: it was killed, or it is still going. No threshold is judged.",
        f"Latency totals are those of its last checkpoint, at {duration(checkpoint['wall_s'] * 1000)}."
        if checkpoint
        else "It had written no checkpoint yet, so there are no latency totals.",
    ]
    if episodes["failed"]:
        reasons.append(f"{episodes['failed']:,} of {counted(episodes['started'], 'episode')} had failed.")
    return reasons
