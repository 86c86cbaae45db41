"""What a preflight has measured, and the types of `preflight.json`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar

from envusers.core.findings import Finding
from envusers.runs.page import Link, Section, Table
from envusers.studies.base import Conclusion, Study, StudyData
from envusers.studies.capacity.cost import SessionCost
from envusers.studies.capacity.replicas import Sizing
from envusers.studies.context import Context
from envusers.studies.options import StudyOptions
from envusers.studies.preflight.plan import PartName

Status = Literal["pass", "fail", "invalid", "cut_short", "skipped", "not_applicable"]


@dataclass
class PartOutcome:
    summary: Any = None
    """The content of the part's own JSON file."""
    seconds: float = 0.0
    cut_short: str | None = None
    """A clause that says why the part ended early."""
    skipped: str | None = None
    """A clause that says why the part was not played."""
    not_applicable: str | None = None
    """A clause that says why this workload or server cannot be given the part."""


class SlowCall(TypedDict):
    op: str
    slowest_ms: float
    median_ms: float
    run: str


@dataclass
class PreflightData(StudyData):
    parts: dict[PartName, PartOutcome] = field(default_factory=dict)
    """The parts that have ended."""
    of_server: Collection[Finding] = ()
    """That the server went away, was restarted or froze."""
    findings: list[Finding] = field(default_factory=list)
    """What the preflight itself has seen, apart from that."""
    not_tested: list[str] = field(default_factory=list)
    waived: Collection[str] = ()
    official_client: str | None = None
    """The name of the client whose defaults the load used."""
    slow_call: SlowCall | None = None
    """The slowest call that took far longer than others of its kind."""

    def summary_of(self, name: PartName) -> Any:
        """This is empty if the part has given none."""
        return (name in self.parts and self.parts[name].summary) or {}


DataT = TypeVar("DataT", bound=StudyData)


def part_study(
    name: PartName, data: type[DataT], drive: Callable[[Context, DataT], None], judge: Callable[[DataT], Conclusion]
) -> Study[StudyOptions, DataT]:
    """Declare a study that only a preflight plays."""
    return Study(
        name=name,
        description="",
        epilog="",
        options=StudyOptions,
        controlled={},
        most_users=None,
        data=data,
        drive=lambda context, options, data: drive(context, data),
        judge=lambda options, data: judge(data),
        report=run_links,
    )


def run_links(result: Mapping[str, Any]) -> list[Section]:
    return [Section("", [Table(["Runs"], [[Link(run, run)]]) for run in result.get("runs", ())])]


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
    """The study's own keys in `preflight.json`, apart from `decision`."""

    sessions: int
    official_client: str | None
    checks: list[Check]
    replicas: int | None
    sizing: Sizing | None
    session_cost: SessionCost | None
    step_cost: StepCost | None
    trainer_settings: list[TrainerSetting]
