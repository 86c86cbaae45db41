"""What every protocol's replies have in common: JSON, rewards, tool lists, HTTP statuses and blame."""

import re
from typing import Any, NamedTuple

from envusers.transport.messages import malformed
from envusers.workload.actions import Tool

_NUMBERS = (int, float)
_TOOL_STATUS = re.compile(r"(?:status(?: code)?:?|HTTP(?: error)?|client error|server error) '?([45])\d\d\b", re.I)
_SERVER_WORDS = re.compile(
    r"output validation|internal (?:server )?error|out of memory|connection (?:refused|reset)|no space left"
    r"|too many open files|service unavailable",
    re.I,
)
_AGENT_WORDS = re.compile(
    r"validation error|unknown tool|tool .{0,80}not (?:found|available)|invalid (?:argument|param|input|action|move)"
    r"|missing required|required property|unexpected keyword|\billegal (?:action|move)",
    re.I,
)


class Reply(NamedTuple):
    """A server's answer. `agent_error` holds its words when it refused the agent's action."""

    observation: dict[str, Any]
    reward: float | None = None
    done: bool = False
    agent_error: str | None = None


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
    return [Tool(tool["name"], tool.get("input_schema") or tool.get("inputSchema") or {}) for tool in listed]


def blames_agent(words: object, *, otherwise: bool = False) -> bool:
    """Whether a tool's error text speaks of a bad call. A status code in it outweighs any other hint."""
    text = words[:4000] if isinstance(words, str) else ""
    if status := _TOOL_STATUS.search(text):
        return status[1] == "4"
    return not _SERVER_WORDS.search(text) and (otherwise or bool(_AGENT_WORDS.search(text)))
