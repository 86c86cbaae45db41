"""The page of `envusers preflight`, from the content of `preflight.json`."""

from envusers.core.errors import Verdict
from envusers.core.text import duration, size
from envusers.runs.page import Mark, Section, Table, Tiles
from envusers.studies.preflight.judge import SEVERITY_WORDS, STATUS_WORDS, figures_in_words
from envusers.studies.preflight.results import PreflightResult

_COLORS: dict[str, Verdict] = {"pass": "pass", "fail": "fail", "warning": "info", "not_applicable": "info"}


def sections_of(result: PreflightResult) -> list[Section]:
    findings = [
        [_mark(SEVERITY_WORDS[each["severity"]], each["severity"]), each["evidence"], each["remedy"], each["part"]]
        for each in result["findings"]
    ]
    checks = [
        [
            check["name"],
            _mark(STATUS_WORDS[check["status"]], check["status"]),
            check["result"],
            f"{check['seconds']:.0f} s",
            check["directory"] and f"{check['directory']}/report.html",
        ]
        for check in result["checks"]
    ]
    bounds = (
        sorted(result["sizing"]["bounds"].items(), key=lambda pair: pair[1]["sessions"]) if result["sizing"] else []
    )
    limits = [[name.replace("_", " "), f"{bound['sessions']:,}", bound["basis"]] for name, bound in bounds]
    client = result["official_client"]
    return [
        Section("", [_tiles(result)]),
        Section("Findings", [Table(["", "Evidence", "Remedy", "Part"], findings) if findings else "There are none."]),
        Section(
            "Size, cost and settings",
            [*figures_in_words(result), *[Table(["Limit", "Sessions in a replica", "Because"], limits)] * bool(limits)],
        ),
        Section(
            "Parts",
            [
                Table(["Part", "Status", "Result", "Time", "Its own report"], checks),
                f"The load used the defaults of {client}." if client else "The load used envusers' own defaults.",
            ],
        ),
    ]


def _mark(text: str, kind: str) -> Mark:
    return Mark(text, _COLORS.get(kind, "invalid"))


def _tiles(result: PreflightResult) -> Tiles:
    step, cost, sizing = result["step_cost"], result["session_cost"], result["sizing"]
    replicas = f"{result['replicas']:,}" if result["replicas"] else "-"
    return Tiles(
        [
            ("Replicas", replicas, f"bound by {sizing['bound_by'].replace('_', ' ')}" if sizing else "cannot tell"),
            ("Env cost per step", duration(step["env_cost_s"] * 1000) if step else "-", ""),
            ("Memory per session", size(cost["memory_bytes"]) if cost else "-", ""),
            ("CPU per episode", duration(cost["cpu_s"] and cost["cpu_s"] * 1000) if cost else "-", ""),
        ]
    )
