"""The types of a run's result files. `docs/files.md` says what each key means."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from envusers.core.errors import FailureKind
from envusers.core.findings import Outcome
from envusers.core.records import Departure, FailureRecord

FORMAT = 1

Statistics = dict[str, float | None]
"""min, p50, p90, p95, p99, max and mean."""
Figures = dict[str, Any]
"""Numbers by name. A number is None if it was not measured."""


class UserDescription(TypedDict):
    name: str
    protocol: str
    plan: str
    hosts: list[str]


class RunDescription(TypedDict):
    """The content of `run.json`."""

    format: int
    name: str
    started_at: str
    plan: str
    shape: str
    seed: int
    user_count: int
    run_time_s: float | None
    users: list[UserDescription]
    bundled_server: bool
    settings: dict[str, Any]
    data_digest: str | None
    versions: dict[str, str]
    platform: str


class CallSummary(TypedDict):
    count: int
    failed: int
    fail_ratio: float | None
    agent_errors: int
    unanswered: int
    ms: Statistics
    generator_delay_ms: Statistics
    clock: str | None
    by_timer: int
    held_back: int
    reply_bytes: Statistics


def ended(calls: Mapping[str, Any]) -> int:
    """The calls of a summary or a time row that got a reply or failed, and so were not given up."""
    return int(calls["count"] - calls["unanswered"])


def succeeded(calls: Mapping[str, Any]) -> int:
    """The calls of a summary or a time row that were answered and did not fail."""
    return ended(calls) - int(calls["failed"])


class HostSummary(TypedDict):
    episodes: dict[str, int]
    ops: dict[str, CallSummary]


class ReplicaRow(TypedDict):
    """The counts are None for a replica that was watched, but whose episodes could not be told from the others'."""

    name: str
    episodes: int | None
    failed: int | None
    sessions_peak: int | None
    turn_p50_ms: float | None
    turn_p99_ms: float | None
    memory_bytes: int | None
    """The highest that was seen."""


class FailureExample(TypedDict):
    """One message of the server, how many episodes failed with a message like it, and the first of them."""

    detail: str
    count: int
    index: int
    turn: int
    scenario: str | None
    host: str | None


class FailureRow(TypedDict):
    phase: str
    kind: FailureKind
    code: str
    reason: str
    count: int
    first_s: float | None
    last_s: float | None
    """The times are None only for an old run that has lost its episodes."""
    rl_steps: list[int]
    rl_step_count: int
    examples: list[FailureExample]


class ErrorRow(TypedDict):
    op: str
    tool: str | None
    words: str
    count: int
    refused_in_log: int
    blamed: Literal["agent", "server", "unclear"]
    evidence: str
    why: str
    override: str


class Outage(TypedDict):
    host: str
    from_s: float
    to_s: float
    failed: int
    turns_only: bool
    recovered: bool


class FailedEpisode(FailureRecord):
    index: int
    scenario: str | None
    host: str | None


class ReplayMismatch(TypedDict):
    index: int
    file: str
    line: int
    logged_reward: float | None
    reward: float | None
    departure: Departure | None


class ReplaySummary(TypedDict):
    compared: int
    mismatched: int
    mismatch_ratio: float | None
    lost: int | None
    """The episodes that earned less than their log."""
    lost_ratio: float | None
    departed: int
    groups_compared: int
    groups_reranked: int
    mismatches: list[ReplayMismatch]


class ReplyCounts(TypedDict):
    """The turns of one tool that did not fail: all, those with an error that may be the server's, and empty ones."""

    count: int
    errors: int
    empty: int


class ThresholdResult(TypedDict):
    threshold: str
    metric: str
    value: float | None
    shown: str
    passed: bool


class StepSummary(TypedDict):
    step: int
    start_s: float
    wall_s: float
    ideal_s: float
    env_cost_s: float
    split_s: dict[str, float]
    held_by: dict[str, Any]
    episodes: int
    failed: int
    groups: int
    groups_damaged: int
    reward_mean: float | None
    groups_all_zero: int | None


class GeneratorSummary(TypedDict):
    lag_p99_ms: float | None
    lag_max_ms: float | None
    cpu_s: float | None
    rss_peak_bytes: int | None
    workers: list[Figures]


class EpisodeFigures(TypedDict):
    """The figures that the records of episodes give."""

    episodes: dict[str, int]
    reward: Figures
    failures: dict[str, int]
    failure_rows: list[FailureRow]
    failed_episodes: list[FailedEpisode]
    episode: dict[Literal["ms"], Statistics]
    queue: dict[Literal["ms"], Statistics]
    groups: dict[str, int] | None
    groups_all_zero: int | None
    labels: dict[str, dict[str, int]]


class RunFigures(EpisodeFigures):
    """All that a run has measured."""

    format: int
    seed: int
    notes: list[str]
    tools_left_out: list[str]
    """The tools that generated calls left out, because they may destroy data."""
    stopped_early: bool
    thresholds: list[ThresholdResult]
    wall_s: float
    errors: list[ErrorRow]
    replies: dict[str, ReplyCounts]
    outages: list[Outage]
    sessions: dict[Literal["peak"], int]
    turns: Figures
    rates: Figures
    ops: dict[str, CallSummary]
    tools: dict[str, CallSummary]
    hosts: dict[str, HostSummary]
    by_replica: list[ReplicaRow]
    measures: dict[str, Figures]
    agent_errors: int | None
    server: Figures
    generator: GeneratorSummary
    arrivals: Figures | None
    rl_steps: list[StepSummary]
    step_cost: Figures | None
    replay: ReplaySummary | None
    episode_command: str | None


class Summary(Outcome, RunFigures):
    """The content of `summary.json`."""


class TimeRow(TypedDict):
    """One line of `timeseries.jsonl`."""

    t_s: float
    users: int
    sessions: int
    queued: int
    in_flight: int
    longest_wait_s: dict[str, float]
    episodes: dict[str, int]
    resets: int
    turns: int
    turns_planned: int
    ops: dict[str, Figures]
    tools: dict[str, Figures]
    server: Figures
    generator: Figures
