"""Anthropic's content blocks: in a list of messages, or in Claude Code's transcripts of one message a line."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from envusers.inputs.rollouts.files import LogFiles
from envusers.inputs.rollouts.formats.calls import CallCollector
from envusers.inputs.rollouts.formats.chat import ChatReader
from envusers.inputs.rollouts.formats.messages import add_message
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.values import as_key, as_object, objects_in, seconds_between

_LINES_WITHOUT_A_SESSION = ("summary", "file-history-snapshot")
_MAX_OPEN_SESSIONS = 1000


class AnthropicReader(ChatReader):
    name = "anthropic"

    def recognizes(self, record: Fields) -> bool:
        return any(
            block.get("type") == "tool_use"
            for message in objects_in(record.get("messages"))
            for block in objects_in(message.get("content"))
        )


@dataclass
class _Session:
    line: int
    first_record: Fields
    calls: CallCollector = field(default_factory=CallCollector)

    def found(self) -> Found:
        duration_s = seconds_between(self.first_record.get("timestamp"), self.calls.last_timestamp)
        return Found(
            self.calls.episode(self.line, cut=self.calls.waiting > 0, duration_s=duration_s), self.first_record
        )


class ClaudeCodeReader(Reader):
    """A session is one episode."""

    name = "claude_code"

    def __init__(self, path: Path, files: LogFiles) -> None:
        super().__init__(path, files)
        self._sessions: dict[str | None, _Session] = {}

    def recognizes(self, record: Fields) -> bool:
        is_message = record.get("type") in ("user", "assistant") and isinstance(record.get("message"), dict)
        return (
            is_message or ("sessionId" in record and "type" in record) or record.get("type") in _LINES_WITHOUT_A_SESSION
        )

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        if not (message := as_object(record.get("message"))):
            return
        key = as_key(record.get("sessionId"))
        if key not in self._sessions:
            if len(self._sessions) == _MAX_OPEN_SESSIONS:
                yield self._sessions.pop(next(iter(self._sessions))).found()
            self._sessions[key] = _Session(line, record | {"message": None})
        session = self._sessions[key]
        session.calls.note_time(record.get("timestamp"), of_policy=message.get("role") == "assistant")
        add_message(message, session.calls, message.get("id"))

    def finish(self) -> Iterator[Found]:
        return (session.found() for session in self._sessions.values())
