"""`report.html`: one run, verdict first."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

from envusers.core.catalogue import LATENCY_STATISTICS
from envusers.core.options import flag
from envusers.core.records import OUTCOMES, TURN_OPERATIONS
from envusers.core.results import Summary
from envusers.core.settings import Settings
from envusers.core.text import counted, duration, size
from envusers.runs.directory import REPORT
from envusers.runs.load import SavedRun, expecting_a_run, load_run
from envusers.runs.page import Block, Chart, Mark, Section, Series, Table, Tiles, write_page
from envusers.runs.report_latency import TIME_LABEL, hosts_section, operations_section, tools_section
from envusers.runs.report_resources import generator_section, server_section
from envusers.runs.report_steps import steps_section
from envusers.runs.timeline import Timeline

_SHOWN_VALUES = 12
_NOT_MEASURED = "not measured"


def write_report(directory: Path) -> None:
    """Write the report of the run in `directory`, in one move. Raises OSError, of which UnreadableRun is one."""
    run = load_run(directory)
    with expecting_a_run(directory):
        description, summary, timeline = run.description, cast(Summary, run.summary), Timeline(run)
        sections = [
            _overview(summary),
            _failures(summary, timeline),
            operations_section(run, timeline),
            tools_section(run, timeline),
            hosts_section(run),
            server_section(run, timeline),
            steps_section(run),
            Section("Workload", list(_workload(summary))),
            generator_section(run, timeline),
            _setup(run),
        ]
        title = f"envusers {description['name']}: {description['plan']}"
        sentences = summary["reasons"] or list(_grounds_for_a_pass(summary))
        warnings = summary.get("warnings", [])
        write_page(directory / REPORT, title, summary["verdict"], _headline(summary), sentences, sections, warnings)


def _headline(summary: Summary) -> str:
    episodes = summary["episodes"]
    if summary["verdict"] == "invalid":
        return "This run cannot judge the server"
    if summary["verdict"] == "fail":
        return "Episodes failed under this load" if episodes["failed"] else "The run did not meet its conditions"
    return f"{episodes['ok']:,} of {counted(episodes['started'], 'episode')} ended well"


def _grounds_for_a_pass(summary: Summary) -> Iterator[str]:
    failed, thresholds = summary["episodes"]["failed"], summary["thresholds"]
    words = f"{counted(failed, 'episode')} failed, which a threshold allows." if failed else "No episode failed."
    if (bound := summary["rates"]["fail_ratio_ruled_out"]) is not None:
        words += f" That rules out a failure rate above {bound * 100:.2g}%, at 95% confidence."
    yield words
    yield "Every threshold was met." if thresholds else "No threshold was set, so speed was not judged."


def _overview(summary: Summary) -> Section:
    blocks: list[Block] = [Tiles(list(_tiles(summary)))]
    if thresholds := summary["thresholds"]:
        marks = {True: Mark("met", "pass"), False: Mark("failed", "fail")}
        rows = [[entry["threshold"], entry["shown"], marks[entry["passed"]]] for entry in thresholds]
        blocks.append(Table(["Threshold", "found", "result"], rows))
    return Section("", [*blocks, *(f"Note: {note}" for note in summary["notes"])])


def _tiles(summary: Summary) -> Iterator[tuple[str, str, str]]:
    episodes, turns, server = summary["episodes"], summary["turns"], summary["server"]
    outcomes = ", ".join(
        f"{episodes[outcome]:,}\N{NO-BREAK SPACE}{outcome}" for outcome in OUTCOMES if episodes[outcome]
    )
    yield "Episodes", f"{episodes['started']:,}", outcomes
    yield "Sessions at once", f"{summary['sessions']['peak']:,}", f"in a run of {duration(summary['wall_s'] * 1000)}"
    yield "Turns", f"{turns['count']:,}", f"{turns['per_second']:,.1f} a second" if turns["per_second"] else ""
    for op in ("reset", *TURN_OPERATIONS):
        if op in summary["ops"] and (ms := summary["ops"][op]["ms"])["p95"] is not None:
            yield f"{op} p95", duration(ms["p95"]), f"median {duration(ms['p50'])}"
    if cost := summary["step_cost"]:
        yield "Env cost a step", duration(cost["env_cost_mean_s"] * 1000), f"{cost['overhead'] or 0:.1%} of its time"
    kind = next((kind for kind in ("pss", "rss") if server[f"{kind}_peak_bytes"]), None)
    memory = (size(server[f"{kind}_peak_bytes"]), f"peak {kind.upper()}") if kind else ("-", _NOT_MEASURED)
    yield "Server memory", *memory


def _failures(summary: Summary, timeline: Timeline) -> Section:
    rows, listed, failed = summary["failure_rows"], summary["failed_episodes"], summary["episodes"]["failed"]
    if not rows:
        return Section("Failures", [])
    counts: Counter[tuple[str, str]] = Counter()
    for row in rows:
        counts[row["phase"], row["kind"]] += row["count"]
    phases, kinds = (list(dict.fromkeys(names)) for names in zip(*counts, strict=True))
    bars = [Series(kind, phases, [counts[phase, kind] or None for phase in phases], "bar") for kind in kinds]
    so_far = timeline.series(("run", "failed"), "failed", color="red")
    columns = ["index", "scenario", "phase", "turn", "kind", "detail"]
    if len(summary["hosts"]) > 1:
        columns.append("host")
    return Section(
        "Failures",
        [
            Chart("By phase and kind", "phase", "episodes", bars, stacked=True),
            Chart("Failed so far", TIME_LABEL, "episodes", [so_far]),
            Table(
                ["Phase", "kind", "reason", "episodes"],
                [[row["phase"], row["kind"], row["reason"], f"{row['count']:,}"] for row in rows],
            ),
            Table(
                ["Episode", *columns[1:]],
                [[dict(e, detail=e["detail"] or e["reason"])[key] for key in columns] for e in listed],
                f"The first {len(listed)} of {failed:,} failed episodes" if len(listed) < failed else "Failed episodes",
            ),
        ],
    )


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _workload(summary: Summary) -> Iterator[Block]:
    reward, rates, agent_errors = summary["reward"], summary["rates"], summary["agent_errors"]
    returns = f"mean {_number(reward['mean'])}, from {_number(reward['min'])} to {_number(reward['max'])}"
    facts = [
        ["Return of an ok episode", returns if reward["count"] else _NOT_MEASURED],
        [
            "Agent errors",
            _NOT_MEASURED if agent_errors is None else f"{counted(agent_errors, 'call')}; they fail nothing",
        ],
    ]
    if groups := summary["groups"]:
        damaged = f"{groups['damaged']:,} of {counted(groups['count'], 'group')} damaged by a failure"
        facts.append([f"Groups of {groups['size']}", damaged])
    if arrivals := summary["arrivals"]:
        missed = f"{arrivals['missed']:,} found no free user, and {arrivals['never_started']:,} never started"
        facts.append(["Arrivals", f"{arrivals['offered']:,} offered; {missed}"])
        facts.append(["Wait for a free user", f"p99 {duration(arrivals['late_ms']['p99'])}"])
    if rates["effective_concurrency"] is not None:
        facts.append(["Effective concurrency", f"{rates['effective_concurrency']:,.1f} waits served at once"])
    yield Table(["Figure", "value"], facts)
    if measures := summary["measures"]:
        keys = ("count", *LATENCY_STATISTICS)
        yield Table(["Measure", *keys], [[name, *(_number(m[key]) for key in keys)] for name, m in measures.items()])
    if labels := summary["labels"]:
        rows = [[name, f"{len(counts):,}", _most_common(counts)] for name, counts in labels.items()]
        yield Table(["Label", "values", "most common"], rows)


def _most_common(counts: Mapping[str, int]) -> str:
    shown = Counter(counts).most_common(_SHOWN_VALUES)
    words = ", ".join(f"{value} (in {counted(count, 'episode')})" for value, count in shown)
    return words + (", ..." if len(shown) < len(counts) else "")


def _setup(run: SavedRun) -> Section:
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
        ["Server", "bundled with envusers" if description["bundled_server"] else "started elsewhere"],
        ["Platform", description["platform"]],
        ["Versions", ", ".join(f"{name} {version}" for name, version in description["versions"].items())],
    ]
    return Section("Setup", [Table(["User", "protocol", "episodes", "hosts"], users), Table(["Run", ""], facts)])
