"""Two totals that show what happened between samples. Each rises from 0 at the first sample."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

_MOST_THREADS = 2000
_HIGHEST_RSS = re.compile(rb"^VmHWM:\s*(\d+) kB", re.M)


class WaitMeter:
    """Totals the time in which threads were ready to run and had no core. Only Linux tells that."""

    def __init__(self) -> None:
        self._waited_ns: dict[str, int] = {}
        self._total_ns = 0

    def update(self, pids: Iterable[int]) -> float | None:
        before, self._waited_ns = self._waited_ns, {}
        for path in islice((path for pid in pids for path in _statistics_of_threads(pid)), _MOST_THREADS):
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                self._waited_ns[path] = waited_ns = int(file.read(100).split()[1])
                self._total_ns += max(0, waited_ns - before.get(path, waited_ns))
        return self._total_ns / 1e9 if self._waited_ns else None


class RiseMeter:
    """Totals, over the samples, the most that any one process has grown since the sample before.

    Linux keeps the highest RSS of a process, so a new record counts even if the memory has been freed again.
    """

    def __init__(self) -> None:
        self._before: dict[int, tuple[int, int]] = {}
        self._total_bytes = 0

    def update(self, rss_bytes: Mapping[int, int | None]) -> int:
        now = {pid: (rss, _highest_rss(pid)) for pid, rss in rss_bytes.items() if rss}
        rises = [0]
        for pid in now.keys() & self._before.keys():
            (rss, highest), (rss_before, highest_before) = now[pid], self._before[pid]
            rises.append((highest if highest > highest_before else rss) - rss_before)
        self._before = now
        self._total_bytes += max(rises)
        return self._total_bytes


def _statistics_of_threads(pid: int) -> list[str]:
    with suppress(OSError):
        return [f"/proc/{pid}/task/{thread}/schedstat" for thread in os.listdir(f"/proc/{pid}/task")]
    return []


def _highest_rss(pid: int) -> int:
    with suppress(OSError):
        if found := _HIGHEST_RSS.search(Path(f"/proc/{pid}/status").read_bytes()):
            return int(found[1]) * 1024
    return 0
