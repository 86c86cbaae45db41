"""Reduces a run's time series to as many points as a chart can show."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

from envusers.core.results import TimeRow
from envusers.core.server_figures import SERVER_FIGURES
from envusers.core.units import Unit
from envusers.runs.load import SavedRun
from envusers.runs.page import Series

TIME_LABEL = "seconds into the run"

_STRETCHES = 400
_SHORTEST_INTERVAL_S = 0.5

Key = tuple[str, str]
CHART_UNITS: dict[Unit, tuple[str, float]] = {
    "ms": ("ms", 1),
    "s": ("seconds", 1),
    "bytes": ("MB", 1e-6),
    "ratio": ("%", 100),
    "percent": ("%", 1),
    "number": ("count", 1),
}
"""For each unit of a server's figure, the label of a chart's axis and the factor that converts to it."""


class Timeline:
    """Splits the run into a few hundred stretches and keeps each figure's highest value in each, so no peak is lost.

    A figure's key is a source and a name, such as ("run", "sessions"), ("server", "pss_bytes"), ("p95", "reset") or
    ("generator", "lag_max_ms"). ("tool", NAME) is the p95 of that tool. Server figures are in their `CHART_UNITS`.
    """

    def __init__(self, run: SavedRun) -> None:
        self.rows_in_a_stretch = max(1, -(-run.count_rows() // _STRETCHES))
        self.memory: dict[str, list[tuple[int, int]]] = {"pss_bytes": [], "rss_bytes": []}
        """Open sessions and the server's bytes, for every row that has both."""
        self._points: defaultdict[Key, list[tuple[float, float | None]]] = defaultdict(list)
        self._previous: TimeRow | None = None
        rows = run.rows()
        while stretch := list(islice(rows, self.rows_in_a_stretch)):
            self._add(stretch)

    def series(self, key: Key, name: str, **looks: Any) -> Series:
        """Return the points of one figure. `looks` sets other fields of the Series, such as its colour."""
        points = self._points.get(key, [])
        return Series(name, [t_s for t_s, _ in points], [value for _, value in points], **looks)

    def has(self, key: Key) -> bool:
        return key in self._points

    def _add(self, stretch: list[TimeRow]) -> None:
        found: defaultdict[Key, list[tuple[float, float]]] = defaultdict(list)
        for row in stretch:
            t_s = row["t_s"]
            for key, value in self._figures(row):
                if value is not None:
                    found[key].append((t_s, value))
            for name, pairs in self.memory.items():
                if count := row["server"].get(name):
                    pairs.append((row["sessions"], count))
            self._previous = row
        for key, points in self._points.items():
            if key not in found and points[-1][1] is not None:
                points.append((stretch[0]["t_s"], None))
        for key, values in found.items():
            t_s, peak = max(values, key=itemgetter(1))
            self._points[key].append((t_s, round(peak, 3)))

    def _figures(self, row: TimeRow) -> Iterator[tuple[Key, float | None]]:
        yield ("run", "sessions"), row["sessions"]
        yield ("run", "queued"), row["queued"]
        yield ("run", "in_flight"), row["in_flight"]
        yield ("run", "failed"), row["episodes"]["failed"]
        # The last row can follow its predecessor too closely to give a rate.
        if self._previous and (interval_s := row["t_s"] - self._previous["t_s"]) >= _SHORTEST_INTERVAL_S:
            yield ("run", "turns_per_second"), (row["turns"] - self._previous["turns"]) / interval_s
        for figure in SERVER_FIGURES:
            if (value := row["server"].get(figure.key)) is not None:
                yield ("server", figure.key), value * CHART_UNITS[figure.unit][1]
        generator = row["generator"]
        yield ("generator", "lag_max_ms"), generator["lag_max_ms"]
        if generator["rss_bytes"]:
            yield ("generator", "cpu_percent"), max(generator["cpu_percent"], default=None)
        for op, calls in row["ops"].items():
            for statistic in ("p50", "p95", "max"):
                yield (statistic, op), calls[statistic]
        for tool, calls in row["tools"].items():
            yield ("tool", tool), calls["p95"]
