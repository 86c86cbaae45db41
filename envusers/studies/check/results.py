"""Defines what `check.json` holds, and reads it from the runs of `envusers check`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from envusers.core.errors import Verdict
from envusers.core.findings import Finding
from envusers.core.records import EpisodeRecord, FailureRecord
from envusers.core.results import Summary
from envusers.launch.handle import PlayedRun
from envusers.protocols.descriptor import Protocol, Traits
from envusers.protocols.detect import Seen
from envusers.studies.base import StudyData
from envusers.studies.check.idle_connection import IdleConnectionResult

WAYS = {"answered": "With pings answered", "unanswered": "With pings unanswered", "no_pings": "Left idle"}
"""The ways of idling, each with the words that begin its sentence."""

_SHARES_OF_LONGEST = (1 / 12, 1 / 4, 1 / 2, 3 / 4)


class IdleTest(NamedTuple):
    gap_s: float
    answers_pings: bool


class ProbePlan(NamedTuple):
    purpose: Literal["episode", "sessions", "idle"]
    own_tasks: bool = False
    """Whether the turns are the locustfile's or the log's, and not generated."""
    idle_tests: Sequence[IdleTest] = ()
    """There is one for each episode."""


class OperationTimes(TypedDict):
    count: int
    failed: int
    median_ms: float | None


class EpisodeResult(TypedDict):
    verdict: Verdict
    reasons: list[str]
    failure: FailureRecord | None
    refusal: str | None
    reward: float | None
    guessed_actions: bool
    ops: dict[str, OperationTimes]


class TriedTool(TypedDict):
    name: str
    result: str
    """This is `accepted`, `refused` or `failed`."""
    ms: NotRequired[float]
    words: NotRequired[str]


class ToolsResult(TypedDict):
    listed: int | None
    accepted: int
    tried: list[TriedTool]
    left_out: list[str]


class SessionsResult(TypedDict):
    asked: int
    admitted: int
    refusal: FailureRecord | None
    failure: FailureRecord | None
    unfinished: int


class IdleGap(TypedDict):
    gap_s: float
    survived: bool | None
    """This is None if the gap never began, or was cut short."""
    failure: FailureRecord | None


class IdleResult(TypedDict):
    longest_survived_s: float | None
    shortest_fatal_s: float | None
    longest_ping_wait_s: float | None
    """The longest that a ping waited for its answer in a session that survived."""
    rungs: list[IdleGap]


class CheckResult(TypedDict):
    """The study's own keys in `check.json`. A part that was not reached is None."""

    protocol: str | None
    dialect: str | None
    episode: EpisodeResult | None
    tools: ToolsResult | None
    sessions: SessionsResult | None
    idle: dict[str, IdleResult] | None
    idle_connection: IdleConnectionResult | None
    reset_data: dict[str, Any] | None
    next_command: str | None
    seen: list[Seen]
    notes: list[str]


@dataclass
class CheckData(StudyData):
    protocol: Protocol | None = None
    traits: Traits = field(default_factory=Traits)
    seen: list[Seen] = field(default_factory=list)
    """The requests of the detection, with their answers."""
    episode: EpisodeResult | None = None
    run_findings: list[Finding] = field(default_factory=list)
    """Those of the run that played the episode."""
    tools: ToolsResult | None = None
    sessions: SessionsResult | None = None
    idle: dict[str, IdleResult] | None = None
    idle_connection: IdleConnectionResult | None = None
    reset_data: dict[str, Any] | None = None
    """Reset data that envusers found by itself, because the server would not reset without any."""
    next_command: str | None = None
    notes: list[str] = field(default_factory=list)


def idle_tests(longest_s: float, *, pings: bool) -> list[IdleTest]:
    """The tests that leave pings unanswered come last, since a session that dies in one may keep its slot."""
    gaps = [*(float(f"{longest_s * share:.3g}") for share in _SHARES_OF_LONGEST), longest_s]
    return [IdleTest(gap_s, answered) for answered in ((True, False) if pings else (True,)) for gap_s in gaps]


def read_episode(run: PlayedRun) -> tuple[EpisodeResult, ToolsResult]:
    """Of a group, this describes an episode that failed, or else the first."""
    summary = run.summary
    record: Any = min(run.episodes, key=lambda each: (each["outcome"] != "failed", each["index"]), default={})
    info = record.get("info", {})
    tried = info.get("tools", [])
    episode: EpisodeResult = {
        "verdict": summary["verdict"],
        "reasons": summary["reasons"],
        "failure": record.get("failure"),
        "refusal": info.get("refusal"),
        "reward": record.get("reward"),
        "guessed_actions": bool(info.get("guessed")),
        "ops": {
            op: {"count": calls["count"], "failed": calls["failed"], "median_ms": calls["ms"]["p50"]}
            for op, calls in summary["ops"].items()
        },
    }
    accepted = sum(tool["result"] == "accepted" for tool in tried)
    left_out = summary["tools_left_out"]
    return episode, {"listed": info.get("listed"), "accepted": accepted, "tried": tried, "left_out": left_out}


def read_sessions(summary: Summary) -> SessionsResult:
    """Read a run whose sessions were all held open together."""
    failures = summary["failed_episodes"]
    return {
        "asked": summary["episodes"]["started"],
        "admitted": summary["sessions"]["peak"],
        "refusal": next((failure for failure in failures if failure["kind"] == "capacity"), None),
        "failure": next((failure for failure in failures if failure["kind"] != "capacity"), None),
        "unfinished": summary["episodes"]["incomplete"],
    }


def read_idle(
    tests: Sequence[IdleTest], records: Sequence[EpisodeRecord], group_size: int = 1
) -> dict[str, IdleResult]:
    """Return a result for each way of idling. Group N played the Nth test, and an episode that failed stands for it."""
    ordered = sorted(records, key=lambda record: record["outcome"] == "failed")
    by_index: dict[int, Any] = {record["index"] // group_size: record for record in ordered}
    pings = not all(test.answers_pings for test in tests)
    ways: dict[str, list[IdleGap]] = {}
    ping_waits_s: dict[str, list[float]] = {}
    for index, (gap_s, answered) in enumerate(tests):
        record = by_index.get(index, {})
        survived = record.get("info", {}).get("survived")
        if not survived and record.get("outcome") != "failed":
            survived = None
        way = "no_pings" if not pings else "answered" if answered else "unanswered"
        failure = None if survived else record.get("failure")
        ways.setdefault(way, []).append({"gap_s": gap_s, "survived": survived, "failure": failure})
        if survived and (waited_s := record["info"].get("ping_waited_s")):
            ping_waits_s.setdefault(way, []).append(waited_s)
    return {
        way: {
            "longest_survived_s": max((gap["gap_s"] for gap in gaps if gap["survived"]), default=None),
            "shortest_fatal_s": min((gap["gap_s"] for gap in gaps if gap["survived"] is False), default=None),
            "longest_ping_wait_s": max(ping_waits_s.get(way, ()), default=None),
            "rungs": gaps,
        }
        for way, gaps in ways.items()
    }
