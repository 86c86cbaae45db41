"""Compares two saved runs, and shows them side by side as text and as a page."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from envusers.analysis.compare.changes import Figure, Limits, Side
from envusers.analysis.compare.judge import Comparison, compare, shown
from envusers.core.errors import SetupError, Verdict
from envusers.core.findings import outcome_in_words
from envusers.core.records import OPERATIONS
from envusers.core.settings import Settings
from envusers.core.text import duration, one_line
from envusers.core.units import Unit, parse_quantity
from envusers.runs.console import verdict_lines
from envusers.runs.layout import table, wrapped
from envusers.runs.load import SavedRun, UnreadableRun, expecting_a_run
from envusers.runs.page import Chart, Choice, Color, Link, Mark, Section, Table, write_page
from envusers.runs.report_latency import percentile_chart, percentile_curve
from envusers.runs.timeline import TIME_LABEL, Key, Timeline
from envusers.runs.wording import describe_target

PAGE = "compare.html"

_COLORS: dict[str, Color] = {"A": "blue", "B": "orange"}
_HEADER = ["Figure", "A", "B", "change", "result"]
_MARKS: dict[str, Verdict] = {"worse": "fail", "better": "pass", "higher": "invalid", "missing": "invalid"}
_LEGEND = (
    "unchanged: the figure moved by less than --tolerance or --floor.",
    "unclear: it moved further, but noise could explain that. too few: there were too few calls to judge it.",
)


def read_limits(tolerance: str, floor: str) -> Limits:
    """Read --tolerance and --floor. Raises SetupError."""
    limits = Limits(_amount("--tolerance", tolerance, "ratio"), _amount("--floor", floor, "ms"))
    if limits.tolerance >= 1 and "%" not in tolerance:
        raise SetupError(f"--tolerance {tolerance!r} needs a unit: write {tolerance}%")
    return limits


def _amount(option: str, text: str, unit: Unit) -> float:
    try:
        amount = parse_quantity(text, unit)
    except ValueError as error:
        raise SetupError(f"{option}: {error}") from None
    if amount < 0:
        raise SetupError(f"{option} {text!r} is negative: give 0 or more")
    return amount


def compare_runs(
    a: SavedRun,
    b: SavedRun,
    page: Path,
    limits: Limits,
    *,
    strict: bool = False,
    waive: Sequence[str] = (),
    chart_library: Path | None = None,
) -> Comparison:
    """Judge run B against run A, and write the page. Raises SetupError."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"--out {str(page)!r} is not the name of a page: give one such as {PAGE}")
    waived = Settings.from_options({"waive": list(waive)}).waive
    with expecting_a_run(a.path, b.path):
        comparison = compare(_side_of(a), _side_of(b), limits, strict=strict, waive=waived)
        try:
            page.parent.mkdir(parents=True, exist_ok=True)
            _write(page, a, b, comparison, chart_library)
        except UnreadableRun:
            raise
        except OSError as error:
            raise SetupError(f"cannot write {str(page)!r} ({error.strerror}): choose another --out") from None
    return comparison


def _side_of(run: SavedRun) -> Side:
    side = Side(run.description, run.summary, run.tally, Counter(op for row in run.rows() for op in row["ops"]))
    side.add(run.episodes())
    return side


def format_comparison(a: SavedRun, b: SavedRun, comparison: Comparison) -> str:
    names = [
        wrapped(
            f"{run.path}: {run.description['plan']}, on {describe_target(run.description)} ({_verdict_mark(run).text})",
            f"{name}  ",
            "   ",
        )
        for name, run in _named(a, b)
    ]
    rows = [_HEADER, *map(_row, _worth_showing(comparison)), *([*row, "not judged"] for row in _context(a, b))]
    sentences = [f"{comparison.headline}.", *comparison.sentences()]
    sentences += [f"Not tested: {gap}" for gap in comparison.not_tested()]
    return "\n".join([*names, "", *table(rows), *_LEGEND, "", *verdict_lines(comparison.outcome, sentences)])


def _write(path: Path, a: SavedRun, b: SavedRun, comparison: Comparison, chart_library: Path | None) -> None:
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
        [
            name,
            _verdict_mark(run),
            describe_target(run.description),
            Link(str(run.path), os.path.relpath(run.path, path.parent)),
            run.description["started_at"],
            run.description["plan"],
        ]
        for name, run in runs
    ]
    context = Table(_HEADER[:-1], list(_context(a, b)), "Not judged, because each run gives only one value")
    sections = [
        Section("", [Table(["Run", "verdict", "server", "report", "started", "plan"], about)]),
        Section("Figures", [*_tables(comparison), *_LEGEND, context]),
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
    write_page(
        path,
        "envusers compare",
        comparison.outcome,
        comparison.headline,
        comparison.sentences(),
        sections,
        not_tested=comparison.not_tested(),
        chart_library=chart_library,
    )


def _named(a: SavedRun, b: SavedRun) -> list[tuple[str, SavedRun]]:
    return [("A", a), ("B", b)]


def _verdict_mark(run: SavedRun) -> Mark:
    return Mark(outcome_in_words(run.summary), run.summary["verdict"])


def _worth_showing(comparison: Comparison) -> list[Figure]:
    """Leave out each p99 that has too few calls and each tool that did not change, since there are many of them."""
    return [
        each
        for each in comparison.figures
        if each.change in _MARKS or (each.kind != "tool" and (each.statistic, each.change) != ("p99", "too few"))
    ]


def _tables(comparison: Comparison) -> Iterator[Table]:
    for title, of_tools in (("", False), ("Tools that changed", True)):
        rows = [_row(each) for each in _worth_showing(comparison) if (each.kind == "tool") == of_tools]
        if rows:
            marked = [[*cells, Mark(last, _MARKS[last]) if last in _MARKS else last] for *cells, last in rows]
            yield Table(_HEADER, marked, title)


def _row(figure: Figure) -> list[str]:
    values = figure.before, figure.after
    return [one_line(figure.name, 60), *(shown(figure, value) for value in values), _relative(*values), figure.change]


def _context(a: SavedRun, b: SavedRun) -> Iterator[list[str]]:
    """Yield the figures that are not judged. A run gives one value of each, so their noise is unknown."""
    for name, group, key, show in (
        ("turns a second", "turns", "per_second", "{:,.1f}".format),
        ("sessions at once", "sessions", "peak", "{:,}".format),
        ("generator lag p99", "generator", "lag_p99_ms", duration),
    ):
        before, after = values = [cast(dict[str, Any], run.summary)[group][key] for run in (a, b)]
        if values != [None, None]:
            yield [name, *("-" if value is None else show(value) for value in values), _relative(before, after)]


def _relative(before: float | None, after: float | None) -> str:
    return f"{(after - before) / abs(before):+,.0%}" if before and after is not None else "-"
