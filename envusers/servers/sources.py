"""Chooses where a server's samples come from: its processes on this machine, or sources on other machines."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import psutil

from envusers.core.errors import SetupError
from envusers.core.secrets import without_credentials
from envusers.core.settings import Settings
from envusers.servers.discovery import is_local, listening_at
from envusers.servers.local import Endpoint, LocalReplica, LocalSampler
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

    def __init__(self, settings: Settings, targets: Sequence[Target], owned: Sequence[int] = ()) -> None:
        self.remote: dict[str, Source] = {
            f"--monitor-url {without_credentials(url)}": partial(_read_agent, url) for url in settings.monitor_url
        }
        """Each source by the option that names it."""
        self.first: dict[str, TreeSample] = {}
        """The sample that each remote source gave at the start."""
        for option, read in self.remote.items():
            try:
                self.first[option] = read(True)
            except MonitorError as error:
                raise SetupError(f"{option}: {error}") from None
        self.unseen: tuple[str, str] | None = None
        """The server whose processes were not found, and a clause with the cause and the remedy."""
        for pid in settings.server_pid:
            if not psutil.pid_exists(pid):
                raise SetupError(f"--server-pid {pid}: there is no such process on this machine")
        pids = settings.server_pid or (() if self.remote else owned)
        replicas = _by_pid(pids, targets) if pids or self.remote else self._by_port(targets)
        self.local = LocalSampler(replicas, os.getpid()) if replicas or not self.remote else None
        """With no replica it samples only this machine. It is None if all that is watched is remote."""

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
            replicas[target.address.netloc] = replica = LocalReplica(target.address.netloc, (), _endpoint(target))
            if not replica.roots():
                self.unseen = target.name, "its process was not found: give --server-pid"
                return []
        return list(replicas.values())


def _by_pid(pids: Sequence[int], targets: Sequence[Target]) -> list[LocalReplica]:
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
    return [LocalReplica(name, members, endpoint) for (name, endpoint), members in groups.items()]


def _endpoint(target: Target) -> Endpoint:
    address, port = target.endpoint[1][:2]
    return address, port


def _read_agent(url: str, fresh: bool) -> TreeSample:
    return fetch_sample(url, TIMEOUT_S, fresh=fresh)
