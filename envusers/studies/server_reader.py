"""Reads the server between a study's runs, when no run is watching it."""

import contextlib
from pathlib import Path

import psutil

from envusers.monitor.remote import MonitorError, fetch_sample
from envusers.monitor.sample import TreeSample, combine
from envusers.monitor.servers import find_servers, is_here, why_unseen
from envusers.monitor.tree import TreeSampler
from envusers.studies.launcher import Launcher

_TIMEOUT_S = 5.0
_RESERVE_SHARE = 0.1
_CGROUP = Path("/sys/fs/cgroup")


class ServerReader:
    """Reads the memory, processes and sessions of a study's servers."""

    def __init__(self, launcher: Launcher) -> None:
        self._targets = launcher.targets
        self._agents = launcher.settings.monitor_url
        self.local = all(map(is_here, self._targets))
        self.remedy = why_unseen(local=self.local)
        pids = self._find(launcher)
        self._sampler = TreeSampler(pids) if pids else None

    def _find(self, launcher: Launcher) -> list[int]:
        if pid := launcher.settings.server_pid or (launcher.bundled and launcher.bundled.pid):
            return [pid]
        return [] if self._agents else find_servers(self._targets)[0]

    def tree(self) -> TreeSample:
        """Every figure is None if the server's processes cannot be seen."""
        try:
            samples = [fetch_sample(url, _TIMEOUT_S) for url in self._agents]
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
        """What the server may still take, leaving a tenth of its machine's memory. None if that is not known."""
        if self.local:
            return _spare_here()
        sample = self.tree()
        if sample.system_available_bytes is None or sample.system_memory_percent is None:
            return None
        total = sample.system_available_bytes / max(0.001, 1 - sample.system_memory_percent / 100)
        return sample.system_available_bytes - _RESERVE_SHARE * total

    def memory_is_short(self) -> bool:
        """Whether a server on this machine must be relieved now. Cheap enough to ask ten times a second."""
        return self.local and _spare_here() < 0


def _spare_here() -> float:
    memory = psutil.virtual_memory()
    spare = memory.available - _RESERVE_SHARE * memory.total
    # In a container the machine's figures are the host's. The limit reads "max" where there is none.
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        spare = min(spare, limit * (1 - _RESERVE_SHARE) - int(used["anon"]) - int(used["shmem"]))
    return spare
