"""Names what ended a capacity search."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from envusers.analysis.odd_replies import growth_between
from envusers.core.findings import Finding, finding
from envusers.core.text import counted, size
from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.landing import steady_row
from envusers.studies.capacity.limit import Limit, describe_saturation, diagnose
from envusers.studies.capacity.log import OVER_BUDGET
from envusers.studies.capacity.search import Trial, bracket, was_too_slow
from envusers.studies.capacity.trials import SATURATION

_CHANCE = 0.005


class Cause(NamedTuple):
    limit: Limit
    sentences: Sequence[str]
    findings: Sequence[Finding] = ()
    is_reached: bool = True
    """Whether the server can hold no more than it did."""
    sizes_replicas: bool = True
    """Whether more replicas would hold more sessions in proportion."""


def cause_of(data: CapacityData) -> Cause:
    if data.server_lost:
        killed = _messages(data.summaries[data.trials[-1]], "server_oom_kill") if data.trials else []
        return Cause("crash", killed, sizes_replicas=False)
    if alone := data.failed_alone:
        return _failed_alone(alone, data)
    if other := data.halt:
        return Cause(other.limit, [], [other.finding], is_reached=False, sizes_replicas=False)
    cause = _cause_in_trials(data) if data.search_complete else Cause("unknown", [], is_reached=False)
    if data.burst and cause.limit == "not_reached":
        return cause._replace(limit="burst", sizes_replicas=False)
    if data.cut_short and cause.limit != "unknown":
        return cause._replace(sentences=[*cause.sentences, f"The search was complete, but then {data.cut_short}."])
    return cause._replace(is_reached=False) if data.cut_short else cause


def _failed_alone(alone: Trial, data: CapacityData) -> Cause:
    reasons = [OVER_BUDGET] if alone.outcome == "memory" else data.baseline["reasons"]
    limit: Limit = "memory" if alone.outcome == "memory" else alone.full or "unknown"
    sentence = " ".join(["One session alone did not pass.", *reasons])
    if _messages(data.baseline, "mostly_errors"):
        return Cause("errors", [], is_reached=False)
    if alone.outcome != "fail":
        remedy = "Raise --max-memory." if limit == "memory" else "Repeat `envusers check` until it passes."
        return Cause(limit, [], [finding("limit_unknown", sentence, remedy=remedy, run="baseline")], is_reached=False)
    return Cause(limit, [sentence])


def _cause_in_trials(data: CapacityData) -> Cause:
    ends = bracket(data.trials)
    if uneven := _uneven(data):
        return uneven
    if ends.high is not None:
        cause = _why_it_failed(ends.high, data)
        busy = [each for each in data.summaries[ends.high]["findings"] if each["code"] == "machine_busy"]
        is_starved = data.saturation and (busy or data.saturation.machine_busy) and cause.limit in ("cpu", "unknown")
        if is_starved:
            sentence = "Other work on the machine slowed the server down, so on a quiet one it holds more."
            found = busy or [finding("machine_busy", sentence, run=SATURATION)]
            return Cause(cause.limit, [*cause.sentences, sentence], found, is_reached=False, sizes_replicas=False)
        return cause._replace(findings=[*cause.findings, *busy])
    if ends.users == data.pool_users:
        return Cause("session_cap", ["The limit is the size of the vector pool: every env was in use."])
    if ends.users == data.most_users:
        return Cause("not_reached", ["No limit was reached. Raise --max-users to search further."], is_reached=False)
    return Cause("memory", [f"The limit is memory: more would take the server past {size(data.budget_bytes)}."])


def _uneven(data: CapacityData) -> Cause | None:
    """The server refused sessions for which it had room elsewhere."""
    steady, lost = steady_row(data), [row for row in data.landings if row["refused"]]
    most = max((trial.held for trial in data.trials), default=0)
    is_one = data.fleet.count == 1
    if steady and (lost or any(trial.full == "session_cap" and trial.users <= most for trial in data.trials)):
        failed = min([row["sessions"] for row in lost] + [trial.users for trial in data.trials if trial.full])
        message = (
            f"The limit is how sessions land on its {'workers' if is_one else 'replicas'}: it admitted {most:,} at "
            f"best, but refused some of only {failed:,} while other slots were free."
        )
        remedy = (
            "Each worker has a session limit of its own, and the kernel picks the worker. Run one worker to a replica, "
            "behind a load balancer that picks the fewest connections."
        )
        found = finding("uneven_spread", message, remedy=remedy * is_one, run=(lost or [steady])[-1]["directory"])
        return Cause("uneven_spread", [message], [found], sizes_replicas=is_one)
    high = bracket(data.trials).high
    for found in data.summaries[high]["findings"] if high else ():
        if found["code"] == "uneven_spread" and "refused" in found.get("data", {}):
            message = f"The limit is how sessions are spread. {found['message']}"
            return Cause("uneven_spread", [message], [finding("uneven_spread", message)], sizes_replicas=False)
    return None


def _why_it_failed(high: Trial, data: CapacityData) -> Cause:
    """`high` is the smallest trial that did not pass."""
    summary, tried = data.summaries[high], counted(high.users, "user")
    reasons = " ".join(summary["reasons"])
    if high.outcome == "memory":
        return Cause(
            "memory", [f"The limit is memory: {tried} needed more than the {size(data.budget_bytes)} allowed."]
        )
    if high.outcome != "fail":
        if _messages(summary, "mostly_errors") and (
            grown := [*growth_between(data.baseline, summary, "alone", f"with {tried}")]
        ):
            return Cause("errors", [], grown, sizes_replicas=False)
        doubt = next((each["remedy"] for each in summary["findings"] if each["severity"] == "invalid"), "")
        found = finding("limit_unknown", f"The trials of {tried} were invalid. {reasons}", remedy=doubt)
        return Cause("generator" if high.outcome == "generator" else "unknown", [], [found], is_reached=False)
    if killed := _messages(summary, "server_oom_kill"):
        return Cause("memory", [f"The limit is memory, with {tried}.", *killed])
    if high.full == "session_cap":
        return Cause(
            high.full, [f"The limit is its session cap: of {tried}, it admitted {high.held:,} and refused the rest."]
        )
    if high.full == "descriptors":
        sentence = (
            f"The limit is file descriptors: with {tried} the server had used all that it may open, and admitted "
            f"{high.held:,}. Raise its `ulimit -n`."
        )
        return Cause(high.full, [sentence])
    if high.users == data.one_group:
        return Cause(
            "unknown", [f"Even {'one group' if high.users > 1 else 'one session'} alone did not pass. {reasons}"]
        )
    if not was_too_slow(high, summary):
        return _why_episodes_failed(high, data)
    failure = f"With {tried}: {reasons}"
    if throttled := _messages(summary, "server_throttled"):
        return Cause("cpu", ["The limit is CPU.", *throttled, failure])
    if data.saturation is None:
        doubt = "Cannot tell what the limit is: the run with no think time measured nothing."
        return Cause("unknown", [failure] if data.cut_short else [failure, doubt])
    limit, sentence = diagnose(data.saturation)
    return Cause(limit, [sentence, failure, describe_saturation(data.saturation)])


def _why_episodes_failed(high: Trial, data: CapacityData) -> Cause:
    """One session at a time did not fail. That shows little if the trials had only a few failures."""
    summary, tried = data.summaries[high], counted(high.users, "user")
    words = next((f" Its words were: {each['detail']}." for each in summary["failed_episodes"] if each["detail"]), "")
    failure = f"With {tried}: {' '.join(summary['reasons'])}{words}"
    counts = {trial: each["episodes"] for trial, each in data.summaries.items() if "episodes" in each}
    above = sum(each["started"] for trial, each in counts.items() if trial.users >= high.users)
    failed = sum(each["failed"] for trial, each in counts.items() if trial.users >= high.users)
    below = data.passed_alone + sum(each["ok"] for trial, each in counts.items() if trial.users < high.users)
    if (above / (above + below)) ** failed > _CHANCE:
        message = f"Too few episodes failed to tell whether the number of sessions is the cause. {failure}"
        remedy = "Look for the error in the server's log, or allow some with a threshold on episodes.fail_ratio."
        return Cause("errors", [], [finding("episodes_failed", message, remedy=remedy)], False, False)
    if high.users == 2:
        message = f"One session works, but episodes fail as soon as two overlap. {failure}"
        remedy = (
            "Look for an object that the sessions share, or that is bound to one thread. More replicas are no cure."
        )
        return Cause("not_concurrent", [], [finding("does_not_work", message, remedy=remedy)], sizes_replicas=False)
    return Cause("unknown", [f"The limit is errors that come only with many sessions. {failure}"])


def _messages(summary: Mapping[str, Any], code: str) -> list[str]:
    return [found["message"] for found in summary["findings"] if found["code"] == code]
