"""`envusers sweep`: openenv-scaling's grid, with its flags and its files."""

import argparse
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import orjson

from envusers.analysis import sweep
from envusers.cli.arguments import seconds, whole_number
from envusers.core.errors import EXIT_CODES, SetupError
from envusers.core.text import counted, duration, one_line
from envusers.launch.child import ChildRun
from envusers.runs.directory import RUN
from envusers.runs.load import read_lines
from envusers.studies.launcher import SHAPE_OPTIONS, Question, question_parser
from envusers.studies.sweep.files import RAW, TABLE, SweepFiles
from envusers.studies.sweep.judge import Cell, Row
from envusers.studies.sweep.report import sections_of

T = TypeVar("T")

_MOST_RUNS = 2000
_OPERATIONS = 4
_START_S = 60.0
_CONTROLLED = {
    **dict.fromkeys((*SHAPE_OPTIONS, "--users"), "each run is one burst of --requests"),
    **dict.fromkeys(
        ("--min-turns", "--max-turns", "--think", "--think-min", "--think-max", "--action", "--verify"),
        "a request is always connect, reset, one step that waits, and close",
    ),
}


def main(argv: list[str]) -> int:
    question = Question(_parser(), [re.sub(r"^--urls(?==|$)", "--hosts", word) for word in argv], _CONTROLLED)
    if question.name:
        raise SetupError("sweep takes no locustfile: give the server as --url URL")
    question.locustfile = str(files("envusers.users") / "probe_sweep.py")
    options, grid = question.options, _grid(question.options)
    if options.output_dir and not options.out:
        options.out = _own_folder(Path(options.output_dir))
    cells: list[Row] = []
    with question.asking(max(cell.num_requests for cell in grid)):
        folder = Path(options.output_dir or question.directory).expanduser()
        written = SweepFiles(folder)
        question.say(f"envusers sweep: {counted(len(grid), 'run')}, appended to {folder / RAW} and {TABLE}")
        for position, cell in enumerate(grid, 1):
            cells.append(_measure(question, cell, written, first=position == 1))
            question.say(f"[{position}/{len(grid)}] {_progress(cells[-1], options.verbose)}")
            if _is_no_benchmark(cells[-1]):
                break
    series, problems = sweep.series_of(cells), list(_problems(cells, options))
    verdict = "invalid" if question.interrupted else sweep.judge(series, cells, problems)
    answer = [*sweep.answer(series, cells), *problems]
    if len(cells) < len(grid):
        answer.append(f"The sweep ended after {len(cells)} of {counted(len(grid), 'run')}.")
    question.finish({"series": series, "cells": cells}, verdict, sweep.headline(series), answer, sections_of)
    return EXIT_CODES[verdict]


def _grid(options: argparse.Namespace) -> list[Cell]:
    modes = ["http", "ws"] if options.compare else [options.mode]
    axes = (
        modes,
        options.wait_grid or [options.wait],
        options.requests_grid or [options.requests],
        range(1, options.reps + 1),
    )
    if (runs := math.prod(map(len, axes))) > _MOST_RUNS:
        raise SetupError(f"that grid is {runs:,} runs, and the most is {_MOST_RUNS:,}: shorten it or lower --reps")
    if (wait_s := max(axes[1])) >= options.timeout:
        raise SetupError(f"a step that waits {wait_s:g} s cannot answer within --timeout {options.timeout:g}: raise it")
    return list(itertools.starmap(Cell, itertools.product(*axes)))


def _own_folder(shared: Path) -> str:
    """The shared folder itself for its first sweep, and a numbered one inside it for each later one."""
    numbered = (shared / f"sweep-{number}" for number in itertools.count(2))
    return str(
        next(path for path in itertools.chain([shared], numbered) if not any(path.expanduser().glob("sweep.json")))
    )


def _measure(question: Question, cell: Cell, written: SweepFiles, *, first: bool) -> Row:
    """One entry of `cells` in `sweep.json`."""
    name, run = _run(question, cell)
    if run.summary is None:
        if first:
            raise SetupError(run.error)
        cause = f"It could not start: {run.error}."
        return {**vars(cell), "directory": name, "invalid_because": [cause], "failures": {}, "failed_thresholds": []}
    summary, doubts = run.summary, _doubts(run.summary, run.stopped)
    records = read_lines(run.directory)
    began = datetime.fromisoformat(orjson.loads((run.directory / RUN).read_bytes())["started_at"])
    wall_s = max((each["end_s"] for each in records), default=0) - min((each["start_s"] for each in records), default=0)
    hardware = one_line(question.options.hardware) + (sweep.INVALID_MARK if doubts else "")
    raw = sweep.raw_rows(cell, records, began, hardware)
    row = sweep.summary_row(cell, raw, wall_s, ",".join(target.name for target in question.targets), began, hardware)
    written.add(raw, row)
    failures: Counter[str] = Counter()
    for failure in summary["failure_rows"]:
        failures[failure["reason"]] += failure["count"]
    return {
        **sweep.with_nulls(row),
        "directory": name,
        "invalid_because": doubts,
        "failures": dict(failures.most_common()),
        "failed_thresholds": [each["threshold"] for each in summary["thresholds"] if not each["passed"]],
        "sessions_peak": summary["sessions"]["peak"],
        "generator_lag_p99_ms": summary["generator"]["lag_p99_ms"],
    }


def _run(question: Question, cell: Cell) -> tuple[str, ChildRun]:
    timeout_s = question.options.timeout
    defaults = {"--reset-concurrency": 0, "--client-timeout": timeout_s, "--connect-timeout": timeout_s}
    options = [word for default in defaults.items() for word in question.unless_given(*default)]
    options += ["--users", cell.num_requests, "--wait", cell.wait_seconds, f"{cell.mode.title()}Request"]
    name = f"{cell.mode}-wait{cell.wait_seconds}-n{cell.num_requests}-rep{cell.repetition}"
    return name, question.run(name, *options, limit_s=_START_S + _OPERATIONS * timeout_s)


def _doubts(summary: Mapping[str, Any], stopped: bool) -> list[str]:
    if stopped:
        return ["It was stopped at its time limit."]
    # An env that refuses the step makes the run invalid as well, but that does say something about the server.
    refused = any(row["reason"] == sweep.NOT_A_BENCHMARK for row in summary["failure_rows"])
    return summary["reasons"] if summary["verdict"] == "invalid" and not refused else []


def _is_no_benchmark(cell: Row) -> bool:
    return sweep.NOT_A_BENCHMARK in cell["failures"] and not cell["successful"]


def _problems(cells: list[Row], options: argparse.Namespace) -> Iterator[str]:
    """What fails a sweep, apart from having no batch that succeeds."""
    if cells and _is_no_benchmark(cells[-1]):
        yield "A sweep needs openenv-scaling's benchmark env. For any other, use `envusers capacity`."
    for threshold, count in Counter(text for cell in cells for text in cell["failed_thresholds"]).items():
        yield f"The threshold {threshold} failed in {counted(count, 'run')}."
    hosts = max((cell.get("unique_hosts", 0) for cell in cells), default=0)
    if options.require_hosts and hosts < options.expected_hosts:
        yield f"At most {counted(hosts, 'host')} answered in a run, and --expected-hosts is {options.expected_hosts}."


def _progress(cell: Row, verbose: bool) -> str:
    line = f"{sweep.title_of(cell)}, {counted(cell['num_requests'], 'request')}:"
    if "successful" in cell:
        p99 = duration(cell["total_p99"] and cell["total_p99"] * 1000)
        line += f" {cell['successful']:,} ok in {duration(cell['total_wall_time'] * 1000)}, p99 {p99}"
        line += f", {counted(cell['unique_hosts'], 'host')}" if cell["unique_hosts"] else ""
    details = [*cell["invalid_because"], *(f"{count:,} failed: {reason}" for reason, count in cell["failures"].items())]
    return "\n    ".join([line + " INVALID" * bool(cell["invalid_because"]), *(details if verbose else details[:1])])


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.strip(", ").split(",")))


def _parser() -> argparse.ArgumentParser:
    parser = question_parser(
        "sweep",
        "Run a grid of bursts against openenv-scaling's benchmark env, with that project's flags, and write its "
        f"{RAW} and {TABLE}. A request is connect, reset, one step that waits, and close.",
    )
    parser.usage = "envusers sweep [options]"
    parser.epilog = (
        "-u and -t mean what they do in openenv-scaling, not users and run time. --urls A,B uses several servers in "
        "turn. Options of `envusers run` such as --processes and --max-lag-ms are passed on. Exit codes: 0 some batch "
        "succeeded for every mode and wait, 1 not so, 2 could not start, 3 a run was invalid."
    )
    add, count = parser.add_argument, whole_number(1)
    add("-u", "--url", dest="host", metavar="URL", help="The same as --host.")
    add("-t", "--timeout", type=seconds(0), default=120.0, metavar="SECONDS", help="Deadline for each operation (120).")
    add("-n", "--requests", "--batch-size", type=count, default=10, metavar="N", help="Requests started together (10).")
    add("-w", "--wait", type=seconds(0), default=1.0, metavar="SECONDS", help="How long each step waits (1).")
    add("-m", "--mode", type=str.lower, choices=("ws", "http"), default="ws", help="The transport (ws).")
    add("--requests-grid", "--batch-size-grid", type=_list_of(count), metavar="N,...", help="Sizes, in place of -n.")
    add("--wait-grid", type=_list_of(seconds(0)), metavar="SECONDS,...", help="Waits, in place of -w.")
    add("--reps", type=count, default=1, metavar="N", help="Repetitions of each combination (1).")
    add("--compare", action="store_true", help="Run the grid over both HTTP and WebSocket.")
    add("--hardware", default="cpu-basic", metavar="LABEL", help="Copied to every row (cpu-basic).")
    add("--expected-hosts", type=count, default=1, metavar="N", help="How many hosts should answer (1).")
    add("--require-hosts", action="store_true", help="Fail unless that many answer in one of the runs.")
    add("-o", "--output-dir", metavar="DIR", help=f"Append to {RAW} and {TABLE} there. Sweeps can share it.")
    add("-v", "--verbose", action="store_true", help="Print every cause of failure of each run.")
    return parser
