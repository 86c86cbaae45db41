"""Says why a run failed, and why its figures cannot be trusted."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from envusers.analysis.outages import describe_outages
from envusers.analysis.refusals import NEARLY_ALL, explain_refusals, refused_share
from envusers.core.failures import GENERATOR_FAILURES, KNOWN_FAILURES, remedy_for
from envusers.core.records import TURN_OPERATIONS
from envusers.core.results import FailureRow, Summary
from envusers.core.settings import Settings
from envusers.core.text import counted, duration

if TYPE_CHECKING:
    from envusers.analysis.summary import Measurements

_NAMED_CAUSES = 3
_STALL_S = 2.0
_STALL_OF_A_FIRST_CALL_S = 5.0
_STALL_FACTOR = 10
_BUSY_PERCENT = 70


def judge(summary: Summary, settings: Settings, measured: "Measurements") -> tuple[list[str], list[str]]:
    """Return the reasons for `fail`, and those for `invalid`, as sentences."""
    failures = [
        *_failures(summary, settings, measured),
        *describe_outages(summary.get("outages", []), _NAMED_CAUSES),
        *measured.failed_because,
    ]
    doubts = [
        *measured.invalid_because,
        *_generator_doubts(summary, settings),
        *_missing_work(summary, settings, measured),
        *_stalls(summary, measured),
    ]
    return failures, doubts


def _failures(summary: Summary, settings: Settings, measured: "Measurements") -> Iterator[str]:
    episodes, thresholds, ops = summary["episodes"], summary["thresholds"], summary["ops"]
    for threshold in thresholds:
        if not threshold["passed"]:
            found = "there is no data for it" if threshold["value"] is None else f"it was {threshold['shown']}"
            yield f"The threshold {threshold['threshold']} failed: {found}."
    if settings.reuse_sessions and not episodes["failed"] and "close" in ops and (closes := ops["close"]["failed"]):
        yield f"{counted(closes, 'reused session')} failed to close."
    if episodes["failed"] and not any(threshold["metric"] == "episodes.fail_ratio" for threshold in thresholds):
        yield f"{episodes['failed']:,} of {counted(episodes['started'], 'episode')} failed."
        # A failure of the generator is named among the reasons for `invalid`.
        causes = [row for row in summary["failure_rows"] if row["code"] not in GENERATOR_FAILURES]
        for row in causes[:_NAMED_CAUSES]:
            cause = f"{counted(row['count'], 'episode')} failed in {row['phase']}: {row['reason']} ({row['kind']})."
            yield f"{cause} {remedy_for(row['code'], row['phase']) or _timeout_advice(row, measured)}".rstrip()


def _timeout_advice(row: FailureRow, measured: "Measurements") -> str:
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


def _generator_doubts(summary: Summary, settings: Settings) -> Iterator[str]:
    generator, limit_ms = summary["generator"], settings.max_lag_ms
    if limit_ms and (lag_ms := generator["lag_p99_ms"] or 0.0) > limit_ms:
        workers = generator["workers"]
        # The lag of a saturated process grows with its users, so twice the processes have half the lag.
        processes = max(len(workers) + 1, math.ceil(len(workers) * min(lag_ms / limit_ms * 1.25, 16)))
        busy = max(worker["cpu_peak_percent"] for worker in workers) >= _BUSY_PERCENT
        yield (
            f"The generator lagged: p99 {duration(lag_ms)}, over --max-lag-ms {limit_ms:g}, so the load was not what "
            f"was asked. Use --processes {processes}, with a free core for each."
            + (
                ""
                if busy
                else " It was not busy, so also look for blocking code in the locustfile or a crowded machine."
            )
        )
    for code in GENERATOR_FAILURES:
        if count := sum(row["count"] for row in summary["failure_rows"] if row["code"] == code):
            yield f"{counted(count, 'episode')} failed because {KNOWN_FAILURES[code].reason}. {remedy_for(code)}"


def _missing_work(summary: Summary, settings: Settings, measured: "Measurements") -> Iterator[str]:
    episodes, ops = summary["episodes"], summary["ops"]
    answered_turns = any(ops[op]["ms"]["p50"] is not None for op in TURN_OPERATIONS if op in ops)
    if not episodes["started"]:
        yield "No episode started."
    elif not (episodes["ok"] or episodes["failed"] or answered_turns):
        yield "The run stopped before any turn was answered, so nothing was measured."
    if measured.totals.turns_planned and not measured.turns:
        yield "The env said `done` at every reset, so no turn was played and no real work was measured."
    own_calls = (*TURN_OPERATIONS, "state", *(() if settings.verify else ("verify",)))
    if episodes["ok"] and measured.turns and not any(op in ops for op in own_calls):
        yield (
            f"The tasks played {counted(measured.turns, 'turn')} and made no call to the env, so no real work was "
            "measured. A task calls the env through `self.env`, as in `self.env.act()`."
        )
    if (refused := refused_share(summary)) > NEARLY_ALL and not settings.empty_args:
        yield (
            ("Every turn was an agent error" if refused == 1 else f"{refused:.1%} of the turns were agent errors")
            + f", so almost no real work was measured. {explain_refusals(summary, settings)}"
        )
    if (verify := ops.get("verify")) and 0 < verify["agent_errors"] == verify["count"] - verify["unanswered"]:
        yield "Every verify call was refused, so no verifier was measured. If the env has none, drop --verify."


def _stalls(summary: Summary, measured: "Measurements") -> Iterator[str]:
    judged = {threshold["metric"] for threshold in summary["thresholds"]}
    for op, waited_s in measured.longest_unanswered_s.items():
        usual_ms = summary["ops"][op]["ms"]["p99"]
        limit_s = _STALL_OF_A_FIRST_CALL_S if usual_ms is None else max(_STALL_S, _STALL_FACTOR * usual_ms / 1000)
        if waited_s > limit_s and f"{op}.unanswered" not in judged:
            yield (
                f"A {op} was still unanswered after {duration(waited_s * 1000)} when it was aborted or the run ended, "
                "so the server may have stalled. Set --client-timeout below that to have such calls judged, or allow "
                f"them with a threshold on {op}.unanswered."
            )
