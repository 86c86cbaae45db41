"""Each figure that is sampled from the server, declared once.

The summary, the thresholds, the Prometheus gauges, the console, the web UI and the report all follow this list. The
public names of a figure are irregular, so each is written out.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from envusers.core.units import Unit


@dataclass(frozen=True)
class ServerFigure:
    key: str
    """Its key in a sample, and so in the rows of the time series."""
    label: str
    unit: Unit = "number"
    combine: Callable[[Iterable[float]], float] = sum
    """This makes one value from the values of several replicas."""
    peak_key: str | None = None
    """The key of its highest value in the summary."""
    threshold: str | None = None
    """The name under which a threshold can judge that peak, after `server.`."""
    gauge: str | None = None
    """Its name in Prometheus, after `envusers_server_`."""
    chart: str | None = None
    """The title of the report's chart that draws it."""
    of_machine: bool = False
    """Whether it describes the server's whole machine."""
    cumulative: bool = False
    """Whether it only ever rises. The summary then has its rise during the run, under the same key."""


class WatchedProcess(TypedDict):
    """A process at the top of the server's tree."""

    name: str
    pid: int
    proxy: bool
    """Whether it is a known reverse proxy or port forwarder, so that the server itself is elsewhere."""


class ReplicaSample(NamedTuple):
    name: str
    memory_bytes: int | None
    started_at: float | None
    """When its processes started, in Unix time. It is None while the replica is down."""


def peak_memory(server: Mapping[str, Any]) -> int | None:
    """The highest PSS in the `server` part of a summary, or the highest RSS where PSS could not be read."""
    peak: int | None = server["pss_peak_bytes"] or server["rss_peak_bytes"]
    return peak


def _count(key: str, label: str, chart: str | None = None, *, judged: bool = True) -> ServerFigure:
    peak = f"{key}_peak"
    return ServerFigure(key, label, peak_key=peak, threshold=peak if judged else None, gauge=key, chart=chart)


def _share(name: str, label: str, chart: str | None = None) -> ServerFigure:
    key = f"{name}_ratio"
    return ServerFigure(key, label, "ratio", max, f"{name}_peak_ratio", gauge=key, chart=chart)


_MEMORY, _CPU, _CHILDREN, _LIMITS = "Server memory", "Server CPU", "Server children", "Limits of the server's cgroup"
SERVER_FIGURES = (
    ServerFigure("pss_bytes", "Memory (PSS)", "bytes", sum, "pss_peak_bytes", "pss_peak", "pss_bytes", _MEMORY),
    ServerFigure("rss_bytes", "Memory (RSS)", "bytes", sum, "rss_peak_bytes", "rss_peak", "rss_bytes", _MEMORY),
    ServerFigure(
        "cpu_percent", "CPU (100% is one core)", "percent", sum, "cpu_peak_percent", "cpu_peak", "cpu_cores", _CPU
    ),
    ServerFigure("busiest_cpu_percent", "CPU of the busiest process", "percent", max, chart=_CPU),
    _count("children", "Child processes", _CHILDREN),
    _count("zombies", "Zombies", _CHILDREN),
    ServerFigure("unreaped", "Zombies that stayed for seconds", peak_key="unreaped_peak"),
    _count("threads", "Threads"),
    _count("descriptors", "Descriptors"),
    _share("descriptors_used", "Share of the descriptor limit"),
    _count("sessions", "Sessions, by its own count", "Sessions", judged=False),
    _count("queue_depth", "Queue depth", "Vector queue depth", judged=False),
    *(
        ServerFigure(
            f"system_{name}_percent",
            label,
            "percent",
            max,
            f"system_{name}_peak_percent",
            gauge=f"machine_{name}_ratio",
            of_machine=True,
        )
        for name, label in (("cpu", "CPU (100% is all cores)"), ("memory", "Memory in use"))
    ),
    ServerFigure("cpu_s", "CPU time, with that of children that have exited", "s", cumulative=True),
    ServerFigure("cpu_waited_s", "Time that its threads waited for a core", "s", cumulative=True),
    ServerFigure("rss_risen_bytes", "Rises of the memory of single processes, added up", "bytes", cumulative=True),
    ServerFigure("processes", "Processes"),
    ServerFigure("system_available_bytes", "Memory available", "bytes", of_machine=True),
    ServerFigure("cores", "Cores", of_machine=True),
    # The rest come from the server's cgroup. They are None where it has no such limit.
    ServerFigure("memory_limit_bytes", "Memory limit", "bytes", min, "memory_limit_bytes"),
    ServerFigure("memory_spare_bytes", "Memory left under the limit", "bytes", min),
    _share("memory_used", "Share of the memory limit", _LIMITS),
    ServerFigure("oom_kills", "Processes killed for lack of memory", cumulative=True),
    ServerFigure("cpu_limit_cores", "CPU limit, in cores", "number", min, "cpu_limit_cores"),
    _share("cpu_throttled", "Share of CPU periods throttled", _LIMITS),
    ServerFigure("cpu_throttled_s", "Time throttled", "s", cumulative=True),
    _share("tasks_used", "Share of the limit on processes", _LIMITS),
    ServerFigure("tasks_refused", "Processes and threads refused", cumulative=True),
)
CUMULATIVE_FIGURES = tuple(figure.key for figure in SERVER_FIGURES if figure.cumulative)
PEAK_FIGURES = {figure.peak_key: figure for figure in SERVER_FIGURES if figure.peak_key}
