"""Finds the task of a NeMo Gym rollout among the rows of `--reset-data`, when the user names no key."""

from collections.abc import Sequence
from typing import Any

from envusers.inputs.values import as_key, find, objects_in, text_of

_PARAMS = "responses_create_params"
_NOT_OF_THE_TASK = (_PARAMS, "agent_ref")


class PromptJoin:
    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self._rows = rows
        self._by_prompt: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        self._by_last_message: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for row in rows:
            self._by_prompt.setdefault(prompt := _prompt_of(row), []).append(row)
            self._by_last_message.setdefault(prompt[-1:], []).append(row)
        self._keys = {key for row in rows for key in row if key not in _NOT_OF_THE_TASK}
        self._keys_of_all = {key for key in self._keys if all(key in row for row in rows)}

    def row_for(self, record: dict[str, Any]) -> dict[str, Any] | None:
        """A record repeats the prompt, to which an agent may have added a message, and some of the other fields."""
        prompt = _prompt_of(record)
        rows = self._by_prompt.get(prompt) or self._by_prompt.get(prompt[:-1]) or []
        rows = rows or self._by_last_message.get(prompt[-1:], [])
        if len(rows) > 1:
            rows = [
                row for row in rows if all(record.get(key, row[key]) == row[key] for key in self._keys & row.keys())
            ]
        if rows and all(row == rows[0] for row in rows):
            return rows[0]
        index = record.get("_ng_task_index")
        if type(index) is int and 0 <= index < len(self._rows) and self._rows[index] in rows:
            return self._rows[index]
        if self._keys_of_all and record.keys() >= {_PARAMS, *self._keys_of_all}:
            # The task is not among the rows, but they show which fields make one, and the record has them all.
            return {key: value for key, value in record.items() if key == _PARAMS or key in self._keys}
        return None


def _prompt_of(row: dict[str, Any]) -> tuple[str, ...]:
    """The text of each item. The log has the same items with more fields."""
    prompt = find(row, f"{_PARAMS}.input")
    if isinstance(prompt, str):
        return (prompt,)
    return tuple(
        text_of(item.get("content")) or as_key(item.get("arguments") or item.get("output")) or ""
        for item in objects_in(prompt)
    )
