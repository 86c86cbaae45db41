"""Builds `summary.json` from what a run has measured."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.error_rows import ErrorRows
from envusers.analysis.generator import WorkerHealth, summarise_generator
from envusers.analysis.outages import Outages
from envusers.analysis.replay import ReplayTotals
from envusers.analysis.server import ServerTotals, likely_causes, server_warnings
from envusers.analysis.steps import step_cost
from envusers.analysis.thresholds import Threshold
from envusers.analysis.upper_bounds import undecided_thresholds
from envusers.analysis.verdict import judge
from envusers.analysis.warnings import find_warnings
from envusers.core.findings import RunWarning
from envusers.core.official_client import OfficialClient
from envusers.core.records import OPERATIONS, OUTCOMES, TURN_OPERATIONS
from envusers.core.results import FORMAT, Summary
from envusers.core.settings import Settings
from envusers.core.tally import CallTally, Tally
from envusers.core.warnings import strict_reasons
from envusers.workload.tools import describe_left_out


@dataclass
class Measurements:
    """Everything that the master accumulates."""

    totals: EpisodeTotals
    tally: Tally = field(default_factory=Tally)
    errors: ErrorRows = field(default_factory=ErrorRows)
    outages: Outages = field(default_factory=Outages)
    official_clients: dict[str, OfficialClient] = field(default_factory=dict)
    """The official client of each host's protocol."""
    workers: list[WorkerHealth] = field(default_factory=list)
    master: WorkerHealth | None = None
    wall_s: float = 0.0
    started: int = 0
    groups: int = 0
    turns: int = 0
    sessions_peak: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    arrivals: dict[str, Any] | None = None
    longest_unanswered_s: dict[str, float] = field(default_factory=dict)
    """For each operation, the longest that a call had waited when an abort or the end of the run gave it up."""
    server: ServerTotals = field(default_factory=ServerTotals)
    replay: ReplayTotals | None = None
    tool_names: set[str] = field(default_factory=set)
    """The tools that any session was offered."""
    tools_left_out: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    warnings: list[RunWarning] = field(default_factory=list)
    """The warnings that cannot be derived from the summary's figures."""
    stopped_early: bool = False
    failed_because: list[str] = field(default_factory=list)
    invalid_because: list[str] = field(default_factory=list)


def summarise(measured: Measurements, settings: Settings, thresholds: Sequence[Threshold]) -> dict[str, Any]:
    tally, wall_s = measured.tally, measured.wall_s
    from_episodes = measured.totals.summarise(measured.started, measured.groups)
    ok, failed = from_episodes["episodes"]["ok"], from_episodes["episodes"]["failed"]
    turn_calls = [tally.ops[op] for op in TURN_OPERATIONS if op in tally.ops]
    waited = tally.measures.get("wait_s")
    summary: dict[str, Any] = {
        "format": FORMAT,
        "verdict": None,
        "reasons": [],
        "warnings": [],
        "notes": list(measured.notes),
        "tools_left_out": sorted(measured.tools_left_out),
        "stopped_early": measured.stopped_early,
        "wall_s": wall_s,
        **from_episodes,
        "errors": measured.errors.summarise(),
        "outages": measured.outages.summarise(),
        "sessions": {"peak": measured.sessions_peak},
        "turns": {"count": measured.turns, "per_second": _ratio(measured.turns, wall_s)},
        "rates": {
            "fail_ratio": _ratio(failed, ok + failed),
            # With no failure in n episodes, any higher rate would have shown one with 95% probability.
            "fail_ratio_ruled_out": 1 - 0.05 ** (1 / ok) if ok and not failed else None,
            "episodes_per_second": _ratio(ok, wall_s),
            "agent_error_ratio": _ratio(sum(c.agent_errors for c in turn_calls), sum(c.ms.count for c in turn_calls)),
            "effective_concurrency": _ratio(waited.sum, wall_s) if waited else None,
        },
        "ops": _by_operation(tally.ops),
        "tools": {name: describe_calls(calls) for name, calls in sorted(tally.tools.items())},
        "hosts": {
            host: {
                "episodes": {outcome: measured.totals.hosts[host][outcome] for outcome in OUTCOMES},
                "ops": _by_operation(ops),
            }
            for host, ops in sorted(tally.hosts.items())
        },
        "measures": {name: {"count": values.count, **values.statistics()} for name, values in tally.measures.items()},
        "agent_errors": sum(calls.agent_errors for calls in tally.ops.values()),
        "server": measured.server.summarise(),
        "generator": summarise_generator(measured.workers, measured.master),
        "arrivals": measured.arrivals and {**measured.arrivals, "late_ms": measured.totals.late_ms.statistics()},
        "replay": measured.replay and measured.replay.summarise(),
        "rl_steps": measured.steps,
        "step_cost": step_cost(measured.steps, settings.gpus),
    }
    summary["thresholds"] = [threshold.judge(summary, tally.ops) for threshold in thresholds]
    failures, doubts = judge(cast(Summary, summary), settings, measured)
    doubts += undecided_thresholds(thresholds, summary["thresholds"], tally.ops)
    summary["notes"] += [describe_left_out(measured.tools_left_out)] if measured.tools_left_out else []
    summary["notes"] += [*_gaps(summary), *measured.server.gaps()]
    summary["warnings"] = [*find_warnings(cast(Summary, summary), settings, measured), *measured.warnings]
    summary["warnings"] += server_warnings(summary["server"])
    summary["warnings"] += measured.totals.warnings(measured.started, measured.sessions_peak)
    if failures:
        failures += likely_causes(summary["server"])
    if settings.strict:
        failures += strict_reasons(summary["warnings"])
    summary["verdict"] = "invalid" if doubts else "fail" if failures else "pass"
    summary["reasons"] = [*doubts, *failures]
    return summary


def _gaps(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield a note on each thing that was not measured, or was measured only roughly."""
    ops = summary["ops"]
    if unanswered := [f"{calls['unanswered']:,} {op}" for op, calls in ops.items() if calls["unanswered"]]:
        yield f"Some calls had no reply when their episode was aborted or stopped: {', '.join(unanswered)}."
    if {calls["clock"] for calls in ops.values()} - {None} == {"timer"}:
        yield (
            "Latency was timed by the generator, so it includes the generator's own lag. The kernel's timestamps need "
            "Linux, and a client that does not bring its own sockets."
        )


def describe_calls(calls: CallTally) -> dict[str, Any]:
    succeeded = calls.ms.count - calls.failed
    clock = "kernel" if not calls.by_timer else "timer" if calls.by_timer == succeeded else "mixed"
    return {
        "count": calls.count,
        "failed": calls.failed,
        "fail_ratio": _ratio(calls.failed, calls.ms.count),
        "agent_errors": calls.agent_errors,
        "unanswered": calls.unanswered,
        "ms": calls.ms.statistics(),
        "generator_delay_ms": calls.delay_ms.statistics(),
        "clock": clock if succeeded else None,
        "by_timer": calls.by_timer,
        "held_back": calls.held_back,
        "reply_bytes": {"mean": _ratio(calls.reply_bytes, calls.ms.count), "max": calls.largest_reply_bytes},
    }


def _by_operation(ops: Mapping[str, CallTally]) -> dict[str, Any]:
    return {op: describe_calls(ops[op]) for op in OPERATIONS if op in ops}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
