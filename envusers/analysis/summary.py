"""Builds `summary.json` from what a run has measured."""

from collections.abc import Iterator, Mapping, Sequence

from envusers.analysis.generator import summarise_generator
from envusers.analysis.measurements import Measurements
from envusers.analysis.steps import step_cost
from envusers.analysis.thresholds import Threshold
from envusers.analysis.verdict import judge
from envusers.core.findings import outcome_of
from envusers.core.records import OPERATIONS, OUTCOMES, turn_operations
from envusers.core.results import FORMAT, CallSummary, RunFigures, Summary
from envusers.core.settings import Settings
from envusers.core.tally import CallTally
from envusers.workload.tools import describe_left_out


def summarise(measured: Measurements, settings: Settings, thresholds: Sequence[Threshold]) -> Summary:
    run = figures_of(measured, settings.gpus)
    run["thresholds"] = [threshold.judge(run, measured.tally.ops) for threshold in thresholds]
    findings = judge(run, measured, settings, thresholds)
    return {**outcome_of(findings, strict=settings.strict, waive=settings.waive, doubts_first=True), **run}


def figures_of(measured: Measurements, gpus: int | None = None) -> RunFigures:
    tally, wall_s = measured.tally, measured.wall_s
    from_episodes = measured.totals.summarise(measured.started, measured.groups)
    ok, failed = from_episodes["episodes"]["ok"], from_episodes["episodes"]["failed"]
    turn_calls = [tally.ops[op] for op in turn_operations(tally.ops)]
    ops = _by_operation(tally.ops)
    left_out = [describe_left_out(measured.tools_left_out)] if measured.tools_left_out else []
    waited = tally.measures.get("wait_s")
    return {
        "format": FORMAT,
        "seed": measured.seed,
        "notes": [*measured.notes, *left_out, *_gaps(ops), *measured.server.gaps(), *measured.replicas.notes()],
        "tools_left_out": sorted(measured.tools_left_out),
        "stopped_early": measured.stopped_early,
        "wall_s": wall_s,
        **from_episodes,
        "errors": measured.errors.summarise(),
        "replies": measured.replies.summarise(),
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
        "ops": ops,
        "tools": {name: describe_calls(calls) for name, calls in sorted(tally.tools.items())},
        "hosts": {
            host: {
                "episodes": {outcome: measured.totals.hosts[host][outcome] for outcome in OUTCOMES},
                "ops": _by_operation(calls),
            }
            for host, calls in sorted(tally.hosts.items())
        },
        "by_replica": measured.replicas.rows(),
        "measures": {name: {"count": values.count, **values.statistics()} for name, values in tally.measures.items()},
        "agent_errors": sum(calls.agent_errors for calls in tally.ops.values()),
        "server": measured.server.summarise(),
        "generator": summarise_generator(measured.workers, measured.master),
        "arrivals": measured.arrivals and {**measured.arrivals, "late_ms": measured.totals.late_ms.statistics()},
        "replay": measured.replay.summarise() if measured.replay else None,
        "rl_steps": measured.steps,
        "step_cost": step_cost(measured.steps, gpus),
        "thresholds": [],
        "episode_command": measured.episode_command,
    }


def _gaps(ops: Mapping[str, CallSummary]) -> Iterator[str]:
    """Yield a note on each thing that was not measured, or was measured only roughly."""
    if unanswered := [f"{calls['unanswered']:,} {op}" for op, calls in ops.items() if calls["unanswered"]]:
        yield f"Some calls had no reply when their episode was aborted or stopped: {', '.join(unanswered)}."
    if {calls["clock"] for calls in ops.values()} - {None} == {"timer"}:
        yield (
            "Latency was timed by the generator, so it includes the generator's own lag. The kernel's timestamps need "
            "Linux, and a client that does not bring its own sockets."
        )


def describe_calls(calls: CallTally) -> CallSummary:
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


def _by_operation(ops: Mapping[str, CallTally]) -> dict[str, CallSummary]:
    return {op: describe_calls(ops[op]) for op in OPERATIONS if op in ops}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
