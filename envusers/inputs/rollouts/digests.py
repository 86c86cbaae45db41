"""Digests of tool results, so that a live reply can be compared with a logged one that is not kept."""

import hashlib
import json
from typing import Any

from envusers.inputs.values import as_key, decoded

UNKNOWN_RESULT = "unknown"
"""The digest of a result of which the log has only a part."""

_MCP_RESULT_KEYS = {
    "content",
    "structuredContent",
    "structured_content",
    "isError",
    "is_error",
    "data",
    "meta",
    "_meta",
}
_ENCODE = json.JSONEncoder(sort_keys=True, check_circular=False, default=str).encode


def digest_result(result: Any) -> str:
    """16 hexadecimal digits that stand for a tool's result, or UNKNOWN_RESULT if the trainer shortened the result.

    These make no difference: whether JSON is parsed or in text, the order of keys, white space around text, 2 or 2.0,
    and whether text is wrapped in content blocks or in an MCP tool result.
    """
    try:
        value = _normalized(decoded(result))
        if isinstance(value, str) and (value.startswith("(truncated)...") or "...(truncated)" in value):
            return UNKNOWN_RESULT  # These are verl's marks, which stand at either end or in the middle.
        return _hash(_ENCODE(value))
    except (RecursionError, TypeError):
        return UNKNOWN_RESULT


def results_differ(logged_digest: str | None, live_result: Any) -> bool | None:
    """Whether a live result departs from the logged one. It is None where the log cannot tell."""
    if logged_digest in (None, UNKNOWN_RESULT):
        return None
    live_digest = digest_result(live_result)
    return None if live_digest == UNKNOWN_RESULT else live_digest != logged_digest


def digest_prompt(step: Any, prompt: Any) -> str:
    """A name for the group of the episodes that had this prompt in this training step."""
    return _hash(f"{as_key(step)} {as_key(prompt)}")


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _normalized(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        inner = decoded(text) if text.startswith(("{", "[", '"')) else text
        return text if inner is text else _normalized(inner)
    if isinstance(value, dict):
        if "content" in value and value.keys() <= _MCP_RESULT_KEYS and _is_text_blocks(value["content"]):
            return _normalized(value["content"])
        return {key: _normalized(inner) for key, inner in value.items()}
    if isinstance(value, list):
        if _is_text_blocks(value):
            return _normalized(decoded("\n".join(block["text"] for block in value)))
        return [_normalized(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_text_blocks(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(
            isinstance(block, dict)
            and block.get("type") in ("text", "input_text", "output_text")
            and isinstance(block.get("text"), str)
            for block in value
        )
    )
