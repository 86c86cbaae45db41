"""OpenHands' events, in the older form with `action` and `args` and in the SDK's form with `kind`.

A file or an `events` folder is one episode. An evaluation's `output.jsonl` has one on each line, under `history`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.values import as_list, as_object, find, objects_in, seconds_between, text_of

_NOT_FOR_THE_ENV = ("system", "think", "recall", "null", "change_agent_state", "condensation", "condensation_request")


@dataclass
class _Conversation:
    line: int
    calls: CallCollector = field(default_factory=CallCollector)
    last_timestamp: Any = None
    last_reply_id: Any = None

    def add(self, event: Fields) -> None:
        if event.get("source") == "agent" and ("action" in event or "llm_message" in event):
            self._add_action(event)
        elif "observation" in event or event.get("kind") == "AgentErrorEvent":
            result = as_object(event.get("observation")) or event
            refused = bool(result.get("is_error") or result.get("error")) or event.get("observation") == "error"
            if (cause := event.get("cause", event.get("tool_call_id"))) is not None:
                self.calls.answer(text_of(result.get("content")), cause, refused=refused)
        if event.get("kind") != "ConversationStateUpdateEvent":
            self.last_timestamp = event.get("timestamp") or self.last_timestamp

    def _add_action(self, event: Fields) -> None:
        name, arguments = _call_in(event)
        reply_id = event.get("llm_response_id") or find(event, "tool_call_metadata.model_response.id")
        if reply_id is None or reply_id != self.last_reply_id:
            self.calls.begin_turn()
        self.last_reply_id = reply_id
        self.calls.think(seconds_between(self.last_timestamp, event.get("timestamp")))
        if name in ("message", "finish"):
            self.calls.say(text_of(find(arguments, "message") or find(arguments, "content") or event.get("message")))
        elif arguments is None:
            self.calls.add(None, event.get("tool_call_id"))
        elif name not in _NOT_FOR_THE_ENV:
            self.calls.add(tool_call(name, arguments), event.get("tool_call_id", event.get("id")))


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
    _of_file: _Conversation | None = None

    def recognizes(self, record: Fields) -> bool:
        return _is_event(record) or any(map(_is_event, _history(record)[:1]))

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        if _is_event(record):
            self._of_file = self._of_file or _Conversation(line)
            self._of_file.add(record)
            return
        conversation = _Conversation(line)
        for event in _history(record):
            conversation.add(event)
        resolved = find(record, "report.resolved")
        episode = conversation.calls.episode(
            line, reward=float(resolved) if isinstance(resolved, bool) else None, cut=bool(record.get("error"))
        )
        yield Found(episode, record)

    def finish(self) -> Iterator[Found]:
        if self._of_file is not None:
            yield Found(self._of_file.calls.episode(self._of_file.line), {})
