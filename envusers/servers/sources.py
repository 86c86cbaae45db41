"""Chooses where a server's samples come from: its processes on this machine, or sources on other machines."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import psutil

from envusers.core.errors import SetupError
from envusers.core.secrets import without_credentials
from envusers.core.settings import Settings
from envusers.servers.discovery import is_local, listening_at
from envusers.servers.local import Endpoint, LocalReplica, LocalSampler
from envusers.servers.prometheus import Containers
from envusers.servers.remote import fetch_sample
from envusers.servers.sample import MonitorError, TreeSample
from envusers.transport.target import Target

TIMEOUT_S = 5.0

Source = Callable[[bool], TreeSample]
"""Reads one sample, and is told whether it must be a fresh one. Raises MonitorError."""


def is_here(target: Target) -> bool:
    return target.proxy is None and is_local(target.endpoint[1][0])


class Sources:
    """The sources for the servers at `targets`, which have been reached. `owned` has the pids of those we started.

    Raises SetupError for a wrong pid, or for a remote source that does not answer.
    """

    def __init__(
        self,
        settings: Settings,
        targets: Sequence[Target],
        owned: Sequence[int] = (),
        ca_pem: str | None = None,
        *,
        counts_workers: bool = False,
    ) -> None:
        self._replica = partial(LocalReplica, counts_workers=counts_workers)
        self.remote: dict[str, Source] = {}
        """Each source by the option that names it."""
        self.first: dict[str, TreeSample] = {}
        """The sample that each remote source gave at the start."""
        self.finds_all = bool(settings.prometheus)
        """Whether the replicas are found by a selector, so that none is left out."""
        self.interval_s = 1.0 if settings.monitor_url else 0.0
        """How old a sample that is not a fresh one may be."""
        for option, url, make in _remote_sources(settings, targets, ca_pem):
            name = f"{option} {without_credentials(url)}"
            try:
                self.remote[name] = read = make(url)
                self.first[name] = read(not self.finds_all)
                self.interval_s = max(self.interval_s, getattr(read, "interval_s", 0.0))
            except MonitorError as error:
                raise SetupError(f"{name}: {error}") from None
        self.unseen: tuple[str, str] | None = None
        """The server whose processes were not found, and a clause with the cause and the remedy."""
        for pid in settings.server_pid:
            if not psutil.pid_exists(pid):
                raise SetupError(f"--server-pid {pid}: there is no such process on this machine")
        pids = settings.server_pid or (() if self.remote else owned)
        given = [self._replica(name, members, at) for (name, at), members in _by_address(pids, targets).items()]
        replicas = given if pids or self.remote else self._by_port(targets)
        self.local = LocalSampler(replicas, os.getpid()) if replicas or not self.remote else None
        """With no replica it samples only this machine. It is None if all that is watched is remote."""

    def addresses(self) -> Iterator[tuple[str, str]]:
        """Yield each remote replica's name with its IP address, by which a load balancer names it."""
        for option, sample in self.first.items():
            with suppress(MonitorError):
                yield from getattr(self.remote[option], "pod_addresses", dict)().items()
            for machine, colon, port in (each.name.rpartition(":") for each in sample.replicas):
                with suppress(OSError, ValueError):
                    yield from [(f"{machine}:{port}", f"{socket.gethostbyname(machine)}:{port}")] if colon else ()

    def _by_port(self, targets: Sequence[Target]) -> list[LocalReplica]:
        """If one is missing there are none, because a total over only some would be mistaken for the whole."""
        replicas = {}
        for target in targets:
            if not is_here(target):
                self.unseen = target.name, (
                    "it is remote: give --server-metrics or --prometheus, or run `envusers agent` there and give "
                    "--monitor-url"
                )  # fmt: skip
                return []
            replicas[target.address.netloc] = replica = self._replica(target.address.netloc, (), _endpoint(target))
            if not replica.roots():
                self.unseen = target.name, "its process was not found: give --server-pid"
                return []
        return list(replicas.values())


def _by_address(pids: Sequence[int], targets: Sequence[Target]) -> dict[tuple[str, Endpoint | None], list[int]]:
    """Name each process by where it listens. Processes that share a port are one replica."""
    here = {_endpoint(target)[1]: target for target in targets if is_here(target)}
    groups: dict[tuple[str, Endpoint | None], list[int]] = {}
    for pid in pids:
        listening = listening_at(pid)
        if target := next((here[port] for _, port in listening if port in here), None):
            key: tuple[str, Endpoint | None] = target.address.netloc, _endpoint(target)
        elif listening:
            address, port = listening[0]
            key = f"[{address}]:{port}" if ":" in address else f"{address}:{port}", listening[0]
        else:
            key = f"pid {pid}", None
        groups.setdefault(key, []).append(pid)
    return groups


def _endpoint(target: Target) -> Endpoint:
    address, port = target.endpoint[1][:2]
    return address, port


def _remote_sources(
    settings: Settings, targets: Sequence[Target], ca_pem: str | None
) -> Iterator[tuple[str, str, Callable[[str], Source]]]:
    """Yield each option and its URL, with the function that makes the source."""
    for url in settings.monitor_url:
        yield "--monitor-url", url, lambda url: lambda fresh: fetch_sample(url, TIMEOUT_S, fresh=fresh)
    if settings.server_metrics:
        from envusers.servers.metrics_page import MetricsPage  # Its library is slow to load.

        headers = {target.address.origin: target.headers for target in targets}
        for url in settings.server_metrics:
            yield "--server-metrics", url, partial(MetricsPage, headers_by_origin=headers, ca_pem=ca_pem)
    if url := settings.prometheus or "":
        yield "--prometheus", url, partial(Containers, selector=settings.prometheus_selector or "", ca_pem=ca_pem)
