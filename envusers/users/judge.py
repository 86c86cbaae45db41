"""Gathers the evidence about a call's reply, and turns the ruling into an agent error or a failure."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import orjson

from envusers.analysis.blame import OWN_MISTAKES, RULINGS, ErrorEvidence, decide
from envusers.analysis.error_rows import AS_IN_THE_LOG
from envusers.analysis.error_words import framework_mark
from envusers.core.errors import EnvFailure, ErrorMark
from envusers.core.failures import known_failure
from envusers.core.text import one_line
from envusers.harness.worker.run import WorkerRun
from envusers.protocols.client import Client
from envusers.protocols.replies import Reply, ReportedError, check_fields
from envusers.transport.messages import ENCODING
from envusers.users.episode import RunningEpisode
from envusers.workload.tools import Tool
from envusers.workload.validity import Validity, check_action, check_arguments

_LONGEST_WORDS = 8000
_IN_AN_ORDINARY_REPLY = ("error_field", "no_success", "error_text", "exit_code")


class CalledSession(Protocol):
    """What the judge reads of the session that made the call."""

    run: WorkerRun
    client: Client
    episodes: Sequence[RunningEpisode]
    tools: Sequence[Tool]
    accepted: dict[str, Any]


def judge_reply(
    session: CalledSession, op: str, tool: str | None, arguments: Sequence[Any], ended: Reply | EnvFailure
) -> Reply | EnvFailure:
    """Return the reply for the task, or the failure of the episode. The call's clock must have stopped."""
    run = session.run
    mark, words, reply = _reported(ended)
    validity: Validity = "unknown"
    if isinstance(ended, ReportedError):
        validity, mark = _examine(session, op, arguments, words, ended.mark)
    logged = any(episode.refusal_expected for episode in session.episodes)
    texts = _as_texts(reply.observation) if reply is not None and run.has_rules else ()
    key = decide(ErrorEvidence(words, mark, validity, texts, logged), run.blame_rules)
    if key is None:
        return ended
    ruling = RULINGS[key]
    if mark in (None, "no_success") and key.startswith("user_"):
        words = _matched(texts, (*run.blame_rules.server, *run.blame_rules.agent)) or words
    is_logged = logged and ruling.blamed != "server"
    # A server's refusal often quotes the call, and a log's content stays out of the results unless something is wrong.
    shown = AS_IN_THE_LOG if is_logged else run.quote(words, session.episodes)
    run.recorder.errors.add(op, tool, key, shown, 1, is_logged)
    if ruling.blamed != "server":
        if not is_logged and key not in OWN_MISTAKES and session.episodes:
            run.recorder.replies[tool or op, session.episodes[0].turn, "errors"] += 1
        reply = reply or Reply({"error": words})
        return reply if ruling.is_success else reply._replace(agent_error=words)
    if isinstance(ended, EnvFailure) and key == "user_server" and mark not in _IN_AN_ORDINARY_REPLY:
        return ended
    if ruling.failure_code is not None:
        return known_failure(ruling.failure_code, words)
    assert isinstance(ended, EnvFailure)
    return ended


def judge_batch(
    session: CalledSession, op: str, actions: Mapping[int, Any], replies: Mapping[int, Reply]
) -> dict[int, Any] | EnvFailure:
    """Judge the reply of each env with its own action. A failure of one env is that of the whole batch."""
    judged = {}
    for env_id, reply in replies.items():
        ended: Reply | EnvFailure
        try:
            ended = reply if reply.agent_error is not None else check_fields(reply.observation, reply)
        except ReportedError as error:
            ended = error
        judged[env_id] = judge_reply(session, op, None, (actions.get(env_id),), ended)
    return next((ended for ended in judged.values() if isinstance(ended, EnvFailure)), judged)


def _reported(ended: Reply | EnvFailure) -> tuple[ErrorMark | None, str, Reply | None]:
    """Return the client's mark, the server's words, and the reply if the call has one."""
    if isinstance(ended, Reply):
        return None if ended.agent_error is None else "agent", str(ended.agent_error or ""), ended
    words = ended.detail if isinstance(ended.detail, str) else one_line(ended.detail, _LONGEST_WORDS)
    if len(words) > _LONGEST_WORDS:
        words = f"{words[: _LONGEST_WORDS // 2]} ... {words[-_LONGEST_WORDS // 2 :]}"
    if isinstance(ended, ReportedError):
        return ended.mark, words or ended.reason, ended.reply
    return "server", words or ended.reason, None


def _examine(
    session: CalledSession, op: str, arguments: Sequence[Any], words: str, mark: ErrorMark
) -> tuple[Validity, ErrorMark]:
    """Check the call as it was sent, and read the framework's mark in the words if the client has found none."""
    client = session.client
    sent = orjson.loads(orjson.dumps(arguments[-1], default=str, option=ENCODING))
    if op == "step":
        return check_action(sent, client.target.facts.get("action_schema"), session.accepted), mark
    name = arguments[0]
    listed = next((tool for tool in session.tools if tool.name == name), None)
    if mark in ("none", "suspects_call"):
        mark = framework_mark(words, listed or Tool(name, None), hides_crashes=client.hides_crashes) or mark
    if listed is not None:
        return check_arguments(sent, listed.input_schema), mark
    # Many servers answer `verify` and `done` without listing them.
    return "unlisted_tool" if session.tools and op == "tool_call" else "unknown", mark


def _as_texts(observation: Mapping[str, Any]) -> tuple[str, str]:
    """Return the reply as JSON with and without spaces. Null fields are left out, so `error` does not match one."""
    compact = orjson.dumps({k: v for k, v in observation.items() if v is not None}, default=str, option=ENCODING)
    texts = compact.decode(), json.dumps(orjson.loads(compact), ensure_ascii=False)
    # A tool's result is often JSON inside a string.
    return texts[0].replace('\\"', '"'), texts[1].replace('\\"', '"')


def _matched(texts: Sequence[str], patterns: Sequence[Any]) -> str:
    return next((found[0] for pattern in patterns for text in texts if (found := pattern.search(text))), "")
