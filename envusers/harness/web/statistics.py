"""Makes the rows of Locust's Statistics tab readable."""

from collections.abc import Mapping
from typing import Any

from envusers.core.histogram import Histogram
from envusers.harness.master.results import RunResults

_PERCENTILE = "response_time_percentile_"
_TIMES = ("min_response_time", "max_response_time", "avg_response_time", "median_response_time")


def readable_rows(rows: list[dict[str, Any]], results: RunResults | None) -> list[dict[str, Any]]:
    """Round each time to three digits. Locust keeps whole milliseconds, so ours replace its figures where they can.

    Pass None for `results` if Locust's statistics were reset, because ours always cover the whole run.
    """
    histograms = _histograms(results, rows) if results else {}
    return [_readable(row, histograms.get((row["method"] or "", row["name"]))) for row in rows]


def _readable(row: Mapping[str, Any], ms: Histogram | None) -> dict[str, Any]:
    times = {key: value for key, value in row.items() if key in _TIMES or key.startswith(_PERCENTILE)}
    if ms is not None and ms.count:
        times = {key: ms.percentile(float(key.removeprefix(_PERCENTILE)) * 100) for key in times if key not in _TIMES}
        times |= zip(_TIMES, (ms.min, ms.max, ms.sum / ms.count, ms.percentile(50)), strict=True)
    return {**row, **{key: value and float(f"{value:.3g}") for key, value in times.items()}}


def _histograms(results: RunResults, rows: list[dict[str, Any]]) -> dict[tuple[str, str], Histogram]:
    """Return our histograms by the type and name of Locust's rows."""
    tally, totals = results.measured.tally, results.measured.totals
    found = {("EPISODE", "episode (ms)"): totals.duration_ms, ("EPISODE", "queue wait (ms)"): totals.queue_ms}
    protocols = {user["protocol"] for user in results.description["users"]}
    # Our histograms do not tell protocols apart, and do not cover the requests of other Locust users.
    if len(protocols) == 1:
        (protocol,) = protocols
        found |= {(protocol, op): calls.ms for op, calls in tally.ops.items()}
        if {row["method"] or "" for row in rows} <= {protocol, "EPISODE", "SERVER", ""}:
            found["", "Aggregated"] = total = Histogram()
            for calls in tally.ops.values():
                total.merge(calls.ms)
    return found
