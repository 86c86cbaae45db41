"""Builds a summary for a run that was killed before it wrote one."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.measurements import Measurements
from envusers.analysis.summary import figures_of
from envusers.core.findings import Finding, finding, outcome_of
from envusers.core.records import OUTCOMES
from envusers.core.results import EpisodeFigures, RunFigures, Summary
from envusers.core.text import counted, duration

_BATCH = 10_000


def recover_summary(
    description: Mapping[str, Any],
    checkpoint: Summary | None,
    episodes: Iterator[Any],
    rows: Iterable[Mapping[str, Any]],
) -> Summary:
    """Episodes, turns and peaks come from the lines on disk, which can be newer than the `checkpoint`.

    All other figures are the checkpoint's.

    Thresholds are not judged, because part of a run proves nothing about the whole.
    """
    totals = EpisodeTotals(description["settings"]["group_size"])
    while batch := list(islice(episodes, _BATCH)):
        totals.add(batch)
    measured = Measurements(totals, description["seed"])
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

    run = figures_of(measured)
    if checkpoint:
        run = _with_newer_lines(checkpoint, run, totals.summarise(measured.started, measured.groups))
    else:
        run["generator"].update({"cpu_s": None, "rss_peak_bytes": None})
        run["agent_errors"] = None
    run["hosts"] = {
        host: {
            "episodes": {outcome: totals.hosts[host][outcome] for outcome in OUTCOMES},
            "ops": run["hosts"][host]["ops"] if host in run["hosts"] else {},
        }
        for host in sorted({*run["hosts"], *totals.hosts})
    }
    return {**run, **outcome_of(_findings(run, checkpoint), doubts_first=True)}


def _with_newer_lines(checkpoint: RunFigures, lines: RunFigures, episodes: EpisodeFigures) -> RunFigures:
    of_calls = {key: checkpoint["rates"][key] for key in ("agent_error_ratio", "effective_concurrency")}
    return {
        **checkpoint,
        **episodes,
        "wall_s": lines["wall_s"],
        "sessions": lines["sessions"],
        "turns": lines["turns"],
        "rates": lines["rates"] | of_calls,
        "server": checkpoint["server"] | lines["server"],
        "thresholds": [],
    }


def _findings(run: RunFigures, checkpoint: Summary | None) -> Iterator[Finding]:
    yield finding(
        "run_broken",
        "The run did not end: it was killed, or it is still going. No threshold is judged. "
        + (
            f"Latency totals are those of its last checkpoint, at {duration(checkpoint['wall_s'] * 1000)}."
            if checkpoint
            else "It had written no checkpoint yet, so there are no latency totals."
        ),
    )
    if failed := run["episodes"]["failed"]:
        started = run["episodes"]["started"]
        message = f"{failed:,} of {counted(started, 'episode')} had failed."
        yield finding("episodes_failed", message, count=failed, of=started)
    # These were about the run as far as it had come, and what they saw may have changed since.
    outdated = ("episodes_failed", "threshold_missed", "threshold_undecided", "nothing_measured", "strict")
    for found in checkpoint["findings"] if checkpoint else ():
        if found["code"] not in (*outdated, "run_failed", "run_invalid"):
            yield found
