"""Makes the report of `envusers soak` from the content of `soak.json`."""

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
    for name, trend in result["resources"].items():
        growth, leak = trend["growth"], leaks.get(name)
        rate = leak["per_episode"] if leak else growth and growth["per_episode"]
        interval = leak["interval"] if leak else growth and (growth["low"], growth["high"])
        rows.append(
            [
                name,
                Mark(trend["status"], _VERDICTS[trend["status"]]),
                None if rate is None else amount(name, rate),
                interval and " to ".join(amount(name, bound) for bound in interval),
                (leak and ", ".join(leak["endings"])) or None,
                leak and leak["limit"],
                leak and leak["runs_out_at_step"],
            ]
        )
    header = ["Resource", "Finding", "Per episode", "95% interval", "Leaking endings"]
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
