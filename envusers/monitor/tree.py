"""Measures a server's process tree, and the machine that it runs on."""

import dataclasses
import json
import math
import os
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import psutil

from envusers.core.server_figures import SERVER_FIGURES

EXACT_PSS_PROCESSES = 32
"""Every sample reads the PSS of at least this many processes, so a tree of this size is always exact."""

PSS_BUDGET_S = 0.05
"""How long a sample of a larger tree spends on PSS, for which the kernel has to walk every page of a process."""


@dataclass(frozen=True)
class TreeSample:
    """One reading. A figure is None if it could not be measured, even for a single process of the tree."""

    rss_bytes: int | None = None
    """Resident memory. Pages that processes share count once for each of them."""
    pss_bytes: int | None = None
    """Resident memory, with shared pages divided among their users. Linux only; an estimate for large trees."""
    cpu_percent: float | None = None
    """CPU use since the previous sample, where 100 is one core."""
    busiest_cpu_percent: float | None = None
    """The same for the busiest single process."""
    cpu_s: float | None = None
    """CPU time since the processes started, with that of children that have exited."""
    children: int | None = None
    """Descendants of the roots that are not roots themselves, zombies included."""
    zombies: int | None = None
    threads: int | None = None
    descriptors: int | None = None
    descriptors_used_ratio: float | None = None
    """Open descriptors over the soft limit, for the root that is closest to its limit."""
    processes: int | None = None
    """Roots and children together."""
    system_cpu_percent: float | None = None
    """The machine's CPU use since the previous sample, where 100 is all cores."""
    system_memory_percent: float | None = None
    system_available_bytes: int | None = None
    cores: int | None = None

    def to_json(self) -> str:
        """Return the sample as one line of JSON."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read a sample back, ignoring figures that other versions add. Raises ValueError if it is not one."""
        document = json.loads(text)
        if not isinstance(document, dict) or "rss_bytes" not in document:
            raise ValueError("not a sample")
        figures = {field.name: document.get(field.name) for field in dataclasses.fields(cls)}
        for name, value in figures.items():
            if value is not None and not (type(value) in (int, float) and 0 <= value < 2**63):
                raise ValueError(f"{name} is not a measurement")
        return cls(**figures)


_COMBINE = {figure.key: figure.combine for figure in SERVER_FIGURES}


def combine(samples: Iterable[TreeSample]) -> TreeSample:
    """Total the samples of replicas: amounts add up, and shares of a limit take the highest.

    A figure that any replica lacks is None, since a partial total would pass for a small one.
    """
    replicas = list(samples)
    figures: dict[str, Any] = {}
    for field in dataclasses.fields(TreeSample):
        values = [getattr(replica, field.name) for replica in replicas]
        if values and None not in values:
            figures[field.name] = _COMBINE.get(field.name, sum)(values)
    return TreeSample(**figures)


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
    """

    def __init__(self, pids: Iterable[int], exclude_pid: int | None = None) -> None:
        self._roots: set[psutil.Process] = set()
        for pid in pids:
            with suppress(psutil.Error, ValueError, OverflowError):
                self._roots.add(psutil.Process(pid))
        self._excluded = {os.getpid(), exclude_pid}
        self._lock = threading.Lock()
        self._cpu = _CpuMeter()
        self._pss = _PssMeter()
        self._system_cpu_s: tuple[float, float] | None = None

    def sample(self) -> TreeSample:
        """Take a sample, blocking meanwhile. Once every root has exited, only the machine's figures are given."""
        with self._lock:
            now_s = time.monotonic()
            readings = {process: reading for process in self._members() if (reading := _read(process))}
            machine = self._sample_machine()
            roots = {root: readings[root] for root in self._roots if root in readings and not readings[root].zombie}
            if not roots:
                return machine
            cpu_s, cpu_percent, busiest_cpu_percent = self._cpu.update(readings, now_s)
            ratios = [_descriptors_used_ratio(root, reading) for root, reading in roots.items()]
            return dataclasses.replace(
                machine,
                rss_bytes=_total(reading.rss_bytes for reading in readings.values()),
                pss_bytes=self._pss.update(readings),
                cpu_percent=cpu_percent,
                busiest_cpu_percent=busiest_cpu_percent,
                cpu_s=cpu_s,
                children=len(readings) - len(roots),
                zombies=sum(reading.zombie for reading in readings.values()),
                threads=_total(reading.threads for reading in readings.values()),
                descriptors=_total(reading.descriptors for reading in readings.values()),
                descriptors_used_ratio=max((ratio for ratio in ratios if ratio is not None), default=None),
                processes=len(readings),
            )

    def _members(self) -> list[psutil.Process]:
        """Return the tree, parents first, from one pass over the machine's processes however many roots there are."""
        children = defaultdict(list)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                children[process.ppid()].append(process)
        members = [root for root in self._roots if root.pid not in self._excluded and root.is_running()]
        seen = self._excluded | {root.pid for root in members}
        for parent in members:
            found = [child for child in children[parent.pid] if child.pid not in seen]
            seen.update(child.pid for child in found)
            members.extend(found)
        return members

    def _sample_machine(self) -> TreeSample:
        # psutil.cpu_percent() keeps its last reading per thread, which is of no use to a pool of threads.
        times = psutil.cpu_times()._asdict()
        total_s = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
        busy_s = total_s - times["idle"] - times.get("iowait", 0)
        before, self._system_cpu_s = self._system_cpu_s, (busy_s, total_s)
        cpu_percent = None
        if before and total_s > before[1]:
            cpu_percent = min(100.0, max(0.0, 100 * (busy_s - before[0]) / (total_s - before[1])))
        memory = psutil.virtual_memory()
        return TreeSample(
            system_cpu_percent=cpu_percent,
            system_memory_percent=memory.percent,
            system_available_bytes=memory.available,
            cores=psutil.cpu_count(),
        )


class _CpuMeter:
    """Keeps the CPU time of a tree whose members come and go.

    When a child is reaped, the kernel adds all of its time to the parent's account. That is how children too brief to
    be seen are counted, but for the others most of it has been counted already.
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

    def update(self, readings: _Readings) -> int | None:
        """Return the PSS of the tree in bytes."""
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
        return round(sum(rss_bytes * ratios.get(process, typical) for process, rss_bytes in resident.items()))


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


def _descriptors_used_ratio(process: psutil.Process, reading: _Reading) -> float | None:
    if reading.descriptors is None or not hasattr(process, "rlimit"):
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
