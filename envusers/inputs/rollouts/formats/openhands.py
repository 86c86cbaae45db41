"""OpenHands' events, in the older form with `action` and `args` and in the SDK's form with `kind`.

A file or an `events` folder is one episode. An evaluation's `output.jsonl` has one on each line, under `history`.
"""

from collections.abc import Iterator
from typing import Any

from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.values import as_list, as_object, find, objects_in, text_of

_NOT_FOR_THE_ENV = ("system", "think", "recall", "null", "change_agent_state", "condensation", "condensation_request")


def _add_event(event: Fields, calls: CallCollector) -> None:
    is_action = event.get("source") == "agent" and ("action" in event or "llm_message" in event)
    if event.get("timestamp") and event.get("kind") != "ConversationStateUpdateEvent":
        calls.note_time(event["timestamp"], of_policy=is_action)
    if is_action:
        name, arguments = _call_in(event)
        calls.begin_turn(event.get("llm_response_id") or find(event, "tool_call_metadata.model_response.id"))
        if name in ("message", "finish"):
            calls.say(text_of(find(arguments, "message") or find(arguments, "content") or event.get("message")))
        elif name not in _NOT_FOR_THE_ENV:
            call = None if arguments is None else tool_call(name, arguments)
            calls.add(call, event.get("tool_call_id", event.get("id")))
    elif (cause := event.get("cause", event.get("tool_call_id"))) is not None:
        result = as_object(event.get("observation")) or event
        refused = bool(result.get("is_error") or result.get("error")) or event.get("observation") == "error"
        calls.answer(text_of(result.get("content")), cause, refused=refused)


def _call_in(event: Fields) -> tuple[Any, Any]:
    """Return the tool's name and its arguments, which are None if the agent could not parse them."""
    if "llm_message" in event:
        return "message", event["llm_message"]
    if "tool_name" in event:
        action = as_object(event["action"])
        return event["tool_name"], {key: value for key, value in action.items() if key != "kind"} if action else None
    logged = as_object(event.get("tool_call_metadata"))
    for call in objects_in(find(logged, "model_response.choices.0.message.tool_calls")):
        if call.get("id") == logged.get("tool_call_id"):
            return find(call, "function.name"), find(call, "function.arguments")
    return event["action"], {key: value for key, value in as_object(event.get("args")).items() if key != "thought"}


def _is_event(record: Any) -> bool:
    fields = as_object(record)
    is_older = ("args" in fields and "action" in fields) or ("extras" in fields and "observation" in fields)
    return "source" in fields and (is_older or ("kind" in fields and "timestamp" in fields))


def _history(record: Fields) -> list[Fields]:
    """The oldest logs hold pairs of an action and its observation."""
    return [event for entry in as_list(record.get("history")) for event in objects_in(as_list(entry) or [entry])]


class OpenHandsReader(Reader):
    name = "openhands"
    _of_file: CallCollector | None = None

    def recognizes(self, record: Fields) -> bool:
        return _is_event(record) or any(map(_is_event, _history(record)[:1]))

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        if _is_event(record):
            self._of_file = self._of_file or CallCollector()
            _add_event(record, self._of_file)
            return
        calls = CallCollector()
        for event in _history(record):
            _add_event(event, calls)
        resolved = find(record, "report.resolved")
        episode = calls.episode(
            line, reward=float(resolved) if isinstance(resolved, bool) else None, cut=bool(record.get("error"))
        )
        yield Found(episode, record)

    def finish(self) -> Iterator[Found]:
        if self._of_file is not None:
            yield Found(self._of_file.episode(1), {})
