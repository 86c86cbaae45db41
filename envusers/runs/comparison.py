"""Shows two runs side by side, as text and as a page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from envusers.analysis.compare import Comparison, Finding, Side
from envusers.core.errors import Verdict
from envusers.core.findings import outcome_of, verdict_in_words
from envusers.core.records import OPERATIONS
from envusers.core.text import duration, one_line, size
from envusers.runs.console import table
from envusers.runs.load import SavedRun
from envusers.runs.page import Chart, Choice, Color, Mark, Section, Table, write_page
from envusers.runs.report_latency import percentile_chart, percentile_curve
from envusers.runs.timeline import TIME_LABEL, Key, Timeline

_COLORS: dict[str, Color] = {"A": "blue", "B": "orange"}
_HEADER = ["Figure", "A", "B", "change", "finding"]
_MARKS: dict[str, Verdict] = {"worse": "fail", "better": "pass", "missing": "invalid"}
_VERDICTS: dict[str, tuple[Verdict, str]] = {
    "regression": ("fail", "B is worse than A"),
    "no regression": ("pass", "B is no worse than A"),
    "cannot judge": ("invalid", "These runs cannot be judged against each other"),
}
_NAMED_FINDINGS = 4
_LEGEND = (
    "unchanged: the figure moved by less than --tolerance or --floor.",
    "unclear: it moved further, but noise could explain that. too few: there were too few calls to judge it.",
)


def side_of(run: SavedRun) -> Side:
    return Side(run.description, run.summary, run.tally, Counter(op for row in run.rows() for op in row["ops"]))


def format_comparison(a: SavedRun, b: SavedRun, comparison: Comparison) -> str:
    names = [f"{name}  {run.path}: {run.description['plan']} ({_verdict_mark(run).text})" for name, run in _named(a, b)]
    rows = [_HEADER, *map(_row, _worth_showing(comparison)), *([*row, "not judged"] for row in _context(a, b))]
    ending = [
        *(f"Warning: {warning}" for warning in _warnings(a, b, comparison)),
        f"Result: {comparison.outcome.upper()}",
    ]
    ending += [f"  {sentence}" for sentence in _changes(comparison)]
    return "\n".join([*names, "", *table(rows), *_LEGEND, "", *ending])


def write_comparison(path: Path, a: SavedRun, b: SavedRun, comparison: Comparison) -> None:
    """Write the page that compares the runs. Raises OSError."""
    runs = _named(a, b)
    timelines = {name: Timeline(run) for name, run in runs}

    def overlaid(title: str, unit: str, key: Key, **looks: Any) -> Chart:
        series = [timeline.series(key, name, color=_COLORS[name]) for name, timeline in timelines.items()]
        return Chart(title, TIME_LABEL, unit, series, **looks)

    def curves(op: str) -> Chart:
        found = [(name, run.tally.ops[op].ms) for name, run in runs if op in run.tally.ops]
        return percentile_chart(op, [percentile_curve(name, ms, color=_COLORS[name]) for name, ms in found])

    ops = [op for op in OPERATIONS if op in a.tally.ops or op in b.tally.ops]
    busiest_first = sorted(ops, key=lambda op: -a.tally.ops[op].count if op in a.tally.ops else 0)
    memory = "pss" if all(timeline.has(("server", "pss_bytes")) for timeline in timelines.values()) else "rss"
    about = [
        [name, str(run.path), run.description["started_at"], run.description["plan"], _verdict_mark(run)]
        for name, run in runs
    ]
    context = Table(_HEADER[:-1], list(_context(a, b)), "Not judged, because each run gives only one value")
    sections = [
        Section("", [Table(["Run", "directory", "started", "plan", "verdict"], about)]),
        Section("Findings", [*_finding_tables(comparison), *_LEGEND, context]),
        Section("Percentiles", [curves(op) for op in ops]),
        Section(
            "Over time",
            [
                *([Choice("p95 of", [overlaid(op, "ms", ("p95", op)) for op in busiest_first])] if ops else []),
                overlaid("Open sessions", "sessions", ("run", "sessions"), shared_x=True),
                overlaid("Turns", "a second", ("run", "turns_per_second"), shared_x=True),
                overlaid(f"Server {memory.upper()}", "MB", ("server", f"{memory}_bytes"), shared_x=True),
                overlaid("Server CPU", "% of a core", ("server", "cpu_percent"), shared_x=True),
            ],
        ),
    ]
    sentences = [*_warnings(a, b, comparison), *_changes(comparison)] or ["No figure was shown to have changed."]
    verdict, headline = _VERDICTS[comparison.outcome]
    write_page(path, "envusers compare", {**outcome_of([]), "verdict": verdict}, headline, sentences, sections)


def _named(a: SavedRun, b: SavedRun) -> list[tuple[str, SavedRun]]:
    return [("A", a), ("B", b)]


def _verdict_mark(run: SavedRun) -> Mark:
    return Mark(verdict_in_words(run.summary["verdict"], run.summary.get("warnings", [])), run.summary["verdict"])


def _warnings(a: SavedRun, b: SavedRun, comparison: Comparison) -> Iterator[str]:
    yield from comparison.doubts
    for name, run in _named(a, b):
        if run.summary["verdict"] == "fail" and comparison.outcome == "no regression":
            yield f"Run {name} failed by its own verdict. {' '.join(run.summary['reasons'][:1])}"


def _changes(comparison: Comparison) -> Iterator[str]:
    for change in ("worse", "better"):
        rows = [_row(finding) for finding in comparison.findings if finding.change == change]
        named = [f"{name} from {before} to {after}" for name, before, after, *_ in rows[:_NAMED_FINDINGS]]
        if more := len(rows) - len(named):
            named.append(f"{more} more")
        yield from (f"{change.capitalize()}: {words}." for words in named)


def _worth_showing(comparison: Comparison) -> list[Finding]:
    """Leave out each p99 that has too few calls and each tool that did not change, since there are many of them."""
    return [
        finding
        for finding in comparison.findings
        if finding.change in _MARKS
        or finding.kind == "ratio"
        or (finding.kind == "operation" and (finding.statistic, finding.change) != ("p99", "too few"))
    ]


def _finding_tables(comparison: Comparison) -> Iterator[Table]:
    shown = _worth_showing(comparison)
    for title, kinds in (("", ("ratio", "operation")), ("Tools that changed", ("tool",))):
        rows = [_marked(_row(finding)) for finding in shown if finding.kind in kinds]
        if rows:
            yield Table(_HEADER, rows, title)


def _marked(row: Sequence[str]) -> list[object]:
    *cells, change = row
    return [*cells, Mark(change, _MARKS[change]) if change in _MARKS else change]


def _row(finding: Finding) -> list[str]:
    show = _share if finding.unit == "ratio" else duration
    subject = f"tool {one_line(finding.subject, 40)}" if finding.kind == "tool" else finding.subject
    before, after = finding.before, finding.after
    return [f"{subject} {finding.statistic}", show(before), show(after), _relative(before, after), finding.change]


def _context(a: SavedRun, b: SavedRun) -> Iterator[list[str]]:
    """Yield the figures that are not judged. A run gives one value of each, so their noise is unknown."""
    for name, group, key, show in (
        ("turns a second", "turns", "per_second", "{:,.1f}".format),
        ("sessions at once", "sessions", "peak", "{:,}".format),
        ("mean return", "reward", "mean", "{:.4g}".format),
        ("env cost a step", "step_cost", "env_cost_mean_s", lambda seconds: duration(seconds * 1000)),
        ("server PSS peak", "server", "pss_peak_bytes", size),
        ("server RSS peak", "server", "rss_peak_bytes", size),
        ("generator lag p99", "generator", "lag_p99_ms", duration),
    ):
        before, after = values = [(run.summary[group] or {}).get(key) for run in (a, b)]
        if values != [None, None]:
            yield [name, *("-" if value is None else show(value) for value in values), _relative(before, after)]


def _share(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio * 100:.3g}%"


def _relative(before: float | None, after: float | None) -> str:
    return f"{(after - before) / abs(before):+,.0%}" if before and after is not None else "-"
