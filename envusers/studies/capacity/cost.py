"""Works out what one session costs the server, apart from what the server needs with no session."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, TypedDict

from envusers.core.text import duration, size
from envusers.servers.sample import TreeSample

_MEMORY_NOISE_BYTES = 1e6
"""A server's memory moves by about this much for reasons other than its sessions."""
_TICK_S = 0.01
"""The kernel reports CPU time in steps of this length."""


class OpenSessions(NamedTuple):
    """What the server used while a number of sessions were open together."""

    sessions: int
    memory_bytes: int
    descriptors_ratio: float | None = None


class CpuUse(NamedTuple):
    """The server's CPU time over a stretch of time in which it played a number of episodes."""

    episodes: int
    cpu_s: float
    elapsed_s: float


@dataclass
class CostReadings:
    at_rest: TreeSample = field(default_factory=TreeSample)
    """A sample from before any load, with the limits of the server's cgroup and machine."""
    unseen_because: str = ""
    """Why the server's processes are not measured, if they are not."""
    open_sessions: list[OpenSessions] = field(default_factory=list)
    """The first reading has no open session. Each later one has more sessions than any run before it had opened."""
    fresh_bytes: int | None = None
    """In a larger study, this is the server's memory before the load of the earlier parts."""
    idle: CpuUse | None = None
    trials: list[CpuUse] = field(default_factory=list)
    resets: CpuUse | None = None
    """The CPU use of the run whose episodes had no turn."""
    most_cores: float | None = None
    """How many cores the server's processes can keep busy. None if they showed no such bound."""


class SessionCost(TypedDict):
    """A figure is None if it was not measured. An interval is a list of its two ends."""

    memory_bytes: int | None
    memory_interval_bytes: list[int] | None
    fixed_memory_bytes: int | None
    cpu_s: float | None
    cpu_interval_s: list[float] | None
    idle_cores: float | None


def session_cost(readings: CostReadings) -> SessionCost:
    memory, memory_interval, fixed = _memory(readings.open_sessions) or (None, None, None)
    if memory_interval and (fresh := readings.fresh_bytes):
        # Sessions first fill the heap that the earlier load has left, so they may take as much as all of the growth.
        first, top = readings.open_sessions[0], readings.open_sessions[-1]
        memory_interval[1] = max(memory_interval[1], (top.memory_bytes - fresh) // top.sessions)
        fixed = min(fixed or 0, fresh)
        if 2 * (top.memory_bytes - first.memory_bytes) < first.memory_bytes - fresh:
            memory, memory_interval[0] = None, 0
    cpu_s, cpu_interval = cpu_per_episode(readings.trials, readings.idle) or (None, None)
    return {
        "memory_bytes": memory,
        "memory_interval_bytes": memory_interval,
        "fixed_memory_bytes": fixed,
        "cpu_s": cpu_s,
        "cpu_interval_s": cpu_interval,
        "idle_cores": readings.idle.cpu_s / readings.idle.elapsed_s if readings.idle else None,
    }


def _memory(points: Sequence[OpenSessions]) -> tuple[int, list[int], int] | None:
    """Return the bytes of one session, their interval, and the fixed bytes.

    The largest size is compared with each size of at most half as many sessions. The estimate is the median of those
    rises per session. The interval covers them all, and the noise in a reading.
    """
    if len(points) < 2:
        return None
    top = points[-1]
    rises = [
        (top.memory_bytes - point.memory_bytes) / (top.sessions - point.sessions)
        for point in points
        if 2 * point.sessions <= top.sessions
    ]
    estimate = max(0.0, median(rises))
    # With no session open, the server may still have held the memory of the one that played alone.
    error = (_MEMORY_NOISE_BYTES + estimate) / top.sessions
    interval = [round(max(0, min(rises) - error)), round(max(0, *rises) + error)]
    return round(estimate), interval, round(max(0, top.memory_bytes - estimate * top.sessions))


def cpu_per_episode(runs: Sequence[CpuUse], idle: CpuUse | None) -> tuple[float, list[float]] | None:
    """Return the CPU time of one episode and its interval, from the runs that are at least half of the largest.

    The interval covers the figure of each of those runs, and the rounding of the kernel's CPU times.
    """
    if not runs or idle is None:
        return None
    large = [run for run in runs if 2 * run.episodes >= max(each.episodes for each in runs)]

    def of_one_episode(run: CpuUse, error_s: float) -> float:
        idle_cores = max(0.0, idle.cpu_s - error_s) / idle.elapsed_s
        return max(0.0, run.cpu_s + error_s - idle_cores * run.elapsed_s) / run.episodes

    estimate = sum(of_one_episode(run, 0) * run.episodes for run in large) / sum(run.episodes for run in large)
    return estimate, [
        min(of_one_episode(run, -_TICK_S) for run in large),
        max(of_one_episode(run, _TICK_S) for run in large),
    ]


def describe_cost(cost: SessionCost, readings: CostReadings, turns: float) -> list[str]:
    """`turns` is the mean number of turns in the episodes that were measured."""
    if readings.unseen_because:
        return [f"What a session costs the server is not measured, because {readings.unseen_because}."]
    sentences = []
    if memory := cost["memory_interval_bytes"]:
        fixed = size(cost["fixed_memory_bytes"])
        sentences.append(
            f"An open session takes {size(cost['memory_bytes'])} of memory ({size(memory[0])} to {size(memory[1])}), "
            f"on top of a fixed {fixed}."
            if memory[0]
            else f"An open session seems to take under {size(memory[1])} of memory, on top of a fixed {fixed}. Memory "
            "that a server has kept from earlier load hides this cost, so measure one that has just started."
        )
    if (cpu := cost["cpu_interval_s"]) and cost["cpu_s"] is not None:
        estimate, low, high = (duration(seconds * 1000) for seconds in (cost["cpu_s"], *cpu))
        idle = f", on top of the {cost['idle_cores']:.0%} of a core that the idle server uses" * bool(
            cost["idle_cores"]
        )
        episode = f"An episode of {turns:.3g} turn{'s' * (turns != 1)}"
        sentences.append(f"{episode} takes {estimate} of CPU time ({low} to {high}){idle}.")
    return sentences
