"""The `results.jsonl` of `openenv collect`."""

from collections.abc import Iterator

from envusers.inputs.rollouts.formats.calls import CallCollector, tool_call
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.values import as_number, as_object, find


class OpenEnvReader(Reader):
    name = "openenv"

    def recognizes(self, record: Fields) -> bool:
        return isinstance(record.get("tool_trace"), list)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        calls = CallCollector()
        # Unlike `messages`, the trace lists only the calls that ran.
        for entry in map(as_object, record["tool_trace"]):
            calls.begin_turn()
            calls.add(tool_call(entry.get("tool_name"), entry.get("arguments")))
            if result := as_object(entry.get("result")):
                calls.answer(result.get("error") or result.get("data"), refused=bool(result.get("error")))
        episode = calls.episode(
            line,
            reset=as_object(record.get("task")) or None,
            reward=as_number(record.get("reward")),
            reward_is_last=True,
            cut=bool(find(record, "metrics.truncated")),
        )
        yield Found(episode, record)
