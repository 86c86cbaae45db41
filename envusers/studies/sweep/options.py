"""The options of `envusers sweep`, which are those of openenv-scaling."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from envusers.core.options import ANY_CASE, COMMA_SEPARATED, Time, option
from envusers.runs.directory import REPORT
from envusers.studies.options import Number, StudyOptions

_MOST_RUNS = 2000


@dataclass(frozen=True)
class GridPoint:
    """One run of the grid."""

    mode: str
    wait_seconds: float
    num_requests: int
    repetition: int


class SweepOptions(StudyOptions):
    host: str | None = option(None, "URL", "The server. With none, the bundled one is started.", "-H", "-u", "--url")
    timeout: Time = option(120.0, "SECONDS", "Deadline for each operation.", "-t")
    requests: Number = option(10, "N", "Requests started together.", "-n", "--batch-size")
    wait: Time = option(1.0, "SECONDS", "How long each step waits.", "-w")
    mode: Annotated[Literal["ws", "http"], ANY_CASE] = option("ws", None, "The transport.", "-m")
    requests_grid: Annotated[list[Number], COMMA_SEPARATED] = option(
        [], "N,...", "Sizes, in place of -n.", "--batch-size-grid"
    )
    wait_grid: Annotated[list[Time], COMMA_SEPARATED] = option([], "SECONDS,...", "Waits, in place of -w.")
    reps: Number = option(1, "N", "Repetitions of each combination.")
    compare: bool = option(False, None, "Run the grid over both HTTP and WebSocket.")
    hardware: str = option("cpu-basic", "LABEL", "A label that is copied to every row.")
    expected_hosts: Number = option(1, "N", "How many hosts should answer.")
    require_hosts: bool = option(False, None, "Fail unless that many answer in one of the runs.")
    output_dir: str | None = option(
        None, "DIR", "Append to raw.jsonl and summary.csv there. Sweeps can share it.", "-o"
    )
    verbose: bool = option(False, None, "Print every cause of failure of each run.", "-v")

    def conflicts(self) -> Iterator[str]:
        modes, waits, sizes = self._axes()
        if (runs := len(modes) * len(waits) * len(sizes) * self.reps) > _MOST_RUNS:
            yield f"that grid is {runs:,} runs, and the most is {_MOST_RUNS:,}: shorten it or lower --reps"
        if (wait_s := max(waits)) >= self.timeout:
            yield f"a step that waits {wait_s:g} s cannot answer within --timeout {self.timeout:g}: raise it"

    def grid(self) -> list[GridPoint]:
        return list(itertools.starmap(GridPoint, itertools.product(*self._axes(), range(1, self.reps + 1))))

    def directory(self, out: str | None) -> str | None:
        """The first sweep uses --output-dir itself, and each later one a numbered folder inside it."""
        if out or not self.output_dir:
            return out
        shared = Path(self.output_dir).expanduser()
        folders = itertools.chain([shared], (shared / f"sweep-{number}" for number in itertools.count(2)))
        return str(next(path for path in folders if not any(path.glob("sweep.json")) and not any(path.glob(REPORT))))

    def _axes(self) -> tuple[list[str], list[float], list[int]]:
        waits, sizes = self.wait_grid or [self.wait], self.requests_grid or [self.requests]
        return ["http", "ws"] if self.compare else [self.mode], [*dict.fromkeys(waits)], [*dict.fromkeys(sizes)]
