"""The table of a run's replicas, for the console and the report."""

from envusers.core.results import Summary
from envusers.core.text import duration, size


def replica_table(summary: Summary) -> list[list[str]]:
    """The first row has the headings. There are no rows unless several replicas were told apart."""
    if len(replicas := summary["by_replica"]) < 2:
        return []
    rows = [["Replica", "episodes", "failed", "sessions", "turn p50", "turn p99", "memory"]]
    for each in replicas:
        counts = ("-" if n is None else f"{n:,}" for n in (each["episodes"], each["failed"], each["sessions_peak"]))
        latencies = duration(each["turn_p50_ms"]), duration(each["turn_p99_ms"])
        rows.append([each["name"], *counts, *latencies, size(each["memory_bytes"])])
    return rows
