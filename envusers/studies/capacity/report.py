"""The report of `envusers capacity`, from the content of `capacity.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from envusers.core.errors import Verdict
from envusers.core.text import amount, duration, size
from envusers.runs.page import Block, Chart, Color, Link, Mark, Section, Series, Table, Tiles
from envusers.runs.report_stacks import TITLE, hot_line_blocks
from envusers.studies.capacity.judge import CapacityResult
from envusers.studies.capacity.replicas import HEADROOM, BoundName, Sizing
from envusers.studies.capacity.trials import SATURATION

_LOOKS: dict[str, tuple[Color, Verdict]] = {
    "pass": ("green", "pass"),
    "fail": ("red", "fail"),
    "memory": ("orange", "fail"),
    "generator": ("grey", "invalid"),
    "invalid": ("brown", "invalid"),
}
_BOUND_TITLES: dict[BoundName, str] = {
    "measured_limit": "The measured limit",
    "session_cap": "The declared session cap",
    "memory": "Memory",
    "cpu": "CPU",
    "descriptors": "File descriptors",
    "reset_burst": "The burst of resets",
    "largest_trial": "The largest trial",
}


def sections_of(result: CapacityResult) -> list[Section]:
    trials = result["trials"]
    charts = [
        _by_size(trials, "Sessions held", "sessions", "held"),
        _by_size(trials, "Turn latency, p95", "ms", "turn_p95_ms"),
        _by_size(trials, "Server memory, peak", "MB", "memory_bytes", 1e6),
        _by_size(trials, "Server CPU, peak", "% of a core", "cpu_peak_percent"),
    ]
    rows = [
        [
            Link(trial["directory"], trial["directory"]) if trial["directory"] else "not played",
            f"{trial['users']:,}",
            f"{trial['held']:,}",
            duration(trial["turn_p95_ms"]),
            duration(trial["reset_p95_ms"]),
            size(trial["memory_bytes"]),
            Mark(trial["outcome"], _LOOKS[trial["outcome"]][1]),
            " ".join(trial["reasons"][:1]),
        ]
        for trial in trials
    ]
    table = Table(["Run", "Users", "Held", "Turn p95", "Reset p95", "Memory", "Outcome", "Why"], rows)
    steps = [
        [Link(row["directory"], row["directory"]), *(f"{row[key]:,}" for key in ("sessions", "steps", "refused"))]
        for row in result.get("landings", ())
    ]
    lines = hot_line_blocks(result["hot_lines"])
    return [
        Section("", [_tiles(result)]),
        Section("Sessions in one replica", _bounds(result["sizing"])),
        Section(TITLE, [*lines, Table(["Flame graph"], [[Link(SATURATION, SATURATION)]])] if lines else []),
        Section("Trials", [*charts, table] if trials else []),
        Section(
            "Many RL steps of one size", [Table(["Run", "Sessions", "RL steps", "Refused"], steps)] if steps else []
        ),
    ]


def _bounds(sizing: Sizing | None) -> list[Block]:
    if sizing is None:
        return []
    bounds = sorted(sizing["bounds"].items(), key=lambda item: item[1]["sessions"])
    rows = [[_BOUND_TITLES[name], f"{bound['sessions']:,}", bound["basis"]] for name, bound in bounds]
    rule = f"The lowest figure is the answer. Each has {HEADROOM:.0%} headroom, except a session cap and a trial."
    return [rule, Table(["Limit", "sessions", "because"], rows)]


def _tiles(result: CapacityResult) -> Tiles:
    held, resets = result["max_sessions"], result["reset_rate"]
    figures = [
        ("Sessions at once", "-" if held is None else f"{held:,}", "or more" if result["at_least"] and held else ""),
        ("Limit", result["limit"].replace("_", " "), ""),
    ]
    if resets:
        figures.append(("Resets a second", f"{resets['per_second']:,.1f}", "or more" if resets["at_least"] else ""))
    cost = result["session_cost"]
    if memory := cost["memory_interval_bytes"]:
        figures.append(("Memory of a session", size(cost["memory_bytes"]), " to ".join(map(size, memory))))
    if cpu := cost["cpu_interval_s"]:
        ends = " to ".join(amount(seconds, "s") for seconds in cpu)
        figures.append(("CPU time of an episode", amount(cost["cpu_s"], "s"), ends))
    if result["replicas"]:
        figures.append(("Replicas", f"{result['replicas']:,}", f"for {result['target']:,} sessions"))
    return Tiles(figures)


def _by_size(trials: Sequence[Mapping[str, Any]], title: str, unit: str, key: str, scale: float = 1) -> Chart:
    series = []
    for outcome, (color, _) in _LOOKS.items():
        if shown := [trial for trial in trials if trial["outcome"] == outcome and trial[key] is not None]:
            users, values = [trial["users"] for trial in shown], [trial[key] / scale for trial in shown]
            series.append(Series(outcome, users, values, "markers", color))
    return Chart(title, "users", unit, series)
