"""Everything that the master accumulates during a run."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from envusers.analysis.episode_totals import EpisodeTotals
from envusers.analysis.error_rows import ErrorRows
from envusers.analysis.generator import WorkerHealth
from envusers.analysis.odd_replies import ReplyHistory
from envusers.analysis.outages import Outages
from envusers.analysis.python_env import Sightings
from envusers.analysis.replay import ReplayTotals
from envusers.analysis.replicas import ReplicaTotals
from envusers.analysis.server import ServerTotals
from envusers.analysis.stalls import Silences
from envusers.core.findings import Finding
from envusers.core.official_client import OfficialClient
from envusers.core.results import StepSummary, TimeRow
from envusers.core.tally import Tally

_RECENT_ROWS = 3600


@dataclass
class Measurements:
    totals: EpisodeTotals
    seed: int = 0
    episode_command: str | None = None
    tally: Tally = field(default_factory=Tally)
    errors: ErrorRows = field(default_factory=ErrorRows)
    sightings: Sightings = field(default_factory=Sightings)
    replies: ReplyHistory = field(default_factory=ReplyHistory)
    silences: Silences = field(default_factory=Silences)
    rows: deque[TimeRow] = field(default_factory=lambda: deque(maxlen=_RECENT_ROWS))
    """The latest rows of the time series."""
    outages: Outages = field(default_factory=Outages)
    official_clients: dict[str, OfficialClient] = field(default_factory=dict)
    """The official client of each host's protocol."""
    workers: list[WorkerHealth] = field(default_factory=list)
    master: WorkerHealth | None = None
    wall_s: float = 0.0
    started: int = 0
    groups: int = 0
    turns: int = 0
    sessions_peak: int = 0
    steps: list[StepSummary] = field(default_factory=list)
    arrivals: dict[str, Any] | None = None
    longest_unanswered_s: dict[str, float] = field(default_factory=dict)
    """For each operation, the longest that a call had waited when an abort or the end of the run gave it up."""
    server: ServerTotals = field(default_factory=ServerTotals)
    replicas: ReplicaTotals = field(default_factory=ReplicaTotals)
    replay: ReplayTotals | None = None
    tool_names: set[str] = field(default_factory=set)
    """The tools that any session was offered."""
    tools_left_out: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """What the harness saw itself, and the summary's figures do not show."""
    stopped_early: bool = False

    @property
    def is_invalid(self) -> bool:
        return any(each["severity"] == "invalid" for each in self.findings)
