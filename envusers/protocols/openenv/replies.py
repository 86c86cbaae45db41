"""Reads OpenEnv's and Agent World Model's replies, which report most failures inside an ordinary observation."""

import re
from typing import Any

import orjson

from envusers.core.errors import EnvFailure
from envusers.core.failures import known_failure
from envusers.protocols.replies import Reply, blames_agent, read_reward, read_tools
from envusers.transport.messages import malformed
from envusers.transport.target import Target
from envusers.workload.actions import Tool

_AWM_AGENT_ERRORS = ("invalid_args", "tool_not_found", "invalid_action", "episode_already_done", "no_verifier")
_AWM_SERVER_ERRORS = ("server_error", "judge_error")
_AWM_NO_CHILD = "Sub-environment is not running"
_TOOL_AGENT_ERRORS = ("tool_not_found", "invalid_args")
_REFUSED = re.compile(r"illegal|invalid|not (?:a )?(?:legal|valid|allowed)|out of (?:range|bounds)|must be", re.I)
_ACTION = re.compile(r"\b(?:action|move|column|row|position|cell|choice|direction|guess)", re.I)


def inspect_schema(target: Target) -> dict[str, Any]:
    """`/schema` says whether the env has tools without a message that a plain env could take for a step."""
    schemas = target.get_json("/schema", min(5.0, target.settings.client_timeout, target.settings.connect_timeout))
    schema = schemas.get("action") if isinstance(schemas, dict) else None
    try:
        text = orjson.dumps(schema)
    except TypeError:
        return {}
    if not isinstance(schema, dict):
        return {}
    # With no properties at all it is the bare base class, which tool calls bypass: only asking will tell.
    described = set(schema.get("properties") or ()) - {"metadata"} if isinstance(schema.get("properties"), dict) else ()
    has_tools = True if b'"tool_name"' in text or b"list_tools" in text else False if described else None
    return {"action_schema": schema, "has_tools": has_tools}


def read_step(data: object, *, of_tool: bool = False) -> Reply:
    """The reply to a step, or to a tool call."""
    observation, reward, done = _unpack(data)
    error = _error_in(observation)
    if error or "reward_type" in observation or "result" in observation:
        return Reply(observation, reward, done, _agent_error(observation, error, of_tool))
    return Reply(observation, reward, done)


def read_reset(data: object) -> Reply:
    observation, _, done = _unpack(data)
    verdict, error = observation.get("reward_type"), _error_in(observation)
    if verdict == "reset_warning":
        raise EnvFailure("reset_failed", "the env came up without tools", observation.get("warning", ""))
    if verdict in ("reset_error", "timeout", *_AWM_SERVER_ERRORS) or error:
        raise known_failure("reset_refused", error or verdict)
    return Reply(observation, None, done)


def read_listing(data: object) -> list[Tool]:
    observation, _, _ = _unpack(data)
    if error := _error_in(observation):
        raise EnvFailure("server_error", "the env could not list its tools", error)
    return read_tools(observation.get("tools", []))


def _error_in(observation: dict[str, Any]) -> Any:
    metadata = observation.get("metadata")
    return observation.get("error") or (isinstance(metadata, dict) and metadata.get("error"))


def _unpack(data: object) -> tuple[dict[str, Any], float | None, bool]:
    if not isinstance(data, dict) or not isinstance(observation := data.get("observation"), dict):
        raise malformed("the reply has no observation", data)
    done = data.get("done")
    if done not in (True, False, None):
        raise malformed("done is not a boolean", done)
    return observation, read_reward(data.get("reward")), bool(done)


def _agent_error(observation: dict[str, Any], error: Any, of_tool: bool) -> str | None:
    """The server's words if the agent erred, None if nobody did. Raises if the server did."""
    verdict = observation.get("reward_type")
    if isinstance(error, dict):
        verdict, error = error.get("error_type") or "execution_error", error.get("message") or error
    elif isinstance(result := observation.get("result"), dict) and (result.get("is_error") or result.get("isError")):
        verdict, error = "execution_error", content_text(result)
    if verdict == "timeout":
        raise EnvFailure("timeout", "the tool timed out inside the server", error or "")
    if verdict == "judge_error":
        judged = observation.get("verify_result")
        words = judged.get("error_message") if isinstance(judged, dict) else None
        raise EnvFailure("server_error", "the verifier failed", error or words or verdict)
    if isinstance(error, str) and error.startswith(_AWM_NO_CHILD):
        raise EnvFailure("server_error", "the session's process is gone", error)
    suspected = verdict in _AWM_AGENT_ERRORS or verdict in _TOOL_AGENT_ERRORS
    if not (error or suspected or verdict in _AWM_SERVER_ERRORS):
        return None
    # A plain env's own `error` field says why it refused a move, unless its text says otherwise.
    plain = verdict is None and not of_tool
    if blames_agent(error, otherwise=suspected or plain):
        return error if isinstance(error, str) and error else str(verdict)
    if of_tool:
        raise known_failure("tool_failed", error or verdict)
    raise EnvFailure("server_error", "the env reported an error", error or verdict)


def content_text(result: dict[str, Any]) -> str:
    """The text blocks of an MCP tool result."""
    content = result.get("content")
    blocks = content if isinstance(content, list) else []
    texts = [block.get("text") for block in blocks if isinstance(block, dict)]
    return " ".join(text for text in texts if isinstance(text, str)) or "the tool reported an error"


def refusal(error: object) -> EnvFailure:
    """The failure for the `data` of an error message that is not the agent's fault."""
    if not isinstance(error, dict):
        return malformed("an error message is malformed", error)
    code, words = error.get("code"), error.get("message", "")
    if code == "CAPACITY_REACHED":
        return full(error, words)
    if code == "FACTORY_ERROR":
        return EnvFailure("reset_failed", "the server could not construct the env", words)
    if code == "SESSION_ERROR":
        return EnvFailure("session_lost", "the server ended the session", words)
    if code in ("INVALID_JSON", "UNKNOWN_TYPE"):
        return malformed("the server did not understand the message", words)
    if code == "VALIDATION_ERROR":
        return EnvFailure("server_error", "the server failed to validate a message", error.get("errors") or words)
    return known_failure("env_raised", words)


def full(counts: object, words: object) -> EnvFailure:
    only_one = isinstance(counts, dict) and counts.get("max_sessions") == 1
    return known_failure("one_session" if only_one else "session_limit", words)


def rejected_action(error: dict[str, Any], action: dict[str, Any], schema: object) -> str | None:
    """The server's words if this error reply to a step is the agent's fault. The code alone does not say."""
    code, words = error.get("code"), error.get("message")
    if code == "VALIDATION_ERROR":
        return validation_words(error.get("errors"), action, schema) if error.get("errors") else str(words)
    if code == "EXECUTION_ERROR" and isinstance(words, str) and _REFUSED.search(words) and _ACTION.search(words):
        return words
    return None


def validation_words(mistakes: object, action: dict[str, Any], schema: object) -> str | None:
    """Pydantic's first complaint, if it is about the action. A bad observation gets the same error code."""
    first = mistakes[0] if isinstance(mistakes, list) and mistakes else None
    if not isinstance(first, dict):
        return mistakes if isinstance(mistakes, str) else "the action was refused"
    location = first.get("loc")
    field = location[0] if isinstance(location, list) and location and isinstance(location[0], str) else None
    declared = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(declared, dict) and field not in (None, "body", "data", "action", *declared, *action):
        return None
    return f"{field or 'action'}: {first.get('msg')}"
