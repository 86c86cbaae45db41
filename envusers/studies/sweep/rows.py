"""Turns a run into the rows of openenv-scaling's two files.

The rows keep that project's names, order and units, and its 0.0 for a missing value.
"""

import statistics
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from envusers.studies.sweep.options import GridPoint

OBSERVED: dict[str, object] = {"waited_seconds": 0.0, "pid": 0, "session_hash": "", "host_url": ""}
"""What is kept of a step's observation, with the value that stands for a missing one."""
_PHASES = ("connect", "reset", "step")
SUMMARY_COLUMNS = (
    *("mode", "url", "num_requests", "batch_size", "wait_seconds", "repetition", "timestamp", "hardware"),
    *("successful", "failed", "error_rate", "total_wall_time"),
    *(f"{phase}_p{percent}" for phase in _PHASES for percent in (50, 95, 99)),
    *("total_min", "total_max", "total_avg", "total_p50", "total_p90", "total_p95", "total_p99"),
    *("requests_per_second", "effective_concurrency", "unique_pids", "unique_sessions", "unique_hosts"),
)
_ERROR_TYPES = {"timeout": "TimeoutError", "connect": "ConnectionError", "disconnected": "ConnectionClosedError"}

Row = dict[str, Any]


def raw_rows(cell: GridPoint, records: Sequence[Mapping[str, Any]], began: datetime, hardware: str) -> list[Row]:
    """Return one line of `raw.jsonl` for each episode. `began` is the run's start, in UTC."""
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


def summary_row(cell: GridPoint, raw: Sequence[Row], wall_s: float, url: str, began: datetime, hardware: str) -> Row:
    """Return one row of `summary.csv`. Latencies are of the successes only."""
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
    """Return a percentile, with linear interpolation."""
    if not ordered:
        return 0.0
    below, share = divmod((len(ordered) - 1) * percent / 100, 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * share


def with_nulls(row: Row) -> Row:
    """Return a summary row for our own files, in which a latency that was not measured is null."""
    timed = tuple(f"{phase}_" for phase in (*_PHASES, "total"))
    unmeasured = [name for name in row if name.startswith(timed) and name != "total_wall_time"]
    return row if row["successful"] else {**row, **dict.fromkeys(unmeasured)}


def _timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
