"""What a capacity search has measured so far."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from envusers.analysis.stacks import HotLine
from envusers.analysis.thresholds import allows_failures
from envusers.core.findings import Finding
from envusers.servers.fleet import Fleet
from envusers.studies.capacity.cost import CostReadings
from envusers.studies.capacity.limit import Limit
from envusers.studies.capacity.search import COLLAPSE_FACTOR, COLLAPSE_MARGIN_MS, Trial, TrialOutcome

OVER_BUDGET = "It took more memory than allowed."


class TrialRow(TypedDict):
    """A trial as `capacity.json` lists it."""

    users: int
    outcome: TrialOutcome
    held: int
    full: str | None
    memory_bytes: int | None
    turn_p95_ms: float | None
    reset_p95_ms: float | None
    cpu_peak_percent: float | None
    reasons: list[str]
    directory: str


class EpisodeMeans(TypedDict):
    turns_mean: float
    think_mean_s: float


class OtherLimit(NamedTuple):
    """A cause of failures that is not the number of sessions."""

    limit: Limit
    finding: Finding


class LandingRow(TypedDict):
    """Many RL steps of one size, played to see whether every session finds a free slot each time."""

    users: int
    sessions: int
    steps: int
    refused: int
    directory: str


@dataclass
class TrialLog:
    baseline: Any = field(default_factory=dict)
    """The summary of the run of one session alone."""
    thresholds: list[str] = field(default_factory=list)
    thresholds_are_default: bool = False
    budget_bytes: float | None = None
    """The most memory that the server may take."""
    trials: list[Trial] = field(default_factory=list)
    """Those that count. One that failed for an `OtherLimit` is only in `rows`."""
    rows: list[TrialRow] = field(default_factory=list)
    summaries: dict[Trial, Any] = field(default_factory=dict)
    means: dict[Trial, EpisodeMeans] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cost: CostReadings = field(default_factory=CostReadings)
    declared_cap: int | None = None
    """The most sessions that the server says it admits."""
    cap_is_known: bool = True
    """Whether a cap that no trial reached would be `declared_cap`."""
    fleet: Fleet = field(default_factory=lambda: Fleet(1, "one is watched"))
    hot_lines: list[HotLine] | None = None
    """The hot lines of the run with no think time, if its stacks were sampled."""
    halt: OtherLimit | None = None
    """What ended the search, if more trials would have shown nothing about sessions."""
    burst: OtherLimit | None = None
    """If sessions failed only when too many started at once, the search went on with fewer at a time."""
    passed_alone: int = 0
    """The episodes that were played one at a time to explain a failure, and passed."""
    landings: list[LandingRow] = field(default_factory=list)
    stalled: bool = False
    """Whether calls were going unanswered when the study was cut short."""

    @property
    def pass_rule(self) -> str:
        """What a trial needs in order to pass, in words."""
        rules = self.thresholds
        if not any(map(allows_failures, rules)):
            rules = ["no failed episode", *rules]
        origin = f" ({COLLAPSE_FACTOR} times one session's, plus {COLLAPSE_MARGIN_MS} ms; --threshold replaces this)"
        return " and ".join(rules) + origin * bool(self.thresholds and self.thresholds_are_default)
