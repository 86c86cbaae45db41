"""What every protocol's replies have in common: rewards, tool lists, and the errors that they report."""

import re
from typing import Any, NamedTuple

import orjson

from envusers.core.errors import EnvFailure, ErrorMark
from envusers.core.failures import known_failure
from envusers.transport.messages import malformed
from envusers.workload.tools import Tool

_NUMBERS = (int, float)
_LONGEST_ERROR_RESULT = 20_000
_BEGINS_LIKE_AN_ERROR = re.compile(
    r"Traceback \(most recent call last\)|(?:\w*(?:Error|Exception)|ERROR|error):"
    r"|(?P<caught>Error (?:executing|calling) tool\b)"
)
"""`caught` is what a server writes when the tool itself has raised. The rest may be the output of the agent's code."""
_ANSWER_FIELDS = frozenset(("text", "message", "observation", "result", "output", "response", "feedback"))
"""These hold the answer to a move. Text in another field may be part of the task, such as an error to be fixed."""
ERROR_FIELDS = _ANSWER_FIELDS | {"error", "metadata", "success", "ok", "status", "exit_code"}
"""The fields in which `check_fields` can find an error."""


class Reply(NamedTuple):
    """A server's answer. `agent_error` holds its words when it refused the agent's action."""

    observation: dict[str, Any]
    reward: float | None = None
    done: bool = False
    agent_error: str | None = None


NOT_SENT = Reply({})
"""A client returns this for an operation that needed no request, so that no latency is recorded for it."""


class ReportedError(EnvFailure):
    """A client raises this when a server answers a turn with an error. The session then decides whose fault it is.

    `failure` is what counts if the server is blamed, and its `detail` holds the server's words. `mark` is what the
    reply shows about the error. `reply` is what the task gets if the agent is blamed.
    """

    def __init__(self, failure: EnvFailure, mark: ErrorMark = "none", reply: Reply | None = None) -> None:
        super().__init__(failure.kind, failure.reason, failure.detail, code=failure.code)
        self.mark = mark
        self.reply = reply


def read_reward(value: object) -> float | None:
    """Return a reward as a float.

    A boolean counts as 0 or 1. NaN is a failure, because it would make every mean NaN.
    """
    if value is None:
        return None
    if isinstance(value, _NUMBERS) and -1e100 < value < 1e100:
        return float(value)
    raise malformed("the reward is not a finite number", value)


def read_tools(listed: object, *, has_episodes: bool = True) -> list[Tool]:
    """Read a list of tools. If the protocol has no episodes, nothing says that a tool's changes are thrown away."""
    if not isinstance(listed, list) or not all(isinstance(t, dict) and isinstance(t.get("name"), str) for t in listed):
        raise malformed("the tool list is malformed", listed)
    return [_read_tool(tool, has_episodes) for tool in listed]


def _read_tool(tool: dict[str, Any], has_episodes: bool) -> Tool:
    hints = tool["annotations"] if isinstance(tool.get("annotations"), dict) else {}
    reads_only, destroys = hints.get("readOnlyHint"), hints.get("destructiveHint")
    # In MCP a tool is destructive unless one of these two hints says otherwise.
    destructive = reads_only is not True and destroys is not False
    # A tool that changes the world outside the server, as by sending mail, does harm that no reset undoes.
    destructive |= reads_only is not True and hints.get("openWorldHint") is True
    execution, meta = tool.get("execution"), tool.get("_meta")
    return Tool(
        tool["name"],
        tool.get("input_schema") or tool.get("inputSchema") or tool.get("parameters") or {},
        str(tool.get("description") or ""),
        None if has_episodes and reads_only is None and destroys is None else destructive,
        tool.get("outputSchema"),
        isinstance(execution, dict) and execution.get("taskSupport") == "required",
        isinstance(meta, dict) and ("fastmcp" in meta or "_fastmcp" in meta),
    )


def content_text(result: dict[str, Any]) -> str:
    """Return the text blocks of an MCP tool result."""
    content = result.get("content")
    blocks = content if isinstance(content, list) else []
    texts = [block.get("text") for block in blocks if isinstance(block, dict)]
    return " ".join(text for text in texts if isinstance(text, str))


def check_result(result: object, reply: Reply) -> Reply:
    """Return `reply`, unless the tool's result reports an error. The result may be an MCP result, an object or text."""
    if type(result) is dict and len(result) == 1 and "output" in result:
        result = result["output"]
    if type(result) is dict and "content" in result:
        if result.get("isError") or result.get("is_error"):
            raise ReportedError(known_failure("tool_failed", content_text(result)), "none", reply)
        structured = result.get("structuredContent") or result.get("structured_content")
        result = structured.get("result", structured) if type(structured) is dict else content_text(result)
    if type(result) is str:
        if found := _BEGINS_LIKE_AN_ERROR.match(result):
            mark: ErrorMark = "error_field" if found["caught"] else "error_text"
            raise ReportedError(known_failure("error_in_reply", result), mark, reply)
        if len(result) > _LONGEST_ERROR_RESULT or not (
            '"error"' in result or '"success"' in result or '"ok"' in result
        ):
            return reply
        try:
            result = orjson.loads(result)
        except ValueError:
            return reply
    return check_fields(result, reply) if type(result) is dict else reply


def error_in(fields: dict[str, Any]) -> Any:
    """Return the field `error` or `metadata.error`, or else something false."""
    return fields.get("error") or (type(metadata := fields.get("metadata")) is dict and metadata.get("error"))


def check_fields(fields: dict[str, Any], reply: Reply) -> Reply:
    """Return `reply`, unless the fields hold an error or say that the call failed. No framework defines such fields."""
    if ERROR_FIELDS.isdisjoint(fields):
        return reply
    # A number in `error` is more likely a measurement, such as a distance from the goal.
    if (error := error_in(fields)) and not isinstance(error, _NUMBERS):
        raise ReportedError(known_failure("error_in_reply", error), "error_field", reply)
    if fields.get("success") is False:
        words = '"success": false'
    elif fields.get("ok") is False:
        words = '"ok": false'
    elif fields.get("status") == "error":
        words = '"status": "error"'
    elif (code := fields.get("exit_code")) and type(code) is int:
        said = fields.get("stderr") if isinstance(fields.get("stderr"), str) else ""
        raise ReportedError(known_failure("error_in_reply", f"exit code {code} {said}".rstrip()), "exit_code", reply)
    else:
        for name in _ANSWER_FIELDS.intersection(fields):
            if type(text := fields[name]) is str and _BEGINS_LIKE_AN_ERROR.match(text):
                raise ReportedError(known_failure("error_in_reply", text), "error_text", reply)
        return reply
    if isinstance(said := fields.get("message") or fields.get("error_message"), str):
        words = f"{words}, {said}"
    raise ReportedError(known_failure("error_in_reply", words), "no_success", reply)
