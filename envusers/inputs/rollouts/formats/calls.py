"""Collects the calls of one episode, and pairs them with their results."""

import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from envusers.inputs.rollouts.argument_types import type_arguments
from envusers.inputs.rollouts.digests import digest_result
from envusers.inputs.rollouts.episodes import LoggedCall, LoggedEpisode
from envusers.inputs.rollouts.formats.reader import BadRecord
from envusers.inputs.values import as_key, as_seconds, can_be_sent, decoded, seconds_between, text_of, valid_unicode

MAX_NAME_LENGTH = 256
MAX_CALLS = 100_000
_ERROR_TEXT = re.compile(r"\s*error\b", re.IGNORECASE)


def tool_call(name: Any, arguments: Any) -> LoggedCall | None:
    """The call, or None if it is malformed. Arguments may be JSON text, and a tool that takes none may have none."""
    arguments = decoded(arguments)
    if arguments is None or arguments == "":
        arguments = {}
    is_name = isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
    return LoggedCall(name, arguments) if is_name and isinstance(arguments, dict) and can_be_sent(arguments) else None


def check_call_count(count: int) -> None:
    if count > MAX_CALLS:
        raise BadRecord(f"the episode has over {MAX_CALLS:,} calls; split it, or remove it")


class CallCollector:
    def __init__(self) -> None:
        self._calls: list[LoggedCall] = []
        self._malformed = self._unrun = 0
        self._turn_start = 0
        self._reply_id: Any = None
        self.last_timestamp: Any = None
        self._think_s: float | None = None
        # A malformed call waits too, as None, because agents answer it with an error of their own.
        self._waiting: OrderedDict[object, LoggedCall | None] = OrderedDict()
        self._waiting_from_earlier_turns: dict[object, LoggedCall | None] = {}
        self._replies: list[LoggedCall] = []
        self._thought_before_reply_s = 0.0
        self.is_cut = False

    def begin_turn(self, reply_id: Any = None) -> None:
        """Start the next reply of the policy. Parts of one reply that are logged apart have the same `reply_id`."""
        if reply_id is not None and reply_id == self._reply_id:
            return
        self._reply_id = reply_id
        self._waiting_from_earlier_turns.update(self._waiting)
        self._waiting.clear()
        self._turn_start = len(self._calls)

    def think(self, seconds: float | None) -> None:
        """Add to the time that the policy took before its next call."""
        if seconds is not None:
            self._think_s = (self._think_s or 0.0) + seconds

    def note_time(self, timestamp: Any, *, of_policy: bool) -> None:
        """Note when a message was logged. The policy thought from the message before until its own."""
        if of_policy:
            self.think(seconds_between(self.last_timestamp, timestamp))
        self.last_timestamp = timestamp

    def add(self, call: LoggedCall | None, call_id: Any = None) -> None:
        """Add a call that may get a result. None stands for a malformed call."""
        key = as_key(call_id)
        self._waiting[object() if key is None or key in self._waiting else key] = call
        if call is None:
            self.count_malformed()
            return
        call.same_turn = len(self._calls) > self._turn_start
        call.think_s, self._think_s = as_seconds(self._think_s), None
        if call.same_turn and call.think_s is None and self._calls[-1].think_s is not None:
            call.think_s = 0.0
        self._calls.append(call)
        check_call_count(len(self._calls) + self._malformed)

    def say(self, text: str) -> None:
        """Add what the policy wrote in a reply. These are the episode's moves if it has no call."""
        if not text.strip():
            return
        think_s = None if self._think_s is None else as_seconds(self._think_s - self._thought_before_reply_s)
        self._thought_before_reply_s = self._think_s or 0.0
        self._replies.append(LoggedCall(text=valid_unicode(text), think_s=think_s))
        check_call_count(len(self._replies))

    def count_malformed(self) -> None:
        self._malformed += 1
        check_call_count(len(self._calls) + self._malformed)

    @property
    def waiting(self) -> int:
        """How many calls of this turn have no result yet."""
        return len(self._waiting)

    def answer(self, result: Any, call_id: Any = None, *, refused: bool | None = None) -> None:
        """Give a result to the call with this id, or to the turn's first waiting call if either has no id.

        If `refused` is None, the result itself is searched for signs of an error.
        """
        if (call := self._take_waiting(as_key(call_id))) is not None:
            result = decoded(result)
            call.result_digest = digest_result(result)
            call.refused = _shows_error(result) if refused is None else refused

    def drop_waiting(self) -> None:
        """Leave out the calls at the end of this turn that have no result, because they never ran."""
        while len(self._calls) > self._turn_start and self._calls[-1].result_digest is None:
            self._calls.pop()
            self._unrun += 1
        self._waiting.clear()

    def type_with(self, read_schemas: Callable[[], dict[str, Any]]) -> None:
        """Give types to untyped calls. `read_schemas` gives the log's schemas by tool, and runs only if needed."""
        if any(call.untyped for call in self._calls):
            schemas = read_schemas()
            self._calls = [
                type_arguments(call, schemas[call.name]) if call.name in schemas else call for call in self._calls
            ]

    def episode(self, line: int, *, cut: bool = False, **fields: Any) -> LoggedEpisode:
        return LoggedEpisode(
            self._calls if self._calls or self._malformed or self._unrun else self._replies,
            final_answer=self._replies[-1].text if self._replies else None,
            cut=cut or self.is_cut,
            malformed_calls=self._malformed,
            unrun_calls=self._unrun,
            line=line,
            **fields,
        )

    def _take_waiting(self, call_id: str | None) -> LoggedCall | None:
        if call_id in self._waiting:
            return self._waiting.pop(call_id)
        if self._waiting and (call_id is None or not isinstance(next(iter(self._waiting)), str)):
            return self._waiting.popitem(last=False)[1]
        return self._waiting_from_earlier_turns.pop(call_id, None)


def _shows_error(result: Any) -> bool:
    if isinstance(result, dict):
        # FastAPI reports a refused request as an object with `detail` alone.
        return any(result.get(key) for key in ("error", "isError", "is_error")) or result.keys() == {"detail"}
    return _ERROR_TEXT.match(text_of(result)) is not None
