"""Reads calls that a model wrote as text, in `<tool_call>` tags."""

import re

from envusers.inputs.rollouts.episodes import LoggedCall
from envusers.inputs.rollouts.formats import dialects
from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.values import as_object, decoded

# The strings of a JSON body are skipped whole, since an argument may quote a tag.
_JSON_BODY = r"""\s*+\{(?:"(?:[^"\\\n]++|\\.)*+"|[^"<]++)*+(?=</tool_call>)"""
_CALL = rf"<tool_call>(?P<call>{_JSON_BODY}|(?:[^<]++|<(?!/?tool_call>|tool_response>))*+)(?P<closed></tool_call>)?"
_RESULT = r"<tool_response>(?P<result>(?:[^<]++|<(?!/tool_response>))*+)(?P<whole></tool_response>)?"
# Without special tokens, only bare role words mark what the env said between two replies of the policy.
_USER_TURN = r"\nuser\n(?!\s*<tool_response>)(?:(?!user\n|assistant\n)[^\n]*+\n)*+assistant(?=\n)"
_CALLS = re.compile(_CALL)
_RESULTS = re.compile(_RESULT)
_TRANSCRIPT = re.compile(f"{_CALL}|{_RESULT}|{_USER_TURN}")
_FUNCTION = re.compile(r"<function=([^<>\n]*)>")
_PARAMETER = re.compile(r"<parameter=([^<>\n]*)>((?:[^<]++|<(?!/parameter>|parameter=|/function>))*+)")
_GLM_ARGUMENT = re.compile(r"([^<]*)</arg_key>\s*<arg_value>(.*)</arg_value>\s*", re.DOTALL)


def add_calls_in(text: str, calls: CallCollector) -> None:
    """Add the calls in one reply of the policy."""
    for match in _CALLS.finditer(text):
        _add_call(match, calls)
    if "<tool_call>" not in text:
        dialects.add_calls_in(text, calls)


def add_results_in(text: str, calls: CallCollector) -> None:
    for match in _RESULTS.finditer(text):
        calls.answer(match["result"])


def read_transcript(text: str) -> CallCollector:
    """The calls in a whole episode that was decoded into one string, with its results in `<tool_response>` tags."""
    calls = CallCollector()
    has_results = turn_has_results = False
    reply_start = 0
    for match in _TRANSCRIPT.finditer(text):
        if match["result"] is None and match["call"] is None:
            calls.say(text[reply_start : match.start()].strip("\n"))
        reply_start = match.end()
        if match["result"] is not None:
            has_results = turn_has_results = True
            calls.answer(match["result"] if match["whole"] else f"{match['result']}...(truncated)")
            calls.is_cut |= not match["whole"]
            continue
        if turn_has_results:
            calls.drop_waiting()  # By default verl runs only the first call of a turn.
        if turn_has_results or match["call"] is None:
            calls.begin_turn()
        turn_has_results = False
        if match["call"] is not None:
            _add_call(match, calls)
    if turn_has_results:
        calls.drop_waiting()
    calls.say(text[reply_start:].removeprefix("\nassistant\n").strip("\n"))
    # The trainer stopped at a limit, either before the last calls or before their results. They are kept.
    calls.is_cut |= has_results and calls.waiting > 0
    if "<tool_call>" not in text:
        dialects.add_calls_in(text, calls)
    return calls


def _add_call(match: re.Match[str], calls: CallCollector) -> None:
    body = match["call"].strip()
    ends_the_text = not match["closed"] and match.end() == len(match.string)
    if ends_the_text and not body.endswith(("}", "</function>", "</parameter>", "</arg_value>")):
        found: list[LoggedCall | None] = [None]
        calls.is_cut = True
    elif body.startswith("{"):
        fields = as_object(decoded(body))
        found = [tool_call(fields.get("name"), fields.get("arguments", fields.get("parameters")))]
    elif "<function=" in body:
        found = _qwen_calls(body)
    else:
        found = [_glm_call(body, match.string)]
    for call in found:
        if call is None:
            calls.count_malformed()  # Trainers drop it without an answer.
        else:
            calls.add(call)


def _qwen_calls(body: str) -> list[LoggedCall | None]:
    """`<function=add><parameter=n>2</parameter></function>`, in which closing tags may be missing."""
    _, *parts = _FUNCTION.split(body)
    return [
        _untyped_call(name, {key.strip(): _without_edge_newlines(text) for key, text in _PARAMETER.findall(rest)})
        for name, rest in zip(parts[::2], parts[1::2], strict=True)
    ] or [None]


def _glm_call(body: str, text: str) -> LoggedCall | None:
    """`add<arg_key>n</arg_key><arg_value>2</arg_value>`. A bare name counts if other calls in `text` have this form."""
    name, *parts = body.split("<arg_key>")
    pairs = [pair for part in parts if (pair := _GLM_ARGUMENT.fullmatch(part))]
    if len(pairs) < len(parts) or not re.fullmatch(r"[\w.-]+\s*", name) or "<arg_key>" not in text:
        return None
    return _untyped_call(name, {pair[1].strip(): pair[2] for pair in pairs})


def _untyped_call(name: str, arguments: dict[str, str]) -> LoggedCall | None:
    if call := tool_call(name.strip(), arguments):
        call.untyped = bool(arguments)
    return call


def _without_edge_newlines(text: str) -> str:
    return text.removeprefix("\n").removesuffix("\n")
