"""How many of a run's turns the server refused as the agent's errors."""

from envusers.analysis.blame import RULINGS
from envusers.core.records import TURN_OPERATIONS
from envusers.core.results import ErrorRow, Summary
from envusers.core.settings import Settings
from envusers.core.text import one_line

MOSTLY = 0.5
NEARLY_ALL = 0.9


def refused_share(summary: Summary) -> float:
    """A call that was refused in a replayed log too is left out, since the server did what it did before."""
    turns = [summary["ops"][op] for op in TURN_OPERATIONS if op in summary["ops"]]
    answered = sum(calls["count"] - calls["unanswered"] for calls in turns)
    logged = sum(row["refused_in_log"] for row in _refusals(summary))
    return (sum(calls["agent_errors"] for calls in turns) - logged) / answered if answered else 0.0


def explain_refusals(summary: Summary, settings: Settings) -> str:
    """Return sentences that quote the most common refusal and say what to do."""
    row = max(_refusals(summary), key=lambda row: row["count"] - row["refused_in_log"], default=None)
    if settings.replay:
        remedy = "The log shows no such refusal, so check that the server and the tasks are those of the log."
    else:
        remedy = "Correct --action." if settings.action else "Correct the calls, or give good ones with --action."
    return f"The most common refusal was {quote(row)}. {remedy}" if row else remedy


def quote(row: ErrorRow) -> str:
    return f'in {row["tool"] or row["op"]}: "{one_line(row["words"], 120)}"'


def _refusals(summary: Summary) -> list[ErrorRow]:
    rows = (row for row in summary.get("errors", []) if row["op"] in TURN_OPERATIONS and row["blamed"] != "server")
    return [row for row in rows if not RULINGS[row["evidence"]].is_success]
