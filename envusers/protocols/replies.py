"""What every protocol's replies have in common: JSON, rewards, tool lists, HTTP statuses and blame."""

import json
import re
from http import HTTPStatus
from typing import Any, NamedTuple

import orjson

from envusers.core.errors import EnvFailure, FailureKind
from envusers.core.text import size
from envusers.workload.actions import Tool

_NUMBERS = (int, float)
ENCODING = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
_STATUSES = frozenset(HTTPStatus)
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


def encode(message: object) -> bytes:
    """A TypeError here means that the locustfile passed something that is not JSON."""
    return orjson.dumps(message, option=ENCODING)


def decode(data: bytes | bytearray) -> dict[str, Any]:
    """One JSON object."""
    try:
        message = orjson.loads(data)
    except ValueError:
        try:
            # Python servers can write a bare NaN, which only the standard parser reads.
            message = json.loads(data.decode())
        except (ValueError, RecursionError):
            raise malformed("the reply is not valid JSON", data or "it is empty") from None
    if not isinstance(message, dict):
        raise malformed("the reply is not a JSON object", data)
    return message


def malformed(reason: str, detail: object = "") -> EnvFailure:
    return EnvFailure("protocol", reason, detail)


def too_large(limit: int) -> EnvFailure:
    return malformed("the reply is over --max-reply-size", f"the limit is {size(limit)}")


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


def status_failure(status: int, detail: object, *, otherwise: FailureKind) -> EnvFailure:
    """The failure for an unexpected HTTP status."""
    name = f"HTTP {status}" if status in _STATUSES else "an unknown HTTP status"
    if status in (429, 503):
        return EnvFailure("capacity", name, detail)
    if status in (401, 403, 407):
        return EnvFailure("connect", name, detail)
    if 300 <= status < 400:
        return EnvFailure("connect", f"{name}, a redirect, which is not followed", detail)
    return EnvFailure(otherwise, name, detail)
