"""Why a run failed, and why its figures cannot be trusted."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from envusers.analysis.replay import unexpected_refusal_ratio
from envusers.core.failures import GENERATOR_FAILURES, KNOWN_FAILURES, remedy_for
from envusers.core.records import TURN_OPERATIONS
from envusers.core.settings import Settings
from envusers.core.text import counted, duration

_NAMED_CAUSES = 3
_STALL_S = 5.0
_STALL_FACTOR = 10
_BUSY_PERCENT = 70


def judge(
    summary: Mapping[str, Any], settings: Settings, unanswered_s: Mapping[str, float]
) -> tuple[list[str], list[str]]:
    """The reasons for `fail`, and those for `invalid`, as sentences."""
    return list(_failures(summary, settings)), [
        *_generator_doubts(summary, settings),
        *_doubts(summary, settings, unanswered_s),
    ]


def _failures(summary: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    episodes, thresholds = summary["episodes"], summary["thresholds"]
    for threshold in thresholds:
        if not threshold["passed"]:
            found = "there is no data for it" if threshold["value"] is None else f"it was {threshold['shown']}"
            yield f"The threshold {threshold['threshold']} failed: {found}."
    if settings.reuse_sessions and not episodes["failed"] and (closes := summary["ops"].get("close", {}).get("failed")):
        yield f"{counted(closes, 'reused session')} failed to close."
    if episodes["failed"] and not any(threshold["metric"] == "episodes.fail_ratio" for threshold in thresholds):
        yield f"{episodes['failed']:,} of {counted(episodes['started'], 'episode')} failed."
        for row in summary["failure_rows"][:_NAMED_CAUSES]:
            cause = f"{row['count']:,} in {row['phase']}, {row['kind']}: {row['reason']}."
            yield f"{cause} {remedy_for(row['code'], row['phase'])}".rstrip()


def _generator_doubts(summary: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    generator, limit_ms = summary["generator"], settings.max_lag_ms
    if limit_ms and (lag_ms := generator["lag_p99_ms"] or 0.0) > limit_ms:
        workers = generator["workers"]
        # A saturated loop's lag grows with its users, so dividing them divides the lag.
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


def _remedy_for_refusals(settings: Settings) -> str:
    if settings.replay:
        return "Check that the server and the tasks are those of the log."
    return "Correct --action." if settings.action else "Give actions that it accepts with --action."


def _doubts(summary: Mapping[str, Any], settings: Settings, unanswered_s: Mapping[str, float]) -> Iterator[str]:
    episodes, ops = summary["episodes"], summary["ops"]
    answered_turns = any(ops[op]["ms"]["p50"] is not None for op in TURN_OPERATIONS if op in ops)
    if not episodes["started"]:
        yield "No episode started."
    elif not (episodes["ok"] or episodes["failed"] or answered_turns):
        yield "The run stopped before any turn was answered, so nothing was measured."
    if unexpected_refusal_ratio(summary) == 1 and not settings.empty_args:
        yield (
            "Every turn was an agent error, so no real work was measured; a note has the server's words. "
            + _remedy_for_refusals(settings)
        )
    if (verify := ops.get("verify")) and 0 < verify["agent_errors"] == verify["count"] - verify["unanswered"]:
        yield "Every verify call was refused, so no verifier was measured. If the env has none, drop --verify."
    judged = {threshold["metric"] for threshold in summary["thresholds"]}
    for op, waited_s in unanswered_s.items():
        usual_s = (ops[op]["ms"]["p99"] or 0.0) / 1000
        if waited_s > max(_STALL_S, _STALL_FACTOR * usual_s) and f"{op}.unanswered" not in judged:
            yield (
                f"A {op} was still unanswered after {duration(waited_s * 1000)} when an abort or the stop gave it up, "
                "so the server may have stalled. Set --client-timeout below that to have such calls judged, or allow "
                f"them with a threshold on {op}.unanswered."
            )
