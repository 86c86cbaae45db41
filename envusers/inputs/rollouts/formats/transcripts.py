"""The dumps of verl and SkyRL, in which a whole episode is one string."""

import re
from collections.abc import Iterator

from envusers.inputs.rollouts.digests import digest_prompt
from envusers.inputs.rollouts.formats.messages import read_conversation
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.rollouts.formats.schemas import find_schemas
from envusers.inputs.rollouts.formats.tags import read_transcript
from envusers.inputs.values import as_key, as_list, as_number, as_object

_ROLLOUT_AND_OUTPUT_NUMBERS = re.compile(r"_\d+_\d+$")
# These are the special tokens of the ChatML and Llama 3 templates.
_TURN_START = re.compile(r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n")
_TURN_END = re.compile(r"<\|(?:im_end|eot_id|endoftext|end_of_text)\|>")


class VerlReader(Reader):
    name = "verl"

    def recognizes(self, record: Fields) -> bool:
        return isinstance(record.get("input"), str) and isinstance(record.get("output"), str)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        calls = read_transcript(record["output"])
        calls.type_with(lambda: find_schemas(prompt=record["input"]))
        uid = as_key(record.get("uid"))
        group = _ROLLOUT_AND_OUTPUT_NUMBERS.sub("", uid) if uid else digest_prompt(record.get("step"), record["input"])
        yield Found(calls.episode(line, reward=as_number(record.get("score")), group=group), record)


class SkyRlReader(Reader):
    """Unlike verl, SkyRL keeps the special tokens, so the string can be split into its messages."""

    name = "skyrl"

    def recognizes(self, record: Fields) -> bool:
        return isinstance(record.get("input_prompt"), str) and isinstance(record.get("output_response"), str)

    def read(self, record: Fields, line: int) -> Iterator[Found]:
        first, *parts = _TURN_START.split(record["output_response"])
        turns = [("assistant", None, first), *zip(parts[::3], parts[1::3], parts[2::3], strict=True)]
        calls = read_conversation(
            [{"role": role or other, "content": _TURN_END.split(text, 1)[0]} for role, other, text in turns]
        )
        calls.type_with(lambda: find_schemas(prompt=record["input_prompt"]))
        # The score may be a list with a reward for each token.
        scores = [as_number(score) for score in as_list(record.get("score")) or [record.get("score")]]
        episode = calls.episode(
            line,
            reset=as_object(record.get("env_extras")) or None,
            reward=None if None in scores else sum(score or 0.0 for score in scores),
            group=digest_prompt(None, record["input_prompt"]),
            cut=record.get("stop_reason") == "length",
        )
        yield Found(episode, record)
