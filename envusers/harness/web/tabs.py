"""The Episodes and Server tabs of Locust's UI. A tab is one table, and its cells are plain text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from envusers.core.results import CallSummary, Figures, Summary, TimeRow
from envusers.core.server_figures import PEAK_FIGURES
from envusers.core.text import amount, counted, duration, size
from envusers.harness.master.results import RunResults
from envusers.harness.web.status import status_of, summary_so_far
from envusers.runs import wording
from envusers.runs.progress import describe_waiting

_SHOWN_TOOLS = 30
_SHOWN_FAILURES = 20
_LATENCIES = ("p50", "p95", "p99", "max")
# Locust sorts the rows by a column called `name`, so no column has that name.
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


def tab_rows(results: RunResults | None, refusal: str | None) -> list[dict[str, Any]]:
    """Return the rows of both tabs, as Locust's page expects them in `extended_stats`."""
    episodes: dict[str, Iterable[Cells]] = {"Refused": [("The last change", refusal)] if refusal else []}
    server: dict[str, Iterable[Cells]] = {}
    if results is not None and results.rows:
        summary, row, ended = summary_so_far(results), cast(TimeRow, results.rows[-1]), results.final is not None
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
            "Server": _sampled(now, summary["server"], of_machine=False),
            "Machine": _sampled(now, summary["server"], of_machine=True),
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


def _verdict(results: RunResults, summary: Summary) -> Iterator[Cells]:
    status = status_of(results)
    yield "Verdict" if results.final else "Verdict so far", status["badge"].removesuffix(" so far")
    for threshold in summary["thresholds"]:
        yield threshold["threshold"], f"{'met' if threshold['passed'] else 'NOT MET'} ({threshold['shown']})"
    for note in summary["notes"]:
        yield "Note", note
    yield "Results", f"{results.directory.path} (seed {summary['seed']})"


def _episodes(summary: Summary, row: TimeRow) -> Iterator[Cells]:
    # The summary would count the episodes under way as incomplete.
    outcomes = dict(row["episodes"])
    started = outcomes.pop("started")
    ends = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
    yield "Outcomes", f"{started:,} started: {ends}, {started - sum(outcomes.values()):,} under way"
    yield "Sessions", f"{row['sessions']:,} open, {summary['sessions']['peak']:,} at most, {row['queued']:,} queued"
    yield "Calls", describe_waiting(row)
    turns = summary["turns"]
    pace = f", {turns['per_second']:,.1f} a second" if turns["per_second"] else ""
    yield "Turns", f"{turns['count']:,}{pace}; {counted(summary['agent_errors'] or 0, 'agent error')}"
    if summary["reward"]["mean"] is not None:
        yield "Mean return", f"{summary['reward']['mean']:.4g}"
    for title, ms in (("Whole episode", summary["episode"]["ms"]), ("Queue wait", summary["queue"]["ms"])):
        if ms["max"] is not None:
            yield title, "", *_latencies(ms)


def _failures(summary: Summary) -> Iterator[Cells]:
    for cause in summary["failure_rows"][:_SHOWN_FAILURES]:
        yield cause["kind"], f"{wording.describe_cause(cause)}: {cause['reason']}"
        if (example := cause["examples"][0])["detail"]:
            yield "", f"{wording.describe_example(example, with_host=len(summary['hosts']) > 1)}: {example['detail']}"


def _steps(summary: Summary) -> Iterator[Cells]:
    if cost := summary["step_cost"]:
        yield "Steps played", f"{len(summary['rl_steps']):,}"
        yield "Env cost", wording.describe_step_cost(cost)


def _tools(summary: Summary) -> Iterator[Cells]:
    tools = summary["tools"]
    slowest = sorted(tools, key=lambda name: -(tools[name]["ms"]["p95"] or 0))[:_SHOWN_TOOLS]
    for name in sorted(slowest):
        yield _calls(name, tools[name])
    if len(tools) > len(slowest):
        yield "", f"These are the {len(slowest)} slowest of {len(tools)} tools."


def _calls(name: str, calls: CallSummary) -> Cells:
    failed = f", {calls['failed']:,} failed" if calls["failed"] else ""
    return name, counted(calls["count"], "call") + failed, *_latencies(calls["ms"])


def _latencies(statistics_ms: Mapping[str, float | None]) -> Cells:
    # A long text in another row narrows these columns, and a figure must stay on one line with its unit.
    return tuple(duration(statistics_ms[stat]).replace(" ", "\N{NO-BREAK SPACE}") for stat in _LATENCIES)


def _sampled(now: Figures, peaks: Figures, *, of_machine: bool) -> Iterator[Cells]:
    for peak_key, figure in PEAK_FIGURES.items():
        if figure.of_machine == of_machine and peaks.get(peak_key) is not None:
            yield figure.label, amount(now.get(figure.key), figure.unit), amount(peaks[peak_key], figure.unit)


def _generator(summary: Summary, now: Figures) -> Iterator[Cells]:
    generator = summary["generator"]
    yield "Event-loop lag", duration(now.get("lag_max_ms")), duration(generator["lag_max_ms"])
    yield "Lag p99, worst worker", duration(generator["lag_p99_ms"])
    yield "Memory (RSS)", size(now.get("rss_bytes")), size(generator["rss_peak_bytes"] or None)
    cpu_percent = dict(enumerate(now.get("cpu_percent", ())))
    for worker in generator["workers"]:
        number = worker["worker"]
        busy = "lost" if worker["lost"] else amount(cpu_percent.get(number), "percent")
        yield f"CPU of worker {number}", busy, amount(worker["cpu_peak_percent"], "percent")
