"""Measures a server's process tree, and the machine that it runs on."""

import dataclasses
import math
import os
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from envusers.servers.cgroups import Cgroup
from envusers.servers.discovery import describe_processes
from envusers.servers.meters import RiseMeter, WaitMeter
from envusers.servers.sample import TreeSample, combine

EXACT_PSS_PROCESSES = 32
"""Every sample reads the PSS of at least this many processes, so a tree of this size is always exact."""

PSS_BUDGET_S = 0.05
"""How long a sample of a larger tree spends on PSS, for which the kernel has to walk every page of a process."""

UNREAPED_AFTER_S = 2.0
"""Every child is a zombie for a moment. One that stays so for this long counts as unreaped."""

_SHORTEST_INTERVAL_S = 0.25
"""The kernel counts CPU time in ticks of 10 ms, so a percentage over less time than this would be too rough."""


@dataclass
class _Reading:
    """One process at one moment."""

    zombie: bool
    rss_bytes: int | None = 0
    threads: int | None = 0
    descriptors: int | None = 0
    own_cpu_s: float | None = None
    reaped_cpu_s: float = 0.0


_Readings = dict[psutil.Process, _Reading]  # A Process is keyed by pid and start time, so a reused pid is a new key.


class TreeSampler:
    """Samples the processes ``pids`` and all their descendants.

    The sampling process is never counted. Nor is ``exclude_pid``, or what it started unless that is in ``pids``.
    If the processes were ``found_by_port`` and one is a proxy, they are named but not measured.
    """

    def __init__(self, pids: Iterable[int], exclude_pid: int | None = None, *, found_by_port: bool = False) -> None:
        self._roots: set[psutil.Process] = set()
        for pid in pids:
            with suppress(psutil.Error, ValueError, OverflowError):
                self._roots.add(psutil.Process(pid))
        self._given = {root.pid for root in self._roots}
        self._children: dict[int, list[int]] = {}
        self._memory: dict[int, int | None] = {}
        self.watched = tuple(describe_processes(self._roots))
        self.is_proxy = found_by_port and any(process["proxy"] for process in self.watched)
        if self.is_proxy:
            self._roots.clear()
        groups = [Cgroup(root.pid) for root in self._roots]
        self.cgroups = list({group.folders: group for group in groups}.values())
        self._sampled_at_s = -math.inf
        self._excluded = {os.getpid(), exclude_pid}
        self._lock = threading.Lock()
        self._cpu = _CpuMeter()
        self._pss = _PssMeter()
        self._waits, self._rises = WaitMeter(), RiseMeter()
        self._zombie_since_s: dict[psutil.Process, float] = {}
        self._system_cpu_s: tuple[float, float] | None = None

    def sample(self) -> TreeSample:
        """Take a sample, blocking meanwhile. Once every root has exited, the tree's own figures are None."""
        with self._lock:
            now_s = time.monotonic()
            too_soon, self._sampled_at_s = now_s - self._sampled_at_s < _SHORTEST_INTERVAL_S, now_s
            sample = self._take(now_s)
        rates: dict[str, Any] = dict.fromkeys(
            ("cpu_percent", "busiest_cpu_percent", "system_cpu_percent", "cpu_throttled_ratio")
        )
        return dataclasses.replace(sample, **rates) if too_soon else sample

    def covers(self, pids: Iterable[int]) -> bool:
        """Whether these processes were given, or were in the tree at the latest sample."""
        return all(pid in self._given or pid in self._memory for pid in pids)

    def memory_of(self, pids: Iterable[int]) -> int | None:
        """The memory of these processes and their descendants at the latest sample."""
        tree = [pid for pid in pids if pid in self._memory]
        for parent in tree:
            tree += self._children.get(parent, ())
        return _total(self._memory[pid] for pid in set(tree) if pid in self._memory) or None

    def _take(self, now_s: float) -> TreeSample:
        readings = {process: reading for process in self._processes() if (reading := _read(process))}
        machine = self._sample_machine()
        roots = {root: readings[root] for root in self._roots if root in readings and not readings[root].zombie}
        pss = self._pss.update(readings)
        self._memory = {each.pid: pss.get(each, 0) if pss else read.rss_bytes for each, read in readings.items()}
        if not roots:
            return machine
        cpu_s, cpu_percent, busiest_cpu_percent = self._cpu.update(readings, now_s)
        ratios = [_descriptors_used_ratio(process, reading) for process, reading in readings.items()]
        self._zombie_since_s = {
            process: self._zombie_since_s.get(process, now_s) for process, reading in readings.items() if reading.zombie
        }
        return dataclasses.replace(
            machine,
            rss_bytes=_total(reading.rss_bytes for reading in readings.values()),
            pss_bytes=sum(pss.values()) if pss else None,
            cpu_limit_cores=min(filter(None, (machine.cpu_limit_cores, _allowed_cores(readings))), default=None),
            cpu_percent=cpu_percent,
            busiest_cpu_percent=busiest_cpu_percent,
            cpu_s=cpu_s,
            cpu_waited_s=self._waits.update(process.pid for process in readings),
            rss_risen_bytes=self._rises.update({each.pid: read.rss_bytes for each, read in readings.items()}),
            children=len(readings) - len(roots),
            zombies=len(self._zombie_since_s),
            unreaped=sum(now_s - since_s >= UNREAPED_AFTER_S for since_s in self._zombie_since_s.values()),
            threads=_total(reading.threads for reading in readings.values()),
            descriptors=_total(reading.descriptors for reading in readings.values()),
            descriptors_used_ratio=max((ratio for ratio in ratios if ratio is not None), default=None),
            processes=len(readings),
        )

    def _processes(self) -> list[psutil.Process]:
        """Return the tree, parents first, from one pass over the machine's processes however many roots there are."""
        children = defaultdict(list)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                children[process.ppid()].append(process)
        tree = [root for root in self._roots if root.pid not in self._excluded and root.is_running()]
        seen = self._excluded | {root.pid for root in tree}
        self._children = {}
        for parent in tree:
            self._children[parent.pid] = [child.pid for child in children[parent.pid]]
            found = [child for child in children[parent.pid] if child.pid not in seen]
            seen.update(child.pid for child in found)
            tree.extend(found)
        return tree

    def _sample_machine(self) -> TreeSample:
        """Read the machine and the server's cgroups, which outlast its processes."""
        # psutil.cpu_percent() keeps its last reading per thread, which is of no use to a pool of threads.
        times = psutil.cpu_times()._asdict()
        total_s = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
        busy_s = total_s - times["idle"] - times.get("iowait", 0)
        before, self._system_cpu_s = self._system_cpu_s, (busy_s, total_s)
        cpu_percent = None
        if before and total_s > before[1]:
            cpu_percent = min(100.0, max(0.0, 100 * (busy_s - before[0]) / (total_s - before[1])))
        memory = psutil.virtual_memory()
        limits: list[dict[str, Any]] = [group.read() for group in self.cgroups]
        return dataclasses.replace(
            combine(TreeSample(**figures) for figures in limits),
            watched=self.watched,
            system_cpu_percent=cpu_percent,
            system_memory_percent=memory.percent,
            system_available_bytes=memory.available,
            cores=psutil.cpu_count(),
        )


class _CpuMeter:
    """Totals the CPU time of a tree in which processes start and exit.

    When a child is reaped, the kernel adds all of its time to the parent's account. That counts a child that
    lives only between two samples. For any other child, most of that time was already counted, and is subtracted.
    """

    def __init__(self) -> None:
        self._previous: _Readings = {}
        self._previous_at_s = math.inf
        self._total_s = 0.0
        self._unreaped_s = 0.0

    def update(self, readings: _Readings, now_s: float) -> tuple[float | None, float | None, float | None]:
        """Return the total seconds, and the percent of a core used by the tree and by its busiest process."""
        if any(reading.own_cpu_s is None and not reading.zombie for reading in readings.values()):
            return None, None, None
        own_s, reaped_s = [], 0.0
        for process, reading in readings.items():
            before = self._previous.pop(process, _Reading(zombie=False))
            own_s.append(max(0.0, (reading.own_cpu_s or 0) - (before.own_cpu_s or 0)))
            reaped_s += max(0.0, reading.reaped_cpu_s - before.reaped_cpu_s)
        departed_s = sum((gone.own_cpu_s or 0) + gone.reaped_cpu_s for gone in self._previous.values())
        used_s = sum(own_s) + max(0.0, reaped_s - departed_s - self._unreaped_s)
        # A child reaped during this pass shows in its parent's account in the next one, or else never will.
        self._unreaped_s = min(departed_s, max(0.0, departed_s + self._unreaped_s - reaped_s))
        self._total_s += used_s
        elapsed_s = now_s - self._previous_at_s
        self._previous, self._previous_at_s = dict(readings), now_s
        if elapsed_s <= 0:
            return self._total_s, None, None
        return self._total_s, 100 * used_s / elapsed_s, 100 * max(own_s) / elapsed_s


class _PssMeter:
    """Totals PSS in bounded time.

    Each sample reads the processes whose PSS is the stalest. The others count as their present RSS times the PSS/RSS
    ratio that they last had, or the tree's median ratio if they have not been read yet.
    """

    def __init__(self) -> None:
        self._ratios: dict[psutil.Process, float | None] = {}  # Stalest first; None where it cannot be read.

    def update(self, readings: _Readings) -> dict[psutil.Process, int] | None:
        """Return the PSS of each process in bytes."""
        resident = {process: reading.rss_bytes for process, reading in readings.items() if reading.rss_bytes}
        if not psutil.LINUX or any(reading.rss_bytes is None for reading in readings.values()):
            return None
        self._ratios = {process: ratio for process, ratio in self._ratios.items() if process in resident}
        unread = [process for process in resident if process not in self._ratios]
        # The stalest few go first, or a steady flow of new children would keep the old ones from being read again.
        known = list(self._ratios)
        queue = known[: EXACT_PSS_PROCESSES // 4] + unread + known[EXACT_PSS_PROCESSES // 4 :]
        deadline_s = time.monotonic() + PSS_BUDGET_S
        for count, process in enumerate(queue):
            if count >= EXACT_PSS_PROCESSES and time.monotonic() > deadline_s:
                break
            self._ratios.pop(process, None)
            try:
                self._ratios[process] = process.memory_full_info().pss / resident[process]
            except psutil.NoSuchProcess:
                del resident[process]
            except (psutil.AccessDenied, OSError, AttributeError):
                self._ratios[process] = None
        ratios = {process: ratio for process, ratio in self._ratios.items() if ratio is not None}
        if not ratios or len(ratios) < len(self._ratios):
            return None
        typical = statistics.median(ratios.values())
        return {process: round(rss_bytes * ratios.get(process, typical)) for process, rss_bytes in resident.items()}


def _read(process: psutil.Process) -> _Reading | None:
    """Return what can be learnt about a process, or None if it has gone."""
    reading = _Reading(zombie=False)
    try:
        with process.oneshot():
            with suppress(psutil.AccessDenied):
                reading.zombie = process.status() == psutil.STATUS_ZOMBIE
            with suppress(psutil.AccessDenied):
                times = process.cpu_times()
                reading.own_cpu_s = times.user + times.system
                reading.reaped_cpu_s = times.children_user + times.children_system
            if not reading.zombie:
                reading.rss_bytes = _unless_denied(lambda: process.memory_info().rss)
                reading.threads = _unless_denied(process.num_threads)
            # A process on its way out has no memory left, and Linux denies its descriptors even to its owner.
            if reading.rss_bytes != 0:
                reading.descriptors = _unless_denied(process.num_fds) if psutil.POSIX else None
    except psutil.ZombieProcess:
        return _Reading(zombie=True, own_cpu_s=reading.own_cpu_s, reaped_cpu_s=reading.reaped_cpu_s)
    except psutil.NoSuchProcess:
        return None
    return reading


def _allowed_cores(processes: Iterable[psutil.Process]) -> int | None:
    """How many cores they may run on, if `taskset` or a cpuset has made that fewer than the machine has."""
    cores: set[int] = set()
    for process in processes:
        with suppress(psutil.Error, AttributeError):  # macOS has no affinity.
            cores.update(process.cpu_affinity())
        if len(cores) == psutil.cpu_count():
            return None
    return len(cores) or None


def _descriptors_used_ratio(process: psutil.Process, reading: _Reading) -> float | None:
    if not reading.descriptors or not hasattr(process, "rlimit"):
        return None
    try:
        soft_limit, _ = process.rlimit(psutil.RLIMIT_NOFILE)
    except psutil.Error:
        return None
    return reading.descriptors / soft_limit if soft_limit > 0 else None


def _unless_denied(measure: Callable[[], int]) -> int | None:
    try:
        return measure()
    except psutil.AccessDenied:
        return None


def _total(figures: Iterable[int | None]) -> int | None:
    total = 0
    for figure in figures:
        if figure is None:
            return None
        total += figure
    return total
