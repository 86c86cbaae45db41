"""What the runs of `envusers check` show, as data and as sentences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envusers.core.errors import Verdict
from envusers.core.failures import ONE_SESSION, REMEDIES, remedy_for
from envusers.core.text import counted, duration
from envusers.workload.actions import GUESSED_ACTIONS

RUNGS_VARIABLE = "ENVUSERS_IDLE_RUNGS"
"""Holds the ladder as JSON. Each episode climbs the rung of its index."""

Rung = tuple[float, bool]
"""A gap in seconds, and whether pings are answered during it."""

_SHARES_OF_TOP = (1 / 12, 1 / 4, 1 / 2, 3 / 4, 1)
WAYS = {"answered": "With pings answered", "unanswered": "With pings unanswered", "no_pings": "Left idle"}


@dataclass(frozen=True)
class Protocol:
    key: str
    title: str
    locustfile: str
    user_class: str


PROTOCOLS = {
    protocol.key: protocol
    for protocol in (
        Protocol("openenv", "OpenEnv over WebSocket", "episodes", "OpenEnvUser"),
        Protocol("openenv_http", "OpenEnv over HTTP only", "openenv_http", "OpenEnvHttpUser"),
        Protocol("mcp", "MCP", "mcp_tools", "McpUser"),
        Protocol("vector", "the batched vector env protocol", "vector", "VectorEnvUser"),
    )
}


def ladder(top_s: float, *, pings: bool) -> list[Rung]:
    """The unanswered rungs come last, since a session that they kill may keep its slot."""
    gaps = [*(float(f"{top_s * share:.3g}") for share in _SHARES_OF_TOP[:-1]), top_s]
    return [(gap_s, answered) for answered in ((True, False) if pings else (True,)) for gap_s in gaps]


def read_episode(summary: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """The keys `episode` and `tools` of `check.json`."""
    info = record.get("info", {})
    tried = info.get("tools", [])
    return {
        "episode": {
            "verdict": summary["verdict"],
            "reasons": summary["reasons"],
            "failure": record.get("failure"),
            "refusal": info.get("refusal"),
            "reward": record.get("reward"),
            "guessed_actions": GUESSED_ACTIONS in summary["notes"],
            "ops": {
                op: {"count": calls["count"], "failed": calls["failed"], "median_ms": calls["ms"]["p50"]}
                for op, calls in summary["ops"].items()
            },
        },
        "tools": {
            "listed": info.get("listed"),
            "accepted": sum(tool["result"] == "accepted" for tool in tried),
            "tried": tried,
        },
    }


def read_sessions(summary: Mapping[str, Any]) -> dict[str, Any]:
    """From a run whose sessions were all held open together."""
    failures = summary["failed_episodes"]
    return {
        "asked": summary["episodes"]["started"],
        "admitted": summary["sessions"]["peak"],
        "refusal": next((failure for failure in failures if failure["kind"] == "capacity"), None),
        "failure": next((failure for failure in failures if failure["kind"] != "capacity"), None),
        "unfinished": summary["episodes"]["incomplete"],
    }


def read_idle(rungs: Sequence[Rung], records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """By way of idling. `survived` is None for a rung whose gap never began or was cut short."""
    by_index = {record["index"]: record for record in records}
    pings = not all(answered for _, answered in rungs)
    ways: dict[str, list[dict[str, Any]]] = {}
    for index, (gap_s, answered) in enumerate(rungs):
        record = by_index.get(index, {})
        survived = record.get("info", {}).get("survived")
        if not survived and record.get("outcome") != "failed":
            survived = None
        way = "no_pings" if not pings else "answered" if answered else "unanswered"
        failure = None if survived else record.get("failure")
        ways.setdefault(way, []).append({"gap_s": gap_s, "survived": survived, "failure": failure})
    return {
        way: {
            "longest_survived_s": max((rung["gap_s"] for rung in steps if rung["survived"]), default=None),
            "shortest_fatal_s": min((rung["gap_s"] for rung in steps if rung["survived"] is False), default=None),
            "rungs": steps,
        }
        for way, steps in ways.items()
    }


def judge(result: Mapping[str, Any]) -> tuple[Verdict, str]:
    """The verdict with its headline. A session limit and an idle limit are findings, not failures."""
    episode, sessions = result["episode"], result["sessions"]
    if result["protocol"] is None and result["seen"]:
        return "fail", "No known protocol"
    if episode is not None and (episode["failure"] or episode["verdict"] == "fail"):
        return "fail", "The episode failed" if episode["failure"] else "A threshold failed"
    if sessions is not None and sessions["failure"]:
        return "fail", "It fails with several sessions"
    if episode is None or episode["verdict"] != "pass" or sessions is None or sessions["unfinished"]:
        return "invalid", "Cannot tell"
    if sessions["refusal"] and not sessions["admitted"]:
        return "fail", "It admits no more sessions"
    return "pass", "It works, for one session only" if sessions["admitted"] == 1 else "It works"


def answer(result: Mapping[str, Any]) -> list[str]:
    if result["protocol"] is None:
        return list(_unknown(result["seen"]))
    dialect = f", in the {result['dialect']} dialect" if result["dialect"] else ""
    sentences = [f"The server speaks {PROTOCOLS[result['protocol']].title}{dialect}.", *result["notes"]]
    if result["episode"] is None:
        return [*sentences, "Cannot tell whether it works: no episode was played to its end."]
    sentences += [*_episode(result["episode"]), *_tools(result["tools"])]
    if result["sessions"] is not None:
        sentences.append(_sessions(result["sessions"], result["protocol"], result["dialect"]))
    sentences += [_idle(WAYS[way], found) for way, found in (result["idle"] or {}).items()]
    if result["next_command"]:
        sentences.append(f"Try next: {result['next_command']}")
    return sentences


def describe(failure: Mapping[str, Any]) -> str:
    return f"{failure['reason']} ({failure['detail']})" if failure["detail"] else str(failure["reason"])


def _unknown(seen: Sequence[Mapping[str, str]]) -> Iterator[str]:
    if not seen:
        yield "Cannot tell: the check was stopped before the server was identified."
        return
    yield "The server did not answer as OpenEnv, MCP or a vector env."
    yield "What was seen: " + "; ".join(f"{row['request']}: {row['answer']}" for row in seen) + "."
    if any(row["answer"].startswith("HTTP 401") for row in seen):
        yield REMEDIES["HTTP 401"]
    else:
        yield "Check the host's scheme, port and path. For a slow server, raise --connect-timeout."


def _episode(episode: Mapping[str, Any]) -> Iterator[str]:
    if failure := episode["failure"]:
        remedy = remedy_for(failure["reason"], failure["phase"])
        if failure["kind"] == "capacity":
            remedy = "Other clients hold its slots, or they have leaked."
        yield f"The episode failed in {failure['phase']}: {describe(failure)}. {remedy}".rstrip()
        return
    times = ", ".join(f"{op} {duration(calls['median_ms'])}" for op, calls in episode["ops"].items())
    yield f"One episode was played: {times}."
    yield from episode["reasons"]
    if episode["guessed_actions"]:
        yield GUESSED_ACTIONS
    if episode["refusal"] and episode["verdict"] != "pass":
        yield f"The last action was refused with: {episode['refusal']}"


def _tools(tools: Mapping[str, Any]) -> Iterator[str]:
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


def _sessions(sessions: Mapping[str, Any], protocol: str, dialect: str | None) -> str:
    asked, admitted, refusal = sessions["asked"], sessions["admitted"], sessions["refusal"]
    if protocol == "vector":
        return f"It reports a pool of {counted(admitted, 'env')}, which is the most that can play at once."
    if failure := sessions["failure"]:
        return f"Of {asked} sessions opened together, some failed in {failure['phase']}: {describe(failure)}."
    if sessions["unfinished"]:
        return "Cannot tell whether a second session is admitted: that run was cut short."
    if refusal is None:
        if protocol == "openenv_http" or dialect == "stateless":
            return f"It is stateless, so there are no sessions to admit; {asked} clients at once were served."
        return f"A second session is admitted: all {asked} that were tried were open at once."
    if admitted == 0:
        return f"After that episode it admitted no session, so the slot may have leaked: {describe(refusal)}."
    if admitted > 1:
        return f"A second session is admitted, but only {admitted} of {asked} at once: {describe(refusal)}."
    if refusal["reason"] == ONE_SESSION:
        return f"The server admits only one session: a second was refused. {REMEDIES[ONE_SESSION]}"
    return f"The server admits only one session now: a second was refused with {describe(refusal)}."


def _idle(way: str, found: Mapping[str, Any]) -> str:
    longest_s, fatal_s, rungs = found["longest_survived_s"], found["shortest_fatal_s"], found["rungs"]
    untried = ", ".join(f"{rung['gap_s']:g}" for rung in rungs if rung["survived"] is None)
    doubt = f" Cannot tell for {untried} s: those sessions did not start, or were cut short." if untried else ""
    if fatal_s is None:
        lasted = "nothing was measured" if longest_s is None else f"a session survived {longest_s:g} s"
        return f"{way}, {lasted}{'' if untried else ', the longest gap tried'}.{doubt}"
    cause = describe(next(rung["failure"] for rung in rungs if rung["gap_s"] == fatal_s))
    lasted = "no gap was survived" if longest_s is None else f"the longest gap survived was {longest_s:g} s"
    if longest_s is not None and longest_s > fatal_s:
        doubt += " A longer gap was survived, so idleness may not be the cause."
    return f"{way}, {lasted}, and the session died in one of {fatal_s:g} s: {cause}.{doubt}"
