"""Reads the figures of a server's containers from a Prometheus server, for --prometheus."""

import math
import os
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import urlencode

import orjson

from envusers.core.server_figures import ReplicaSample
from envusers.core.text import as_label, one_line
from envusers.servers.sample import MonitorError, TreeSample, combine
from envusers.servers.scraping import address_of, get, share, whole

TOKEN_VARIABLE = "ENVUSERS_PROMETHEUS_TOKEN"

_WINDOW_S = 300
_STALE_INTERVALS = 3
_MOST_PODS_ASKED = 200
_NO_LIMIT_BYTES = 2**60
_CONTAINER_SERIES = (
    *("memory_rss", "memory_working_set_bytes", "spec_memory_limit_bytes", "oom_events_total", "start_time_seconds"),
    *("cpu_usage_seconds_total", "spec_cpu_quota", "spec_cpu_period", "cpu_cfs_throttled_seconds_total"),
    *("cpu_cfs_periods_total", "cpu_cfs_throttled_periods_total", "processes", "threads", "file_descriptors"),
)


class _Series(NamedTuple):
    at: float
    """The time of the last point."""
    value: float
    rate: float | None
    """The rise in a second, between the last two points."""
    since: float
    """When its container was first seen, which stands in for a start time that Prometheus does not keep."""


_Container = dict[str, _Series]


class Containers:
    """cAdvisor's figures of the containers that a selector matches. Each pod is one replica.

    The raw points are read, because an instant query would repeat a dead container's last value for five minutes.
    """

    def __init__(self, url: str, selector: str, ca_pem: str | None) -> None:
        self.interval_s = 0.0
        """The time between two scrapes."""
        address = address_of(url)
        base = address.path.rstrip("/").removesuffix("/graph").removesuffix("/query").removesuffix("/api/v1")
        self._address, self._ca_pem = address._replace(path=f"{base}/api/v1/query", fragment=""), ca_pem
        self._selector = selector.strip().removeprefix("{").removesuffix("}")
        self._known: dict[str, None] = {}
        self._first_seen: dict[object, float] = {}
        self._latest: tuple[float, dict[str, list[_Container]]] = -math.inf, {}
        try:
            self._ahead_s = float(self._query("time()")[1]) - time.time()
        except (LookupError, TypeError, ValueError):
            raise MonitorError(_NOT_PROMETHEUS) from None

    def __call__(self, fresh: bool) -> TreeSample:
        """A fresh sample waits until every replica has been scraped again."""
        asked_at = self._now()
        sample = self._sample()
        while fresh and self._now() - sample.age_s < asked_at:
            sample = self._sample(wait=True)
        return sample

    def pod_addresses(self) -> dict[str, str]:
        """The IP address of each pod, if Prometheus has the series of kube-state-metrics."""
        pods = "|".join(name for name in list(self._known)[:_MOST_PODS_ASKED] if re.fullmatch(r"[\w.-]+", name))
        try:
            found = [each["metric"] for each in self._query(f'kube_pod_info{{pod=~"{pods}",pod_ip!=""}}')]
            return {labels["pod"]: labels["pod_ip"] for labels in found}
        except (LookupError, TypeError, ValueError):
            raise MonitorError(_NOT_PROMETHEUS) from None

    def _now(self) -> float:
        return time.time() + self._ahead_s

    def _sample(self, *, wait: bool = False) -> TreeSample:
        due_s = self._latest[0] + min(max(self.interval_s / 10, 0.2), 2) - time.monotonic()
        if wait or due_s <= 0:
            time.sleep(max(0.0, due_s))
            self._latest = time.monotonic(), self._read()
        now, live = self._now(), {}
        for name, containers in self._latest[1].items():
            recent = [each for each in containers if now - _memory(each).at <= _STALE_INTERVALS * self.interval_s + 1]
            live.update({name: recent} if recent else {})
        if not live:
            newest = max(_memory(each).at for containers in self._latest[1].values() for each in containers)
            raise MonitorError(
                f"its newest figures are {now - newest:.0f} s old, and they used to come every {self.interval_s:.3g} s:"
                " check that the containers run and are scraped"
            )
        self._known.update(dict.fromkeys(live))
        pods = {name: _pod(name, containers) for name, containers in live.items()}
        down = TreeSample(replicas=tuple(ReplicaSample(name, None, None) for name in self._known if name not in live))
        total, oldest = combine(pods.values()), min(_memory(each).at for group in live.values() for each in group)
        return replace(total, replicas=total.replicas + down.replicas, age_s=max(0.0, now - oldest))

    def _read(self) -> dict[str, list[_Container]]:
        query = f'{{__name__=~"container_({"|".join(_CONTAINER_SERIES)})",{self._selector}}}[{_WINDOW_S}s]'
        try:
            return self._by_pod([(each["metric"], _points(each["values"])) for each in self._query(query)])
        except (LookupError, TypeError, ValueError, AttributeError):
            raise MonitorError(_NOT_PROMETHEUS) from None

    def _by_pod(self, found: list[tuple[dict[str, str], list[tuple[float, float]]]]) -> dict[str, list[_Container]]:
        # Kubernetes also has series for each pod as a whole, and for its pause container.
        if any(labels.get("container") for labels, _ in found):
            found = [each for each in found if each[0].get("container", "POD") != "POD"]
        # A restart begins a new series, and two jobs may scrape one container. The latest series counts.
        latest = {}
        gaps_s: list[float] = []
        for labels, points in sorted((each for each in found if each[1]), key=lambda each: each[1][-1][0]):
            pod = as_label(labels.get("pod") or labels.get("name") or labels.get("id") or labels.get("instance", ""))
            metric = labels["__name__"].removeprefix("container_")
            since = self._first_seen.setdefault((pod, labels.get("id")), points[0][0])
            latest[pod, labels.get("container"), metric, labels.get("cpu", "total")] = _series(points, since)
            if metric.startswith("memory_"):
                gaps_s += [after[0] - before[0] for before, after in pairwise(points[-6:])]
        containers: dict[tuple[str, str | None], _Container] = defaultdict(dict)
        for (pod, container, metric, _), series in latest.items():
            if earlier := containers[pod, container].get(metric):  # CPU time may have a series for each core.
                series = series._replace(value=series.value + earlier.value, rate=_sum([series.rate, earlier.rate]))
            containers[pod, container][metric] = series
        pods = defaultdict(list)
        for (pod, _), figures in sorted(containers.items(), key=lambda item: item[0][0]):
            if "memory_rss" in figures or "memory_working_set_bytes" in figures:
                pods[pod].append(figures)
        if not pods:
            raise MonitorError(
                f"it has no container_memory_rss or container_memory_working_set_bytes for {{{self._selector}}} in the "
                f"last {_WINDOW_S // 60} minutes: check --prometheus-selector"
            )
        # With one point so far the interval is unknown. Prometheus's own default is a minute.
        self.interval_s = statistics.median(gaps_s) if gaps_s else 60.0
        return pods

    def _query(self, query: str) -> Any:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        address = self._address._replace(query=urlencode({"query": query}))
        status, body = get(address, {"Authorization": f"Bearer {token}"} if token else {}, self._ca_pem)
        if status in (401, 403):
            raise MonitorError(f"it answered HTTP {status}: put a bearer token in {TOKEN_VARIABLE}")
        if status == 400 and "error" in (answer := orjson.loads(body)):
            raise MonitorError(
                f"it refused the query ({one_line(answer['error'], 200)}): write --prometheus-selector as in "
                '\'namespace="rl",container="env"\''
            )
        if status != 200:
            raise MonitorError(f"it answered HTTP {status}: give the address of the Prometheus server")
        return orjson.loads(body)["data"]["result"]


_NOT_PROMETHEUS = "its answer is not that of a Prometheus server: for a replica's own page, give --server-metrics"


def _points(values: Iterable[tuple[float, str]]) -> list[tuple[float, float]]:
    return [(float(at), float(value)) for at, value in values if 0 <= float(value) < 2**64]


def _series(points: list[tuple[float, float]], since: float) -> _Series:
    (before_at, before), (at, value) = points[-2:][0], points[-1]
    rate = (value - before) / (at - before_at) if at > before_at and value >= before else None
    return _Series(at, value, rate, since)


def _memory(container: _Container) -> _Series:
    """The working set also has file cache, whose growth would look like a leak."""
    return container.get("memory_rss") or container["memory_working_set_bytes"]


def _sum(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else sum(value or 0.0 for value in listed)


def _pod(name: str, containers: list[_Container]) -> TreeSample:
    def total(metric: str) -> float | None:
        return _sum(each[metric].value if metric in each else None for each in containers)

    def rate(metric: str) -> float | None:
        return _sum(each[metric].rate if metric in each else None for each in containers)

    def limit(metric: str, per: str = "") -> float | None:
        limits = [each[metric].value / (each[per].value if per else 1) for each in containers if metric in each]
        return sum(limits) if len(limits) == len(containers) and all(0 < n < _NO_LIMIT_BYTES for n in limits) else None

    memory, in_use = int(sum(_memory(each).value for each in containers)), total("memory_working_set_bytes")
    most, cores = limit("spec_memory_limit_bytes"), rate("cpu_usage_seconds_total")
    has_periods = all("spec_cpu_period" in each and each["spec_cpu_period"].value for each in containers)
    starts = [each["start_time_seconds"].value for each in containers if "start_time_seconds" in each]
    return TreeSample(
        # A cgroup counts a shared page once, as PSS does.
        rss_bytes=memory,
        pss_bytes=memory,
        cpu_s=total("cpu_usage_seconds_total"),
        cpu_percent=None if cores is None else 100 * cores,
        processes=whole(total("processes")) or None,
        threads=whole(total("threads")) or None,
        descriptors=whole(total("file_descriptors")) or None,
        memory_limit_bytes=whole(most),
        memory_spare_bytes=int(max(0, most - (in_use or memory))) if most else None,
        memory_used_ratio=share(in_use or memory, most),
        oom_kills=whole(total("oom_events_total")),
        cpu_limit_cores=limit("spec_cpu_quota", "spec_cpu_period") if has_periods else None,
        cpu_throttled_ratio=share(rate("cpu_cfs_throttled_periods_total"), rate("cpu_cfs_periods_total")),
        cpu_throttled_s=total("cpu_cfs_throttled_seconds_total"),
        replicas=(ReplicaSample(name, memory, max(starts or [_memory(each).since for each in containers])),),
    )
