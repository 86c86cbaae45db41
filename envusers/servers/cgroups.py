"""Reads the limits that Linux control groups (v1 and v2) put on a process, and how often it has hit them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_NO_LIMIT_BYTES = 2**60
"""Version 1 writes a number near 2**63 where there is no memory limit."""


class Cgroup:
    """The groups of the process `pid`. A limit on a group's ancestor applies too, so the tightest one counts.

    The groups are looked up once, so that they can still be read after the kernel has killed the process.
    """

    def __init__(self, pid: int, proc: Path = Path("/proc")) -> None:
        groups, mounts = _text(proc / str(pid) / "cgroup"), _text(proc / "self" / "mountinfo")
        self.folders = tuple(_folders(name, groups, mounts) for name in ("memory", "cpu", "pids"))
        """For each controller, the folder of the process's group and then those of its ancestors."""
        self._memory, self._cpu, self._pids = self.folders
        self._counters: dict[tuple[Path, str], int] = {}
        self._totals: dict[str, float] = {}

    def read(self) -> dict[str, float | None]:
        """Return the figures by their names in a sample. Events are counted from the first reading."""
        return {**self._read_memory(), **self._read_cpu(), **self._read_tasks()}

    def memory_room(self) -> list[tuple[int, int]]:
        """Return each memory limit with the bytes that count against it, leaving out cache that can be dropped."""
        room = []
        for folder in self._memory:
            stat = _pairs(folder / "memory.stat")
            limits = [_number(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
            # This also covers ancestors that are hidden from a container.
            limit = _least([*limits, stat.get("hierarchical_memory_limit")])
            used = _least(_number(folder / name) for name in ("memory.current", "memory.usage_in_bytes"))
            if limit and limit < _NO_LIMIT_BYTES and used is not None:
                cache = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
                room.append((int(limit), max(0, int(used) - cache)))
        return room

    def _read_memory(self) -> dict[str, float | None]:
        room = self.memory_room()
        kills = [self._rise(folder, "oom_kill", "memory.events", "memory.oom_control") for folder in self._memory]
        # A container's group is removed when the container dies. In version 2, its parent has counted the kill too.
        nearest = next((count for count in kills if count is not None), None)
        own_group_was_read = bool(self._memory) and (self._memory[0], "oom_kill") in self._counters
        oom_kills = self._add("oom_kills", nearest if own_group_was_read else None)
        if kills and kills[0] is None:
            self._counters.pop((self._memory[0], "oom_kill"), None)  # The parent's later kills are not the server's.
        return {
            "memory_limit_bytes": _least(limit for limit, _ in room),
            "memory_spare_bytes": _least(max(0, limit - used) for limit, used in room),
            "memory_used_ratio": max((used / limit for limit, used in room), default=None),
            "oom_kills": oom_kills,
        }

    def _read_cpu(self) -> dict[str, float | None]:
        quotas = {folder: cores for folder in self._cpu if (cores := _quota_cores(folder))}
        ratios, throttled_s = [], []
        for folder in quotas:
            periods, throttled, microseconds, nanoseconds = (
                self._rise(folder, key, "cpu.stat")
                for key in ("nr_periods", "nr_throttled", "throttled_usec", "throttled_time")
            )
            if periods is not None and throttled is not None:
                ratios.append(throttled / max(1, periods))
                throttled_s.append((microseconds or 0) / 1e6 + (nanoseconds or 0) / 1e9)
        return {
            "cpu_limit_cores": _least(quotas.values()),
            "cpu_throttled_ratio": max(ratios, default=None),
            "cpu_throttled_s": self._add("cpu_throttled_s", max(throttled_s, default=None)),
        }

    def _read_tasks(self) -> dict[str, float | None]:
        limits = {folder: most for folder in self._pids if (most := _number(folder / "pids.max"))}
        ratios = [(_number(folder / "pids.current") or 0) / most for folder, most in limits.items()]
        # Kernels differ in whether they count a refusal in the process's own group or in the one with the limit.
        refusals = [self._rise(folder, "max", "pids.events") for folder in {*self._pids[:1], *limits}]
        refused = max((count for count in refusals if count is not None), default=None)
        return {"tasks_used_ratio": max(ratios, default=None), "tasks_refused": self._add("tasks_refused", refused)}

    def _rise(self, folder: Path, key: str, *files: str) -> int | None:
        """Return how much a counter has risen since the last reading, or None if none of `files` has it."""
        for name in files:
            if (count := _pairs(folder / name).get(key)) is not None:
                before, self._counters[folder, key] = self._counters.get((folder, key), count), count
                return max(0, count - before)
        return None

    def _add(self, name: str, rise: float | None) -> float | None:
        if rise is not None:
            self._totals[name] = self._totals.get(name, 0) + rise
        return self._totals.get(name)


def _folders(controller: str, groups: str, mounts: str) -> tuple[Path, ...]:
    """Return no folders if the controller is not mounted, or the group is outside what is mounted here."""
    paths = {
        name: PurePosixPath(fields[2])
        for fields in (line.split(":", 2) for line in groups.splitlines())
        for name in fields[1].split(",")
    }
    # Version 2 has one line, with no controller. A controller that has a line of its own belongs to version 1.
    version_1 = controller in paths
    if (group := paths.get(controller if version_1 else "")) is None or ".." in group.parts:
        return ()
    for root, mount_point in _mounts(mounts, controller if version_1 else None):
        if group.is_relative_to(root):
            inside = group.relative_to(root)
            return tuple(mount_point / each for each in (inside, *inside.parents))
    return ()


def _mounts(mountinfo: str, controller: str | None) -> Iterator[tuple[str, Path]]:
    """Yield the top group and the mount point of each mount of a version 1 controller, or of version 2 for None."""
    for line in mountinfo.splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if filesystem[0] == ("cgroup" if controller else "cgroup2") and (
            controller is None or controller in filesystem[-1].split(",")
        ):
            yield mount[3], Path(mount[4])


def _quota_cores(folder: Path) -> float | None:
    words = _text(folder / "cpu.max").split() or [_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    with suppress(ValueError, ZeroDivisionError):  # No quota is "max" in version 2, and -1 in version 1.
        quota, period = map(int, words)
        return quota / period if quota > 0 else None
    return None


def _least(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None


def _pairs(path: Path) -> dict[str, int]:
    lines = (line.partition(" ") for line in _text(path).splitlines())
    return {key: int(value) for key, _, value in lines if value.isdecimal()}
