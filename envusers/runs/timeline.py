"""A run's time series, thinned to what a chart can show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from operator import itemgetter
from typing import Any

from envusers.runs.load import SavedRun
from envusers.runs.page import Series

_STRETCHES = 400
_SERVER_FIGURES = {
    "pss_bytes": 1e-6,
    "rss_bytes": 1e-6,
    **dict.fromkeys(("cpu_percent", "busiest_cpu_percent", "children", "zombies", "sessions", "queue_depth"), 1),
}
_SHORTEST_INTERVAL_S = 0.5

Key = tuple[str, str]


class Timeline:
    """Each figure's highest value in each of a few hundred stretches of the run, so no peak is lost.

    A key is a source and a name: ("run", "sessions"), ("server", "pss_bytes") in MB, ("generator", "lag_max_ms"),
    ("p95", "reset") or ("tool", "search"), which is that tool's p95.
    """

    def __init__(self, run: SavedRun) -> None:
        self.rows_in_a_stretch = max(1, -(-run.count_rows() // _STRETCHES))
        self.memory: dict[str, list[tuple[int, int]]] = {"pss_bytes": [], "rss_bytes": []}
        """Open sessions and the server's bytes, for every row that has both."""
        self._points: defaultdict[Key, list[tuple[float, float | None]]] = defaultdict(list)
        self._previous: Mapping[str, Any] | None = None
        rows = run.rows()
        while stretch := list(islice(rows, self.rows_in_a_stretch)):
            self._add(stretch)

    def series(self, key: Key, name: str, **looks: Any) -> Series:
        """`looks` are further fields of the Series."""
        points = self._points.get(key, [])
        return Series(name, [t_s for t_s, _ in points], [value for _, value in points], **looks)

    def has(self, key: Key) -> bool:
        return key in self._points

    def _add(self, stretch: list[dict[str, Any]]) -> None:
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

    def _figures(self, row: Mapping[str, Any]) -> Iterator[tuple[Key, float | None]]:
        for name in ("sessions", "queued", "in_flight"):
            yield ("run", name), row[name]
        yield ("run", "failed"), row["episodes"]["failed"]
        # The last row can follow its predecessor too closely to give a rate.
        if self._previous and (interval_s := row["t_s"] - self._previous["t_s"]) >= _SHORTEST_INTERVAL_S:
            yield ("run", "turns_per_second"), (row["turns"] - self._previous["turns"]) / interval_s
        for name, factor in _SERVER_FIGURES.items():
            value = row["server"].get(name)
            yield ("server", name), value and value * factor
        generator = row["generator"]
        yield ("generator", "lag_max_ms"), generator["lag_max_ms"]
        if generator["rss_bytes"]:
            yield ("generator", "cpu_percent"), max(generator["cpu_percent"], default=None)
        for op, calls in row["ops"].items():
            for statistic in ("p50", "p95", "max"):
                yield (statistic, op), calls[statistic]
        for tool, calls in row["tools"].items():
            yield ("tool", tool), calls["p95"]
