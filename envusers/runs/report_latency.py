"""The report's sections on latency: by operation, by tool and by host."""

from collections.abc import Mapping, Sequence
from typing import Any

from envusers.core.histogram import Histogram
from envusers.core.records import OUTCOMES
from envusers.core.results import CallSummary
from envusers.core.text import duration, size
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Chart, Choice, Color, Section, Series, Table
from envusers.runs.replicas import replica_table
from envusers.runs.timeline import TIME_LABEL, Timeline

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
_SMALL_RISE = 1.015


def percentile_curve(name: str, latencies_ms: Histogram, **looks: Any) -> Series:
    """Plot latency against 1 / (1 - quantile). On a log axis, that gives the slow calls as much room as the rest.

    The curve is a staircase, because a percentile is always the latency of one real call. A sloping line between two
    distant latencies would show values that no call had.
    """
    points: list[tuple[float, float, str]] = []
    count, before = latencies_ms.count, 0
    digits = len(str(count)) + 1
    for ms, seen in latencies_ms.cumulative():
        if not points or ms > points[-1][1] * _SMALL_RISE:
            where = f"above p{100 * before / count:.{digits}g}" if before else "min"
            points.append((count / (count - before), ms, where))
        # The 100th percentile would lie infinitely far to the right, so the slowest call ends half a rank early.
        where = f"p{100 * seen / count:.{digits}g}" if seen < count else "max"
        points.append((count / max(count - seen, 0.5), ms, where))
        before = seen
    x, y = [round(place, 5) for place, _, _ in points], [round(ms, 4) for _, ms, _ in points]
    return Series(name, x, y, hover=[f"{name} {where}: {duration(ms)}" for _, ms, where in points], **looks)


def percentile_chart(title: str, curves: Sequence[Series]) -> Chart:
    return Chart(title, "percentile", "ms", curves, log_x=True, log_y=True, percentiles=True)


def operations_section(run: SavedRun, timeline: Timeline) -> Section:
    summary = run.summary
    ops = [op for op in _COLORS if op in summary["ops"] or timeline.has(("p95", op))]
    if not ops:
        return Section("Latency", ["No latency was measured, because no call ended."])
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
        [name, "", "", "", *_latencies(ms), "", "", ""]
        for name, ms in (("(queue wait)", summary["queue"]["ms"]), ("(whole episode)", summary["episode"]["ms"]))
        if ms["max"] is not None
    ]
    return Section(
        "Latency",
        [
            Table(table.header, [*table.rows, *waits]),
            "The percentiles include failed calls. Own delay is time that the load generator added to a call, and is "
            "not counted as latency. The kernel clock times a call until its reply reaches the socket. The timer runs "
            "until the generator reads the reply, so it includes any lag of the generator.",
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


def hosts_section(run: SavedRun, _timeline: Timeline) -> Section:
    hosts = run.summary["hosts"]
    rows = replica_table(run.summary)
    replicas: list[Block] = [Table(rows[0], rows[1:])] if rows else []
    if len(hosts) < 2:
        return Section("Replicas", replicas)
    outcomes = [[host, *(f"{data['episodes'][outcome]:,}" for outcome in OUTCOMES)] for host, data in hosts.items()]
    blocks: list[Block] = [*replicas, Table(["Host", *OUTCOMES], outcomes, "Episodes")]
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
