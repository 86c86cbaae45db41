"""Turns what `envusers check` saw into its findings and its sentences."""

from collections.abc import Iterator

import orjson

from envusers.core.failures import remedy_for
from envusers.core.findings import Finding, finding
from envusers.core.records import describe_failure
from envusers.core.text import counted, duration
from envusers.protocols.descriptor import Traits
from envusers.protocols.detect import explain_unknown
from envusers.studies.base import Conclusion
from envusers.studies.check.idle_connection import closes_too_soon, describe_idle_connection
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import (
    WAYS,
    CheckData,
    CheckResult,
    EpisodeResult,
    IdleResult,
    SessionsResult,
    ToolsResult,
)
from envusers.workload.actions import GUESSED_ACTIONS


def judge(options: CheckOptions, data: CheckData) -> Conclusion:
    works = "It works, for one session only" if data.sessions and data.sessions["admitted"] == 1 else "It works"
    headline, findings = failure_or_doubt(data) or ("Stopped early" if data.cut_short else works, [])
    result: CheckResult = {
        "protocol": data.protocol.key if data.protocol else None,
        "dialect": data.traits.dialect,
        "episode": data.episode,
        "tools": data.tools,
        "sessions": data.sessions,
        "idle": data.idle,
        "idle_connection": data.idle_connection,
        "reset_data": data.reset_data,
        "next_command": data.next_command,
        "seen": data.seen,
        "notes": data.notes,
    }
    if data.idle_connection and closes_too_soon(data.idle_connection):
        findings.append(finding("idle_connections_dropped", describe_idle_connection(data.idle_connection)))
    if data.cut_short:
        # That the check was cut short says all that these would.
        findings = [each for each in findings if each["code"] != "check_unfinished"]
    return Conclusion(headline, list(_sentences(data)), findings, result)


def failure_or_doubt(data: CheckData) -> tuple[str, list[Finding]] | None:
    """Return a headline and its findings. A session limit and an idle limit are facts, and not failures."""
    episode, sessions = data.episode, data.sessions
    if data.protocol is None and data.seen:
        return "No known protocol", [finding("does_not_work", " ".join(explain_unknown(data.seen)))]
    if episode is None:
        return "Cannot tell", [finding("check_unfinished", "No episode was played to its end.")]
    if failure := episode["failure"]:
        remedy = remedy_for(failure["code"], failure["phase"])
        if failure["kind"] == "capacity":
            remedy = "Either other clients hold all of its sessions, or earlier sessions were never freed."
        message = f"The episode failed in {failure['phase']}: {describe_failure(failure)}."
        return "The episode failed", [finding("does_not_work", message, remedy=remedy, run="episode")]
    if episode["verdict"] != "pass":
        bad = [each for each in data.run_findings if each["severity"] in ("fail", "invalid")]
        return "The episode did not pass" if episode["verdict"] == "fail" else "Cannot tell", bad
    if sessions is None:
        return "Cannot tell", [finding("check_unfinished", "Several sessions at once were not tried.")]
    found = _sessions(sessions, data.traits)
    if sessions["failure"]:
        return "It fails with several sessions", [finding("does_not_work", found, run="sessions")]
    if sessions["unfinished"]:
        return "Cannot tell", [finding("check_unfinished", found, run="sessions")]
    if sessions["refusal"] and not sessions["admitted"]:
        return "It admits no more sessions", [finding("does_not_work", found, run="sessions")]
    for way, gaps in (data.idle or {}).items():
        if any(gap["survived"] is None for gap in gaps["rungs"]):
            unfinished = finding("check_unfinished", describe_idle(way, gaps), run="idle")
            return "It works, but an idle test was not played to its end", [unfinished]
    return None


def _sentences(data: CheckData) -> Iterator[str]:
    if data.protocol is None:
        return
    dialect = f", in the {data.traits.dialect} dialect" if data.traits.dialect else ""
    if data.protocol.key != "python_env":
        yield f"The {'server' if data.seen else 'locustfile'} speaks {data.protocol.title}{dialect}."
    if data.reset_data:
        yield f"Its reset needs data, so envusers uses its first task: {orjson.dumps(data.reset_data).decode()}."
    yield from data.notes
    if data.episode and data.tools:
        yield from _episode(data.episode)
        yield from _tools(data.tools)
    if data.sessions is not None:
        yield _sessions(data.sessions, data.traits)
    yield from (describe_idle(way, found) for way, found in (data.idle or {}).items())
    if data.idle_connection:
        yield describe_idle_connection(data.idle_connection)
    if data.next_command:
        yield f"Try next: {data.next_command}"


def _episode(episode: EpisodeResult) -> Iterator[str]:
    if episode["failure"]:
        return
    times = ", ".join(f"{op} {duration(calls['median_ms'])}" for op, calls in episode["ops"].items())
    yield f"One episode was played: {times}."
    if episode["guessed_actions"]:
        yield GUESSED_ACTIONS
    if episode["refusal"] and episode["verdict"] != "pass":
        yield f"The last action was refused with: {episode['refusal']}"


def _tools(tools: ToolsResult) -> Iterator[str]:
    listed, tried = tools["listed"], tools["tried"]
    if not listed:
        return
    if not tried:
        yield f"It lists {counted(listed, 'tool')}; none was tried with generated arguments."
        return
    of_tried = f" of the {len(tried)} tried" if len(tried) < listed else ""
    refused = [tool["name"] for tool in tried if tool["result"] == "refused"]
    names = f" (not {', '.join(refused[:5])}{', ...' * (len(refused) > 5)})" if refused else ""
    yield f"It lists {counted(listed, 'tool')}, and {tools['accepted']}{of_tried} accepted generated arguments{names}."
    if tried[-1]["result"] == "failed":
        yield f"The tool that failed was {tried[-1]['name']}; --exclude-tools checks the rest without it."


def _sessions(sessions: SessionsResult, traits: Traits) -> str:
    asked, admitted, refusal = sessions["asked"], sessions["admitted"], sessions["refusal"]
    if traits.pool_size is not None:
        return f"It reports a pool of {counted(admitted, 'env')}, which is the most that can play at once."
    if failure := sessions["failure"]:
        return f"Of {asked} sessions opened together, some failed in {failure['phase']}: {describe_failure(failure)}."
    if sessions["unfinished"]:
        return "Cannot tell whether a second session is admitted: that run was cut short."
    if refusal is None:
        if not traits.has_sessions:
            return f"It is stateless, so there are no sessions to admit; {asked} clients at once were served."
        return f"A second session is admitted: all {asked} that were tried were open at once."
    if admitted == 0:
        return f"After that episode it admitted no session, so the slot may have leaked: {describe_failure(refusal)}."
    if admitted > 1:
        return f"A second session is admitted, but only {admitted} of {asked} at once: {describe_failure(refusal)}."
    if refusal["code"] == "one_session":
        return f"The server admits only one session: a second was refused. {remedy_for('one_session')}"
    return f"The server admits only one session now: a second was refused with {describe_failure(refusal)}."


def describe_idle(way: str, found: IdleResult) -> str:
    longest_s, fatal_s, gaps = found["longest_survived_s"], found["shortest_fatal_s"], found["rungs"]
    untried = ", ".join(f"{gap['gap_s']:g}" for gap in gaps if gap["survived"] is None)
    doubt = f" Cannot tell for {untried} s: those sessions did not start, or were cut short." if untried else ""
    if fatal_s is None:
        lasted = "nothing was measured" if longest_s is None else f"a session survived {longest_s:g} s"
        return f"{WAYS[way]}, {lasted}{'' if untried else ', the longest gap tried'}.{doubt}"
    cause = next(describe_failure(gap["failure"]) for gap in gaps if gap["gap_s"] == fatal_s and gap["failure"])
    lasted = "the session survived no gap" if longest_s is None else f"the longest gap survived was {longest_s:g} s"
    if longest_s is not None and longest_s > fatal_s:
        doubt += " A session survived a longer gap, so idleness may not be the cause."
    elif waited_s := found["longest_ping_wait_s"]:
        doubt += (
            f" A ping can come at the very start of a gap, so only {waited_s:.3g} s is known to be safe. That is the "
            "longest that a ping waited for its answer in a session that survived."
        )
    return f"{WAYS[way]}, {lasted}, and the session died in one of {fatal_s:g} s: {cause}.{doubt}"
