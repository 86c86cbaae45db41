"""Reads the calls in chat messages: OpenAI's `tool_calls`, Anthropic's blocks, or tags in the text."""

from typing import Any

from envusers.inputs.rollouts.formats import tags
from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import BadRecord
from envusers.inputs.values import as_list, as_object, decoded, objects_in, text_of


def read_conversation(conversation: Any) -> CallCollector:
    """The calls in a list of messages, or in the one string that such a list was decoded to."""
    if isinstance(conversation, str) and not isinstance(decoded(conversation), list):
        return tags.read_transcript(conversation)
    calls = CallCollector()
    for message in messages_in(conversation):
        calls.note_time(message.get("timestamp"), of_policy=message.get("role") == "assistant")
        add_message(message, calls)
    return calls


def add_message(message: dict[str, Any], calls: CallCollector, reply_id: Any = None) -> None:
    if message.get("role") != "assistant":
        _add_results(message, calls)
        return
    calls.begin_turn(reply_id)
    if not message.get("is_demo"):
        _add_calls(message, calls)


def messages_in(conversation: Any) -> list[dict[str, Any]]:
    """Tables store the list, or each message, as JSON text."""
    return objects_in([decoded(message) for message in as_list(decoded(conversation))])


def _add_calls(message: dict[str, Any], calls: CallCollector) -> None:
    """Add the text and calls of a policy's message. Tags count only in a message that has no structured calls."""
    listed = decoded(message.get("tool_calls") or message.get("function_call")) or []
    entries = [as_object(decoded(entry)) for entry in (listed if isinstance(listed, list) else [listed])]
    blocks, text = _tool_use_blocks(message), text_of(message.get("content"))
    calls.say(text)
    for entry in entries:
        function = as_object(decoded(entry.get("function"))) or entry
        # Inspect puts the name itself under `function`, and notes arguments that it could not parse.
        name = None if entry.get("parse_error") else function.get("name", entry.get("function"))
        calls.add(tool_call(name, function.get("arguments", function.get("args"))), entry.get("id"))
    if not entries:
        for block in blocks:
            calls.add(tool_call(block.get("name"), block.get("input")), block.get("id"))
    if not (entries or blocks):
        tags.add_calls_in(text, calls)


def _tool_use_blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [block for block in objects_in(message.get("content")) if block.get("type") == "tool_use"]


def _add_results(message: dict[str, Any], calls: CallCollector) -> None:
    """Add the results in a message that is not the policy's. Raises BadRecord for calls under an unknown role."""
    content = message.get("content")
    if message.get("role") in ("tool", "function"):
        calls.answer(content, message.get("tool_call_id") or None, refused=True if message.get("error") else None)
    elif message.get("role") == "user":
        tags.add_results_in(text_of(content), calls)
        for block in objects_in(content):
            if block.get("type") == "tool_result":
                calls.answer(block.get("content", ""), block.get("tool_use_id"), refused=bool(block.get("is_error")))
    elif message.get("tool_calls") or message.get("function_call") or _tool_use_blocks(message):
        raise BadRecord('a message has tool calls, and its `role` is not "assistant"; give the policy that role')
