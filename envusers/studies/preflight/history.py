"""Relates failures to the rate of calls and to the calls so far, over all runs of a preflight. No I/O happens here.

One part sees only its own load, but a quota or a wear that another part has used up shows in all of them.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from envusers.core.failures import RATE_FAILURES
from envusers.core.findings import Finding, finding
from envusers.core.records import TURN_OPERATIONS, EpisodeRecord, describe_failure
from envusers.core.results import TimeRow, succeeded
from envusers.core.text import counted, one_line
from envusers.studies.preflight.plan import ThinkingEpisodes

_PERIOD_S = 60
_FEWEST_EPISODES = 20
_FEWEST_RUNS = 3
_LEAST_WORN_S = 20


class PastRun(NamedTuple):
    folder: str
    began_s: float
    """The time on one clock for all runs, from which the times of its episodes and rows count."""
    episodes: Sequence[EpisodeRecord]
    rows: Sequence[TimeRow]


def history_findings(runs: Sequence[PastRun], sessions: int, workload: ThinkingEpisodes) -> Iterator[Finding]:
    ended = sorted(
        ((run, each) for run in runs for each in run.episodes if each["outcome"] in ("ok", "failed")),
        key=lambda pair: pair[0].began_s + pair[1]["end_s"],
    )
    if found := _rate_limit(runs, ended, sessions, workload) or _worn_out(ended):
        yield found


def _rate_limit(
    runs: Sequence[PastRun], ended: Sequence[tuple[PastRun, EpisodeRecord]], sessions: int, workload: ThinkingEpisodes
) -> Finding | None:
    # The part `capacity` judges its own refusals, and those at a session's start, which may be about their number.
    refused = [
        (run, failure)
        for run, each in ended
        if (failure := each.get("failure"))
        and not run.folder.startswith("capacity/")
        and failure["code"] in RATE_FAILURES
        and failure["phase"] in (*TURN_OPERATIONS, "verify")
    ]
    if not refused:
        return None
    run, failure = refused[0]
    op = failure["phase"]
    answered = sorted(
        (each.began_s + row["t_s"], succeeded(calls))
        for each in runs
        for row in each.rows
        if (calls := row["ops"].get(op))
    )
    times_s, totals = [at_s for at_s, _ in answered], [0, *accumulate(count for _, count in answered)]
    # A row counts the calls of the second before it, so the window is a little shorter than the period.
    ends = (bisect_right(times_s, at_s + _PERIOD_S - 2) for at_s in times_s)
    most = max((totals[end] - totals[start] for start, end in enumerate(ends)), default=0)
    need = ""
    if workload.think_mean_s and workload.most_turns:
        each_s = workload.think_mean_s * (1 if op in TURN_OPERATIONS else workload.most_turns)
        need = (
            f" With your think times, {counted(sessions, 'session')} need {sessions * _PERIOD_S / each_s:,.0f} a "
            "minute or more, and most of a step's calls may come at once."
        )
    return finding(
        "rate_limit",
        f"The limit is a rate of calls, and not a number of sessions. The server accepted up to "
        f"{counted(most, f'{op} call')} in a minute, and refused others with "
        f"{one_line(describe_failure(failure), 200)}.{need}",
        run=run.folder,
        op=op,
        calls=most,
        period_s=_PERIOD_S,
    )


def _worn_out(ended: Sequence[tuple[PastRun, EpisodeRecord]]) -> Finding | None:
    """Notice that every episode has failed since some point, in runs of all sizes."""
    since = list(takewhile(lambda pair: pair[1]["outcome"] == "failed", reversed(ended)))[::-1]
    before = ended[: len(ended) - len(since)]
    if len(since) < _FEWEST_EPISODES or len({run.folder for run, _ in since}) < _FEWEST_RUNS or not before:
        return None
    (run, first), (last_run, last) = since[0], since[-1]
    span_s, failure = last_run.began_s + last["end_s"] - run.began_s - first["end_s"], last.get("failure")
    if span_s < _LEAST_WORN_S or failure is None:
        return None
    turns = sum(each.get("turns", 0) for _, each in before)
    return finding(
        "server_worn_out",
        f"The server worked for about {counted(turns, 'turn')}. All {len(since):,} episodes of the {span_s:.0f} s "
        f"after that failed, whatever the load. The last failed with {one_line(describe_failure(failure), 200)}.",
        run=run.folder,
    )
