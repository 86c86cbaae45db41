"""The record of one episode: what a worker sends to the master, and one line of `episodes.jsonl`."""

from collections.abc import Collection
from typing import Any, Literal, NotRequired, TypedDict, get_args

from envusers.core.errors import FailureKind

OPERATIONS = ("connect", "reset", "list_tools", "tool_call", "step", "state", "verify", "done", "close", "ping")
EXPECTED_REWARD = "expected_reward"
"""For a Python env, this column of --reset-data is compared with the reward, as a logged reward is."""

TURN_OPERATIONS = ("tool_call", "step")
WORK_OPERATIONS = (*TURN_OPERATIONS, "verify")
"""The operations that run the env's own code for an episode, after its reset."""
ALWAYS_ANSWERED = ("connect", "close")
"""A proxy, or the kernel of a server that hangs, still accepts and closes connections."""


def turn_operations(played: Collection[str]) -> tuple[str, ...]:
    """Those of the played operations that do an episode's work. On an env that only verifies, that is `verify`."""
    return tuple(op for op in TURN_OPERATIONS if op in played) or (("verify",) if "verify" in played else ())


EpisodeOutcome = Literal["ok", "failed", "aborted", "incomplete"]
OUTCOMES: tuple[EpisodeOutcome, ...] = get_args(EpisodeOutcome)


class FailureRecord(TypedDict):
    kind: FailureKind
    code: str
    reason: str
    detail: str
    phase: str
    """The operation that failed, or `think`, `wait` or `task`."""
    turn: int


class SlowestCall(TypedDict):
    op: str
    tool: str | None
    turn: int
    ms: float


DepartureKind = Literal["result", "refused", "accepted", "not_played"]


class Departure(TypedDict):
    """The first call of a replayed episode whose reply is not the logged one."""

    call: int
    """The call's number in the episode, from 1."""
    tool: str | None
    kind: DepartureKind


class ReplayRecord(TypedDict):
    """Which logged episode was played, and how it compares. This holds none of the log's content."""

    file: str
    line: int
    position: int
    """The episode's number among those of all logs, from 0, with each group's episodes side by side."""
    group: int
    """The index of the first of the run's episodes that play this logged group together."""
    group_size: int
    logged_reward: float | None
    """This is None if the rewards cannot be compared."""
    reward: float | None
    departure: Departure | None


class PlayedEpisode(TypedDict, total=False):
    """What only the worker knows. All of it is missing for an episode that was queued or whose worker was lost."""

    host: str
    replica: str
    """The replica that answered its last call, if a reply named it."""
    scenario: str | None
    turns: int
    turns_planned: int
    reward: float | None
    agent_errors: int
    think_s: float
    """The total think time that was drawn for the turns that began."""
    think_planned_s: float
    """For an aborted episode, this is the total think time that it would have had if it had gone on."""
    thinks_s: list[float]
    """In lockstep, this has each turn's think time."""
    op_s: dict[str, float]
    """The sum of the latencies of each operation."""
    slowest: SlowestCall | None
    failure: FailureRecord | None
    labels: dict[str, str]
    info: dict[str, Any]
    replay: ReplayRecord


class EpisodeRecord(PlayedEpisode):
    """Times are seconds on the master's clock, from the start of the run."""

    index: int
    user: str
    worker: int
    step: int | None
    group: int
    outcome: EpisodeOutcome
    start_s: float
    end_s: float
    queue_s: float
    """The time spent waiting for a reset permit and, with --hold or in lockstep, for the other episodes."""
    late_s: NotRequired[float]
    """With --arrival-rate, this is how long after its intended start a user became free for it."""


def describe_failure(failure: FailureRecord) -> str:
    return f"{failure['reason']} ({failure['detail']})" if failure["detail"] else failure["reason"]
