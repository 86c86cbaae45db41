"""OpenAI chat messages, as verifiers, prime-rl and TRL write them, and any record with a list of `messages`."""

from collections.abc import Iterator

from envusers.inputs.rollouts.digests import digest_prompt
from envusers.inputs.rollouts.formats.messages import messages_in, read_conversation
from envusers.inputs.rollouts.formats.reader import Caveat, Fields, Found, Reader
from envusers.inputs.rollouts.formats.schemas import find_schemas
from envusers.inputs.values import as_key, as_number, as_object, as_seconds, decoded, find

_SEVERAL_REWARDS = Caveat(
    "TRL logged several columns of numbers for {} and no total. Name the server's reward with --reward-field.", "reward"
)


class ChatReader(Reader):
    name = "openai_chat"

    def recognizes(self, record: Fields) -> bool:
        if "completion" in record and "prompt" in record:
            return True
        return any("role" in message for message in messages_in(record.get("completion", record.get("messages"))))

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        # Calls in `prompt` are examples or history.
        calls = read_conversation(record.get("completion", record.get("messages")))
        task = dict(as_object(decoded(record.get("info"))))
        tool_lists = (task.pop("oai_tools", None), *map(record.get, ("oai_tools", "tool_defs", "tools")))
        calls.type_with(lambda: find_schemas(*tool_lists, prompt=record.get("prompt", record.get("messages"))))
        duration_ms = as_number(record.get("generation_ms", find(record, "timing.generation_ms")))
        is_verifiers = "completion" in record
        episode = calls.episode(
            line,
            reset=task if task and is_verifiers else None,
            reward=as_number(record.get("reward")),
            group=as_key(record.get("example_id", record.get("id") if is_verifiers else None)),
            cut=bool(record.get("is_truncated") or record.get("error"))
            or record.get("stop_condition") == "max_turns_reached",
            duration_s=None if duration_ms is None else as_seconds(duration_ms / 1000),
        )
        yield Found(episode, record)


class TrlReader(Reader):
    name = "trl"

    def recognizes(self, record: Fields) -> bool:
        return record.keys() >= {"step", "prompt", "completion", "advantage"} and "example_id" not in record

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        calls = read_conversation(record["completion"])
        calls.type_with(lambda: find_schemas(prompt=record["prompt"]))
        # There is a column for each reward function, which is empty in the rows that the function does not score.
        rewards = [
            value
            for column, value in record.items()
            if column not in ("step", "prompt", "completion", "advantage") and isinstance(value, int | float | None)
        ]
        episode = calls.episode(
            line,
            reward=as_number(rewards[0]) if len(rewards) == 1 else None,
            group=digest_prompt(record["step"], record["prompt"]),
        )
        yield Found(episode, record, _SEVERAL_REWARDS if len(rewards) > 1 else None)
