"""Reads calls in the text forms of Seed, MiniMax, DeepSeek, gpt-oss, Kimi and Gemma models.

A trainer may or may not strip special tokens from its log, so the patterns do without them. That also leaves nothing
to mark where a result starts and ends, so results are not read.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.values import decoded

_Parser = Callable[[str], tuple[dict[str, Any] | None, str]]
"""It takes the text after a call's name, and returns the arguments, or None if they are malformed, and the rest."""

_DSML = "(?:\uff5cDSML\uff5c)?"
_TOKEN = r"(?:<\|\w+\|>)?"
_PARAMETER = re.compile(
    rf'<{_DSML}parameter(?:=| name=")([^"<>]*+)"?( string="true")?[^<>]*+>((?:[^<]++|<(?!/{_DSML}parameter>))*+)'
)
_GEMMA_QUOTE = '<|"|>'
_GEMMA_PART = re.compile(r'<\|"\|>.*?(?:<\|"\|>|\Z)|[][{}]|,(?=\w++:)', re.DOTALL)
_ONLY_TAGS = re.compile(r"(?:\s++|<[^<>]*+>)*+")
_DECODER = json.JSONDecoder()


def _xml_arguments(end: re.Pattern[str], text: str) -> tuple[dict[str, Any] | None, str]:
    """As in verl, a value is JSON if it parses as that, unless it is marked as a string."""
    body, *rest = end.split(text, 1)
    found = _PARAMETER.findall(body)
    arguments = {key.strip(): value if is_text else decoded(value.strip()) for key, is_text, value in found}
    return (arguments, rest[0]) if rest else (None, "")


def _json_arguments(text: str) -> tuple[dict[str, Any] | None, str]:
    try:
        arguments, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return arguments, text[end:]


def _gemma_arguments(text: str) -> tuple[dict[str, Any] | None, str]:
    """`{city:<|"|>Oslo<|"|>,days:2}`, in which the quotes are special tokens."""
    arguments, depth, start = {}, 0, 1
    for part in _GEMMA_PART.finditer(text):
        depth += (part[0] in "[{") - (part[0] in "]}")
        if depth == 0 or (depth == 1 and part[0] == ","):
            key, colon, value = text[start : part.start()].partition(":")
            if colon:
                is_text = value.startswith(_GEMMA_QUOTE)
                arguments[key] = value.replace(_GEMMA_QUOTE, "") if is_text else decoded(value.strip())
            start = part.end()
        if depth == 0:
            return arguments, text[start:]
    return None, ""


_DIALECTS: tuple[tuple[str, re.Pattern[str], _Parser], ...] = (
    ("<seed:tool_call>", re.compile(r"<function=([^<>\n]*+)>"), partial(_xml_arguments, re.compile("</function>"))),
    (
        'invoke name="',
        re.compile(rf'<{_DSML}invoke name="([^"<>]*+)">'),
        partial(_xml_arguments, re.compile(f"</{_DSML}invoke>")),
    ),
    (
        " to=functions.",
        re.compile(rf" to=functions\.([\w.-]+?) ?{_TOKEN}(?:commentary )?{_TOKEN}(?:json)?{_TOKEN}(?=\{{)"),
        _json_arguments,
    ),
    ("functions.", re.compile(rf"(?<!Return of )functions\.([\w-]++):\d++{_TOKEN}\s*+(?=\{{)"), _json_arguments),
    ("call:", re.compile(r"call:(\w++)(?=\{)"), _gemma_arguments),
)
"""For each form, a text that shows its use, the start of a call up to its arguments, and the parser of those."""


def add_calls_in(text: str, calls: CallCollector) -> None:
    """Add the calls in `text`. Calls with more than tags between them belong to different turns."""
    for sign, start, parse in _DIALECTS:
        if sign in text and len(parts := start.split(text)) > 1:
            between = ""
            for name, following in zip(parts[1::2], parts[2::2], strict=True):
                if not _ONLY_TAGS.fullmatch(between):
                    calls.begin_turn()
                arguments, between = parse(following)
                calls.add(None if arguments is None else tool_call(name.strip(), arguments))
            return
