"""The report of `envusers capacity`, from the content of `capacity.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from envusers.core.errors import Verdict
from envusers.core.text import duration, size
from envusers.runs.page import Chart, Color, Mark, Section, Series, Table, Tiles
from envusers.studies.capacity.judge import CapacityResult

_LOOKS: dict[str, tuple[Color, Verdict]] = {
    "pass": ("green", "pass"),
    "fail": ("red", "fail"),
    "memory": ("orange", "fail"),
    "generator": ("grey", "invalid"),
    "invalid": ("brown", "invalid"),
}


def sections_of(result: CapacityResult) -> list[Section]:
    trials = result["trials"]
    charts = [
        _by_size(trials, "Sessions held", "sessions", "held"),
        _by_size(trials, "Turn latency, p95", "ms", "turn_p95_ms"),
        _by_size(trials, "Server memory, peak", "MB", "memory_bytes", 1e6),
        _by_size(trials, "Server CPU, peak", "% of a core", "cpu_peak_percent"),
    ]
    rows = [
        [
            trial["directory"],
            f"{trial['users']:,}",
            f"{trial['held']:,}",
            duration(trial["turn_p95_ms"]),
            duration(trial["reset_p95_ms"]),
            size(trial["memory_bytes"]),
            Mark(trial["outcome"], _LOOKS[trial["outcome"]][1]),
            " ".join(trial["reasons"][:1]),
        ]
        for trial in trials
    ]
    table = Table(["Run", "Users", "Held", "Turn p95", "Reset p95", "Memory", "Outcome", "Why"], rows)
    return [Section("", [_tiles(result)]), Section("Trials", [*charts, table] if trials else [])]


def _tiles(result: CapacityResult) -> Tiles:
    held, resets = result["max_sessions"], result["reset_rate"]
    figures = [
        ("Sessions at once", "-" if held is None else f"{held:,}", "or more" if result["at_least"] and held else ""),
        ("Limit", result["limit"].replace("_", " "), ""),
    ]
    if resets:
        figures.append(("Resets a second", f"{resets['per_second']:,.1f}", "or more" if resets["at_least"] else ""))
    if result["replicas"]:
        figures.append(("Replicas", f"{result['replicas']:,}", f"for {result['target']:,} sessions"))
    return Tiles(figures)


def _by_size(trials: Sequence[Mapping[str, Any]], title: str, unit: str, key: str, scale: float = 1) -> Chart:
    series = []
    for outcome, (color, _) in _LOOKS.items():
        if shown := [trial for trial in trials if trial["outcome"] == outcome and trial[key] is not None]:
            users, values = [trial["users"] for trial in shown], [trial[key] / scale for trial in shown]
            series.append(Series(outcome, users, values, "markers", color))
    return Chart(title, "users", unit, series)
