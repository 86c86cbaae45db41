"""The report's sections on what the server and the generator used."""

from collections.abc import Sequence
from dataclasses import dataclass

from envusers.analysis.server import describe_watched
from envusers.core.server_figures import SERVER_FIGURES
from envusers.core.text import counted, duration, size
from envusers.runs.load import SavedRun
from envusers.runs.page import Block, Chart, Mark, Section, Series, Table
from envusers.runs.timeline import CHART_UNITS, TIME_LABEL, Timeline

_FEWEST_SESSIONS = 10
_LEAST_GROWTH_BYTES = 1e6
_LEAST_GROWTH_SHARE = 0.02
_NEAR_PEAK = 0.9
_SEEN_SHARE_OF_PEAK = 0.8
_SETTLING_ROWS = 3
_MOST_POINTS = 1000


@dataclass(frozen=True)
class Rise:
    """Each pair holds the value at the start of the run, and the value when the sessions first neared their peak."""

    sessions: tuple[int, int]
    memory_bytes: tuple[int, int]

    @property
    def bytes_per_session(self) -> float:
        return (self.memory_bytes[1] - self.memory_bytes[0]) / (self.sessions[1] - self.sessions[0])


def first_rise(samples: Sequence[tuple[int, int]], sessions_peak: int) -> Rise | str:
    """Find the first rise in `samples` of (sessions, bytes), or return why they cannot tell what a session costs.

    A line fitted to all samples would mislead, because allocators keep freed memory and leaks grow with time.
    """
    if not samples:
        return "the server's memory was not measured"
    seen_peak = max(sessions for sessions, _ in samples)
    if seen_peak < _SEEN_SHARE_OF_PEAK * sessions_peak:
        return "the sessions closed too soon to be sampled; longer episodes or --hold would show it"
    first = next(i for i, (sessions, _) in enumerate(samples) if sessions >= _NEAR_PEAK * seen_peak)
    # Memory is sampled a little earlier than the sessions are counted.
    settled = samples[first : first + _SETTLING_ROWS]
    (low, low_bytes), (high, high_bytes) = samples[0], map(max, zip(*settled, strict=True))
    if high - low < _FEWEST_SESSIONS:
        return f"that needs at least {_FEWEST_SESSIONS} sessions open at once"
    if high_bytes - low_bytes < max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * low_bytes):
        return f"memory hardly moved when {counted(high - low, 'session')} opened"
    return Rise((low, high), (low_bytes, high_bytes))


def server_section(run: SavedRun, timeline: Timeline) -> Section:
    own = {"sessions": "open", "queued": "queued", "in_flight": "awaiting a reply"}
    series = {
        "Sessions": [timeline.series(("run", key), name) for key, name in own.items()],
        "Throughput": [timeline.series(("run", "turns_per_second"), "turns")],
    }
    units = {"Sessions": "sessions", "Throughput": "a second"}
    for figure in SERVER_FIGURES:
        if figure.chart and timeline.has(key := ("server", figure.key)):
            # A dashed line stays visible where it lies on top of our own count.
            style = "dashed" if figure.chart == "Sessions" else "line"
            series.setdefault(figure.chart, []).append(timeline.series(key, figure.label, style=style))
            units.setdefault(figure.chart, CHART_UNITS[figure.unit][0])
    blocks: list[Block] = [Chart(title, TIME_LABEL, units[title], series[title], shared_x=True) for title in series]
    if (watched := run.summary["server"]["watched"]) and run.summary["server"]["rss_peak_bytes"]:
        blocks.insert(0, f"The figures are those of {describe_watched(watched)}, with all child processes.")
    if timeline.rows_in_a_stretch > 1:
        blocks.append(f"Charts over time show the highest of every {timeline.rows_in_a_stretch} samples.")
    return Section("Server", [*blocks, *_memory(run, timeline)])


def _memory(run: SavedRun, timeline: Timeline) -> list[Block]:
    kind = "pss" if timeline.memory["pss_bytes"] else "rss"
    samples = timeline.memory[f"{kind}_bytes"]
    rise = first_rise(samples, run.summary["sessions"]["peak"])
    peaks = [max(samples), max(samples, key=lambda sample: sample[1])] if samples else []
    shown = sorted({*samples[:: len(samples) // _MOST_POINTS + 1], *peaks})
    series = [Series("samples", [n for n, _ in shown], [round(count / 1e6, 2) for _, count in shown], "markers")]
    if isinstance(rise, str):
        finding = f"This run cannot tell how much memory a session takes: {rise}."
    else:
        series.append(Series("first rise", rise.sessions, [count / 1e6 for count in rise.memory_bytes], "dashed"))
        finding = (
            f"One session costs about {size(rise.bytes_per_session)}: {kind.upper()} went from "
            f"{size(rise.memory_bytes[0])} to {size(rise.memory_bytes[1])} as the sessions first rose from "
            f"{rise.sessions[0]:,} to {rise.sessions[1]:,}. That includes whatever the server loads on first use."
        )
    return [Chart("Memory against sessions", "open sessions", f"{kind.upper()}, MB", series), finding]


def generator_section(run: SavedRun, timeline: Timeline) -> Section:
    generator, limit_ms = run.summary["generator"], run.description["settings"]["max_lag_ms"]
    rows = [
        [
            str(worker["worker"]),
            duration(worker["lag_p99_ms"]),
            duration(worker["lag_max_ms"]),
            duration(worker["cpu_s"] * 1000),
            f"{worker['cpu_peak_percent']:.0f}%" if worker["cpu_peak_percent"] else None,
            size(worker["rss_peak_bytes"] or None),
            Mark("lost", "invalid") if worker["lost"] else "ok",
        ]
        for worker in generator["workers"]
    ]
    rule = f"A p99 above {duration(limit_ms)} makes the run invalid." if limit_ms else "It is not judged in this run."
    header = ["Worker", "lag p99", "lag max", "CPU time", "CPU peak", "RSS peak", "state"]
    lag, cpu = (timeline.series(("generator", key), "worst worker") for key in ("lag_max_ms", "cpu_percent"))
    return Section(
        "Generator",
        [
            f"The generator makes the load. Its lag is how late its timers fire, which shows how busy it is. {rule}",
            *([Table(header, rows)] if rows else []),
            Chart("Longest lag of each second", TIME_LABEL, "ms", [lag]),
            Chart("CPU of the busiest worker", TIME_LABEL, "% of a core", [cpu]),
        ],
    )
