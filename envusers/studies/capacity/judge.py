"""Decides from a capacity search how many sessions the server holds, and how many replicas the target needs."""

import math
from collections.abc import Iterator
from typing import Any, TypedDict

from envusers.analysis.odd_replies import growth_between
from envusers.analysis.stacks import HotLine, describe_line
from envusers.core.finding_codes import Severity
from envusers.core.findings import Finding, finding
from envusers.core.text import counted, duration
from envusers.studies.base import Conclusion
from envusers.studies.capacity.causes import Cause, cause_of
from envusers.studies.capacity.cost import SessionCost, describe_cost, session_cost
from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.landing import ENOUGH_STEPS, steady_row
from envusers.studies.capacity.limit import Limit, ResetRate, timeout_advice
from envusers.studies.capacity.log import EpisodeMeans, LandingRow, TrialRow
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.replicas import Sizing, SizingFacts, replicas_for, size_replica
from envusers.studies.capacity.search import Trial, bracket, is_confirmed, later_failures

_SHOWN_LINES = 3
_LEAST_LINE_SHARE = 0.1
_NEAR_SHARE = 0.8
"""If the limit is slowness, a size above this share of a size that passed may pass or fail by chance."""
_HARD_LIMITS = ("session_cap", "descriptors", "memory", "blocked_loop")
"""Each has a finding of its name. They hold however long sessions think."""
_AVOIDABLE = ("rate_limit", "burst_dropped", "uneven_spread")
"""These are an answer to the question of the study. They are failures for a larger one, which must carry its load."""
_HEADLINES: dict[Limit, str] = {
    "rate_limit": "The limit is a rate of calls",
    "errors": "Episodes fail, and not for lack of room",
    "session_age": "Sessions die at an age",
    "worn_out": "The server stopped working",
    "frozen": "The server froze",
    "not_concurrent": "The server works for only one session at a time",
}


class CapacityResult(TypedDict):
    """The study's own keys in `capacity.json`."""

    max_sessions: int | None
    limit: Limit
    at_least: bool
    confirmed: bool
    thresholds: list[str]
    workload: EpisodeMeans | None
    reset_rate: ResetRate | None
    timeouts: dict[str, float] | None
    target: int | None
    replicas: int | None
    replicas_tried: int | None
    session_cost: SessionCost
    sizing: Sizing | None
    why_no_sizing: str | None
    """A clause that says why `sizing` is None."""
    hot_lines: list[HotLine] | None
    saturation: dict[str, Any] | None
    trials: list[TrialRow]
    landings: list[LandingRow]
    notes: list[str]


def judge(options: CapacityOptions, data: CapacityData) -> Conclusion:
    cause, cost, steady = cause_of(data), session_cost(data.cost), steady_row(data)
    best = bracket(data.trials).low
    held = best.held if best else 0 if cause.is_reached and not data.server_lost else None
    if data.landings:
        held = steady["sessions"] if steady else None
        best = min(data.trials, key=lambda trial: (trial.outcome != "pass", abs(trial.held - (held or 0))))
    shrank, notes = _unsteady(data) if cause.limit != "uneven_spread" else ([], [])
    confirmed = (
        steady["steps"] >= ENOUGH_STEPS
        if steady
        else is_confirmed(data.trials) and not (data.landings or data.awaits_landings)
    )
    sizing, why_no_sizing = None, _why_no_sizing(data, cause, confirmed=confirmed, shrank=bool(shrank))
    if best and held and not why_no_sizing:
        sizing = size_replica(_facts(options, data, best, held, cause), options.target)
    if not (sizing or why_no_sizing):
        why_no_sizing = "the search found neither a limit nor the cost of a session"
    result: CapacityResult = {
        "max_sessions": held,
        "limit": cause.limit,
        "at_least": not cause.is_reached,
        "confirmed": confirmed,
        "thresholds": data.thresholds,
        "workload": data.means[best] if best else None,
        "reset_rate": data.resets,
        "timeouts": timeout_advice(data.summaries[best]) if best else None,
        "target": options.target,
        "replicas": replicas_for(options.target, sizing, data.fleet.count or 1),
        "replicas_tried": data.fleet.count,
        "session_cost": cost,
        "sizing": sizing,
        "why_no_sizing": why_no_sizing,
        "hot_lines": data.hot_lines,
        "saturation": vars(data.saturation) if data.saturation else None,
        "trials": data.rows,
        "landings": data.landings,
        "notes": [*notes, *data.notes],
    }
    findings = [*_graded(data, cause, held or 0), *shrank, *_shortfall(result, data, cause)]
    if best and best.outcome == "pass" and not data.halt:
        findings += growth_between(data.baseline, data.summaries[best], "alone", f"with {counted(best.users, 'user')}")
    headline = f"{'At least ' * result['at_least']}{counted(held, 'session')} at once" if held else "Cannot tell"
    if held and best:
        answer = [_what_it_holds(result, data), *cause.sentences]
        answer += [] if data.server_lost or cause.limit in _HEADLINES else _advice(result, data, data.means[best])
    else:
        answer, headline = list(cause.sentences), "No session was held" if held == 0 else headline
    if sizing:
        answer += sizing["sentences"]
    elif options.target and held:
        wanted = counted(options.target, "session")
        answer.append(f"No number of replicas is given for {wanted}, because {why_no_sizing}.")
    return Conclusion(
        _HEADLINES.get(cause.limit, headline),
        [*answer, *result["notes"]],
        findings,
        result,
        good="info",
        is_complete=cause.limit != "unknown" and not data.awaits_landings,
    )


def _what_it_holds(result: CapacityResult, data: CapacityData) -> str:
    sessions, count = counted(result["max_sessions"] or 0, "session"), data.fleet.count
    if data.server_lost or data.halt:
        return f"The largest trial that passed before that held {sessions}."
    who = "The server holds" if count == 1 else f"Its {count} replicas together hold" if count else "This address holds"
    proof = "" if result["confirmed"] else " No further trial confirmed that."
    if steady := steady_row(data):
        few = "" if result["confirmed"] else ", which are too few to show how unevenly sessions may land"
        proof = f" It admitted them all in {counted(steady['steps'], 'RL step')}{few}."
    paced = f", if {data.burst.finding['data']['reset_concurrency']:,} start at a time" if data.burst else ""
    return f"{who} {'at least ' * result['at_least']}{sessions} at once, with {data.pass_rule}{paced}.{proof}"


def _why_no_sizing(data: CapacityData, cause: Cause, *, confirmed: bool, shrank: bool) -> str | None:
    if data.stalled:
        return "calls were going unanswered when the search ended"
    if not cause.sizes_replicas:
        return "the search found no number of sessions that each replica is limited to"
    if data.fleet.count is None:
        return data.fleet.why
    if not confirmed and (
        shrank or ((data.landings or data.awaits_landings) and cause.limit in ("session_cap", "uneven_spread"))
    ):
        return "the number of sessions did not hold steadily"
    return None


def _facts(options: CapacityOptions, data: CapacityData, best: Trial, held: int, cause: Cause) -> SizingFacts:
    means, high = data.means[best], bracket(data.trials).high
    # A search that was cut short may not have named the limit, although it saw a larger size fail.
    reached = cause.is_reached or (high is not None and high.outcome in ("fail", "memory"))
    return SizingFacts(
        held=held + data.sessions_beside,
        limit=cause.limit if reached else None,
        declared_cap=data.declared_cap,
        most_admitted=math.inf if data.cap_is_known else max(each.held for each in data.trials) + data.sessions_beside,
        replicas=data.fleet.count or 1,
        cost=session_cost(data.cost),
        readings=data.cost,
        # The policy thinks once even for an answer that is only verified.
        turns=max(1, means["turns_mean"]),
        think_s=means["think_mean_s"] if data.own_think_s is None else data.own_think_s,
        trial_think_s=means["think_mean_s"],
        alone_s=(data.baseline["episode"]["ms"]["mean"] or 0) / 1000,
        resets=data.resets,
        deadline_s=data.deadline_s,
        memory_bytes=options.replica_memory,
        cores=options.replica_cores,
    )


def _graded(data: CapacityData, cause: Cause, held: int) -> Iterator[Finding]:
    """Yield the findings of the cause, each as severe as it is for the study's caller."""
    for found in (*cause.findings, *([data.burst.finding] if data.burst else ())):
        if found["code"] in _AVOIDABLE:
            is_met = {
                "burst_dropped": True,
                "uneven_spread": held < (data.must_hold or 0),
                # The runs after the search make calls much faster than the training would.
                "rate_limit": not data.met_after_search,
            }[found["code"]]
            severity: Severity = "fail" if data.must_hold and is_met else "warning"
            found = {**found, "severity": severity}
        yield found


def _shortfall(result: CapacityResult, data: CapacityData, cause: Cause) -> Iterator[Finding]:
    """Yield a finding if the limit is below the sessions that are needed."""
    held, limit, needed = result["max_sessions"], result["limit"], data.must_hold or result["target"] or 0
    if data.landings and held is None and not data.cut_short:
        yield finding(
            "capacity_shrank", "The server admitted fewer and fewer sessions, until it refused all.", severity="fail"
        )
    if held is None or not cause.is_reached or not cause.sentences or limit in ("crash", "uneven_spread"):
        return
    if not held:
        yield finding("no_session_held", " ".join(cause.sentences))
    if not held or held >= needed:
        return
    high, folder = (
        bracket(data.trials).high,
        next((row["directory"] for row in reversed(data.rows) if row["outcome"] != "pass"), None),
    )
    lines = [f"It spends {line['share']:.0%} of its time at {describe_line(line)}." for line in _hot_lines(data)]
    why = " ".join([cause.sentences[0], *(lines[:1] or cause.sentences[1:2])])
    severity: Severity | None = None if data.must_hold else "note"
    if limit in _HARD_LIMITS or (high and data.summaries[high]["episodes"]["failed"]):
        is_blind = (
            limit == "session_cap" and data.fleet.count != 1 and not (high and data.summaries[high]["by_replica"])
        )
        remedy = (
            "No reply named its replica, so some may have had free slots. Have the load balancer add an X-Upstream "
            "header, and repeat this before you raise a limit."
        )
        message = f"The server holds {held:,} of the {counted(needed, 'session')}." + f" {why}" * bool(data.must_hold)
        code = limit if limit in _HARD_LIMITS else "episodes_failed"
        yield finding(code, message, severity=severity, remedy=remedy * is_blind, run=folder)
    elif means := result["workload"]:
        # The trials think for less time than most workloads, so the server may well carry the training.
        slower = f"With think times of {duration(means['think_mean_s'] * 1000)}, calls slowed down above"
        yield finding("slow_at_target", f"{slower} {counted(held, 'session')}. {why}", severity=severity, run=folder)


def _unsteady(data: CapacityData) -> tuple[list[Finding], list[str]]:
    """Return a warning or a note if a size failed after it, or a larger one, had passed."""
    notes = []
    for passed, failed in later_failures(data.trials):
        what = f"A trial of {counted(passed.users, 'user')} passed, and a later one of {failed.users:,} failed."
        if data.summaries[failed]["episodes"]["failed"] or failed.users <= _NEAR_SHARE * passed.users:
            remedy = "The server may get worse as it serves episodes: run `envusers soak`."
            return [finding("capacity_shrank", what, remedy=remedy)], []
        notes = [f"{what} Near its limit, a server's latency can fall on either side of a threshold."]
    return [], notes


def _hot_lines(data: CapacityData) -> list[HotLine]:
    return [line for line in data.hot_lines or () if line["share"] >= _LEAST_LINE_SHARE][:_SHOWN_LINES]


def _advice(result: CapacityResult, data: CapacityData, means: EpisodeMeans) -> Iterator[str]:
    for line in _hot_lines(data):
        yield f"It spent {line['share']:.0%} of its working time at {describe_line(line)}."
    timeouts, resets = result["timeouts"], result["reset_rate"]
    assert timeouts is not None
    use = f"--connect-timeout {timeouts['connect_s']} --client-timeout {timeouts['client_s']}"
    if resets:
        rate = f"{'at least ' * resets['at_least']}{resets['per_second']:,.1f}"
        yield f"It sustains {rate} resets a second. Use --reset-concurrency {resets['concurrency']} {use}."
    else:
        yield f"Cannot tell its reset rate, because the run that measures it failed or was cut short. Use {use}."
    yield from describe_cost(result["session_cost"], data.cost, means["turns_mean"])
    if data.saturation:
        yield (
            f"The limit was measured with sessions that thought for {means['think_mean_s']:.2g} s a turn. If yours "
            "think longer, a server holds more of them: give --think-min and --think-max."
        )
