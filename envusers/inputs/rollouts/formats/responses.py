"""OpenAI Responses items, as NeMo Gym writes them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envusers.inputs.rollouts.database import DiskMap
from envusers.inputs.rollouts.formats import tags
from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import Caveat, Fields, Found, Reader
from envusers.inputs.rollouts.formats.schemas import find_schemas
from envusers.inputs.values import (
    as_key,
    as_list,
    as_number,
    as_object,
    decoded,
    objects_in,
    text_of,
    valid_unicode,
)

_NO_INPUTS = Caveat(
    "The log has only the prompt and the tools of {}, and not the task's other fields. Put NeMo Gym's "
    "NAME_materialized_inputs.jsonl beside the log NAME.jsonl, or give the data set with --reset-data.",
    "reset",
)


class ResponsesReader(Reader):
    """A record is the verifier's reply, in which the task's fields are missing or mixed with the verifier's own."""

    name = "nemo_gym"
    joins_on_prompt = True
    _inputs: DiskMap | None = None

    def recognizes(self, record: Fields) -> bool:
        return isinstance(as_object(record.get("response")).get("output"), list)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        response, request = record["response"], as_object(record.get("responses_create_params"))
        items = _items(response["output"])
        calls = _calls_in(items)
        calls.type_with(lambda: find_schemas(request.get("tools"), prompt=request.get("input")))
        is_incomplete = bool(response.get("incomplete_details")) or response.get("status") == "incomplete"
        if is_incomplete:
            calls.drop_waiting()
        task = self._task_of(record)
        episode = calls.episode(
            line,
            reset=task or ({"responses_create_params": request} if request else None),
            reward=as_number(record.get("reward")),
            group=as_key(record.get("_ng_task_index")),
            cut=is_incomplete or bool(response.get("error")) or record.get("truncated") is True,
        )
        thoughts = (text_of(item.get("summary")) for item in items if item.get("type") == "reasoning")
        episode.reasoning = valid_unicode("\n".join(thoughts)) or None
        yield Found(episode, (task or {}) | record, _NO_INPUTS if request and task is None else None)

    def close(self) -> None:
        if self._inputs is not None:
            self._inputs.close()

    def _task_of(self, record: Fields) -> Fields | None:
        if self._inputs is None:
            # Rollouts are logged as they finish, so their inputs come in another order.
            self._inputs = DiskMap()
            stem = Path(self.path.name.removesuffix(".gz")).stem
            for row in self.files.companion_records(self.path.with_name(f"{stem}_materialized_inputs.jsonl")):
                if "_ng_task_index" in as_object(row):
                    # As text, a row keeps values such as NaN, so that the reading can say why it cannot be sent.
                    self._inputs.add(_rollout_key(row), json.dumps(row))
        return as_object(decoded(self._inputs.get(_rollout_key(record)))) or None


def _rollout_key(row: Fields) -> str:
    return f"{as_key(row.get('_ng_task_index'))} {as_key(row.get('_ng_rollout_index'))}"


def _items(output: list[Any]) -> list[Fields]:
    """Some agents log a list for each step, with all the items up to that step."""
    return objects_in(as_list(output[-1]) or output) if output else []


def _calls_in(items: list[Fields]) -> CallCollector:
    calls = CallCollector()
    has_structured_calls = any(item.get("type") == "function_call" for item in items)
    previous_kind = None
    for item in items:
        kind = item.get("type")
        if kind == "function_call":
            if previous_kind != kind:
                calls.begin_turn()
            calls.add(tool_call(item.get("name"), item.get("arguments")), item.get("call_id"))
        elif kind == "function_call_output":
            calls.answer(item.get("output"), item.get("call_id"))
        elif item.get("role") == "assistant":
            calls.say(text := text_of(item.get("content")))
            if not has_structured_calls:
                calls.begin_turn()
                tags.add_calls_in(text, calls)
        elif item.get("role") == "user":
            tags.add_results_in(text_of(item.get("content")), calls)
        previous_kind = kind
    return calls
