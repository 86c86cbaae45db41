"""Reads OpenEnv's and Agent World Model's replies, which report most failures inside an ordinary observation."""

from typing import Any

import orjson

from envusers.core.errors import EnvFailure, ErrorMark
from envusers.core.failures import known_failure
from envusers.protocols.replies import (
    ERROR_FIELDS,
    Reply,
    ReportedError,
    check_fields,
    check_result,
    error_in,
    read_reward,
    read_tools,
)
from envusers.transport.messages import encode, malformed
from envusers.transport.target import Target
from envusers.workload.tools import Tool, cut_deep_parts

_AWM_SERVER_ERRORS = ("server_error", "judge_error")
_AWM_NO_CHILD = "Sub-environment is not running"
_MARKS: dict[str, ErrorMark] = {
    **dict.fromkeys(("invalid_action", "episode_already_done", "no_verifier"), "refusal"),
    # Both frameworks choose these two by searching the error's text, so a crash can get them too.
    **dict.fromkeys(("invalid_args", "tool_not_found"), "suspects_call"),
    "server_error": "none",
}
"""The mark of each `reward_type` of Agent World Model, and each `error_type` of OpenEnv, that reports an error."""
_STEP_ERROR_FIELDS = ERROR_FIELDS | {"reward_type"}


def inspect_schema(target: Target) -> dict[str, Any]:
    """Learn from `/schema` whether the env has tools. An env without tools could take a request for them as a step."""
    schemas = target.get_json("/schema", min(5.0, target.settings.client_timeout, target.settings.connect_timeout))
    schema = cut_deep_parts(schemas.get("action")) if isinstance(schemas, dict) else None
    try:
        text = orjson.dumps(schema)
    except TypeError:
        return {}
    if not isinstance(schema, dict):
        return {}
    # A schema with no properties is the base class, which tool calls bypass. Only listing the tools will tell then.
    described = set(schema.get("properties") or ()) - {"metadata"} if isinstance(schema.get("properties"), dict) else ()
    has_tools = True if b'"tool_name"' in text or b"list_tools" in text else False if described else None
    match schemas:
        case {"observation": {"properties": {"scenario": _} | {"scenarios": _}}}:
            return {"action_schema": schema, "has_tools": has_tools, "needs_reset_data": True}
    return {"action_schema": schema, "has_tools": has_tools}


def read_step(data: object, *, of_tool: bool = False) -> Reply:
    """Read the reply to a step, or to a tool call."""
    reply = _read_reply(data)
    observation = reply.observation
    if not of_tool and _STEP_ERROR_FIELDS.isdisjoint(observation):
        return reply
    verdict, error = observation.get("reward_type"), error_in(observation)
    if isinstance(error, dict) and "error_type" in error:
        verdict, error = error["error_type"], error.get("message") or error["error_type"]
    if verdict == "timeout":
        raise ReportedError(EnvFailure("timeout", "the tool timed out inside the server", error or ""), "server")
    if verdict == "judge_error":
        judged = observation.get("verify_result")
        words = judged.get("error_message") if isinstance(judged, dict) else None
        raise EnvFailure("server_error", "the verifier failed", error or words or verdict)
    if isinstance(error, str) and error.startswith(_AWM_NO_CHILD):
        raise EnvFailure("server_error", "the session's process is gone", error)
    mark = _MARKS.get(verdict) if isinstance(verdict, str) else None
    if mark or (error and (of_tool or verdict)):
        failure = known_failure("tool_failed" if of_tool else "error_in_reply", error or verdict)
        raise ReportedError(failure, mark or "none", reply)
    if of_tool:
        check_result(observation.get("result") or observation.get("tool_result"), reply)
    return check_fields({"error": error} if error else observation, reply)


def read_reset(data: object) -> Reply:
    observation, _, done, _ = _read_reply(data)
    verdict, error = observation.get("reward_type"), error_in(observation)
    if verdict == "reset_warning":
        raise EnvFailure("reset_failed", "the env came up without tools", observation.get("warning", ""))
    if verdict in ("reset_error", "timeout", *_AWM_SERVER_ERRORS) or error:
        raise known_failure("reset_refused", error or verdict)
    return Reply(observation, None, done)


def read_listing(data: object) -> list[Tool]:
    observation = _read_reply(data).observation
    if error := error_in(observation):
        raise EnvFailure("server_error", "the env could not list its tools", error)
    return read_tools(observation.get("tools", []))


def _read_reply(data: object) -> Reply:
    if not isinstance(data, dict) or not isinstance(observation := data.get("observation"), dict):
        raise malformed("the reply has no observation", data)
    done = data.get("done")
    if done not in (True, False, None):
        raise malformed("done is not a boolean", done)
    return Reply(observation, read_reward(data.get("reward")), bool(done))


def refusal(error: object) -> EnvFailure:
    """Return the failure for the `data` of an error message that is not the agent's fault."""
    if not isinstance(error, dict):
        return malformed("an error message is malformed", error)
    code, words = error.get("code"), error.get("message", "")
    if code == "CAPACITY_REACHED":
        return session_limit_failure(error, words)
    if code == "FACTORY_ERROR":
        return EnvFailure("reset_failed", "the server could not construct the env", words)
    if code == "SESSION_ERROR":
        return EnvFailure("session_lost", "the server ended the session", words)
    if code in ("INVALID_JSON", "UNKNOWN_TYPE"):
        return malformed("the server did not understand the message", words)
    if code == "VALIDATION_ERROR":
        return EnvFailure("server_error", "the server failed to validate a message", error.get("errors") or words)
    return known_failure("env_raised", words)


def session_limit_failure(counts: object, words: object) -> EnvFailure:
    only_one = isinstance(counts, dict) and counts.get("max_sessions") == 1
    return known_failure("one_session" if only_one else "session_limit", words)


def step_error(error: dict[str, Any], action: dict[str, Any], schema: object) -> EnvFailure:
    """Return what to raise for the `data` of an error message that answers a step."""
    failure = refusal(error)
    if error.get("code") == "VALIDATION_ERROR":
        return validation_error(failure, error.get("errors") or error.get("message"), action, schema)
    return ReportedError(failure) if failure.code == "env_raised" else failure


def validation_error(failure: EnvFailure, mistakes: object, action: dict[str, Any], schema: object) -> ReportedError:
    """Decide whether the action or a model that the env built failed validation. OpenEnv gives both the same code."""
    first = mistakes[0] if isinstance(mistakes, list) and mistakes else None
    if not isinstance(first, dict):
        return ReportedError(failure, "suspects_call")
    location = first.get("loc")
    field = location[0] if isinstance(location, list) and location and isinstance(location[0], str) else None
    declared = schema.get("properties") if isinstance(schema, dict) else None
    is_foreign = isinstance(declared, dict) and field not in (None, "body", "data", "action", *declared, *action)
    was_sent = "input" not in first or _is_part_of(first["input"], orjson.loads(encode(action)))
    failure.detail = validation_words(mistakes)
    return ReportedError(failure, "bad_call" if was_sent and not is_foreign else "crash")


def validation_words(mistakes: object) -> str:
    """Return the first complaint in a list of pydantic's errors."""
    match mistakes:
        case [{"loc": [*place], "msg": words}, *_]:
            return f"{'.'.join(map(str, place)) or 'action'}: {words}"
    return mistakes if isinstance(mistakes, str) else "the action was refused"


def _is_part_of(part: object, whole: object) -> bool:
    if part == whole or (isinstance(part, dict) and isinstance(whole, dict) and part.items() <= whole.items()):
        return True
    inner = whole.values() if isinstance(whole, dict) else whole if isinstance(whole, list) else ()
    return any(_is_part_of(part, value) for value in inner)
