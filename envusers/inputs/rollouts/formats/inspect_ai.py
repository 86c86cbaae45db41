"""Inspect's logs. A `.json` log is one record with all the samples, and an `.eval` log has a record for each."""

from collections.abc import Iterator
from typing import Any

from envusers.inputs.rollouts.formats.calls import CallCollector
from envusers.inputs.rollouts.formats.messages import add_message
from envusers.inputs.rollouts.formats.reader import Caveat, Fields, Found, Reader
from envusers.inputs.values import as_key, as_number, as_object, as_seconds, find, objects_in

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_SEVERAL_SCORES = Caveat(
    "Inspect logged several scores for {}. Name the server's with --reward-field scores.NAME.value.", "reward"
)


class InspectReader(Reader):
    name = "inspect"

    def recognizes(self, record: Fields) -> bool:
        return record.keys() >= {"eval", "samples"} or record.keys() >= {"epoch", "target", "messages"}

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        for sample in objects_in(record.get("samples", [record])):
            scores = {name: _as_numbers(as_object(score)) for name, score in as_object(sample.get("scores")).items()}
            episode = _calls_in(sample).episode(
                line,
                reset=as_object(sample.get("metadata")) or None,
                reward=as_number(next(iter(scores.values()))["value"]) if len(scores) == 1 else None,
                group=as_key(sample.get("id")),
                cut=bool(sample.get("error") or sample.get("limit")),
                duration_s=as_seconds(sample.get("total_time")),
            )
            yield Found(episode, sample | {"scores": scores}, _SEVERAL_SCORES if len(scores) > 1 else None)


def _as_numbers(score: Fields) -> Fields:
    value: Any = score.get("value")
    return score | {"value": _GRADES.get(value, value) if isinstance(value, str) else value}


def _calls_in(sample: Fields) -> CallCollector:
    outputs = (event.get("output") for event in objects_in(sample.get("events")) if event.get("event") == "model")
    times = {as_key(find(output, "choices.0.message.id")): find(output, "time") for output in outputs}
    calls = CallCollector()
    for message in objects_in(sample.get("messages")):
        if message.get("source") != "input":
            calls.think(as_seconds(times.get(as_key(message.get("id")) or "")))
            add_message(message, calls)
    return calls
