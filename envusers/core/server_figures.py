"""Each figure that is sampled from the server, declared once.

The summary, the thresholds, the Prometheus gauges, the console, the web UI and the report all follow this list. The
public names of a figure are irregular, so each is written out.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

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


def _count(key: str, label: str, chart: str | None = None, *, judged: bool = True) -> ServerFigure:
    peak = f"{key}_peak"
    return ServerFigure(key, label, peak_key=peak, threshold=peak if judged else None, gauge=key, chart=chart)


_MEMORY, _CPU, _CHILDREN = "Server memory", "Server CPU", "Server children"
SERVER_FIGURES = (
    ServerFigure("pss_bytes", "Memory (PSS)", "bytes", sum, "pss_peak_bytes", "pss_peak", "pss_bytes", _MEMORY),
    ServerFigure("rss_bytes", "Memory (RSS)", "bytes", sum, "rss_peak_bytes", "rss_peak", "rss_bytes", _MEMORY),
    ServerFigure(
        "cpu_percent", "CPU (100% is one core)", "percent", sum, "cpu_peak_percent", "cpu_peak", "cpu_cores", _CPU
    ),
    ServerFigure("busiest_cpu_percent", "CPU of the busiest process", "percent", max, chart=_CPU),
    _count("children", "Child processes", _CHILDREN),
    _count("zombies", "Zombies", _CHILDREN),
    _count("threads", "Threads"),
    _count("descriptors", "Descriptors"),
    ServerFigure(
        "descriptors_used_ratio",
        "Share of the descriptor limit",
        "ratio",
        max,
        "descriptors_used_peak_ratio",
        gauge="descriptors_used_ratio",
    ),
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
)
PEAK_FIGURES = {figure.peak_key: figure for figure in SERVER_FIGURES if figure.peak_key}
