"""Finds the episodes that went on after a disruption and got other replies than the same episodes without one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from envusers.core.records import EpisodeRecord
from envusers.studies.integrity.trace import is_left_out, pair_fields

KEY = "drill"
RETURN = "return"

_IN_ONE_FIELD, _IN_ANY_FIELD = 3, 6
"""Fields that vary only rarely may differ in fewer episodes than this by chance."""


class Answered(TypedDict):
    op: str
    turn: int
    at: float
    """When the reply came, in Unix time."""
    request: Any
    reply: dict[str, Any]


class Difference(TypedDict):
    episode: int
    turn: int
    field: str
    expected: Any
    found: Any


@dataclass(frozen=True)
class ReplyComparison:
    wrong: list[Difference]
    """The first difference of each episode that went wrong."""
    wrong_returns: int
    doubtful: list[Difference]
    """These are so few that the env's own randomness could explain them."""
    compares_state: bool
    """Whether some field is repeatable and changes during an episode, so that lost state would show in it."""
    compares_returns: bool


def compare(
    reference: Sequence[EpisodeRecord],
    repeats: Sequence[EpisodeRecord],
    disturbed: Sequence[EpisodeRecord],
    recovered: Sequence[EpisodeRecord],
    disrupted_at: float,
    ignored: Sequence[str] = (),
) -> ReplyComparison:
    """All played the same episodes. `repeats` played before the disruption, and `recovered` after its end."""
    expected = {record["index"]: record for record in reference if record["outcome"] == "ok"}

    def differences(records: Sequence[EpisodeRecord]) -> list[list[tuple[float, Difference]]]:
        pairs = ((expected.get(each["index"]), each) for each in records if each["outcome"] == "ok")
        return [list(_differences(before, after)) for before, after in pairs if before]

    found = differences(disturbed)
    varying = {each["field"] for episode in differences(repeats) for _, each in episode}
    varying |= {each["field"] for episode in found for at, each in episode if at < disrupted_at}
    # A new process may answer with a new id or version for good. It must not give other rewards, beyond chance.
    later = differences(recovered)
    since = Counter(field for episode in later for field in {each["field"] for _, each in episode})
    varying |= {field for field, count in since.items() if not _is_reward(field) or count < _IN_ANY_FIELD}

    def is_compared(field: str) -> bool:
        return field not in varying and not is_left_out(field, ignored)

    kept = [[each for _, each in episode if is_compared(each["field"])] for episode in (*found, *later)]
    episodes = Counter(field for episode in kept for field in {each["field"] for each in episode})
    differing = list(filter(None, kept))
    is_sure = max(episodes.values(), default=0) >= _IN_ONE_FIELD or len(differing) >= _IN_ANY_FIELD
    wrong = differing if is_sure else []
    return ReplyComparison(
        wrong=[episode[0] for episode in wrong],
        wrong_returns=sum(episode[-1]["field"] == RETURN for episode in wrong),
        doubtful=[] if is_sure else [episode[0] for episode in differing],
        compares_state=any(is_compared(field) for record in expected.values() for field in _changing_fields(record)),
        compares_returns=is_compared(RETURN) and any(record.get("reward") for record in expected.values()),
    )


def _is_reward(field: str) -> bool:
    return field == RETURN or field.endswith(".reward")


def _calls(record: EpisodeRecord) -> list[Answered]:
    calls: list[Answered] = record.get("info", {}).get(KEY, [])
    return calls


def _differences(before: EpisodeRecord, after: EpisodeRecord) -> Iterator[tuple[float, Difference]]:
    index, at = after["index"], float("inf")
    for expected, found in zip(_calls(before), _calls(after), strict=False):
        at = found["at"]
        # A call that was chosen from a reply that differed is another call, and so are all that follow.
        if (expected["op"], expected["request"]) != (found["op"], found["request"]):
            break
        for field, one, other in pair_fields(expected["reply"], found["reply"], found["op"]):
            if one != other:
                yield at, Difference(episode=index, turn=found["turn"], field=field, expected=one, found=other)
    if (one := before.get("reward")) != (other := after.get("reward")):
        yield at, Difference(episode=index, turn=after.get("turns", 0), field=RETURN, expected=one, found=other)


def _changing_fields(record: EpisodeRecord) -> Iterator[str]:
    latest: dict[str, Answered] = {}
    for call in _calls(record):
        if earlier := latest.get(call["op"]):
            pairs = pair_fields(earlier["reply"], call["reply"], call["op"])
            yield from (field for field, one, other in pairs if one != other)
        latest[call["op"]] = call
