"""Samples the replicas on this machine, and follows each of them through restarts."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import psutil

from envusers.core.server_figures import ReplicaSample
from envusers.servers.discovery import find_listeners
from envusers.servers.sample import TreeSample
from envusers.servers.tree import TreeSampler

Endpoint = tuple[str | None, int]
"""An IP address and a port. An address of None means any address of this machine."""


class LocalReplica:
    """The processes `pids`, or else those that listen at `endpoint`. Once they have gone, their successors there.

    With `counts_workers`, a new worker under the same parent is a restart too. That needs a server with no session at
    the start, because a session's own process may hold the listening socket as a worker does.
    """

    def __init__(
        self, name: str, pids: Iterable[int] = (), endpoint: Endpoint | None = None, *, counts_workers: bool = False
    ) -> None:
        self.name = name
        self.given = _processes(pids)
        self.started_at: float | None = None
        """When its processes were last replaced, in Unix time."""
        self._counts_workers = counts_workers
        self._endpoint = endpoint
        self._listeners: set[psutil.Process] = set()
        self._tops: set[psutil.Process] = set()
        self._workers: set[psutil.Process] = set()
        self.roots()

    def roots(self) -> set[psutil.Process]:
        """The processes whose trees are the replica now. The set is empty while it is down."""
        given = set(filter(is_alive, self.given))
        if not self._listeners or not all(map(is_alive, self._listeners)):
            self._find(given)
        return given or self._listeners

    def _find(self, given: set[psutil.Process]) -> None:
        endpoint = self._endpoint if self._counts_workers or not given else None
        found = _processes(find_listeners(*endpoint)) if endpoint else set()
        if given:
            found = {each for each in found if not given.isdisjoint(_with_ancestors(each))} or given
        self._listeners = found
        if not found:
            return
        tops = {each for each in found if found.isdisjoint(_with_ancestors(each)[1:])}
        workers = found - tops
        lost_a_top = not self._tops or not self._tops <= tops
        new_worker = self._counts_workers and len(workers) == len(self._workers) and workers != self._workers
        if (lost_a_top and tops - self._tops) or new_worker:
            self.started_at = max(each.create_time() for each in found)
            self._tops, self._workers = tops, workers


class LocalSampler:
    """Samples all the replicas as one tree. With none, it still samples the machine. `exclude_pid` is not counted."""

    def __init__(self, replicas: Sequence[LocalReplica], exclude_pid: int | None = None) -> None:
        self.replicas = replicas
        self._exclude_pid = exclude_pid
        self._earlier_kills = 0
        self._watch(self._roots())

    def _roots(self) -> dict[str, set[int]]:
        return {replica.name: {root.pid for root in replica.roots()} for replica in self.replicas}

    def _watch(self, roots: dict[str, set[int]]) -> None:
        self._pids = set[int]().union(*roots.values())
        by_port = not any(replica.given for replica in self.replicas)
        self.tree = TreeSampler(self._pids, self._exclude_pid, found_by_port=by_port)

    def sample(self) -> TreeSample:
        sample, roots = self.tree.sample(), self._roots()
        if not all(map(self.tree.covers, roots.values())):
            self._watch(roots)
            # The old server's cgroup may have just counted the kill that caused the restart.
            self._earlier_kills += sample.oom_kills or 0
            sample = self.tree.sample()
        if self._earlier_kills:
            sample = replace(sample, oom_kills=self._earlier_kills + (sample.oom_kills or 0))
        if self.tree.is_proxy:
            return sample
        each = [
            ReplicaSample(replica.name, self.tree.memory_of(pids), replica.started_at if pids else None)
            for replica, pids in zip(self.replicas, roots.values(), strict=True)
        ]
        return replace(sample, replicas=tuple(each))


def _processes(pids: Iterable[int]) -> set[psutil.Process]:
    found = set()
    for pid in pids:
        with suppress(psutil.Error):
            found.add(psutil.Process(pid))
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _with_ancestors(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.parents()]
    except psutil.Error:
        return [process]
