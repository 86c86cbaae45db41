"""Names what made a server slow, and turns a capacity into advice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Literal, TypedDict

from envusers.core.results import ended
from envusers.core.text import duration

Limit = Literal[
    "session_cap",
    "blocked_loop",
    "worker_pool",
    "cpu",
    "memory",
    "descriptors",
    "uneven_spread",
    "not_concurrent",
    "rate_limit",
    "burst",
    "errors",
    "session_age",
    "worn_out",
    "frozen",
    "generator",
    "crash",
    "not_reached",
    "unknown",
]

_QUEUEING_MS = 20
_ONE_CORE_PERCENT = (80, 130)
_MACHINE_FULL_PERCENT = 90
_FAIR_SHARE_PERCENT = 15
_COMPUTING = 0.3
_WAITING = 0.1
_BLOCKING = 0.2
_SMALLEST_POOL = 4
_PROBE_SLOW, _PROBE_QUICK = 0.5, 0.25
_BUSY_GENERATOR_PERCENT = 70
_TIMEOUT_FACTOR = 5
_TIMEOUTS_S = (10, 30, 60, 120, 300, 600)


class ResetRate(TypedDict):
    per_second: float
    at_least: bool
    concurrency: int


@dataclass(frozen=True)
class Saturation:
    """The server under a load with no think time, compared with one session alone. None means not measured."""

    op: str
    """The operation that slowed down the most."""
    alone_ms: float
    loaded_ms: float
    per_second: float
    """The throughput at which that operation levelled off."""
    at_once: float
    """How many calls were being served at a time: throughput times the latency alone, over all operations."""
    probe_alone_ms: float | None
    probe_loaded_ms: float | None
    cpu_percent: float | None
    busiest_cpu_percent: float | None
    machine_cpu_percent: float | None
    threads: int | None
    generator_failed: bool = False
    blocking_share: float | None = None
    """The share of the server's working time that its stacks show in calls that block the event loop."""
    machine_busy: bool = False
    """Whether other work on the machine kept the server waiting for a core."""


def saturating_users(users: int, summary: Mapping[str, Any]) -> int:
    """Return enough users with no think time to load the server more than a trial did, but not the generator too."""
    waited_s = sum(calls["count"] * (calls["ms"]["mean"] or 0) for calls in summary["ops"].values()) / 1000
    return min(users, max(64, math.ceil(4 * waited_s / summary["wall_s"])))


def read_saturation(
    baseline: Mapping[str, Any],
    loaded: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    probes_ms: tuple[Sequence[float], Sequence[float]],
    generator_failed: bool,
) -> Saturation | None:
    """`rows` is the loaded run's time series. `probes_ms` has the times of `/health` alone and under that load."""
    alone, under_load = _means(baseline), _means(loaded)
    if not loaded["wall_s"] or not (ops := [op for op in under_load if op in alone]):
        return None
    # Rows from before the load and from the stop say nothing about the plateau.
    rows = [row for row in rows if row["in_flight"] and row["ops"]]
    rates = {op: _plateau(op, loaded, rows) for op in ops}
    slowest = max(ops, key=lambda op: (under_load[op] - alone[op]) * rates[op])
    busy, lines = [row["server"] for row in rows], loaded["server"]["hot_lines"]
    return Saturation(
        slowest,
        alone[slowest],
        under_load[slowest],
        rates[slowest],
        sum(rates[op] * alone[op] / 1000 for op in ops),
        _median(probes_ms[0]),
        # Fewer probes are sent while one waits long, so a median would understate the waiting.
        fmean(probes_ms[1]) if probes_ms[1] else None,
        _median([sample.get("cpu_percent") for sample in busy]),
        _median([sample.get("busiest_cpu_percent") for sample in busy]),
        _median([sample.get("system_cpu_percent") for sample in busy]),
        loaded["server"]["threads_peak"],
        generator_failed,
        sum(line["share"] for line in lines if line["state"] == "blocking_loop") if lines else None,
        any(found["code"] == "machine_busy" for found in loaded["findings"]),
    )


def diagnose(seen: Saturation) -> tuple[Limit, str]:
    """Return the limit, and a sentence that says what it is or why that cannot be told."""
    queued_ms, cpu = seen.loaded_ms - seen.alone_ms, seen.cpu_percent
    if queued_ms < max(_QUEUEING_MS, seen.alone_ms / 4):
        return "unknown", "Cannot tell what the limit is: with no think time, calls hardly queued."
    if _ONE_CORE_PERCENT[0] <= (seen.busiest_cpu_percent or 0) <= _ONE_CORE_PERCENT[1]:
        return "cpu", "The limit is CPU: one server process fills its core. Add workers, or make calls cheaper."
    # A busy machine gives a server less than a core, so its CPU time is also compared with the work that it did.
    computing = cpu is not None and cpu / 100 >= _COMPUTING * seen.at_once
    if computing and (seen.machine_cpu_percent or 0) >= _MACHINE_FULL_PERCENT:
        if (cpu or 0) < _FAIR_SHARE_PERCENT:
            return "unknown", "Cannot tell what the limit is: other processes left the server almost no CPU."
        return "cpu", "The limit is CPU: the calls are computation, and the cores of the server's machine were full."
    if seen.generator_failed:
        return "unknown", "Cannot tell what the limit is: the generator could not keep the server saturated."
    if seen.probe_alone_ms is None or seen.probe_loaded_ms is None:
        return "unknown", "Cannot tell what the limit is: /health was not timed during the load."
    probe_share = (seen.probe_loaded_ms - seen.probe_alone_ms) / queued_ms
    # On a full machine the probe also waits for a core, so a slow probe proves little. A blocked loop serves one call
    # at a time, so several at once, on about as many threads, still show a pool.
    crowded = seen.machine_busy or (seen.machine_cpu_percent or 0) >= _MACHINE_FULL_PERCENT
    pooled = _SMALLEST_POOL <= seen.at_once <= (seen.threads or 0) <= 3 * seen.at_once
    if probe_share <= _PROBE_QUICK or (crowded and pooled):
        return "worker_pool", (
            f"The limit is a pool of workers, about {max(1, seen.at_once):.0f} at a time: calls queue while the event "
            "loop stays free. Enlarge the pool, or look for a lock."
        )
    if probe_share >= _PROBE_SLOW and cpu is None:
        return "unknown", "Cannot tell a blocked event loop from a CPU limit, since the server's CPU is not measured."
    if crowded and cpu is not None and cpu / 100 >= _WAITING * seen.at_once:
        return "unknown", "Cannot tell a blocked event loop from a CPU limit, since other processes filled the cores."
    if (
        probe_share >= _PROBE_SLOW
        and not computing
        and (seen.blocking_share is None or seen.blocking_share >= _BLOCKING)
    ):
        return "blocked_loop", (
            "The limit is a blocked event loop: everything waits, and the CPU is idle. Look for a blocking call in "
            "an async handler."
        )
    return "unknown", "Cannot tell what the limit is: the evidence fits no single cause."


def describe_saturation(seen: Saturation) -> str:
    parts = [
        f"{seen.op} took {duration(seen.loaded_ms)} ({duration(seen.alone_ms)} alone) and levelled off at "
        f"{seen.per_second:,.1f} a second"
    ]
    if seen.probe_loaded_ms is not None:
        parts.append(f"/health took {duration(seen.probe_loaded_ms)} ({duration(seen.probe_alone_ms)} alone)")
    if seen.cpu_percent is not None:
        parts.append(f"the server used {seen.cpu_percent:.0f}% of a core")
    if seen.threads is not None:
        parts.append(f"its threads peaked at {seen.threads:,}")
    return f"With no think time, {'; '.join(parts)}."


def episodes_reset(summary: Mapping[str, Any]) -> int:
    """Count the episodes that got past their reset. Where resets are slow, a timed run ends before most of them do."""
    resets = summary["ops"].get("reset", {"count": 0, "unanswered": 0})
    # One call may reset a batch of episodes.
    return int(max(summary["episodes"]["ok"], ended(resets)))


def reset_advice(baseline: Mapping[str, Any], resets: Mapping[str, Any], users: int) -> ResetRate | None:
    """`resets` is the summary of a pool of `users` whose episodes have no turn. Return None if it failed."""
    if resets["episodes"]["failed"] or not (done := episodes_reset(resets)) or not resets["wall_s"]:
        return None
    rate = done / resets["wall_s"]
    alone_s, loaded_s = (
        sum(_means(run).get(op, 0) for op in ("connect", "reset")) / 1000 for run in (baseline, resets)
    )
    busy = any(worker["cpu_peak_percent"] >= _BUSY_GENERATOR_PERCENT for worker in resets["generator"]["workers"])
    return {
        "per_second": rate,
        "at_least": busy or resets["verdict"] == "invalid" or loaded_s < 2 * alone_s + _QUEUEING_MS / 1000,
        # By Little's law, a higher concurrency only makes each reset take over a second, or over twice its time alone.
        "concurrency": min(users, math.ceil(rate * max(1.0, 2 * alone_s))),
    }


def timeout_advice(summary: Mapping[str, Any]) -> dict[str, float]:
    """Return round deadlines in seconds that are well above the slowest calls of a trial that passed."""
    slowest_s = {op: (calls["ms"]["max"] or 0) / 1000 for op, calls in summary["ops"].items()}
    needed = {"connect_s": slowest_s.pop("connect", 0), "client_s": max(slowest_s.values(), default=0)}
    return {
        name: next((s for s in _TIMEOUTS_S if s >= _TIMEOUT_FACTOR * seconds), math.ceil(_TIMEOUT_FACTOR * seconds))
        for name, seconds in needed.items()
    }


def _plateau(op: str, summary: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> float:
    """Calls a second between the first and the last busy row, which leaves out the ramp and the stop."""
    count = sum(row["ops"][op]["count"] for row in rows[1:] if op in row["ops"])
    if count and (span_s := rows[-1]["t_s"] - rows[0]["t_s"]) >= 1:
        return float(count / span_s)
    return float(ended(summary["ops"][op]) / summary["wall_s"])


def _means(summary: Mapping[str, Any]) -> dict[str, float]:
    return {op: calls["ms"]["mean"] for op, calls in summary["ops"].items() if calls["ms"]["mean"] is not None}


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
