"""Declares `envusers tune`, and makes its page."""

from typing import Any

from envusers.core.text import amount, size
from envusers.runs.page import Chart, Color, Link, Section, Series, Table
from envusers.studies.base import Study
from envusers.studies.options import SHAPE_OPTIONS
from envusers.studies.tune.drive import THINK_S, TURNS, TuneData, drive
from envusers.studies.tune.judge import TuneResult, judge
from envusers.studies.tune.options import TuneOptions


def _name(trial: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in trial["values"].items())


def _sections(result: TuneResult) -> list[Section]:
    trials = result["trials"]

    def points(name: str, color: Color, *, best: bool) -> Series:
        shown = [e for e in trials if e["cost_core_s"] is not None and (e["values"] == result["best"]) == best]
        steps_s, costs = ([each[key] for each in shown] for key in ("step_s", "cost_core_s"))
        return Series(name, steps_s, costs, "markers", color, [f"{_name(e)}: {e['outcome']}" for e in shown])

    series = [points("the best", "green", best=True), points("others", "grey", best=False)]
    rows = [
        [
            Link(_name(each), each["run"]) if each["run"] else _name(each),
            "confirmed" if each["confirmed"] else each["outcome"],
            *(amount(each[key], "s") for key in ("step_s", "cpu_s")),
            size(each["memory_bytes"]),
            each["why"] or "",
        ]
        for each in trials
    ]
    chart = Chart("Cost and speed", "seconds for an RL step", "core-seconds for an RL step", series, wide=True)
    table = Table(["Settings", "outcome", "RL step", "CPU for a step", "memory", "why"], rows)
    return [Section("Trials", [chart, table] if trials else [])]


STUDY = Study[TuneOptions, TuneData](
    name="tune",
    description="Start the server, or the Python env, with each combination of the values of --vary. Find the "
    "cheapest that carries --sessions within the thresholds and with right rewards, and confirm it.",
    epilog="With no --threshold, an RL step may take a tenth longer than with the quickest settings. Unless given, "
    f"episodes have up to {TURNS[1]} turns and think for {THINK_S[0]} to {THINK_S[1]} s. Exit codes: 0 some settings "
    "were confirmed, 1 none carries the load, 2 could not start, 3 cannot tell.",
    options=TuneOptions,
    controlled={
        **dict.fromkeys(SHAPE_OPTIONS, "it plays RL steps with every session open"),
        **dict.fromkeys(("server_pid", "monitor_url"), "it starts and watches each server itself"),
        "users": "give the sessions as --sessions",
    },
    most_users=None,
    data=TuneData,
    drive=drive,
    judge=judge,
    report=_sections,
)
