"""Decides from a capacity search how many sessions the server holds, and what stops it from holding more."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

from envusers.analysis.stacks import HotLine, describe_line
from envusers.core.errors import Verdict
from envusers.core.findings import Finding, finding
from envusers.core.text import counted, size
from envusers.studies.base import Conclusion
from envusers.studies.capacity.cost import SessionCost, describe_cost, session_cost
from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.limit import Limit, ResetRate, describe_saturation, diagnose, timeout_advice
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.replicas import Evidence, Sizing, replicas_for, size_replica
from envusers.studies.capacity.search import Trial, bracket, is_confirmed, later_failures, was_too_slow
from envusers.studies.capacity.trials import OVER_BUDGET, TrialRow, Workload

_SHOWN_LINES = 3
_NEAR_SHARE = 0.8
"""If the limit is slowness, a size above this share of a size that passed may pass or fail by chance."""


class CapacityResult(TypedDict):
    """The study's own keys in `capacity.json`."""

    max_sessions: int | None
    limit: Limit
    at_least: bool
    confirmed: bool
    thresholds: list[str]
    workload: Workload | None
    reset_rate: ResetRate | None
    timeouts: dict[str, float] | None
    target: int | None
    replicas: int | None
    session_cost: SessionCost
    sizing: Sizing | None
    hot_lines: list[HotLine] | None
    saturation: dict[str, Any] | None
    trials: list[TrialRow]
    notes: list[str]


class _Cause(NamedTuple):
    """What ended the search."""

    limit: Limit
    evidence: list[str]
    verdict: Verdict = "info"


def judge(options: CapacityOptions, data: CapacityData) -> Conclusion:
    limit, evidence, verdict = _cause(options, data)
    ends = bracket(data.trials)
    best = ends.low
    if best is None and verdict == "info":
        verdict = "fail"
    held = best.held if best else 0 if verdict == "fail" and not data.server_lost else None
    at_least = limit == "not_reached" or verdict == "invalid"
    cost, sizing = session_cost(data.cost), None
    warnings, notes = _unsteady(data)
    # After a size has stopped passing, one earlier pass does not show what the server holds now.
    if best is not None and not data.server_lost and (not warnings or is_confirmed(data.trials)):
        # A search that was cut short may not have named the limit, although it saw a larger size fail.
        reached = not at_least or (ends.high is not None and ends.high.outcome in ("fail", "memory"))
        sizing = size_replica(_evidence(options, data, best, limit if reached else None, cost), options.target)
    notes += data.notes
    result: CapacityResult = {
        "max_sessions": held,
        "limit": limit,
        "at_least": at_least,
        "confirmed": is_confirmed(data.trials),
        "thresholds": data.thresholds,
        "workload": data.workloads[best] if best else None,
        "reset_rate": data.resets,
        "timeouts": timeout_advice(data.summaries[best]) if best else None,
        "target": options.target,
        "replicas": replicas_for(options.target, sizing),
        "session_cost": cost,
        "sizing": sizing,
        "hot_lines": data.hot_lines,
        "saturation": vars(data.saturation) if data.saturation else None,
        "trials": data.rows,
        "notes": notes,
    }
    if best is None:
        headline = "No session was held" if held == 0 else "Cannot tell"
        answer = ["No number of sessions passed.", *evidence]
    elif data.server_lost:
        headline = f"{counted(best.held, 'session')} at once"
        answer = [f"The largest trial that passed before that held {counted(best.held, 'session')}.", *evidence]
    else:
        headline = f"{'At least ' * at_least}{counted(best.held, 'session')} at once"
        once = "" if result["confirmed"] else " One trial showed that, and no second one confirmed it."
        answer = [f"The server holds {headline.lower()}, with {data.pass_rule}.{once}", *evidence]
        answer += _advice(result, data, data.workloads[best])
    findings = [finding(code, message) for code, message in warnings.items()]
    if verdict == "fail" and not data.server_lost:
        findings.append(finding("no_session_held", " ".join(evidence)))
    elif verdict == "invalid" and not data.cut_short:
        findings.append(finding("limit_unknown", " ".join(evidence)))
    elif held and not at_least and not data.server_lost:
        findings += _shortfall(result, data, evidence)
    return Conclusion(headline, [*answer, *notes], findings, result, good="info", is_complete=verdict != "invalid")


def _shortfall(result: CapacityResult, data: CapacityData, evidence: list[str]) -> Iterator[Finding]:
    held, limit, needed = result["max_sessions"] or 0, result["limit"], data.must_hold or result["target"] or 0
    if held >= needed:
        return
    high = bracket(data.trials).high
    failed = bool(high and data.summaries[high]["episodes"]["failed"])
    is_hard = limit in ("session_cap", "descriptors", "memory", "blocked_loop")
    code = limit if is_hard else "episodes_failed" if failed else "slow_at_target"
    message = f"The server holds {held:,} of the {counted(needed, 'session')}. {evidence[0]}"
    yield finding(code, message, severity=None if data.must_hold else "note")


def _evidence(
    options: CapacityOptions, data: CapacityData, best: Trial, limit: Limit | None, cost: SessionCost
) -> Evidence:
    workload = data.workloads[best]
    return Evidence(
        held=best.held,
        limit=limit,
        declared_cap=data.declared_cap,
        cost=cost,
        readings=data.cost,
        turns=workload["turns_mean"],
        think_s=workload["think_mean_s"] if data.own_think_s is None else data.own_think_s,
        trial_think_s=workload["think_mean_s"],
        alone_s=(data.baseline["episode"]["ms"]["mean"] or 0) / 1000,
        resets=data.resets,
        deadline_s=data.deadline_s,
        memory_bytes=options.replica_memory,
        cores=options.replica_cores,
    )


def _unsteady(data: CapacityData) -> tuple[dict[str, str], list[str]]:
    """Return a warning or a note if a size failed after it, or a larger one, had passed."""
    notes = []
    for passed, failed in later_failures(data.trials):
        what = f"A trial of {counted(passed.users, 'user')} passed, and a later one of {failed.users:,} failed."
        if data.summaries[failed]["episodes"]["failed"] or failed.users <= _NEAR_SHARE * passed.users:
            advice = "The server may get worse as it serves episodes, or fail at random: run `envusers soak`."
            return {"capacity_shrank": f"{what} {advice}"}, []
        notes = [f"{what} Near its limit, a server's latency can fall on either side of a threshold."]
    return {}, notes


def _cause(options: CapacityOptions, data: CapacityData) -> _Cause:
    if data.server_lost:
        return _Cause(
            "crash", _warned(data.summaries[data.trials[-1]], "server_oom_kill") if data.trials else [], "fail"
        )
    if alone := data.failed_alone:
        reasons = [OVER_BUDGET] if alone.outcome == "memory" else data.baseline["reasons"]
        return _Cause(
            "memory" if alone.outcome == "memory" else alone.full or "unknown",
            [" ".join(["One session alone did not pass.", *reasons])],
            "fail" if alone.outcome == "fail" else "invalid",
        )
    cause = _cause_in_trials(options, data) if data.search_complete else _Cause("unknown", [])
    if not data.cut_short:
        return cause
    if cause.limit == "unknown":
        return _Cause("unknown", [*cause.evidence, f"The search ended early, because {data.cut_short}."], "invalid")
    return cause._replace(evidence=[*cause.evidence, f"The search was complete, but then {data.cut_short}."])


def _cause_in_trials(options: CapacityOptions, data: CapacityData) -> _Cause:
    ends = bracket(data.trials)
    if ends.high is not None:
        return _why_it_failed(ends.high, data)
    if ends.users == data.pool_users:
        return _Cause("session_cap", ["The limit is the size of the vector pool: every env was in use."])
    if ends.users == options.max_users:
        return _Cause("not_reached", ["No limit was reached. Raise --max-users to search further."])
    return _Cause("memory", [f"The limit is memory: more would take the server past {size(data.budget_bytes)}."])


def _why_it_failed(high: Trial, data: CapacityData) -> _Cause:
    """`high` is the smallest trial that did not pass."""
    summary, tried = data.summaries[high], counted(high.users, "user")
    reasons = " ".join(summary["reasons"])
    if high.outcome == "memory":
        allowed = size(data.budget_bytes)
        return _Cause("memory", [f"The limit is memory: {tried} needed more than the {allowed} allowed."])
    if high.outcome != "fail":
        sentence = f"Cannot tell the server's limit: the trials of {tried} were invalid. {reasons}"
        return _Cause("generator" if high.outcome == "generator" else "unknown", [sentence], "invalid")
    if killed := _warned(summary, "server_oom_kill"):
        return _Cause("memory", [f"The limit is memory, with {tried}.", *killed])
    if high.full == "session_cap":
        sentence = f"The limit is its session cap: of {tried}, it admitted {high.held:,} and refused the rest."
        return _Cause(high.full, [sentence])
    if high.full == "descriptors":
        sentence = (
            f"The limit is file descriptors: with {tried} the server had used all that it may open, and admitted "
            f"{high.held:,}. Raise its `ulimit -n`."
        )
        return _Cause(high.full, [sentence])
    if high.users == 1:
        return _Cause("unknown", [f"Even one session alone did not pass. {reasons}"])
    if not was_too_slow(high, summary):
        in_burst = all(row["phase"] in ("connect", "reset") for row in summary["failure_rows"])
        hint = " They failed while starting, so try a lower --reset-concurrency." if in_burst else ""
        return _Cause("unknown", [f"Cannot tell what the limit is. With {tried}: {reasons}{hint}"])
    failure = f"With {tried}: {reasons}"
    if throttled := _warned(summary, "server_throttled"):
        return _Cause("cpu", ["The limit is CPU.", *throttled, failure])
    if data.saturation is None:
        doubt = "Cannot tell what the limit is: the run with no think time measured nothing."
        return _Cause("unknown", [failure] if data.cut_short else [failure, doubt])
    limit, sentence = diagnose(data.saturation)
    return _Cause(limit, [sentence, failure, describe_saturation(data.saturation)])


def _warned(summary: Mapping[str, Any], code: str) -> list[str]:
    return [warning["message"] for warning in summary.get("warnings", ()) if warning["code"] == code]


def _advice(result: CapacityResult, data: CapacityData, workload: Workload) -> Iterator[str]:
    for line in (data.hot_lines or [])[:_SHOWN_LINES]:
        yield f"It spent {line['share']:.0%} of its working time at {describe_line(line)}."
    timeouts, resets = result["timeouts"], result["reset_rate"]
    assert timeouts is not None
    use = f"--connect-timeout {timeouts['connect_s']} --client-timeout {timeouts['client_s']}"
    if resets:
        rate = f"{'at least ' * resets['at_least']}{resets['per_second']:,.1f}"
        yield f"It sustains {rate} resets a second. Use --reset-concurrency {resets['concurrency']} {use}."
    else:
        yield f"Cannot tell its reset rate, because the run that measures it failed or was cut short. Use {use}."
    yield from describe_cost(result["session_cost"], data.cost, workload["turns_mean"])
    if result["sizing"]:
        yield from result["sizing"]["sentences"]
    elif result["target"]:
        yield (
            f"Cannot tell how many replicas {counted(result['target'], 'session')} need. The search found neither a "
            "repeatable limit nor the cost of a session."
        )
    if data.saturation:
        yield (
            f"The limit was measured with sessions that thought for {workload['think_mean_s']:.2g} s a turn. If yours "
            "think longer, a server holds more of them: give --think-min and --think-max."
        )
