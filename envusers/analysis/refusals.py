"""Judges the errors that did not fail their episode."""

from collections.abc import Iterator

from envusers.analysis.blame import RULINGS
from envusers.core.findings import Finding, finding
from envusers.core.records import turn_operations
from envusers.core.results import ErrorRow, RunFigures, ended
from envusers.core.settings import Settings
from envusers.core.text import counted, one_line

MOSTLY = 0.5
NEARLY_ALL = 0.9


def error_findings(run: RunFigures, settings: Settings) -> Iterator[Finding]:
    ops = turn_operations(run["ops"])
    turns = [run["ops"][op] for op in ops]
    answered = sum(map(ended, turns))
    rows = [row for row in run["errors"] if row["op"] in ops and row["blamed"] != "server"]
    refusals = [row for row in rows if not RULINGS[row["evidence"]].is_success]
    # A call that was refused in a replayed log too is left out, since the server did what it did before.
    refused = sum(calls["agent_errors"] for calls in turns) - sum(row["refused_in_log"] for row in refusals)
    errors = refused + sum(_new(row) for row in rows if RULINGS[row["evidence"]].is_success and not _is_status(row))
    # One call of a vector user has a reply for each env.
    replies = max(answered, sum(n["count"] for name, n in run["replies"].items() if name in ops))
    errors = refused + (errors - refused) * answered // max(1, replies)
    if errors > NEARLY_ALL * answered and not settings.empty_args:
        yield finding(
            "mostly_errors",
            f"{errors:,} of {counted(answered, 'turn')} got an error, so almost no real work was measured."
            f"{_most_common(rows)}",
            remedy=_better_calls(settings) + " If they are right, the server is broken." * (errors > refused),
            count=errors,
            of=answered,
        )
        return
    if refused > MOSTLY * answered:
        yield finding(
            "mostly_refused",
            f"The server refused {refused / answered:.0%} of the turns as the agent's errors, and a refusal costs it "
            f"little work.{_most_common(refusals)}",
            remedy=_better_calls(settings),
            count=refused,
            of=answered,
        )
    if doubtful := [row for row in run["errors"] if RULINGS[row["evidence"]].is_doubtful]:
        count = sum(row["count"] for row in doubtful)
        yield finding(
            "blame_unclear",
            f"{counted(count, 'call')} ended with an error that may be the server's fault, and did not fail the run."
            f"{_most_common(doubtful)}",
            count=count,
        )


def _is_status(row: ErrorRow) -> bool:
    """An observation with `success: false` and no message may only say that the task is not solved yet."""
    return row["op"] == "step" and row["words"] == '"success": false'


def _new(row: ErrorRow) -> int:
    return row["count"] - row["refused_in_log"]


def _most_common(rows: list[ErrorRow]) -> str:
    if (row := max(rows, key=_new, default=None)) is None:
        return ""
    return f' The most common one was in {row["tool"] or row["op"]}: "{one_line(row["words"], 120)}".'


def _better_calls(settings: Settings) -> str:
    if settings.replay:
        return "The log shows no such error, so check that the server and the tasks are those of the log."
    return "Correct --action." if settings.action else "Correct the calls, or give good ones with --action or --replay."
