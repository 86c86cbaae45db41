"""The part `idle`: the idle tests of `envusers check`, judged against the gaps of the user's own episodes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from envusers.core.findings import Finding, finding
from envusers.studies.base import Conclusion
from envusers.studies.check.drive import CheckRuns
from envusers.studies.check.idle_connection import describe_idle_connection
from envusers.studies.check.judge import describe_idle
from envusers.studies.check.judge import judge as judge_check
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import CheckData, IdleResult
from envusers.studies.check.study import STUDY as CHECK
from envusers.studies.context import Context
from envusers.studies.preflight.plan import ThinkingEpisodes

LEAST_GAP_S = 10.0
"""An idle test that is shorter than this, or than the user's think times, does not count as passed."""

_USUAL_PING_TIMEOUT_S = 20


@dataclass
class IdleData(CheckData):
    users: int = 1
    workload: ThinkingEpisodes = field(default_factory=ThinkingEpisodes)


def _drive(context: Context, options: CheckOptions, data: CheckData) -> None:
    assert isinstance(data, IdleData) and options.idle_max is not None
    runs = CheckRuns(context, data)
    # All tests are played at once. With too few sessions for that, the longest gaps say the most.
    by_worth = sorted(runs.plan_idle_tests(options.idle_max), key=lambda test: (-test.gap_s, not test.answers_pings))
    tests = by_worth[: max(1, data.users // context.whole_groups(1))]
    runs.idle(sorted(tests, key=lambda test: (not test.answers_pings, test.gap_s)), data.users, options.idle_max)


def judge(options: CheckOptions, data: CheckData) -> Conclusion:
    assert isinstance(data, IdleData) and options.idle_max is not None
    checked, gap_s, workload = judge_check(options, data), options.idle_max, data.workload
    findings = [*_deaths(data.idle or {}, workload), *checked.findings]
    sentences = [describe_idle(way, found) for way, found in (data.idle or {}).items()]
    sentences += [describe_idle_connection(data.idle_connection)] if data.idle_connection else []
    died, not_tested = any(each["code"] == "idle_sessions_die" for each in findings), []
    if data.idle and not died and gap_s < round(needed_s := max(LEAST_GAP_S, workload.think_long_s)):
        message = f"There was time only for idle gaps of up to {gap_s:g} s, and your episodes need {needed_s:.0f} s."
        findings.append(finding("part_unfinished", message))
    elif data.idle and not died and gap_s < workload.longest_gap_s:
        not_tested.append(f"Idle gaps longer than {gap_s:g} s. Raise --time-limit.")
    headline = "Idle sessions die" if died else f"Idle gaps of up to {gap_s:g} s were tried"
    if not data.idle:
        headline = "No session was left idle" + ", so only an idle connection was watched" * bool(data.idle_connection)
    return Conclusion(headline, sentences, findings, checked.details, not_tested)


def _deaths(idle: Mapping[str, IdleResult], workload: ThinkingEpisodes) -> Iterator[Finding]:
    for way, found in idle.items():
        if (fatal_s := found["shortest_fatal_s"]) is None:
            continue
        if way != "unanswered":
            # If a longer gap was survived, the session failed for another reason.
            code = "episodes_failed" if (found["longest_survived_s"] or 0) > fatal_s else "idle_sessions_die"
            is_met = fatal_s <= workload.longest_gap_s
            yield finding(code, describe_idle(way, found), severity="fail" if is_met else "warning")
        elif fatal_s <= _USUAL_PING_TIMEOUT_S and ping_timeout_s(idle):
            yield finding("short_ping_timeout", describe_idle(way, found))


def ping_timeout_s(idle: Mapping[str, IdleResult]) -> float | None:
    """Return the shortest gap that ended a session only because its pings went unanswered."""
    fatal_s = {way: found["shortest_fatal_s"] or math.inf for way, found in idle.items()}
    unanswered_s = fatal_s.pop("unanswered", math.inf)
    return unanswered_s if unanswered_s < min(fatal_s.values(), default=math.inf) else None


IDLE = replace(CHECK, drive=_drive, judge=judge)
