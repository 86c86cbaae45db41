"""The sections of the report of `envusers sweep`."""

from collections.abc import Mapping, Sequence
from typing import Any

from envusers.core.text import amount
from envusers.runs.page import Chart, Mark, Section, Series, Table
from envusers.studies.sweep.judge import LEAST_SUCCESS, SweepResult, title_of

_LIMITS = {"server": "a larger batch failed", "not_reached": "not reached", "unknown": "cannot tell"}
_CHARTS = (
    ("Success", "%", "success_ratio", 100),
    ("Whole request, p99", "seconds", "total_p99", 1),
    ("Throughput", "successful requests a second", "requests_per_second", 1),
    ("Connect, p99", "ms", "connect_p99", 1000),
)


def sections_of(result: SweepResult) -> list[Section]:
    series, cells = result["series"], result["cells"]
    if not cells:
        return []
    largest = [
        [title_of(each), each["max_batch"] and f"{each['max_batch']:,}", _LIMITS[each["limit"]]] for each in series
    ]
    header = ["Run", "Requests", "Repetition", "Result", "Succeeded", "Wall", "p50", "p99", "Hosts", "Cause"]
    return [
        Section("Largest batch", [Table(["Mode and wait", "With 95% success", "The server's limit"], largest)]),
        Section(
            "By batch size",
            ["Means over the repetitions. Invalid runs are left out.", *(_chart(series, *chart) for chart in _CHARTS)],
        ),
        Section("Every run", [Table(header, [_row(cell) for cell in cells])]),
    ]


def _chart(series: Sequence[Mapping[str, Any]], title: str, unit: str, name: str, factor: float) -> Chart:
    lines = [
        Series(
            title_of(each),
            [size["num_requests"] for size in each["sizes"]],
            [size[name] and size[name] * factor for size in each["sizes"]],
            "line" if sum(size[name] is not None for size in each["sizes"]) > 1 else "markers",
        )
        for each in series
    ]
    sizes = sorted({size for line in lines for size in line.x})
    if name == "success_ratio":
        lines.append(Series("required: 95%", sizes, [LEAST_SUCCESS * factor] * len(sizes), "dashed", "grey"))
    ticks = [(size, f"{size:,}") for size in sizes]
    return Chart(title, "requests started together", unit, lines, log_x=True, x_ticks=ticks)


def _row(cell: Mapping[str, Any]) -> list[object]:
    if cell["invalid_because"]:
        mark, cause = Mark("invalid", "invalid"), cell["invalid_because"][0]
    else:
        passed = cell["successful"] / cell["num_requests"] >= LEAST_SUCCESS
        mark, cause = Mark("pass", "pass") if passed else Mark("fail", "fail"), next(iter(cell["failures"]), None)
    times = [amount(cell.get(name), "s") for name in ("total_wall_time", "total_p50", "total_p99")]
    size, hosts = f"{cell['num_requests']:,}", cell.get("unique_hosts")
    return [title_of(cell), size, cell["repetition"], mark, cell.get("successful"), *times, hosts, cause]
