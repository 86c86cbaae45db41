"""Reads the fixed parts of an error's text: the prefixes that frameworks add, and HTTP statuses."""

import re

from envusers.core.errors import ErrorMark
from envusers.workload.tools import Tool

# These are the forms in which httpx, requests, urllib, aiohttp and the OpenAI and Anthropic clients give a status.
_STATUS = re.compile(
    r"(?:status(?:[ _]code)?\W{0,3}|HTTP(?:/[\d.]+| error)? |error code: |(?:client|server) error ')([45]\d\d)\b"
    r"|\b([45]\d\d)(?: (?:client|server) error:|, message=)",
    re.I,
)
_FASTMCP_TIMEOUT = "Upstream request timed out"
"""FastMCP sends this with no prefix, as if it were a refusal, when a request that a tool made has timed out."""
_RATE_LIMIT = re.compile(r"too many requests|\brate[ -]limit(?:ed\b| (?:exceeded|reached))", re.I)
_AWM_REFUSAL = re.compile(r"(?:^|Error calling \S+ )Status code: 4\d\d\b")
_MODEL_REJECTED = re.compile(r"\d+ validation errors? for (\S+)")
_ILLEGAL = re.compile(
    r"\b(?:illegal|invalid|not an? (?:legal|valid)) (?:action|move)\b"
    r"|\b(?:action|move)\b[^.\n]{0,40}? (?:is|was) (?:illegal|invalid|not (?:legal|valid|allowed))\b",
    re.I,
)
_EXCEPTION = re.compile(
    r"Traceback \(most recent call last\)|\b(?:[A-Z]\w*Error|\w*Exception)[:(]|\[Errno \d+\]"
    r"|'\w+' object (?:has no attribute|is not (?:subscriptable|callable|iterable))"
    r"|(?i:out of memory|connection (?:refused|reset)|no space left|too many open files"
    r"|internal (?:server )?error|service unavailable)"
)
_CODE = re.compile(r"\b(?:code|status|errno|signal|exit(?:ed with)?|HTTP)\W{1,3}(\d{1,4})\b", re.I)
VARYING = re.compile(r"""(?<!\w)'[^']*'(?!\w)|(?<!")\b\w*\d[\w.-]*""")
"""A quoted value, a number or an id."""


def wording_of(words: str) -> str:
    """Return what errors with one cause have in common: their words without values and ids, but with any exit code."""
    return " ".join([VARYING.sub("", words), *_CODE.findall(words)])


def load_in(words: str) -> str | None:
    """Return the code of the failure that load has caused, if the text reports a rate limit or a timeout."""
    status = _status_in(words)
    if status == 429 or _RATE_LIMIT.search(words):
        return "rate_limited"
    return "upstream_timeout" if status == 408 or _FASTMCP_TIMEOUT in words else None


def calls_it_illegal(words: str) -> bool:
    return bool(_ILLEGAL.search(words))


def is_exception_text(words: str) -> bool:
    """Whether the text is that of an exception, of an error of the operating system, or of an HTTP status 5xx."""
    return bool(_EXCEPTION.search(words)) or _status_in(words) >= 500


def framework_mark(words: str, called: Tool, *, hides_crashes: bool) -> ErrorMark | None:
    """Return what the framework around a tool says about its error, or None if the text does not show that.

    `hides_crashes` says that the server is of the MCP SDK's second generation, which passes on the words of a
    deliberate refusal and never those of a crash.
    """
    tool = called.name
    if words.startswith(f"Error calling tool {tool!r}") or words == f"Error executing tool {tool}":
        return "crash"
    if rejected := _MODEL_REJECTED.search(words):
        return "bad_call" if rejected[1] in (f"call[{tool}]", f"{tool}Arguments") else "crash"
    if words.removeprefix("MCP error -32602: ").startswith("Input validation error"):
        return "bad_call"
    if words.startswith("Output validation error") or _status_in(words) >= 500:
        return "crash"
    if _AWM_REFUSAL.search(words):
        return "refusal"
    if words.startswith(f"Error executing tool {tool}: "):
        return "refusal" if hides_crashes else None
    if words.startswith("Unknown tool"):
        return "suspects_call"
    # FastMCP puts a prefix before every crash, so what has none is a ToolError that the tool raised on purpose.
    return "refusal" if words and (called.is_from_fastmcp or _is_from_fastmcp_3(called.input_schema)) else None


def _status_in(words: str) -> int:
    return int(found[1] or found[2]) if (found := _STATUS.search(words)) else 0


def _is_from_fastmcp_3(schema: object) -> bool:
    """OpenEnv passes on only the schema, which FastMCP 3 writes with sorted keys, no title and no other properties."""
    if not isinstance(schema, dict) or "properties" not in schema or "title" in schema:
        return False
    keys = [key for key in schema if key != "$defs"]
    return schema.get("additionalProperties") is False and keys == sorted(keys)
