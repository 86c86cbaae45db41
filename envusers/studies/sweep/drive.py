"""Plays the grid of `envusers sweep`, one run for each cell."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import orjson

from envusers.core.errors import SetupError
from envusers.core.text import counted, duration, one_line
from envusers.launch.child import ChildRun
from envusers.runs.directory import RUN
from envusers.runs.load import read_lines
from envusers.studies.launcher import Launcher
from envusers.studies.sweep.files import RAW, TABLE, SweepFiles
from envusers.studies.sweep.judge import SweepData, title_of
from envusers.studies.sweep.options import Cell, SweepOptions
from envusers.studies.sweep.rows import Row, raw_rows, summary_row, with_nulls

_OPERATIONS = 4
_START_S = 60.0
_INVALID_MARK = " [invalid]"


def drive(launcher: Launcher, options: SweepOptions, data: SweepData) -> None:
    grid, folder = options.grid(), Path(options.output_dir or launcher.directory).expanduser()
    written = SweepFiles(folder)
    launcher.say(f"envusers sweep: {counted(len(grid), 'run')}, appended to {folder / RAW} and {TABLE}")
    for position, cell in enumerate(grid, 1):
        run = _run(launcher, cell, options.timeout)
        if run.summary is None and position == 1:
            raise SetupError(run.error)
        data.cells.append(row := _record(launcher, cell, run, options.hardware, written))
        launcher.say(f"[{position}/{len(grid)}] {_progress(row, options.verbose)}")
        if run.summary and _refused_the_step(run.summary) and not row["successful"]:
            data.wrong_env = True
            return


def _record(launcher: Launcher, cell: Cell, run: ChildRun, label: str, written: SweepFiles) -> Row:
    """Append a run to the two files, and return its entry of `cells` in `sweep.json`."""
    name = run.directory.name
    if run.summary is None:
        cause = f"It could not start: {run.error}."
        return {**vars(cell), "directory": name, "invalid_because": [cause], "failures": {}, "failed_thresholds": []}
    summary, doubts = run.summary, _doubts(run.summary, run.stopped)
    records = read_lines(run.directory)
    began = datetime.fromisoformat(orjson.loads((run.directory / RUN).read_bytes())["started_at"])
    wall_s = max((each["end_s"] for each in records), default=0) - min((each["start_s"] for each in records), default=0)
    hardware = one_line(label) + (_INVALID_MARK if doubts else "")
    raw = raw_rows(cell, records, began, hardware)
    row = summary_row(cell, raw, wall_s, ",".join(target.name for target in launcher.targets), began, hardware)
    written.add(raw, row)
    failures: Counter[str] = Counter()
    for failure in summary["failure_rows"]:
        failures[failure["reason"]] += failure["count"]
    return {
        **with_nulls(row),
        "directory": name,
        "invalid_because": doubts,
        "failures": dict(failures.most_common()),
        "failed_thresholds": [each["threshold"] for each in summary["thresholds"] if not each["passed"]],
        "sessions_peak": summary["sessions"]["peak"],
        "generator_lag_p99_ms": summary["generator"]["lag_p99_ms"],
    }


def _run(launcher: Launcher, cell: Cell, timeout_s: float) -> ChildRun:
    defaults = {"--reset-concurrency": 0, "--client-timeout": timeout_s, "--connect-timeout": timeout_s}
    options = [word for default in defaults.items() for word in launcher.arguments.unless_given(*default)]
    options += ["--users", cell.num_requests, "--wait", cell.wait_seconds, f"{cell.mode.title()}Request"]
    name = f"{cell.mode}-wait{cell.wait_seconds}-n{cell.num_requests}-rep{cell.repetition}"
    return launcher.run(name, *options, limit_s=_START_S + _OPERATIONS * timeout_s)


def _doubts(summary: Mapping[str, Any], stopped: bool) -> list[str]:
    """Return the reasons why a run cannot be used to judge the server."""
    if stopped:
        return ["It was stopped at its time limit."]
    # An env that refuses the step makes the run invalid as well, but that does say something about the server.
    return summary["reasons"] if summary["verdict"] == "invalid" and not _refused_the_step(summary) else []


def _refused_the_step(summary: Mapping[str, Any]) -> bool:
    return any(row["code"] == "not_a_benchmark" for row in summary["failure_rows"])


def _progress(cell: Row, verbose: bool) -> str:
    line = f"{title_of(cell)}, {counted(cell['num_requests'], 'request')}:"
    if "successful" in cell:
        p99 = duration(cell["total_p99"] and cell["total_p99"] * 1000)
        line += f" {cell['successful']:,} ok in {duration(cell['total_wall_time'] * 1000)}, p99 {p99}"
        line += f", {counted(cell['unique_hosts'], 'host')}" if cell["unique_hosts"] else ""
    details = [*cell["invalid_because"], *(f"{count:,} failed: {reason}" for reason, count in cell["failures"].items())]
    return "\n    ".join([line + " INVALID" * bool(cell["invalid_because"]), *(details if verbose else details[:1])])
