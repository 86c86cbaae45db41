"""The report's sections on latency: by operation, by tool and by host."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from envusers.core.histogram import Histogram
from envusers.core.records import OUTCOMES
from envusers.core.results import CallSummary
from envusers.core.text import duration, size
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Chart, Choice, Color, Section, Series, Table
from envusers.runs.timeline import Timeline

TIME_LABEL = "seconds into the run"

_COLORS: dict[str, Color] = {
    "connect": "teal",
    "reset": "orange",
    "list_tools": "olive",
    "tool_call": "blue",
    "step": "navy",
    "state": "pink",
    "verify": "purple",
    "done": "green",
    "close": "brown",
}
_STATISTICS = ("p50", "p90", "p95", "p99", "max")
_CHARTED_TOOLS = 8
_TICKS = [(1.0, "min"), (2.0, "p50"), (10.0, "p90"), (100.0, "p99"), (1e3, "p99.9"), (1e4, "p99.99"), (1e5, "p99.999")]
_POINTS_IN_A_DECADE = 25


def percentile_curve(name: str, latencies_ms: Histogram, **looks: Any) -> Series:
    """Latency against 1 / (1 - quantile), which on a log axis gives the tail as much room as the bulk."""
    x: list[float] = []
    y, hover, count = [], [], latencies_ms.count
    for ms, seen in latencies_ms.cumulative():
        # The share below this value, so that the slowest call lands at a finite place.
        below = (seen - 1) / count
        place = 1 / (1 - below)
        if not x or seen == count or math.log10(place / x[-1]) * _POINTS_IN_A_DECADE >= 1:
            x.append(round(place, 3))
            y.append(round(ms, 4))
            hover.append(f"{name} p{100 * seen / count:.{2 + len(str(round(place)))}g}: {duration(ms)}")
    return Series(name, x, y, hover=hover, **looks)


def percentile_chart(title: str, curves: Sequence[Series]) -> Chart:
    return Chart(title, "percentile", "ms", curves, log_x=True, log_y=True, x_ticks=_TICKS)


def operations_section(run: SavedRun, timeline: Timeline) -> Section:
    summary = run.summary
    ops = [op for op in _COLORS if op in summary["ops"] or timeline.has(("p95", op))]
    if not ops:
        return Section("Latency", ["Not measured: no call ended."])
    over_time = [
        Chart(
            f"{statistic} of each second",
            TIME_LABEL,
            "ms",
            [timeline.series((statistic, op), op, color=_COLORS[op]) for op in ops],
            log_y=True,
        )
        for statistic in ("p95", "p50", "max")
    ]
    curves = [percentile_curve(op, run.tally.ops[op].ms, color=_COLORS[op]) for op in ops if op in run.tally.ops]
    table = _calls_table("Operation", summary["ops"])
    waits = [
        [name, "", "", "", *_latencies(summary[key]["ms"]), "", "", ""]
        for name, key in (("(queue wait)", "queue"), ("(whole episode)", "episode"))
        if summary[key]["ms"]["max"] is not None
    ]
    return Section(
        "Latency",
        [
            Table(table.header, [*table.rows, *waits]),
            "Percentiles include failed calls. Own delay is what the generator added, and is not part of the latency. "
            "The kernel clock stops when the reply reaches the socket; the timer stops when the generator reads it, "
            "so it includes any lag.",
            Choice("Over time:", over_time),
            percentile_chart("Percentiles of the whole run", curves),
        ],
    )


def tools_section(run: SavedRun, timeline: Timeline) -> Section:
    tools = dict(sorted(run.summary["tools"].items(), key=lambda item: -(item[1]["ms"]["p95"] or 0)))
    if not tools:
        return Section("Tools", [])
    charted = list(zip(list(tools)[:_CHARTED_TOOLS], _COLORS.values(), strict=False))
    which = f", for the {_CHARTED_TOOLS} slowest tools" if len(tools) > _CHARTED_TOOLS else ""
    over_time = [timeline.series(("tool", name), name, color=color) for name, color in charted]
    tallies = run.tally.tools
    curves = [percentile_curve(name, tallies[name].ms, color=color) for name, color in charted if name in tallies]
    return Section(
        "Tools",
        [
            _calls_table("Tool", tools),
            Chart(f"p95 of each second{which}", TIME_LABEL, "ms", over_time, log_y=True),
            percentile_chart(f"Percentiles{which}", curves),
        ],
    )


def hosts_section(run: SavedRun) -> Section:
    hosts = run.summary["hosts"]
    if len(hosts) < 2:
        return Section("Hosts", [])
    outcomes = [[host, *(f"{data['episodes'][outcome]:,}" for outcome in OUTCOMES)] for host, data in hosts.items()]
    blocks: list[Block] = [Table(["Host", *OUTCOMES], outcomes, "Episodes")]
    for op in run.summary["ops"]:
        calls = {host: data["ops"][op] for host, data in hosts.items() if op in data["ops"]}
        blocks.append(_calls_table("Host", calls, op))
    return Section("Hosts", blocks)


def _latencies(ms: Mapping[str, float | None]) -> list[str]:
    return [duration(ms[statistic]) for statistic in _STATISTICS]


def _calls_table(subject: str, calls_by_name: Mapping[str, CallSummary], title: str = "") -> Table:
    header = [subject, "count", "failed", "agent errors", *_STATISTICS, "own delay p99", "mean reply", "clock"]
    rows = [
        [
            name,
            f"{calls['count']:,}" + (f" ({calls['unanswered']:,} unanswered)" if calls["unanswered"] else ""),
            f"{calls['failed']:,}",
            f"{calls['agent_errors']:,}",
            *_latencies(calls["ms"]),
            duration(calls["generator_delay_ms"]["p99"]),
            size(calls["reply_bytes"]["mean"]),
            f"kernel, {calls['by_timer']:,} by timer" if calls["clock"] == "mixed" else calls["clock"],
        ]
        for name, calls in calls_by_name.items()
    ]
    return Table(header, rows, title)
