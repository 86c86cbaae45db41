"""The report's sections on latency: by operation, by tool and by host."""

from collections.abc import Sequence
from typing import Any

from envusers.core.histogram import Histogram
from envusers.core.text import duration
from envusers.runs.blocks import calls_table, hosts_table, operations_table, replicas_table, slowest_tools
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Chart, Choice, Color, Section, Series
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
    return Section(
        "Latency",
        [
            operations_table(summary),
            "The percentiles include failed calls. Own delay is time that the load generator added to a call, and is "
            "not counted as latency. The kernel clock times a call until its reply reaches the socket. The timer runs "
            "until the generator reads the reply, so it includes any lag of the generator.",
            Choice("Over time:", over_time),
            percentile_chart("Percentiles of the whole run", curves),
        ],
    )


def tools_section(run: SavedRun, timeline: Timeline) -> Section:
    tools = dict(slowest_tools(run.summary))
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
            calls_table("Tool", tools),
            Chart(f"p95 of each second{which}", TIME_LABEL, "ms", over_time, log_y=True),
            percentile_chart(f"Percentiles{which}", curves),
        ],
    )


def hosts_section(run: SavedRun, _timeline: Timeline) -> Section:
    hosts, by_host = run.summary["hosts"], hosts_table(run.summary)
    blocks: list[Block] = [*filter(None, (replicas_table(run.summary), by_host))]
    if by_host is None:
        return Section("Replicas", blocks)
    for op in run.summary["ops"]:
        calls = {host: data["ops"][op] for host, data in hosts.items() if op in data["ops"]}
        blocks.append(calls_table("Host", calls, op))
    return Section("Hosts", blocks)
