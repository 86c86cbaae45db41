"""The warnings about a run's errors, and about the limits of the trainer's own client."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from envusers.analysis.blame import RULINGS
from envusers.analysis.refusals import MOSTLY, explain_refusals, quote, refused_share
from envusers.analysis.replay import replay_warnings
from envusers.analysis.upper_bounds import upper_bound_warnings
from envusers.core.findings import RunWarning
from envusers.core.results import Summary
from envusers.core.settings import Settings
from envusers.core.text import counted, duration
from envusers.core.warnings import warning
from envusers.workload.actions import unmatched_patterns

if TYPE_CHECKING:
    from envusers.analysis.summary import Measurements


def find_warnings(summary: Summary, settings: Settings, measured: "Measurements") -> Iterator[RunWarning]:
    yield from replay_warnings(summary.get("replay"))
    # Without a turn or a list of tools, a reset may have failed before the server could list any.
    if (measured.tool_names or measured.turns) and (unmatched := [*unmatched_patterns(settings, measured.tool_names)]):
        yield warning("unknown_tool_name", " ".join(unmatched))
    if (refused := refused_share(summary)) > MOSTLY:
        yield warning(
            "mostly_refused",
            f"The server refused {refused:.0%} of the turns as the agent's errors, and a refusal costs it little work. "
            + explain_refusals(summary, settings),
        )
    if doubtful := [row for row in summary.get("errors", []) if RULINGS[row["evidence"]].is_doubtful]:
        yield warning(
            "blame_unclear",
            f"{counted(sum(row['count'] for row in doubtful), 'call')} ended with an error that may be the server's "
            f"fault, and did not fail the run. The most common one was {quote(doubtful[0])}. Say whose fault it is "
            "with --agent-error or --server-error.",
        )
    if broken := next(_broken_limits(summary, measured), None) or next(_missed_pongs(measured), None):
        yield warning("client_would_fail", broken)
    yield from upper_bound_warnings(measured.tally.ops)


def _missed_pongs(measured: "Measurements") -> Iterator[str]:
    """Yield a message for each silence that was long enough to break the official client's pings.

    A run sends no pings by default, so the evidence is that the server sent none of its own.
    """
    for host, client in measured.official_clients.items():
        for op, calls in measured.tally.hosts.get(host, {}).items():
            if client.ping_s and client.pong_s and calls.longest_silence_s > client.ping_s + client.pong_s:
                yield (
                    f"During a {op}, the server sent nothing for {duration(calls.longest_silence_s * 1000)}, not even "
                    f"a ping. Unless its pings are turned off or rare, its event loop was blocked, and {client.name} "
                    f"drops a session when a pong takes over {client.pong_s:g} s. Run with --official-client to find "
                    f"out. Then move blocking work out of async methods, or raise {client.ping_setting} in the trainer."
                )


def _broken_limits(summary: Summary, measured: "Measurements") -> Iterator[str]:
    for host, client in measured.official_clients.items():
        for op, calls in summary["hosts"][host]["ops"].items() if host in summary["hosts"] else ():
            limit_s, setting = client.limit_of(op)
            slowest_s = max((calls["ms"]["max"] or 0) / 1000, measured.longest_unanswered_s.get(op, 0.0))
            if limit_s is not None and slowest_s > limit_s and op != "close":
                yield (
                    f"The slowest {op} took {duration(slowest_s * 1000)}, but {client.name} gives up after "
                    f"{limit_s:g} s. Raise {setting} in the trainer, or make the server quicker. --official-client "
                    "counts the episodes that it would lose."
                )
