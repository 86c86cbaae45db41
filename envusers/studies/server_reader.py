"""Reads the server between a study's runs, when no run is watching it."""

import os

import psutil

from envusers.servers.cgroups import Cgroup
from envusers.servers.remote import MonitorError, fetch_sample
from envusers.servers.sample import TreeSample, combine
from envusers.servers.servers import find_servers, is_here, why_unseen
from envusers.servers.tree import TreeSampler
from envusers.studies.launcher import Launcher

_TIMEOUT_S = 5.0
_RESERVE_SHARE = 0.1


class ServerReader:
    """Reads the memory, processes and sessions of a study's servers."""

    def __init__(self, launcher: Launcher) -> None:
        self._targets = launcher.targets
        self._agents = launcher.settings.monitor_url
        self.local = all(map(is_here, self._targets))
        self.remedy = why_unseen(local=self.local)
        given = launcher.settings.server_pid or (launcher.bundled and launcher.bundled.pid)
        pids = [given] if given else [] if self._agents else find_servers(self._targets)[0]
        self._sampler = TreeSampler(pids, found_by_port=not given) if pids else None
        if self._sampler and any(process["proxy"] for process in self._sampler.watched):
            self.remedy = "a proxy listens on its port: give the server's own process with --server-pid"
        self._cgroups = (self._sampler.cgroups if self._sampler else []) or [Cgroup(os.getpid())]

    def tree(self, *, fresh: bool = False) -> TreeSample:
        """Every figure is None if the server cannot be seen. Unless `fresh`, an agent's sample may be a second old."""
        try:
            samples = [fetch_sample(url, _TIMEOUT_S, fresh=fresh) for url in self._agents]
        except MonitorError:
            return TreeSample()
        return combine([*samples, self._sampler.sample()] if self._sampler else samples)

    def slots(self) -> tuple[int | None, int | None]:
        """The slots that are taken and the most there are, as far as `/stats` says."""
        answers = [target.get_json("/stats", _TIMEOUT_S) for target in self._targets]

        def total(key: str) -> int | None:
            counts = [answer[key] for answer in answers if isinstance(answer, dict) and type(answer.get(key)) is int]
            return sum(counts) if len(counts) == len(answers) else None

        return total("total_sessions"), total("max_sessions")

    def spare_bytes(self) -> float | None:
        """What the server may still take, leaving a tenth of its machine's memory and of its cgroup's limit."""
        if self.local:
            return self._spare_here()
        sample = self.tree()
        if sample.system_available_bytes is None or sample.system_memory_percent is None:
            return None
        total = sample.system_available_bytes / max(0.001, 1 - sample.system_memory_percent / 100)
        spare = sample.system_available_bytes - _RESERVE_SHARE * total
        if sample.memory_limit_bytes is None or sample.memory_spare_bytes is None:
            return spare
        return min(spare, sample.memory_spare_bytes - _RESERVE_SHARE * sample.memory_limit_bytes)

    def memory_is_short(self) -> bool:
        """Whether a server on this machine is nearly out of memory. This is cheap enough to call ten times a second."""
        return self.local and self._spare_here() < 0

    def _spare_here(self) -> float:
        memory = psutil.virtual_memory()
        room = [(memory.total, memory.total - memory.available)]
        room += [each for group in self._cgroups for each in group.memory_room()]
        return min(limit * (1 - _RESERVE_SHARE) - used for limit, used in room)
