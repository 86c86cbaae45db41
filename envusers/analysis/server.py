"""Totals the samples of the server, and says when one of its limits explains what a run saw."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from envusers.analysis.stacks import HotLine
from envusers.core.findings import Finding, finding
from envusers.core.server_figures import CUMULATIVE_FIGURES, PEAK_FIGURES, WatchedProcess
from envusers.core.text import amount, duration, listed, size

ServerSummary = Mapping[str, Any]
"""The `server` part of a summary."""

_THROTTLED_RATIO = 0.25
_THROTTLED_S = 0.25
_NEAR_LIMIT = 0.9
_MANY_UNREAPED = 10
_SHARED = "Every process in that cgroup counts against the limit."


@dataclass
class ServerTotals:
    figures: dict[str, Any] = field(default_factory=lambda: dict.fromkeys((*PEAK_FIGURES, *CUMULATIVE_FIGURES)))
    watched: list[WatchedProcess] = field(default_factory=list)
    hot_lines: list[HotLine] | None = None
    """This is None if no stacks were sampled."""
    notes: dict[str, str] = field(default_factory=dict)
    """Sentences on what could not be measured, by topic."""
    _latest: dict[str, float] = field(default_factory=dict)

    def add(self, sample: Mapping[str, Any]) -> None:
        for peak, figure in PEAK_FIGURES.items():
            self._keep_highest(peak, sample.get(figure.key))
        for key in CUMULATIVE_FIGURES:
            if (value := sample.get(key)) is not None:
                # A restart of the server sets a total back, so only its rises are added up.
                self.figures[key] = (self.figures[key] or 0) + max(0, value - self._latest.get(key, value))
                self._latest[key] = value

    def include(self, earlier: ServerSummary) -> None:
        """Merge in an earlier summary of the same run, which may include samples that the time series lacks."""
        for key in self.figures:
            self._keep_highest(key, earlier[key])
        self.watched, self.hot_lines = earlier["watched"], earlier["hot_lines"]

    def _keep_highest(self, key: str, value: float | None) -> None:
        if value is not None:
            self.figures[key] = max(value, self.figures[key] or 0)

    def summarise(self) -> dict[str, Any]:
        """Return the `server` part of the summary."""
        return {
            **self.figures,
            "watched": self.watched,
            "hot_lines": self.hot_lines,
            "stacks_note": self._stacks_note(),
        }

    def _stacks_note(self) -> str | None:
        idle = (
            "The server's stacks were sampled, but its threads were almost always idle, so no line is named. Time "
            "spent in an `await` does not show in a stack."
        )
        return self.notes.get("stacks", idle if self.hot_lines == [] else None)

    def gaps(self) -> Iterator[str]:
        """Yield a note on each thing that was not measured."""
        yield from filter(None, {**self.notes, "stacks": self._stacks_note()}.values())
        if (
            self.figures["rss_peak_bytes"] is not None
            and self.figures["pss_peak_bytes"] is None
            and "pss" not in self.notes
        ):
            yield (
                "The server's PSS was not measured: that needs Linux, and the right to read its processes. Its RSS "
                "counts shared pages once for each process."
            )


def describe_watched(processes: Sequence[WatchedProcess]) -> str:
    return listed([f"{process['name']} (pid {process['pid']})" for process in processes])


def is_throttled(server: ServerSummary) -> bool:
    """Whether the CPU limit held the server back by enough to show in its latency."""
    ratio, throttled_s = server.get("cpu_throttled_peak_ratio") or 0, server.get("cpu_throttled_s") or 0
    return ratio >= _THROTTLED_RATIO and throttled_s >= _THROTTLED_S


def likely_causes(server: ServerSummary) -> list[str]:
    """Return a sentence that names the limits that the server ran into, to follow the reasons of a failed run."""
    hit = {
        "an OOM kill": server.get("oom_kills"),
        "the limit on processes": server.get("tasks_refused"),
        "CPU throttling": is_throttled(server),
    }
    causes = [cause for cause, happened in hit.items() if happened]
    return [f"A likely cause is {listed(causes, 'or')} in the server's cgroup."] if causes else []


def server_warnings(server: ServerSummary) -> Iterator[Finding]:
    if proxies := [process for process in server["watched"] if process["proxy"]]:
        measured = "The server figures are the proxy's" if server["rss_peak_bytes"] else "Nothing was measured"
        yield finding(
            "proxy_watched",
            f"The watched process, {describe_watched(proxies)}, is a proxy and not the server. {measured}, so a leak "
            "or a limit in the server would go unseen.",
        )
    if kills := server["oom_kills"]:
        limit = f", whose memory limit is {size(server['memory_limit_bytes'])}" if server["memory_limit_bytes"] else ""
        yield finding(
            "server_oom_kill",
            f"The kernel killed {kills:,} process{'es' * (kills > 1)} for lack of memory (an OOM kill) in the "
            f"server's cgroup{limit}.",
            count=kills,
        )
    if is_throttled(server):
        yield finding(
            "server_throttled",
            f"The server's cgroup was throttled by its CPU limit of {amount(server['cpu_limit_cores'], 'number')} "
            f"cores, for {duration(server['cpu_throttled_s'] * 1000)} in all and in up to "
            f"{server['cpu_throttled_peak_ratio']:.0%} of the scheduler's periods. That time is part of the "
            f"latencies. {_SHARED}",
        )
    yield from _near_limits(server)
    if (unreaped := server["unreaped_peak"] or 0) >= _MANY_UNREAPED:
        yield finding(
            "server_zombies",
            f"{unreaped:,} children of the server had exited and stayed zombies. Each keeps a process id, and when "
            "those run out the server can start no process or thread.",
        )


def _near_limits(server: ServerSummary) -> Iterator[Finding]:
    descriptors, memory, tasks = (server[f"{name}_used_peak_ratio"] or 0 for name in ("descriptors", "memory", "tasks"))
    if descriptors >= _NEAR_LIMIT:
        yield finding(
            "server_near_limit",
            f"A process of the server used {descriptors:.0%} of the file descriptors that it may open. At the limit "
            "it accepts no connection.",
            remedy="Raise its `ulimit -n`, or look for descriptors that are never closed.",
            about="descriptors",
        )
    if memory >= _NEAR_LIMIT and not server["oom_kills"]:
        yield finding(
            "server_near_limit",
            f"The server's cgroup used {memory:.0%} of its memory limit, so more load may get it killed. {_SHARED}",
            about="memory",
        )
    if tasks >= _NEAR_LIMIT or server["tasks_refused"]:
        state = "ran into" if server["tasks_refused"] else f"used {tasks:.0%} of"
        yield finding(
            "server_near_limit",
            f"The server's cgroup {state} its limit on processes and threads, which counts zombies too.",
            remedy="Raise `pids.max`, which Docker calls --pids-limit.",
            about="tasks",
        )
