"""Writes a page of text, tables and charts as one HTML file that opens offline.

Every string is shown as plain text, so callers need not escape anything.
"""

import contextlib
import html
import os
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import jinja2
import orjson
from markupsafe import Markup, escape

from envusers.core.errors import Verdict
from envusers.core.findings import Outcome, label_of, outcome_in_words
from envusers.runs.directory import REPORT, replace_file

CHART_LIBRARY = "plotly.min.js"

Style = Literal["line", "markers", "bar", "dashed", "spans"]
Color = Literal["blue", "orange", "green", "purple", "teal", "brown", "pink", "olive", "navy", "red", "grey"]

_PLOTLY_SLOT = b"/* plotly.js */"
_COMMAND = re.compile(r"`([^`\n]{1,200})`")
_OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]{1,28}")
_FIGURE = re.compile(r"[-+<> ]*(\d[\d,.]*(e[-+]\d+)?([% x/].{0,24})?)?")


@dataclass(frozen=True)
class Series:
    """Points to draw. A None is a gap. In the style `spans`, each x is a (from, to) pair, drawn as a bar at its y."""

    name: str
    x: Sequence[Any]
    y: Sequence[float | None]
    style: Style = "line"
    color: Color | None = None
    """If this is None, the next unused colour is taken. That is never red, which is kept for failures."""
    hover: Sequence[str] | None = None
    """For each point, the words to show in place of its coordinates."""


@dataclass(frozen=True)
class Chart:
    """Consecutive charts are placed side by side unless they are `wide`. An empty chart says "Not measured"."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = False
    log_y: bool = False
    note: str = ""
    wide: bool = False
    stacked: bool = False
    """Bars sit on top of each other."""
    shared_x: bool = False
    """The chart is drawn low and wide. All such charts of a page have the same x axis and zoom together."""
    percentiles: bool = False
    """Each x is 1 / (1 - quantile), and the axis is labelled p50, p90, p99 and so on."""
    x_ticks: Sequence[tuple[float, str]] = ()


@dataclass(frozen=True)
class Choice:
    """Charts of which one is shown at a time, picked by its title."""

    label: str
    charts: Sequence[Chart]


@dataclass(frozen=True)
class Mark:
    """A table cell in the colour of a verdict."""

    text: str
    verdict: Verdict


@dataclass(frozen=True)
class Link:
    """A table cell that leads to the report in a folder. The folder is given from that of the page."""

    text: str
    folder: str


@dataclass(frozen=True)
class Table:
    """Columns of figures are aligned to the right. A None shows as a dash."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""

    def as_text(self, columns: Collection[str] = ()) -> list[list[str]]:
        """The header and the rows. With `columns`, only the first column and those are kept."""
        kept = [i for i, name in enumerate(self.header) if not i or not columns or name in columns]
        cells = ([row[i] for i in kept] for row in (self.header, *self.rows))
        return [["-" if cell is None else str(getattr(cell, "text", cell)) for cell in row] for row in cells]


@dataclass(frozen=True)
class Tiles:
    """A row of headline figures, each a label, a value and a remark."""

    figures: Sequence[tuple[str, str, str]]


@dataclass(frozen=True)
class Card:
    """One finding: a title, some sentences, and quotations that each have a caption and a text."""

    title: str
    sentences: Sequence[str]
    quotes: Sequence[tuple[str, str]] = ()
    tone: Verdict = "info"


@dataclass(frozen=True)
class FlameBox:
    """`left` and `width` are shares of the graph's width. `state` chooses the colour."""

    level: int
    left: float
    width: float
    state: str
    label: str
    hover: str


@dataclass(frozen=True)
class FlameGraph:
    boxes: Sequence[FlameBox]


Block = str | Card | Chart | Choice | FlameGraph | Table | Tiles


@dataclass(frozen=True)
class Section:
    """A section with no blocks is left out. One with no title has no heading."""

    title: str
    blocks: Sequence[Block]


def plotly_js_path() -> Path:
    """Find plotly.js in the plotly package without importing the package, which would be slow."""
    spec = find_spec("plotly")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def share_chart_library(directory: Path) -> Path:
    """Put the copy of plotly.js that the pages below `directory` share, if it is not there yet."""
    path = directory / CHART_LIBRARY
    # On a full disk, the pages themselves report that they cannot be written.
    with contextlib.suppress(OSError):
        if not path.exists():
            replace_file(path, plotly_js_path().read_bytes())
    return path


@cache
def page_template() -> jinja2.Template:
    """Compiling the template takes longer than filling it, so a process does that once for all its pages."""
    assets = files("envusers.dashboards") / "pages"
    template, style, script = ((assets / name).read_text("utf-8") for name in ("page.html", "page.css", "charts.js"))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, optimized=False)
    environment.filters.update(kind=lambda block: type(block).__name__, chart_json=_chart_json, figures=_figures)
    environment.filters.update(label=label_of, report_url=_report_url, prose=_prose, cell=_cell)
    return environment.from_string(template, globals={"style": style, "script": script})


def write_page(
    path: Path,
    title: str,
    outcome: Outcome,
    headline: str,
    sentences: Iterable[str],
    sections: Sequence[Section],
    *,
    about: Sequence[tuple[str, str]] = (),
    not_tested: Sequence[str] = (),
    chart_library: Path | None = None,
) -> None:
    """Write a page that starts with the verdict, the headline and the findings that decide it.

    `about` has labels and values, such as the date and the command. A sentence that a finding repeats is left out.
    A page with charts holds plotly.js, unless `chart_library` names a copy of it that several pages share.
    Raises OSError if it cannot be written. A file that was already at `path` is then left as it was.
    """
    has_charts = any(isinstance(block, Chart | Choice) for section in sections for block in section.blocks)
    messages = {each["message"] for each in outcome["findings"]}
    page = page_template().render(
        has_charts=has_charts,
        chart_library=chart_library and quote(os.path.relpath(chart_library, path.parent)),
        title=title,
        verdict=outcome["verdict"],
        badge=outcome_in_words(outcome),
        headline=headline,
        sentences=[sentence for sentence in sentences if sentence not in messages],
        findings=outcome["findings"],
        deciding=len(outcome["reasons"]),
        about=about,
        not_tested=not_tested,
        sections=[section for section in sections if section.blocks],
        nonce=secrets.token_urlsafe(),
    )
    # plotly.js is too large to pass through the template. Its slot is the last match, whatever the caller's text holds.
    before, _, after = page.encode(errors="replace").rpartition(_PLOTLY_SLOT)
    replace_file(path, before, plotly_js_path().read_bytes() if has_charts and not chart_library else b"", after)


def _report_url(folder: str) -> str:
    return f"./{quote(folder)}/{REPORT}"


def _prose(text: str) -> Markup:
    """Escape the text, and set a command between backticks as code. An option is not broken at a hyphen."""
    with_code = _COMMAND.sub(r"<code>\1</code>", str(escape(text)))
    return Markup(_OPTION.sub(r'<span class="option">\g<0></span>', with_code))


def _cell(value: object) -> Markup:
    return _prose("-" if value is None else f"{value:,}" if type(value) is int else str(value))


def _figures(table: Table) -> list[bool]:
    """Tell for each column whether it holds numbers. The first column always counts as text."""
    return [
        column > 0 and all(_is_figure(row[column]) for row in table.rows if column < len(row))
        for column in range(len(table.header))
    ]


def _is_figure(cell: object) -> bool:
    return cell is None or _FIGURE.fullmatch(str(cell)) is not None


def _chart_json(chart: Chart) -> str:
    """Encode the chart for charts.js. Its text is escaped, because Plotly interprets HTML tags."""
    plain = {**vars(chart), "series": [vars(series) for series in chart.series]}
    text = orjson.dumps(_escaped(plain)).decode()
    return text.replace("<", "\\u003c")


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return html.escape(value.encode(errors="replace").decode(), quote=False)
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [item if isinstance(item, float | int) else _escaped(item) for item in value]
    return value
