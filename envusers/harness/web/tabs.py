"""The Episodes and Server tabs of Locust's UI. A tab is one table, and its cells are plain text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from envusers.core.text import counted, duration, size
from envusers.harness.master.results import RunResults

_SHOWN_TOOLS = 30
_SHOWN_FAILURES = 20
_LATENCIES = ("p50", "p95", "p99", "max")
# Locust sorts the rows by a column called `name`, so there is none.
_COLUMNS = {
    "episodes": {"section": "", "figure": "Figure", "value": "Value", **{stat: stat for stat in _LATENCIES}},
    "server": {"section": "", "figure": "Figure", "value": "Now", "peak": "Peak"},
}

TEMPLATE_ARGS = {
    "extended_tabs": [{"key": tab, "title": tab.title()} for tab in _COLUMNS],
    "extended_tables": [
        {"key": tab, "structure": [{"key": key, "title": title} for key, title in columns.items()]}
        for tab, columns in _COLUMNS.items()
    ],
}

Cells = tuple[str, ...]


def _percent(value: float) -> str:
    return f"{value:.0f}%"


def _share(ratio: float) -> str:
    return f"{ratio:.1%}"


_count = "{:,}".format
# The title, the key in a sample, the key of its peak in the summary, and the format.
_Figure = tuple[str, str, str, Callable[[float], str]]
_PROCESS_FIGURES: tuple[_Figure, ...] = (
    ("Memory (PSS)", "pss_bytes", "pss_peak_bytes", size),
    ("Memory (RSS)", "rss_bytes", "rss_peak_bytes", size),
    ("CPU (100% is one core)", "cpu_percent", "cpu_peak_percent", _percent),
    ("Child processes", "children", "children_peak", _count),
    ("Zombies", "zombies", "zombies_peak", _count),
    ("Threads", "threads", "threads_peak", _count),
    ("Descriptors", "descriptors", "descriptors_peak", _count),
    ("Share of the descriptor limit", "descriptors_used_ratio", "descriptors_used_peak_ratio", _share),
    ("Sessions, by its own count", "sessions", "sessions_peak", _count),
    ("Queue depth", "queue_depth", "queue_depth_peak", _count),
)
_MACHINE_FIGURES: tuple[_Figure, ...] = (
    ("CPU (100% is all cores)", "system_cpu_percent", "system_cpu_peak_percent", _percent),
    ("Memory in use", "system_memory_percent", "system_memory_peak_percent", _percent),
)


def summary_so_far(results: RunResults) -> Mapping[str, Any]:
    """The summary, made once for each row of the time series however many pages ask.

    The verdict is None while the run is too young to be judged.
    """
    return results.final or _summary_at(results, results.rows[-1]["t_s"] if results.rows else None)


@lru_cache(maxsize=1)
def _summary_at(results: RunResults, _t_s: float | None) -> Mapping[str, Any]:
    summary = results.summary()
    if summary["turns"]["count"] or summary["episodes"]["ok"] or summary["episodes"]["failed"]:
        return summary
    return {**summary, "verdict": None, "reasons": []}


def tab_rows(results: RunResults | None, refusal: str | None) -> list[dict[str, Any]]:
    """The `extended_stats` of Locust's `/stats/requests`."""
    episodes: dict[str, Iterable[Cells]] = {"Refused": [("The last change", refusal)] if refusal else []}
    server: dict[str, Iterable[Cells]] = {}
    if results is not None and results.rows:
        summary, row, ended = summary_so_far(results), results.rows[-1], results.final is not None
        now = {} if ended else row["server"]
        episodes |= {
            "Run": _verdict(results, summary),
            "Episodes": _episodes(summary, row),
            "Failures": _failures(summary),
            "RL steps": _steps(summary),
            "Operations": (_calls(op, calls) for op, calls in summary["ops"].items()),
            "Tools": _tools(summary),
        }
        server = {
            "Notes": (("Not measured", note) for note in results.watch.notes),
            "Server": _sampled(_PROCESS_FIGURES, now, summary["server"]),
            "Machine": _sampled(_MACHINE_FIGURES, now, summary["server"]),
            "Generator": _generator(summary, {} if ended else row["generator"]),
        }
    return [_table("episodes", episodes), _table("server", server)]


def _table(tab: str, sections: Mapping[str, Iterable[Cells]]) -> dict[str, Any]:
    rows = [
        dict(zip(_COLUMNS[tab], ("" if number else section, *cells), strict=False))
        for section, lines in sections.items()
        for number, cells in enumerate(lines)
    ]
    return {"key": tab, "data": rows}


def _verdict(results: RunResults, summary: Mapping[str, Any]) -> Iterator[Cells]:
    yield "Verdict" if results.final else "Verdict so far", (summary["verdict"] or "").upper() or "nothing measured yet"
    for reason in summary["reasons"]:
        yield "Because", reason
    for threshold in summary["thresholds"]:
        yield threshold["threshold"], f"{'ok' if threshold['passed'] else 'FAILED'} ({threshold['shown']})"
    yield "Results", f"{results.directory.path} (seed {summary['seed']})"


def _episodes(summary: Mapping[str, Any], row: Mapping[str, Any]) -> Iterator[Cells]:
    # The summary would count the episodes under way as incomplete.
    outcomes = dict(row["episodes"])
    started = outcomes.pop("started")
    ends = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
    yield "Outcomes", f"{started:,} started: {ends}, {started - sum(outcomes.values()):,} under way"
    yield "Sessions", f"{row['sessions']:,} open, {summary['sessions']['peak']:,} at most, {row['queued']:,} queued"
    turns = summary["turns"]
    pace = f", {turns['per_second']:,.1f} a second" if turns["per_second"] else ""
    yield "Turns", f"{turns['count']:,}{pace}; {counted(summary['agent_errors'], 'agent error')}"
    if summary["reward"]["mean"] is not None:
        yield "Mean return", f"{summary['reward']['mean']:.4g}"
    for title, key in (("Whole episode", "episode"), ("Queue wait", "queue")):
        if summary[key]["ms"]["max"] is not None:
            yield title, "", *_latencies(summary[key]["ms"])


def _failures(summary: Mapping[str, Any]) -> Iterator[Cells]:
    for row in summary["failure_rows"][:_SHOWN_FAILURES]:
        yield f"{row['kind']} in {row['phase']}", f"{counted(row['count'], 'episode')}: {row['reason']}"
    if listed := summary["failed_episodes"]:
        yield f"First: episode {listed[0]['index']}", listed[0]["detail"] or listed[0]["reason"]


def _steps(summary: Mapping[str, Any]) -> Iterator[Cells]:
    if cost := summary["step_cost"]:
        wall, ideal, env = (duration(cost[f"{part}_mean_s"] * 1000) for part in ("wall", "ideal", "env_cost"))
        yield f"Mean of {counted(len(summary['rl_steps']), 'step')}", f"{wall}, against {ideal} with an instant env"
        yield "Env cost", f"{env} a step, {_share(cost['overhead'] or 0)} of the wall time"
        if cost["gpus"]:
            yield "Idle GPU-hours", f"{cost['idle_gpu_hours_per_1000_steps']:,.1f} per 1,000 steps"


def _tools(summary: Mapping[str, Any]) -> Iterator[Cells]:
    tools = summary["tools"]
    slowest = sorted(tools, key=lambda name: -(tools[name]["ms"]["p95"] or 0))[:_SHOWN_TOOLS]
    for name in sorted(slowest):
        yield _calls(name, tools[name])
    if len(tools) > len(slowest):
        yield "", f"These are the {len(slowest)} slowest of {len(tools)} tools."


def _calls(name: str, calls: Mapping[str, Any]) -> Cells:
    failed = f", {calls['failed']:,} failed" if calls["failed"] else ""
    return name, counted(calls["count"], "call") + failed, *_latencies(calls["ms"])


def _latencies(statistics_ms: Mapping[str, float | None]) -> Cells:
    # A long reason in another row narrows these columns, which must not part a figure from its unit.
    return tuple(duration(statistics_ms[stat]).replace(" ", "\N{NO-BREAK SPACE}") for stat in _LATENCIES)


def _sampled(figures: Iterable[_Figure], now: Mapping[str, Any], peaks: Mapping[str, Any]) -> Iterator[Cells]:
    for title, key, peak, show in figures:
        if peaks[peak] is not None:
            yield title, "-" if now.get(key) is None else show(now[key]), show(peaks[peak])


def _generator(summary: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Cells]:
    generator = summary["generator"]
    yield "Event-loop lag", duration(now.get("lag_max_ms")), duration(generator["lag_max_ms"])
    yield "Lag p99, worst worker", duration(generator["lag_p99_ms"])
    yield "Memory (RSS)", size(now.get("rss_bytes")), size(generator["rss_peak_bytes"] or None)
    cpu_percent = dict(enumerate(now.get("cpu_percent", ())))
    for worker in generator["workers"]:
        number = worker["worker"]
        busy = "lost" if worker["lost"] else _percent(cpu_percent[number]) if number in cpu_percent else "-"
        yield f"CPU of worker {number}", busy, _percent(worker["cpu_peak_percent"])
