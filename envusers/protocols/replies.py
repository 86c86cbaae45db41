"""What every protocol's replies have in common: rewards, tool lists, and the errors that they report."""

from typing import Any, NamedTuple

import orjson

from envusers.core.errors import EnvFailure, Mark
from envusers.core.failures import known_failure
from envusers.transport.messages import malformed
from envusers.workload.actions import DestructiveTool, Tool

_NUMBERS = (int, float)
_LONGEST_ERROR_RESULT = 20_000


class Reply(NamedTuple):
    """A server's answer. `agent_error` holds its words when it refused the agent's action."""

    observation: dict[str, Any]
    reward: float | None = None
    done: bool = False
    agent_error: str | None = None


class ReportedError(EnvFailure):
    """A client raises this when a server answers a turn with an error. The session then decides whose fault it is.

    `failure` is what counts if the server is blamed, and its `detail` holds the server's words. `mark` is what the wire
    says about the error. `reply` is what the task gets if the agent is blamed.
    """

    def __init__(self, failure: EnvFailure, mark: Mark = "none", reply: Reply | None = None) -> None:
        super().__init__(failure.kind, failure.reason, failure.detail, code=failure.code)
        self.mark = mark
        self.reply = reply


def read_reward(value: object) -> float | None:
    """A boolean counts as 0 or 1. NaN would poison every mean, so it is a failure."""
    if value is None:
        return None
    if isinstance(value, _NUMBERS) and -1e100 < value < 1e100:
        return float(value)
    raise malformed("the reward is not a finite number", value)


def read_tools(listed: object) -> list[Tool]:
    if not isinstance(listed, list) or not all(isinstance(t, dict) and isinstance(t.get("name"), str) for t in listed):
        raise malformed("the tool list is malformed", listed)
    return list(map(_read_tool, listed))


def _read_tool(tool: dict[str, Any]) -> Tool:
    hints = tool["annotations"] if isinstance(tool.get("annotations"), dict) else {}
    # MCP gives destructiveHint no meaning for a tool that only reads.
    kind = DestructiveTool if hints.get("destructiveHint") is True and hints.get("readOnlyHint") is not True else Tool
    return kind(tool["name"], tool.get("input_schema") or tool.get("inputSchema") or {})


def content_text(result: dict[str, Any]) -> str:
    """Return the text blocks of an MCP tool result."""
    content = result.get("content")
    blocks = content if isinstance(content, list) else []
    texts = [block.get("text") for block in blocks if isinstance(block, dict)]
    return " ".join(text for text in texts if isinstance(text, str))


def check_result(result: object, reply: Reply) -> Reply:
    """Return `reply`, unless the tool's result reports an error. The result may be an MCP result, an object or text."""
    if type(result) is dict and "content" in result:
        if result.get("isError") or result.get("is_error"):
            raise ReportedError(known_failure("tool_failed", content_text(result)), "none", reply)
        structured = result.get("structuredContent") or result.get("structured_content")
        result = structured.get("result", structured) if type(structured) is dict else content_text(result)
    if type(result) is str:
        if len(result) > _LONGEST_ERROR_RESULT or ('"error"' not in result and '"success"' not in result):
            return reply
        try:
            result = orjson.loads(result)
        except ValueError:
            return reply
    return check_fields(result, reply) if type(result) is dict else reply


def check_fields(fields: dict[str, Any], reply: Reply) -> Reply:
    """Return `reply`, unless the fields hold an error or `success: false`. No framework defines what these mean."""
    # A number in `error` is more likely a measurement, such as a distance from the goal.
    if (error := fields.get("error")) and not isinstance(error, _NUMBERS):
        raise ReportedError(known_failure("error_in_reply", error), "error_field", reply)
    if fields.get("success") is False:
        said = fields.get("message")
        words = f'"success": false, {said}' if said and isinstance(said, str) else '"success": false'
        raise ReportedError(known_failure("error_in_reply", words), "no_success", reply)
    return reply
