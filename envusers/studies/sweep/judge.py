"""A sweep's runs as the rows of openenv-scaling, and the largest batch that they show the server to carry.

Those rows keep that project's names, order and units, and its 0.0 for a missing value.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from envusers.core.errors import Verdict
from envusers.core.text import counted, duration

NOT_A_BENCHMARK = "the env does not take the step {wait_seconds}"
OBSERVED: dict[str, object] = {"waited_seconds": 0.0, "pid": 0, "session_hash": "", "host_url": ""}
"""What is kept of a step's observation, with the value that stands for a missing one."""
LEAST_SUCCESS = 0.95
INVALID_MARK = " [invalid]"

_PHASES = ("connect", "reset", "step")
SUMMARY_COLUMNS = (
    *("mode", "url", "num_requests", "batch_size", "wait_seconds", "repetition", "timestamp", "hardware"),
    *("successful", "failed", "error_rate", "total_wall_time"),
    *(f"{phase}_p{percent}" for phase in _PHASES for percent in (50, 95, 99)),
    *("total_min", "total_max", "total_avg", "total_p50", "total_p90", "total_p95", "total_p99"),
    *("requests_per_second", "effective_concurrency", "unique_pids", "unique_sessions", "unique_hosts"),
)
_ERROR_TYPES = {"timeout": "TimeoutError", "connect": "ConnectionError", "disconnected": "ConnectionClosedError"}
_MODE_NAMES = {"ws": "WebSocket", "http": "HTTP"}
_SHOWN_SERIES = 12

Row = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    mode: str
    wait_seconds: float
    num_requests: int
    repetition: int


def raw_rows(cell: Cell, records: Sequence[Mapping[str, Any]], began: datetime, hardware: str) -> list[Row]:
    """One line of `raw.jsonl` for each episode. `began` is the run's start, in UTC."""
    rows = []
    for record in sorted(records, key=lambda record: record["index"]):
        op_s, info, ok = record.get("op_s", {}), record.get("info", {}), record["outcome"] == "ok"
        failure = record.get("failure") or {"kind": record["outcome"], "reason": "the run was stopped", "detail": ""}
        words = ": ".join(filter(None, (failure["kind"], failure["reason"], failure["detail"])))
        rows.append(
            {
                "request_id": record["index"],
                "mode": cell.mode,
                "timestamp": _timestamp(began + timedelta(seconds=record["start_s"])),
                "wait_requested": cell.wait_seconds,
                "batch_size": cell.num_requests,
                "hardware": hardware,
                **{f"{phase}_latency": op_s.get(phase, 0.0) for phase in _PHASES},
                "total_latency": sum(op_s.values(), 0.0),
                **{name: info.get(name, missing) for name, missing in OBSERVED.items()},
                "success": ok,
                "error_type": None if ok else _ERROR_TYPES.get(failure["kind"], "RuntimeError"),
                "error_message": None if ok else words,
            }
        )
    return rows


def summary_row(cell: Cell, raw: Sequence[Row], wall_s: float, url: str, began: datetime, hardware: str) -> Row:
    """One row of `summary.csv`. Latencies are of the successes only."""
    good, asked = [row for row in raw if row["success"]], cell.num_requests
    totals = sorted(row["total_latency"] for row in good)
    row = {
        **vars(cell),
        "url": url,
        "batch_size": asked,
        "timestamp": _timestamp(began),
        "hardware": hardware,
        "successful": len(good),
        "failed": asked - len(good),
        "error_rate": (asked - len(good)) / asked,
        "total_wall_time": wall_s,
        "total_min": percentile(totals, 0),
        "total_max": percentile(totals, 100),
        "total_avg": statistics.fmean(totals) if totals else 0.0,
        "requests_per_second": len(good) / wall_s if wall_s else 0.0,
        "effective_concurrency": asked * cell.wait_seconds / wall_s if wall_s else 0.0,
    }
    for phase in (*_PHASES, "total"):
        seconds = sorted(each[f"{phase}_latency"] for each in good)
        row.update({f"{phase}_p{percent}": percentile(seconds, percent) for percent in (50, 90, 95, 99)})
    for column, name in (("unique_pids", "pid"), ("unique_sessions", "session_hash"), ("unique_hosts", "host_url")):
        row[column] = len({each[name] for each in good if each[name]})
    return {column: row[column] for column in SUMMARY_COLUMNS}


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Interpolated linearly."""
    if not ordered:
        return 0.0
    below, share = divmod((len(ordered) - 1) * percent / 100, 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * share


def with_nulls(row: Row) -> Row:
    """A summary row for our own files, in which a latency that was not measured is null."""
    timed = tuple(f"{phase}_" for phase in (*_PHASES, "total"))
    unmeasured = [name for name in row if name.startswith(timed) and name != "total_wall_time"]
    return row if row["successful"] else {**row, **dict.fromkeys(unmeasured)}


def series_of(cells: Sequence[Row]) -> list[Row]:
    """For each mode and wait: its sizes, and the largest whose valid repetitions succeed 95% of the time."""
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


def judge(series: Sequence[Row], cells: Sequence[Row], problems: Sequence[str]) -> Verdict:
    """Failures above the largest batch are what a sweep is for, and do not fail it."""
    if not cells or any(cell["invalid_because"] for cell in cells):
        return "invalid"
    return "fail" if problems or any(each["max_batch"] is None for each in series) else "pass"


def headline(series: Sequence[Row]) -> str:
    largest = sorted({each["max_batch"] or 0 for each in series if each["max_batch"] or each["limit"] == "server"})
    if len(largest) > 1:
        return f"The largest batch is {largest[0]:,} to {largest[-1]:,}, by mode and wait"
    if not largest:
        return "Cannot tell"
    return f"Batches of {largest[0]:,} succeed" if largest[0] else "No batch succeeds"


def answer(series: Sequence[Row], cells: Sequence[Row]) -> Iterator[str]:
    yield from map(_describe, series[:_SHOWN_SERIES])
    if len(series) > _SHOWN_SERIES:
        yield f"The report has the other {len(series) - _SHOWN_SERIES} combinations of mode and wait."
    if invalid := [cell for cell in cells if cell["invalid_because"]]:
        yield (
            f"{len(invalid)} of {counted(len(cells), 'run')} cannot be used to judge the server. The first, of "
            f"{counted(invalid[0]['num_requests'], 'request')}: {invalid[0]['invalid_because'][0]}"
        )
    if any(each["max_batch"] for each in series):
        yield "These are bursts completed, not sessions held at the same moment: `envusers capacity` finds those."


def title_of(series: Mapping[str, Any]) -> str:
    return f"{_MODE_NAMES[series['mode']]}, wait {series['wait_seconds']:g} s"


def _size(size: int, repetitions: Sequence[Row]) -> Row:
    """Means over the valid repetitions. With none, `passed` and the figures are None."""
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


def _timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
