"""The health of the load generator: each worker's lag, CPU and memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from envusers.core.histogram import Histogram
from envusers.core.results import GeneratorSummary


@dataclass
class WorkerHealth:
    number: int
    lag_ms: Histogram = field(default_factory=Histogram)
    cpu_s: float = 0.0
    cpu_percent: float = 0.0
    cpu_peak_percent: float = 0.0
    rss_bytes: int = 0
    rss_peak_bytes: int = 0
    lost: bool = False

    def add(self, lag_ms: Histogram, cpu_s: float, over_s: float, rss_bytes: int) -> None:
        """Add one report, which has the lag and the CPU time of the last `over_s` seconds."""
        self.lag_ms.merge(lag_ms)
        self.cpu_s += cpu_s
        # CPU time is counted too coarsely to give a percentage over a shorter interval.
        if over_s >= 0.1:
            self.cpu_percent = 100 * cpu_s / over_s
            self.cpu_peak_percent = max(self.cpu_peak_percent, self.cpu_percent)
        self.rss_bytes = rss_bytes
        self.rss_peak_bytes = max(self.rss_peak_bytes, rss_bytes)


def summarise_generator(workers: Sequence[WorkerHealth], master: WorkerHealth | None) -> GeneratorSummary:
    """Return the lag of the worst worker, and the summed CPU and memory of the workers and any separate master."""
    rows: list[dict[str, Any]] = [
        {
            "worker": worker.number,
            "lag_p99_ms": worker.lag_ms.percentile(99),
            "lag_max_ms": worker.lag_ms.max if worker.lag_ms.count else None,
            "cpu_s": worker.cpu_s,
            "cpu_peak_percent": worker.cpu_peak_percent,
            "rss_peak_bytes": worker.rss_peak_bytes,
            "lost": worker.lost,
        }
        for worker in workers
    ]
    processes = [*workers, master] if master else workers
    return {
        "lag_p99_ms": max((row["lag_p99_ms"] for row in rows if row["lag_p99_ms"] is not None), default=None),
        "lag_max_ms": max((row["lag_max_ms"] for row in rows if row["lag_max_ms"] is not None), default=None),
        "cpu_s": sum(process.cpu_s for process in processes),
        "rss_peak_bytes": sum(process.rss_peak_bytes for process in processes),
        "workers": rows,
    }
