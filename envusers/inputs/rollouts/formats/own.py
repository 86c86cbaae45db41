"""envusers' own format. People write it by hand or by script, so a mistake in it is named and never guessed at."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from envusers.inputs.rollouts.digests import digest_result
from envusers.inputs.rollouts.episodes import CALL_KEYS, EPISODE_KEYS, LoggedCall, LoggedEpisode
from envusers.inputs.rollouts.formats.calls import check_call_count, tool_call
from envusers.inputs.rollouts.formats.reader import BadRecord, Fields, Found, Reader
from envusers.inputs.values import (
    as_key,
    as_list,
    as_number,
    as_object,
    as_seconds,
    can_be_sent,
    valid_unicode,
)
from envusers.workload.think import MAX_THINK_S

_DIGEST = re.compile(r"[0-9a-f]{16}|unknown")
_OTHER_SPELLINGS = {"reset_data": "reset", "args": "arguments", "input": "arguments", "parameters": "arguments"}


def _of_type(kind: type) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, kind) else None


_FLAG = _of_type(bool), "true or false"
_TEXT = (lambda value: valid_unicode(value) if isinstance(value, str) else None), "text"
_SECONDS = as_seconds, f"a number of seconds from 0 to {MAX_THINK_S:,.0f}"
_COUNT = (lambda value: value if type(value) is int and 0 <= value < 2**32 else None), "a count"
_OPTIONAL_KEYS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "reset": (_of_type(dict), "an object"),
    "reward": (as_number, "a finite number"),
    "group": (as_key, "text or a number"),
    "final_answer": _TEXT,
    "reasoning": _TEXT,
    "text": _TEXT,
    "cut": _FLAG,
    "reward_is_verifiers": _FLAG,
    "reward_is_last": _FLAG,
    "duration_s": _SECONDS,
    "malformed_calls": _COUNT,
    "unrun_calls": _COUNT,
    "think_s": _SECONDS,
    "same_turn": _FLAG,
    "refused": _FLAG,
    "untyped": _FLAG,
    "own_shell": _FLAG,
    "result_digest": (
        lambda value: value if isinstance(value, str) and _DIGEST.fullmatch(value) else None,
        "a digest as --export writes it",
    ),
}
"""For each key, the function that gives its value or else None, and the words for what it must be."""


class OwnReader(Reader):
    name = "envusers"
    groups_span_files = True

    def recognizes(self, record: Fields) -> bool:
        return isinstance(record.get("calls"), list) or record.keys() >= {"reset", "final_answer"}

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        check_call_count(len(entries := as_list(record.get("calls"))))
        episode = LoggedEpisode([], line=line)
        _set_optional_keys(episode, record, EPISODE_KEYS, "the episode")
        for number, entry in enumerate(entries, 1):
            if sum(as_object(entry).get(key) is not None for key in ("name", "action", "text")) != 1:
                raise BadRecord(f"call {number} must be an object with `name` and `arguments`, or `action`, or `text`")
            if entry.get("name") is not None:
                call = tool_call(entry["name"], entry.get("arguments"))
            elif entry.get("text") is not None:
                call = LoggedCall()
            elif isinstance(entry["action"], dict):
                call = LoggedCall(action=entry["action"]) if can_be_sent(entry["action"]) else None
            else:
                raise BadRecord(f'the `action` of call {number} must be an object, as in {{"move": 3}}')
            if call is None:
                episode.malformed_calls += 1
            else:
                _set_optional_keys(call, entry, CALL_KEYS, f"call {number}")
                if entry.get("result") is not None:
                    call.result_digest = digest_result(entry["result"])
                episode.calls.append(call)
        if "calls" not in record and episode.final_answer is not None:
            episode.calls.append(LoggedCall(text=episode.final_answer))
        elif episode.final_answer is None and episode.calls:
            episode.final_answer = episode.calls[-1].text
        yield Found(episode, record)


def _set_optional_keys(target: object, given: Fields, known: dict[str, object], subject: str) -> None:
    """Other keys are allowed, for `--join-on` and `--reward-field`, unless they look like a misspelling of ours."""
    for key, value in given.items():
        if key not in known:
            meant = _OTHER_SPELLINGS.get(spelled := key.strip().lower(), spelled)
            if meant in known and meant not in given:
                raise BadRecord(f"{subject} has the key {key[:40]!r}; write it as {meant!r}")
        elif key in _OPTIONAL_KEYS and value is not None:
            convert, expected = _OPTIONAL_KEYS[key]
            if (converted := convert(value)) is None:
                raise BadRecord(f"the `{key}` of {subject} must be {expected}; correct it or leave it out")
            setattr(target, key, converted)
