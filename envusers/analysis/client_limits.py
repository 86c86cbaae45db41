"""Says when a run broke a limit of the protocol's official client, which the trainer would use."""

from collections.abc import Iterator
from itertools import chain, islice

from envusers.analysis.measurements import Measurements
from envusers.core.findings import Finding, finding
from envusers.core.results import FailureRow, RunFigures
from envusers.core.settings import Settings
from envusers.core.text import duration


def client_findings(run: RunFigures, measured: Measurements, settings: Settings) -> Iterator[Finding]:
    # With --official-client the run sends the pings itself, and a missed pong fails its episode.
    inferred = () if settings.official_client else _missed_pongs(measured)
    return islice(chain(_broken_limits(run, measured), inferred), 1)


def timeout_remedy(row: FailureRow, measured: Measurements) -> str:
    """Return advice on a timeout. It also names the trainer's own deadline, which matters more than ours."""
    if row["code"] not in ("connect_timeout", "reply_timeout"):
        return ""
    for client in measured.official_clients.values():
        limit_s, setting = client.limit_of(row["phase"])
        if limit_s:
            return (
                f"If such waits are expected, raise that option, and also {setting} in the trainer: {client.name} "
                f"waits {limit_s:g} s by default."
            )
    return "If such waits are expected, raise that option, and also the timeout of the trainer's own client."


def _missed_pongs(measured: Measurements) -> Iterator[Finding]:
    """A run sends no pings by default, so the evidence is that the server sent none of its own."""
    for host, client in measured.official_clients.items():
        for op, calls in measured.tally.hosts.get(host, {}).items():
            if client.ping_s and client.pong_s and calls.longest_silence_s > client.ping_s + client.pong_s:
                yield finding(
                    "client_would_fail",
                    f"During a {op}, the server sent nothing for {duration(calls.longest_silence_s * 1000)}, not even "
                    f"a ping. Unless its pings are turned off or rare, its event loop was blocked, and {client.name} "
                    f"drops a session when a pong takes over {client.pong_s:g} s.",
                    remedy="Run with --official-client to find out. Then move blocking work out of async methods, or "
                    f"raise {client.ping_setting} in the trainer.",
                )


def _broken_limits(run: RunFigures, measured: Measurements) -> Iterator[Finding]:
    for host, client in measured.official_clients.items():
        for op, calls in run["hosts"][host]["ops"].items() if host in run["hosts"] else ():
            limit_s, setting = client.limit_of(op)
            slowest_s = max((calls["ms"]["max"] or 0) / 1000, measured.longest_unanswered_s.get(op, 0.0))
            if limit_s is not None and slowest_s > limit_s and op != "close":
                yield finding(
                    "client_would_fail",
                    f"The slowest {op} took {duration(slowest_s * 1000)}, but {client.name} gives up after "
                    f"{limit_s:g} s ({setting}).",
                    remedy="Raise that limit in the trainer, or make the server quicker. --official-client counts the "
                    "episodes that it would lose.",
                )
