"""What a preflight has measured, and the types of `preflight.json`."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from envusers.studies.base import StudyData
from envusers.studies.capacity.cost import SessionCost
from envusers.studies.capacity.replicas import Sizing
from envusers.studies.preflight.plan import PartName, StepPlan, Workload

Status = Literal["pass", "fail", "invalid", "cut_short", "skipped", "not_applicable"]
Severity = Literal["fail", "invalid", "warning"]
"""These make the answer no go, make it cannot tell, or leave it as it is."""


@dataclass
class Part:
    """The outcome of one part."""

    summary: dict[str, Any] | None = None
    """The content of the part's own JSON file. For the part `step`, this is the summary of its run."""
    evidence: list[str] = field(default_factory=list)
    """The sentences on which the part's own verdict rests."""
    failed_run: dict[str, Any] | None = None
    """The summary of a run in which episodes failed. For the part `capacity`, this is the smallest such trial."""
    seconds: float = 0.0
    cut_short: str | None = None
    """A clause that says why the part ended early."""
    skipped: str | None = None
    """A clause that says why the part was not played."""
    applies: bool = True
    """This is False if the protocol cannot have the fault that the part looks for."""


class SlowCall(TypedDict):
    op: str
    slowest_ms: float
    median_ms: float
    part: PartName


@dataclass
class PreflightData(StudyData):
    parts: dict[PartName, Part] = field(default_factory=dict)
    workload: Workload | None = None
    step_plan: StepPlan | None = None
    official_client: str | None = None
    """The name of the client whose defaults the load used."""
    rewards: list[tuple[int, float]] = field(default_factory=list)
    """The turns and the reward of every ok episode that had a reward, in the order in which they were played."""
    slow_call: SlowCall | None = None
    """The slowest call that took far longer than others of its kind."""
    stall: tuple[PartName, str] | None = None
    """The first part that was stopped because a call stalled, and a clause that describes the call."""

    def summary_of(self, name: PartName) -> dict[str, Any] | None:
        return self.parts[name].summary if name in self.parts else None


class Finding(TypedDict):
    severity: Severity
    code: str
    part: PartName
    evidence: str
    remedy: str


class Check(TypedDict):
    name: PartName
    status: Status
    result: str
    seconds: float
    directory: str | None


class StepCost(TypedDict):
    sessions: int
    steps: int
    env_cost_s: float
    wall_s: float
    think_shortened: bool
    idle_gpu_hours_per_1000_steps: float | None


class TrainerSetting(TypedDict):
    name: str
    value: object
    advice: str


class PreflightResult(TypedDict):
    """The study's own keys in `preflight.json`."""

    decision: Literal["go", "no_go", "cannot_tell"]
    sessions: int
    official_client: str | None
    checks: list[Check]
    findings: list[Finding]
    replicas: int | None
    sizing: Sizing | None
    session_cost: SessionCost | None
    step_cost: StepCost | None
    trainer_settings: list[TrainerSetting]
    not_tested: list[str]
