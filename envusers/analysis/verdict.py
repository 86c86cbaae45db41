"""Judges a run: turns its figures into findings, from which the verdict follows."""

import math
from collections.abc import Iterator, Sequence

from envusers.analysis.client_limits import client_findings, timeout_remedy
from envusers.analysis.measurements import Measurements
from envusers.analysis.outages import outage_findings
from envusers.analysis.python_env import env_findings
from envusers.analysis.refusals import error_findings
from envusers.analysis.resources import machine_findings, spike_findings
from envusers.analysis.server import likely_causes, server_warnings
from envusers.analysis.stalls import stall_limit_s
from envusers.analysis.thresholds import Threshold
from envusers.analysis.upper_bounds import undecided_thresholds, upper_bound_warnings
from envusers.core.failures import GENERATOR_FAILURES, KNOWN_FAILURES, remedy_for
from envusers.core.findings import Finding, finding
from envusers.core.records import TURN_OPERATIONS, turn_operations
from envusers.core.results import RunFigures, ended
from envusers.core.settings import Settings
from envusers.core.text import counted, duration
from envusers.workload.actions import unmatched_patterns

_NAMED_CAUSES = 3
_BUSY_PERCENT = 70
_EXPLAINS = {
    "server_frozen": ("call_stalled", "nothing_measured", "client_would_fail"),
    "errors_grow": ("mostly_errors", "blame_unclear"),
}
"""The findings that a failure makes needless, because it names their cause."""
_OF_REWARDS = ("replay.lost", "replay.lost_ratio", "replay.mismatched", "replay.mismatch_ratio")


def judge(
    run: RunFigures, measured: Measurements, settings: Settings, thresholds: Sequence[Threshold]
) -> list[Finding]:
    rows, frozen = list(measured.rows), measured.silences.frozen_hosts()
    tasks_differ = bool(settings.replay or settings.reset_data)
    findings = [
        *measured.findings,
        *_generator_doubts(run, settings),
        *measured.silences.findings(),
        *_missing_work(run, settings, measured),
        *error_findings(run, settings),
        *_stalls(run, measured),
        *undecided_thresholds(thresholds, run["thresholds"], measured.tally.ops),
        *measured.replicas.findings(),
        *outage_findings([each for each in run["outages"] if each["recovered"] or each["host"] not in frozen]),
        *measured.replies.findings(measured.started, tasks_differ=tasks_differ),
        *(measured.replay.findings(has_threshold=_has_threshold(run, *_OF_REWARDS)) if measured.replay else ()),
        *_failed_episodes(run, settings, measured),
        *_missed_thresholds(run),
        *_unknown_tool_names(settings, measured),
        *env_findings(measured.sightings, measured.tally.measures),
        *client_findings(run, measured, settings),
        *upper_bound_warnings(measured.tally.ops),
        *server_warnings(run["server"]),
        *machine_findings(rows),
        *spike_findings(rows),
        *measured.totals.warnings(measured.started, measured.sessions_peak),
    ]
    explained = {code for each in findings if each["severity"] == "fail" for code in _EXPLAINS.get(each["code"], ())}
    findings = [each for each in findings if each["code"] not in explained]
    if failure := next((each for each in findings if each["code"] in ("episodes_failed", "threshold_missed")), None):
        failure["message"] = " ".join([failure["message"], *likely_causes(run["server"])])
        # A higher session limit is no remedy while other replicas have room.
        if any(each["code"] == "uneven_spread" and "data" in each for each in findings):
            failure["remedy"] = "Spread the sessions evenly over the replicas: see uneven_spread."
    return findings


def _has_threshold(run: RunFigures, *metrics: str) -> bool:
    """A threshold on a figure replaces our own rule about it."""
    return any(threshold["metric"] in metrics for threshold in run["thresholds"])


def _missed_thresholds(run: RunFigures) -> Iterator[Finding]:
    for threshold in (each for each in run["thresholds"] if not each["passed"]):
        text, has_data = threshold["threshold"], threshold["value"] is not None
        found = f"it was {threshold['shown']}" if has_data else "there is no data for it"
        remedy = "" if has_data else "Have the run measure this figure, or drop the threshold."
        yield finding("threshold_missed", f"The threshold {text} failed: {found}.", remedy=remedy, about=text)


def _failed_episodes(run: RunFigures, settings: Settings, measured: Measurements) -> Iterator[Finding]:
    failed, started, ops = run["episodes"]["failed"], run["episodes"]["started"], run["ops"]
    if settings.reuse_sessions and not failed and "close" in ops and (closes := ops["close"]["failed"]):
        yield finding("close_failed", f"{counted(closes, 'reused session')} failed to close.", count=closes)
    if not failed or _has_threshold(run, "episodes.fail_ratio"):
        return
    causes = [row for row in run["failure_rows"] if row["code"] not in GENERATOR_FAILURES]
    named, others = causes[:_NAMED_CAUSES], causes[_NAMED_CAUSES:]
    sentences = [f"{failed:,} of {counted(started, 'episode')} failed."]
    sentences += [f"{row['count']:,} failed in {row['phase']}: {row['reason']} ({row['kind']})." for row in named]
    if others:
        sentences.append(f"{sum(row['count'] for row in others):,} had {counted(len(others), 'other cause')}.")
    remedies = dict.fromkeys(remedy_for(row["code"], row["phase"]) or timeout_remedy(row, measured) for row in named)
    remedy = " ".join(filter(None, remedies))
    yield finding("episodes_failed", " ".join(sentences), remedy=remedy, count=failed, of=started)


def _generator_doubts(run: RunFigures, settings: Settings) -> Iterator[Finding]:
    generator, limit_ms = run["generator"], settings.max_lag_ms
    if limit_ms and (lag_ms := generator["lag_p99_ms"] or 0.0) > limit_ms:
        workers = generator["workers"]
        # The lag of a saturated process grows with its users, so twice the processes have half the lag.
        processes = max(len(workers) + 1, math.ceil(len(workers) * min(lag_ms / limit_ms * 1.25, 16)))
        remedy = f"Use --processes {processes}, with a free core for each."
        if max(worker["cpu_peak_percent"] for worker in workers) < _BUSY_PERCENT:
            remedy += " It was not busy, so also look for blocking code in the locustfile or a crowded machine."
        yield finding(
            "generator_lagged",
            f"The generator lagged: p99 {duration(lag_ms)}, over --max-lag-ms {limit_ms:g}, so the load was not what "
            "was asked.",
            remedy=remedy,
        )
    for code in GENERATOR_FAILURES:
        if count := sum(row["count"] for row in run["failure_rows"] if row["code"] == code):
            message = f"{counted(count, 'episode')} failed because {KNOWN_FAILURES[code].reason}."
            yield finding("generator_exhausted", message, remedy=remedy_for(code), about=code, count=count)


def _missing_work(run: RunFigures, settings: Settings, measured: Measurements) -> Iterator[Finding]:
    episodes, ops = run["episodes"], run["ops"]
    answered_turns = any(ops[op]["ms"]["p50"] is not None for op in turn_operations(ops))
    if not episodes["started"]:
        yield finding("nothing_measured", "No episode started.", remedy="Look in the log for the cause.")
    elif not (episodes["ok"] or episodes["failed"] or answered_turns):
        yield finding("nothing_measured", "The run stopped before any turn was answered, so nothing was measured.")
    if measured.totals.turns_planned and not measured.turns:
        yield finding(
            "nothing_measured",
            "The env said `done` at every reset, so no turn was played and no real work was measured.",
            remedy="Check the tasks that --reset-data gives it.",
        )
    # The call of --verify is no task's, unless it is the only turn of its episode.
    turns_verify = not settings.verify or measured.turns <= episodes["started"]
    own_calls = (*TURN_OPERATIONS, "state", *(("verify",) if turns_verify else ()))
    if episodes["ok"] and measured.turns and not any(op in ops for op in own_calls):
        yield finding(
            "nothing_measured",
            f"The tasks played {counted(measured.turns, 'turn')} and made no call to the env, so no real work was "
            "measured.",
            remedy="Call the env through `self.env`, as in `self.env.act()`.",
        )
    verify = None if "verify" in turn_operations(ops) else ops.get("verify")
    if verify and 0 < verify["agent_errors"] == ended(verify):
        yield finding("verify_refused", "Every verify call was refused, so no verifier was measured.")


def _stalls(run: RunFigures, measured: Measurements) -> Iterator[Finding]:
    for op, waited_s in measured.longest_unanswered_s.items():
        if waited_s > stall_limit_s(measured.tally.ops[op].ms) and not _has_threshold(run, f"{op}.unanswered"):
            yield finding(
                "call_stalled",
                f"A {op} was still unanswered after {duration(waited_s * 1000)} when it was aborted or the run ended, "
                f"so the server may have stalled.{measured.silences.where_it_waits()}",
                remedy="Set --client-timeout below that to have such calls judged, or allow them with a threshold on "
                f"{op}.unanswered.",
                about=op,
            )


def _unknown_tool_names(settings: Settings, measured: Measurements) -> Iterator[Finding]:
    # Without a turn or a list of tools, a reset may have failed before the server could list any.
    if (measured.tool_names or measured.turns) and (unmatched := [*unmatched_patterns(settings, measured.tool_names)]):
        yield finding("unknown_tool_name", " ".join(unmatched))
