"""JSON-RPC messages, and MCP's tool calls in them, for standard MCP and OpenEnv's dialect alike."""

from abc import ABC, abstractmethod
from typing import Any

from envusers.analysis.error_words import load_in
from envusers.core.errors import EnvFailure
from envusers.core.failures import known_failure
from envusers.protocols.client import Client
from envusers.protocols.openenv_replies import read_step, session_limit_failure
from envusers.protocols.replies import Reply, ReportedError, check_result, read_tools
from envusers.transport.messages import malformed
from envusers.workload.tools import Tool

_INVALID_PARAMS = -32602
_MOST_PAGES = 10_000
_WAITS_BEFORE_REPEATS_S = (0.05, 0.1, 0.2, *[0.25] * 7)
"""The client of the MCP Python SDK waits this long before each repeat of an unfinished call, and then gives up."""


def request(number: int, method: str, params: dict[str, Any]) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


def failure_of(message: dict[str, Any]) -> EnvFailure | None:
    """Return the failure that an error response stands for, or None for any other message."""
    error = message.get("error")
    if error is None:
        return None
    if not isinstance(error, dict):
        return malformed("a JSON-RPC error is malformed", error)
    words, data = error.get("message", ""), error.get("data")
    text = words.lower() if isinstance(words, str) else ""
    if (isinstance(data, dict) and "max_sessions" in data) or "at capacity" in text:
        return session_limit_failure(data, words)
    if "unknown session" in text or "session not found" in text:
        return known_failure("unknown_session", words)
    if error.get("code") in (-32700, -32600, -32601, -32020, -32022):
        return malformed("the server refused the JSON-RPC request", words)
    if load := load_in(text):
        return known_failure(load, words)
    return EnvFailure("server_error", "the server answered with a JSON-RPC error", words)


def result_of(message: dict[str, Any], number: int) -> dict[str, Any]:
    if failure := failure_of(message):
        raise failure
    if message.get("id") != number:
        raise malformed("the reply answers another request", message)
    result = message.get("result")
    if not isinstance(result, dict):
        raise malformed("the JSON-RPC reply has no result", message)
    return result


class ToolClient(Client, ABC):
    """Lists and calls tools. A subclass sends the messages."""

    keeps_deadline = True
    has_episodes = True
    """Whether each session has an env of its own, which is thrown away at the end."""
    _number = 0

    @abstractmethod
    def send_request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Send the request that `_next` makes, and return the response."""

    def _next(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        self._number += 1
        return request(self._number, method, params)

    def list_tools(self) -> list[Tool]:
        tools: list[Tool] = []
        params: dict[str, Any] = {}
        for _ in range(_MOST_PAGES):
            page = result_of(self.send_request("tools/list", params), self._number)
            tools += read_tools(page.get("tools"), has_episodes=self.has_episodes)
            if (cursor := page.get("nextCursor")) is None:
                return tools
            if cursor == params.get("cursor") or not isinstance(cursor, str):
                break
            params = {"cursor": cursor}
        raise malformed("the pages of the tool list never end")

    def send_call(self, params: dict[str, Any]) -> dict[str, Any]:
        return self.send_request("tools/call", params)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        """A server may ask for the call to be repeated with a state that it gives. All rounds are timed as one call."""
        message = self.send_call(params := {"name": name, "arguments": arguments})
        rounds = 0
        while isinstance(result := message.get("result"), dict) and result.get("resultType") == "input_required":
            if questions := result_of(message, self._number).get("inputRequests"):
                raise known_failure("input_required", questions)
            if not isinstance(state := result.get("requestState"), str):
                raise malformed("the server asked for input, but gave no question and no state", result)
            if rounds == len(_WAITS_BEFORE_REPEATS_S):
                raise EnvFailure("server_error", f"the call was still unfinished after {rounds} repeats")
            self.call_clock.wait_for_server(_WAITS_BEFORE_REPEATS_S[rounds])
            message, rounds = self.send_call({**params, "requestState": state}), rounds + 1
        return _read_call(message, self._number)


def _read_call(message: dict[str, Any], number: int) -> Reply:
    """Read the reply to `tools/call`. MCP has no reward and no done flag."""
    if failure := failure_of(message):
        if failure.code not in ("server_error", "rate_limited", "upstream_timeout"):
            raise failure
        raise ReportedError(failure, "suspects_call" if message["error"].get("code") == _INVALID_PARAMS else "none")
    if message.get("id") == number and not isinstance(message.get("result", {}), dict):
        # OpenEnv passes on whatever a tool outside FastMCP returns.
        return check_result(message["result"], Reply({"result": message["result"]}))
    result = result_of(message, number)
    if "tool_name" in result and "done" in result:
        # An OpenEnv env without FastMCP answers with its whole observation.
        return read_step({"observation": result, "reward": result.get("reward"), "done": result["done"]}, of_tool=True)
    if "content" not in result and (result.get("isError") or result.get("is_error")):
        result = {**result, "content": []}
    return check_result(result, Reply(result))
