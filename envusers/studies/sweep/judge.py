"""Finds the largest batch that a sweep's runs show the server to carry."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from envusers.core.findings import finding
from envusers.core.text import counted, duration
from envusers.studies.base import Conclusion, StudyData
from envusers.studies.sweep.options import SweepOptions
from envusers.studies.sweep.rows import Row

LEAST_SUCCESS = 0.95

_MODE_NAMES = {"ws": "WebSocket", "http": "HTTP"}
_SHOWN_SERIES = 12


@dataclass
class SweepData(StudyData):
    cells: list[Row] = field(default_factory=list)
    """One entry for each run, with the columns of `summary.csv` and a few more."""
    wrong_env: bool = False
    """Whether the server is not openenv-scaling's benchmark env."""


class SweepResult(TypedDict):
    """The study's own keys in `sweep.json`."""

    series: list[Row]
    cells: list[Row]


def judge(options: SweepOptions, data: SweepData) -> Conclusion:
    """A sweep looks for the size at which batches fail, so failures above the largest good batch do not fail it."""
    cells, series = data.cells, series_of(data.cells)
    findings = [finding("sweep_failed", problem) for problem in _problems(options, data)]
    # A sweep that is incomplete has not shown that no batch succeeds.
    if invalid := [cell for cell in cells if cell["invalid_because"]]:
        message = (
            f"{len(invalid)} of {counted(len(cells), 'run')} cannot be used to judge the server. The first, of "
            f"{counted(invalid[0]['num_requests'], 'request')}: {invalid[0]['invalid_because'][0]}"
        )
        findings.append(finding("run_invalid", message, run=invalid[0]["directory"]))
    elif not data.cut_short:
        findings += [finding("sweep_failed", _describe(each)) for each in series if each["max_batch"] is None]
    sentences = list(_answer(series))
    if len(cells) < (planned := len(options.grid())):
        sentences.append(f"The sweep ended after {len(cells)} of {counted(planned, 'run')}.")
    return Conclusion(headline(series), sentences, findings, SweepResult(series=series, cells=cells))


def _problems(options: SweepOptions, data: SweepData) -> Iterator[str]:
    """Yield what fails a sweep, apart from having no batch that succeeds."""
    if data.wrong_env:
        yield "A sweep needs openenv-scaling's benchmark env. For any other, use `envusers capacity`."
    for threshold, count in Counter(text for cell in data.cells for text in cell["failed_thresholds"]).items():
        yield f"The threshold {threshold} failed in {counted(count, 'run')}."
    hosts = max((cell.get("unique_hosts", 0) for cell in data.cells), default=0)
    if options.require_hosts and hosts < options.expected_hosts:
        yield f"At most {counted(hosts, 'host')} answered in a run, and --expected-hosts is {options.expected_hosts}."


def series_of(cells: Sequence[Row]) -> list[Row]:
    """For each mode and wait, list its sizes and the largest whose valid repetitions succeed 95% of the time."""
    grouped: dict[tuple[str, float], dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        grouped[cell["mode"], cell["wait_seconds"]][cell["num_requests"]].append(cell)
    series = []
    for (mode, wait_s), by_size in grouped.items():
        sizes = [_size(size, repetitions) for size, repetitions in sorted(by_size.items())]
        best = max((size["num_requests"] for size in sizes if size["passed"]), default=None)
        above = [size["passed"] for size in sizes if size["num_requests"] > (best or 0)]
        limit = "not_reached" if not above else "server" if False in above else "unknown"
        series.append({"mode": mode, "wait_seconds": wait_s, "max_batch": best, "limit": limit, "sizes": sizes})
    return series


def headline(series: Sequence[Row]) -> str:
    largest = sorted({each["max_batch"] or 0 for each in series if each["max_batch"] or each["limit"] == "server"})
    if len(largest) > 1:
        return f"The largest batch is {largest[0]:,} to {largest[-1]:,}, by mode and wait"
    if not largest:
        return "Cannot tell"
    return f"Batches of {largest[0]:,} succeed" if largest[0] else "No batch succeeds"


def _answer(series: Sequence[Row]) -> Iterator[str]:
    yield from map(_describe, series[:_SHOWN_SERIES])
    if len(series) > _SHOWN_SERIES:
        yield f"The report has the other {len(series) - _SHOWN_SERIES} combinations of mode and wait."
    if any(each["max_batch"] for each in series):
        yield "These sizes are bursts that completed. `envusers capacity` finds how many sessions it holds at once."


def title_of(series: Mapping[str, Any]) -> str:
    return f"{_MODE_NAMES[series['mode']]}, wait {series['wait_seconds']:g} s"


def _size(size: int, repetitions: Sequence[Row]) -> Row:
    """Take means over the valid repetitions. If there are none, `passed` and the figures are None."""
    valid = [cell for cell in repetitions if not cell["invalid_because"]]

    def mean(name: str) -> float | None:
        values = [cell[name] for cell in valid if cell[name] is not None]
        return statistics.fmean(values) if values else None

    success = sum(cell["successful"] for cell in valid) / (size * len(valid)) if valid else None
    causes: Counter[str] = sum((Counter(cell["failures"]) for cell in valid), Counter())
    return {
        "num_requests": size,
        "valid_runs": len(valid),
        "invalid_runs": len(repetitions) - len(valid),
        "success_ratio": success,
        "passed": None if success is None else success >= LEAST_SUCCESS,
        "cause": max(causes, key=causes.__getitem__, default=None),
        **{name: mean(name) for name in ("total_p99", "connect_p99", "requests_per_second")},
    }


def _describe(series: Row) -> str:
    best, sizes = series["max_batch"], series["sizes"]
    failed = [size for size in sizes if size["passed"] is False]
    if best is None:
        found = "no batch reached 95% success" if failed else "cannot tell, since no run was valid"
    else:
        top = next(size for size in sizes if size["num_requests"] == best)
        figures = f"{top['success_ratio']:.1%} succeeded, p99 {duration(top['total_p99'] * 1000)}"
        found = f"the largest batch with 95% success is {best:,} ({figures})"
    text = f"{title_of(series)}: {found}."
    if series["limit"] == "server":
        first = next(size for size in failed if size["num_requests"] > (best or 0))
        text += f" At {first['num_requests']:,}, {first['success_ratio']:.1%} succeeded: {first['cause']}."
    elif series["limit"] == "not_reached":
        text += " That is the largest tried, so the limit was not reached."
    elif best is not None:
        text += " Cannot tell whether that is the server's limit: the larger runs were invalid."
    if smaller := [f"{size['num_requests']:,}" for size in failed if size["num_requests"] < (best or 0)]:
        text += f" Smaller batches failed too ({', '.join(smaller)}), so size is not the only cause."
    return text
