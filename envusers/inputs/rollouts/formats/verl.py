"""verl's dumps, in which a whole episode is one string."""

import re
from collections.abc import Iterator

from envusers.inputs.rollouts.digests import digest_prompt
from envusers.inputs.rollouts.formats.reader import Fields, Found, Reader
from envusers.inputs.rollouts.formats.schemas import find_schemas
from envusers.inputs.rollouts.formats.tags import read_transcript
from envusers.inputs.rollouts.values import as_key, as_number

_ROLLOUT_AND_OUTPUT_NUMBERS = re.compile(r"_\d+_\d+$")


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
