"""Plays the grid of `envusers sweep`, one run for each cell."""

from collections import Counter
from datetime import datetime
from pathlib import Path

import orjson

from envusers.core.results import Summary
from envusers.core.text import amount, counted, duration, one_line
from envusers.launch.handle import PlayedRun
from envusers.runs.directory import RUN
from envusers.studies.context import Context, RunNotPlayed
from envusers.studies.sweep.files import RAW, TABLE, SweepFiles
from envusers.studies.sweep.judge import SweepData, title_of
from envusers.studies.sweep.options import GridPoint, SweepOptions
from envusers.studies.sweep.rows import Row, raw_rows, summary_row, with_nulls

_OPERATIONS = 4
_START_S = 60.0
_INVALID_MARK = " [invalid]"


def drive(context: Context, options: SweepOptions, data: SweepData) -> None:
    grid, folder = options.grid(), Path(options.output_dir or context.directory).expanduser()
    written = SweepFiles(folder)
    context.say(f"envusers sweep: {counted(len(grid), 'run')}, appended to {folder / RAW} and {TABLE}")
    for position, cell in enumerate(grid, 1):
        name = f"{cell.mode}-wait{cell.wait_seconds}-n{cell.num_requests}-rep{cell.repetition}"
        try:
            run = _play(context, name, cell, options.timeout)
        except RunNotPlayed as cause:
            if position == 1:
                raise
            row: Row = {**vars(cell), "invalid_because": [f"It could not start: {cause.error}."]}
            row |= {"directory": name, "failures": {}, "failed_thresholds": []}
        else:
            row = _record(context, cell, run, options.hardware, written)
            data.wrong_env = _refused_the_step(run.summary) and not row["successful"]
        data.cells.append(row)
        context.say(f"[{position}/{len(grid)}] {_progress(row, options.verbose)}")
        if data.wrong_env:
            return


def _record(context: Context, cell: GridPoint, run: PlayedRun, label: str, written: SweepFiles) -> Row:
    """Append a run to the two files, and return its entry of `cells` in `sweep.json`."""
    summary, records, doubts = run.summary, run.episodes, _doubts(run.summary, run.stopped)
    began = datetime.fromisoformat(orjson.loads((run.directory / RUN).read_bytes())["started_at"])
    wall_s = max((each["end_s"] for each in records), default=0) - min((each["start_s"] for each in records), default=0)
    hardware = one_line(label) + (_INVALID_MARK if doubts else "")
    raw = raw_rows(cell, records, began, hardware)
    row = summary_row(cell, raw, wall_s, ",".join(target.name for target in context.targets), began, hardware)
    written.add(raw, row)
    failures: Counter[str] = Counter()
    for failure in summary["failure_rows"]:
        failures[failure["reason"]] += failure["count"]
    return {
        **with_nulls(row),
        "directory": run.directory.name,
        "invalid_because": doubts,
        "failures": dict(failures.most_common()),
        "failed_thresholds": [each["threshold"] for each in summary["thresholds"] if not each["passed"]],
        "sessions_peak": summary["sessions"]["peak"],
        "generator_lag_p99_ms": summary["generator"]["lag_p99_ms"],
    }


def _play(context: Context, name: str, cell: GridPoint, timeout_s: float) -> PlayedRun:
    spec = context.spec.unless_given(reset_concurrency=0, client_timeout=timeout_s, connect_timeout=timeout_s)
    spec = spec.changed(users=cell.num_requests, wait=cell.wait_seconds, class_names=(f"{cell.mode.title()}Request",))
    return context.play(name, spec, limit_s=_START_S + _OPERATIONS * timeout_s)


def _doubts(summary: Summary, stopped: bool) -> list[str]:
    """Return the reasons why a run cannot be used to judge the server."""
    if stopped:
        return ["It was stopped at its time limit."]
    # An env that refuses the step makes the run invalid as well, but that does say something about the server.
    return summary["reasons"] if summary["verdict"] == "invalid" and not _refused_the_step(summary) else []


def _refused_the_step(summary: Summary) -> bool:
    return any(row["code"] == "not_a_benchmark" for row in summary["failure_rows"])


def _progress(cell: Row, verbose: bool) -> str:
    line = f"{title_of(cell)}, {counted(cell['num_requests'], 'request')}:"
    if "successful" in cell:
        p99 = amount(cell["total_p99"], "s")
        line += f" {cell['successful']:,} ok in {duration(cell['total_wall_time'] * 1000)}, p99 {p99}"
        line += f", {counted(cell['unique_hosts'], 'host')}" if cell["unique_hosts"] else ""
    details = [*cell["invalid_because"], *(f"{count:,} failed: {reason}" for reason, count in cell["failures"].items())]
    return "\n    ".join([line + " INVALID" * bool(cell["invalid_because"]), *(details if verbose else details[:1])])
