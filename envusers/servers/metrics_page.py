"""Reads a replica's figures from its own Prometheus page, for --server-metrics."""

import time
from collections.abc import Mapping

from prometheus_client.parser import text_string_to_metric_families

from envusers.core.server_figures import ReplicaSample
from envusers.servers.sample import MonitorError, TreeSample
from envusers.servers.scraping import address_of, get, share, whole

_FIRST_READS = 4
_SHORTEST_RATE_S = 0.25
_UNKNOWN_START = 1.0
_SEVERAL = "several processes answer there in turn: give the page of each replica, or use --prometheus"


class MetricsPage:
    """The standard `process_*` figures of one replica. They leave out its child processes.

    `headers_by_origin` has the user's headers for each server under test. No other address is sent them.
    """

    def __init__(self, url: str, headers_by_origin: Mapping[str, Mapping[str, str]], ca_pem: str | None) -> None:
        address = address_of(url)
        self._address = address._replace(path=address.path if address.path.strip("/") else "/metrics")
        self._name = address.netloc.rpartition("@")[2]
        self._headers, self._ca_pem = headers_by_origin.get(f"{address.scheme}://{self._name}", {}), ca_pem
        self._cpu: tuple[float, float] | None = None
        starts = [self._figures().get("start_time_seconds") for _ in range(_FIRST_READS)]
        self._started_at = starts[0]
        if len(set(starts)) > 1:
            raise MonitorError(_SEVERAL)

    def __call__(self, fresh: bool) -> TreeSample:
        figures, now_s = self._figures(), time.monotonic()
        started_at, cpu_s = figures.get("start_time_seconds"), figures.get("cpu_seconds_total")
        if started_at and self._started_at and started_at < self._started_at - 1e-3:
            raise MonitorError(_SEVERAL)
        before, percent = self._cpu if started_at == self._started_at else None, None
        if cpu_s is not None and before and now_s - before[1] >= _SHORTEST_RATE_S:
            percent = max(0.0, 100 * (cpu_s - before[0]) / (now_s - before[1]))
        self._cpu, self._started_at = None if cpu_s is None else (cpu_s, now_s), started_at
        memory = int(figures["resident_memory_bytes"])
        return TreeSample(
            rss_bytes=memory,
            cpu_s=cpu_s,
            cpu_percent=percent,
            busiest_cpu_percent=percent,
            descriptors=whole(figures.get("open_fds")),
            descriptors_used_ratio=share(figures.get("open_fds"), figures.get("max_fds")),
            threads=whole(figures.get("threads")),
            replicas=(ReplicaSample(self._name, memory, started_at or _UNKNOWN_START),),
        )

    def _figures(self) -> dict[str, float]:
        status, body = get(self._address, {**self._headers, "Accept": "text/plain"}, self._ca_pem)
        if status == 307 and not self._address.path.endswith("/"):
            # A page that is mounted in FastAPI has a slash at its end.
            self._address = self._address._replace(path=f"{self._address.path}/")
            return self._figures()
        if status != 200:
            raise MonitorError(f"it answered HTTP {status}: give the address of the replica's Prometheus page")
        # The parser is slow, and a page may have thousands of other lines.
        ours = [line for line in body.decode(errors="replace").splitlines() if line.startswith("process_")]
        figures: dict[str, float] = {}
        try:
            for family in text_string_to_metric_families("\n".join(ours)):
                for sample in (each for each in family.samples if 0 <= each.value < 2**63):
                    name = sample.name.removeprefix("process_")
                    join = max if name in ("start_time_seconds", "max_fds") else sum
                    figures[name] = join((figures.get(name, 0.0), sample.value))
        except (ValueError, IndexError):
            raise MonitorError("its page is not in the Prometheus text format") from None
        if "resident_memory_bytes" not in figures:
            raise MonitorError("its page has no process_resident_memory_bytes: turn on the client's process collector")
        return figures
