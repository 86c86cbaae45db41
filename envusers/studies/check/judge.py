"""This module turns what `envusers check` found into its verdict and its sentences."""

from collections.abc import Iterator

from envusers.core.errors import Verdict
from envusers.core.failures import remedy_for
from envusers.core.records import describe_failure
from envusers.core.text import counted, duration
from envusers.protocols.descriptor import Traits
from envusers.protocols.detect import explain_unknown
from envusers.studies.base import Findings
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
from envusers.workload.tools import describe_left_out


def judge(options: CheckOptions, data: CheckData) -> Findings:
    verdict, headline = verdict_of(data)
    answer, reasons = _sentences(data)
    if data.cut_short:
        reasons.append(f"The check was cut short, because {data.cut_short}.")
        answer.append(reasons[-1])
        if verdict == "pass":
            verdict, headline = "invalid", "Stopped early"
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
    warnings = {}
    if data.idle_connection and closes_too_soon(data.idle_connection):
        warnings["idle_connections_dropped"] = describe_idle_connection(data.idle_connection)
    return Findings(verdict, headline, answer, reasons, result, warnings)


def verdict_of(data: CheckData) -> tuple[Verdict, str]:
    """Return the verdict and its headline. A session limit and an idle limit are findings, and not failures."""
    episode, sessions = data.episode, data.sessions
    if data.protocol is None and data.seen:
        return "fail", "No known protocol"
    if episode is not None and (episode["failure"] or episode["verdict"] == "fail"):
        return "fail", "The episode failed" if episode["failure"] else "A threshold failed"
    if sessions is not None and sessions["failure"]:
        return "fail", "It fails with several sessions"
    if episode is None or episode["verdict"] != "pass" or sessions is None or sessions["unfinished"]:
        return "invalid", "Cannot tell"
    if sessions["refusal"] and not sessions["admitted"]:
        return "fail", "It admits no more sessions"
    if any(gap["survived"] is None for found in (data.idle or {}).values() for gap in found["rungs"]):
        return "invalid", "It works, but an idle test was not played to its end"
    return "pass", "It works, for one session only" if sessions["admitted"] == 1 else "It works"


def _sentences(data: CheckData) -> tuple[list[str], list[str]]:
    """Return the whole answer, and the part of it that describes the last step that was reached."""
    if data.protocol is None:
        unknown = list(explain_unknown(data.seen)) if data.seen else ["Cannot tell: the server was not identified."]
        return unknown, list(unknown)
    dialect = f", in the {data.traits.dialect} dialect" if data.traits.dialect else ""
    answer = [f"The {'server' if data.seen else 'locustfile'} speaks {data.protocol.title}{dialect}.", *data.notes]
    if data.episode is None or data.tools is None:
        last = ["Cannot tell whether it works: no episode was played to its end."]
        return [*answer, *last], last
    last = list(_episode(data.episode))
    answer += [*last, *_tools(data.tools)]
    if left_out := data.tools["left_out"]:
        answer.append(f"Not tested: {describe_left_out(left_out)}")
    if data.sessions is not None:
        last = [_sessions(data.sessions, data.traits)]
        answer += last
    if data.idle:
        last = [describe_idle(way, found) for way, found in data.idle.items()]
        answer += last
    if data.idle_connection and not closes_too_soon(data.idle_connection):
        answer.append(describe_idle_connection(data.idle_connection))
    if data.next_command:
        answer.append(f"Try next: {data.next_command}")
    return answer, last


def _episode(episode: EpisodeResult) -> Iterator[str]:
    if failure := episode["failure"]:
        remedy = remedy_for(failure["code"], failure["phase"])
        if failure["kind"] == "capacity":
            remedy = "Either other clients hold all of its sessions, or earlier sessions were never freed."
        yield f"The episode failed in {failure['phase']}: {describe_failure(failure)}. {remedy}".rstrip()
        return
    times = ", ".join(f"{op} {duration(calls['median_ms'])}" for op, calls in episode["ops"].items())
    yield f"One episode was played: {times}."
    yield from episode["reasons"]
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
