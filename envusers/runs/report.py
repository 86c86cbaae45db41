"""Writes `report.html`, the page about one run.

To add to it, write a function that takes the run and its timeline and returns a Section, and put it in `_SECTIONS`.
"""

import shlex
from collections.abc import Callable
from pathlib import Path

from envusers.analysis.replay import mismatch_in_words
from envusers.core.catalogue import LATENCY_STATISTICS
from envusers.core.options import flag
from envusers.core.settings import Settings
from envusers.core.text import counted
from envusers.runs import wording
from envusers.runs.blocks import NOT_MEASURED, common_values, number, tiles, workload_facts
from envusers.runs.directory import REPORT
from envusers.runs.load import SavedRun, expecting_a_run, load_run
from envusers.runs.page import Block, Mark, Section, Table, write_page
from envusers.runs.report_failures import errors_section, failures_section
from envusers.runs.report_latency import hosts_section, operations_section, tools_section
from envusers.runs.report_resources import generator_section, server_section
from envusers.runs.report_stacks import stacks_section
from envusers.runs.report_steps import steps_section
from envusers.runs.timeline import Timeline


def write_report(directory: Path, chart_library: Path | None = None) -> None:
    """Write or replace the report of the run in `directory`. Raises OSError, or its subclass UnreadableRun."""
    run = load_run(directory)
    with expecting_a_run(directory):
        description, summary = run.description, run.summary
        write_page(
            directory / REPORT,
            f"envusers {description['name']}: {description['plan']}, on {wording.describe_target(description)}",
            summary,
            wording.headline(summary),
            wording.explain_pass(summary),
            sections(run),
            chart_library=chart_library,
        )


def sections(run: SavedRun) -> list[Section]:
    """The report's content, which the tabs of the web UI show too."""
    timeline = Timeline(run)
    return [section(run, timeline) for section in _SECTIONS]


def _overview(run: SavedRun, _timeline: Timeline) -> Section:
    summary = run.summary
    blocks: list[Block] = [tiles(summary)]
    if thresholds := summary["thresholds"]:
        marks = {True: Mark("met", "pass"), False: Mark("not met", "fail")}
        rows = [[entry["threshold"], entry["shown"], marks[entry["passed"]]] for entry in thresholds]
        blocks.append(Table(["Threshold", "measured", "result"], rows))
    return Section("", [*blocks, *(f"Note: {note}" for note in summary["notes"])])


def _replay(run: SavedRun, _timeline: Timeline) -> Section:
    if not (replay := run.summary["replay"]):
        return Section("Replay", [])
    rows = [[mismatch_in_words(mismatch)] for mismatch in replay["mismatches"]]
    return Section(
        "Replay", [wording.describe_replay(replay), *([Table(["The first differences"], rows)] if rows else [])]
    )


def _workload(run: SavedRun, _timeline: Timeline) -> Section:
    summary = run.summary
    reward, agent_errors = summary["reward"], summary["agent_errors"]
    returns = f"mean {number(reward['mean'])}, from {number(reward['min'])} to {number(reward['max'])}"
    refused = f"{counted(agent_errors or 0, 'call')}. An agent error does not fail its episode."
    facts = [
        ["Return of an ok episode", returns if reward["count"] else NOT_MEASURED],
        ["Agent errors", NOT_MEASURED if agent_errors is None else refused if agent_errors else "none"],
    ]
    facts += map(list, workload_facts(summary))
    blocks = [Table(["Figure", "value"], facts)]
    if measures := summary["measures"]:
        keys = ("count", *LATENCY_STATISTICS)
        rows = [[name, *(number(values[key]) for key in keys)] for name, values in measures.items()]
        blocks.append(Table(["Measure", *keys], rows))
    if labels := summary["labels"]:
        rows = [[name, f"{len(counts):,}", common_values(counts)] for name, counts in labels.items()]
        blocks.append(Table(["Label", "values", "most common"], rows))
    return Section("Workload", blocks)


def _setup(run: SavedRun, _timeline: Timeline) -> Section:
    description = run.description
    users = [[user["name"], user["protocol"], user["plan"], ", ".join(user["hosts"])] for user in description["users"]]
    defaults = Settings().model_dump()
    given = [
        flag(name) if value is True else f"{flag(name)} {shlex.quote(str(item))}"
        for name, value in description["settings"].items()
        if value != defaults.get(name) and value is not None
        for item in (value if isinstance(value, list) else [value])
    ]
    facts = [
        ["Started", description["started_at"]],
        ["Plan", description["plan"]],
        ["Seed", str(description["seed"])],
        ["Options", " ".join(given) or "the defaults"],
        ["Server", wording.describe_target(description)],
        ["Platform", description["platform"]],
        ["Versions", ", ".join(f"{name} {version}" for name, version in description["versions"].items())],
    ]
    return Section("Setup", [Table(["User", "protocol", "episodes", "hosts"], users), Table(["Run", ""], facts)])


_SECTIONS: list[Callable[[SavedRun, Timeline], Section]] = [
    _overview,
    failures_section,
    errors_section,
    _replay,
    operations_section,
    tools_section,
    hosts_section,
    server_section,
    stacks_section,
    steps_section,
    _workload,
    generator_section,
    _setup,
]
