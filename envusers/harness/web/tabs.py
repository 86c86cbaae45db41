"""The Episodes and Server tabs of Locust's UI. Each is one table of plain text, made from the report's blocks."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from envusers.core.results import Figures, Summary, TimeRow
from envusers.core.server_figures import PEAK_FIGURES
from envusers.core.text import amount
from envusers.harness.master.results import RunResults
from envusers.harness.web.status import status_of, summary_so_far, undecided_thresholds
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Card, Section, Table, Tiles
from envusers.runs.progress import describe_waiting
from envusers.runs.report import sections

_MOST_ROWS = 30
_LATENCIES = ("p50", "p90", "p95", "p99", "max")
# Locust sorts the rows by a column called `name`, so no column has that name.
_COLUMNS = {
    "episodes": {"section": "", "figure": "Figure", "value": "Value", **{stat: stat for stat in _LATENCIES}},
    "server": {"section": "", "figure": "Figure", "value": "Value", "peak": "Peak"},
}
_TAB_OF_SECTION = {"Server": None, "Setup": None, "Generator": "server", "Replicas": "server"}
"""Any other section is in the Episodes tab. The report's Server section is charts, so a table takes its place."""

TEMPLATE_ARGS = {
    "extended_tabs": [{"key": tab, "title": tab.title()} for tab in _COLUMNS],
    "extended_tables": [
        {"key": tab, "structure": [{"key": key, "title": title} for key, title in columns.items()]}
        for tab, columns in _COLUMNS.items()
    ],
}

Row = dict[str, str]


class _WithoutFiles(SavedRun):
    """The tabs show no charts, so they need not read the run's growing files."""

    def rows(self) -> Iterator[Any]:
        return iter(())

    episodes = rows

    def count_rows(self) -> int:
        return 0


def tab_rows(results: RunResults | None) -> list[dict[str, Any]]:
    """Return the rows of both tabs, as Locust's page expects them in `extended_stats`."""
    if results is None or not results.rows:
        return [{"key": tab, "data": []} for tab in _COLUMNS]
    return _tabs_at(results, results.rows[-1]["t_s"], results.final is not None)


@lru_cache(maxsize=1)
def _tabs_at(results: RunResults, _t_s: float, ended: bool) -> list[dict[str, Any]]:
    row, summary = results.rows[-1], summary_so_far(results)
    shown = summary.copy()
    if not ended:
        # The summary counts the episodes under way as incomplete, and the status lists the undecided thresholds.
        undecided = undecided_thresholds(results)
        shown |= {"episodes": row["episodes"], "thresholds": [t for t in summary["thresholds"] if t not in undecided]}
    run = _WithoutFiles(results.directory.path, results.description, shown, results.measured.tally)
    tabs = {
        "episodes": [Section("Run", [_now(results, row)])],
        "server": [Section("Server", [*results.watch.notes, _sampled({} if ended else row["server"], summary)])],
    }
    for section in sections(run):
        if tab := _TAB_OF_SECTION.get(section.title, "episodes"):
            tabs[tab].append(section)
    return [{"key": tab, "data": [*_rows_of(tabs[tab], _COLUMNS[tab])]} for tab in tabs]


def _now(results: RunResults, row: TimeRow) -> Tiles:
    badge, under_way = status_of(results)["badge"], 2 * row["episodes"]["started"] - sum(row["episodes"].values())
    figures = [
        ("Verdict" if results.final else "Verdict so far", badge.removesuffix(" so far"), ""),
        ("Results", str(results.directory.path), f"seed {results.prepared.seed}"),
    ]
    if results.final is None:
        now = f"{under_way:,} episodes under way, {row['sessions']:,} sessions open, {row['queued']:,} queued"
        figures.append(("Now", f"{now}. {describe_waiting(row)}", ""))
    return Tiles(figures)


def _sampled(now: Figures, summary: Summary) -> Table:
    rows = [
        [figure.label, amount(now.get(figure.key), figure.unit), amount(peak, figure.unit)]
        for key, figure in PEAK_FIGURES.items()
        if (peak := summary["server"].get(key)) is not None
    ]
    return Table(["", "value", "peak"], rows)


def _rows_of(listed: Iterable[Section], columns: Iterable[str]) -> Iterator[Row]:
    for section in listed:
        rows = (
            row for block in section.blocks for row in _flattened(block, set(columns) - {"section", "figure", "value"})
        )
        for number, row in enumerate(rows):
            yield {**row, "section": "" if number else section.title}


def _flattened(block: Block, columns: set[str]) -> Iterator[Row]:
    """A table's cells go into the tab's columns of the same name, and the others are joined. Charts are left out."""
    match block:
        case str():
            yield {"figure": "", "value": block}
        case Tiles():
            for label, value, remark in block.figures:
                yield {"figure": label, "value": f"{value} ({remark})" if remark else value}
        case Card():
            yield {"figure": block.title, "value": " ".join(filter(None, block.sentences))}
            yield from ({"figure": "", "value": ": ".join(filter(None, quote))} for quote in block.quotes)
        case Table():
            for first, *rest in block.rows[:_MOST_ROWS]:
                figure = " ".join(filter(None, (block.title, _text(first))))
                yield {"figure": figure, **_cells(dict(zip(block.header[1:], rest, strict=False)), columns)}
            if len(block.rows) > _MOST_ROWS:
                yield {"figure": "", "value": f"The report has {len(block.rows) - _MOST_ROWS:,} more rows."}


def _cells(by_header: dict[str, object], columns: set[str]) -> Row:
    texts = {name: _text(cell) for name, cell in by_header.items() if cell}
    if len(by_header) == 1:
        return {"value": "".join(texts.values())}
    others = texts.get("value") or ", ".join(
        f"{k} {text}" for k, text in texts.items() if k not in columns and text != "0"
    )
    # A long text in another row narrows the columns, and a figure must stay on one line with its unit.
    return {"value": others} | {name: texts[name].replace(" ", "\N{NO-BREAK SPACE}") for name in columns & texts.keys()}


def _text(cell: object) -> str:
    return str(getattr(cell, "text", cell))
