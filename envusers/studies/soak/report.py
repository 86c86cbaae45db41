"""This module makes the report of `envusers soak` from the content of `soak.json`."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from envusers.core.errors import Verdict
from envusers.runs.page import Chart, Mark, Section, Series, Table
from envusers.studies.soak.judge import SoakResult
from envusers.studies.soak.latency import OPERATIONS
from envusers.studies.soak.leaks import amount

_VERDICTS: dict[str, Verdict] = {"leaks": "fail", "steady": "pass", "unclear": "invalid", "unmeasured": "invalid"}


def sections_of(result: SoakResult) -> list[Section]:
    leaks = {leak["resource"]: leak for leak in result["leaks"]}
    rows = []
    for name, finding in result["resources"].items():
        growth, leak = finding["growth"], leaks.get(name)
        rows.append(
            [
                name,
                Mark(finding["status"], _VERDICTS[finding["status"]]),
                growth and amount(name, growth["per_episode"]),
                growth and f"{amount(name, growth['low'])} to {amount(name, growth['high'])}",
                (leak and ", ".join(leak["endings"])) or None,
                leak and leak["limit"],
                leak and leak["runs_out_at_step"],
            ]
        )
    header = ["Resource", "Finding", "Per episode, all endings", "95% interval", "Leaking endings"]
    header += ["Limit", "Reached in step"]
    # What leaks comes first.
    names = sorted(result["resources"], key=lambda name: name not in leaks)
    charts = [_latency_chart(result["steps"]) if name == "latency" else _chart(name, result["steps"]) for name in names]
    return [Section("Growth", [Table(header, rows)]), Section("Step by step", charts)]


def _latency_chart(steps: Sequence[Mapping[str, Any]]) -> Chart:
    played = list(accumulate(step["episodes"] for step in steps))
    series = [
        Series(name, played, [step["latency_ms"].get(name) for step in steps], "markers")
        for name in OPERATIONS
        if any(name in step["latency_ms"] for step in steps)
    ]
    return Chart("Latency", "episodes played", "ms", series, note="Each point is the lower quartile of one step.")


def _chart(resource: str, steps: Sequence[Mapping[str, Any]]) -> Chart:
    scale, unit = (1e6, "MB") if resource == "memory" else (1, "count")
    played = accumulate(step["episodes"] for step in steps)
    points = [
        (episodes, step["after"][resource] / scale, step["ending"] if step["wave"] > 0 else "warm-up")
        for episodes, step in zip(played, steps, strict=True)
        if step["after"][resource] is not None
    ]
    series = []
    for name in dict.fromkeys(name for _, _, name in points):
        xs, ys = zip(*((x, y) for x, y, kind in points if kind == name), strict=True)
        series.append(Series(name, xs, ys, "markers", "grey" if name == "warm-up" else None))
    return Chart(resource.capitalize(), "episodes played", unit, series)
