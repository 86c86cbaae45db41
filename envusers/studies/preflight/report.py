"""The page of `envusers preflight`, from the content of `preflight.json`."""

from envusers.core.errors import Verdict
from envusers.core.text import duration
from envusers.runs.page import Link, Mark, Section, Table, Tiles
from envusers.studies.preflight.judge import STATUS_WORDS, memory_in_words
from envusers.studies.preflight.results import PreflightResult

_COLORS: dict[str, Verdict] = {"pass": "pass", "fail": "fail", "not_applicable": "info"}


def sections_of(result: PreflightResult) -> list[Section]:
    checks = [
        [
            Link(check["name"], check["directory"]) if check["directory"] else check["name"],
            Mark(STATUS_WORDS[check["status"]], _COLORS.get(check["status"], "invalid")),
            check["result"],
            f"{check['seconds']:.0f} s",
        ]
        for check in result["checks"]
    ]
    bounds = result["sizing"]["bounds"].items() if result["sizing"] else ()
    limits = [
        [name.replace("_", " "), f"{bound['sessions']:,}", bound["basis"]]
        for name, bound in sorted(bounds, key=lambda pair: pair[1]["sessions"])
    ]
    client = result["official_client"]
    defaults = f"The load used the defaults of {client}." if client else "The load used envusers' own defaults."
    return [
        Section("", [_tiles(result)]),
        Section("Parts", [Table(["Part", "Status", "Result", "Time"], checks), defaults]),
        Section("Limits of a replica", [Table(["Limit", "Sessions", "Because"], limits)] * bool(limits)),
    ]


def _tiles(result: PreflightResult) -> Tiles:
    step, cost, sizing = result["step_cost"], result["session_cost"], result["sizing"]
    replicas = f"{result['replicas']:,}" if result["replicas"] else "-"
    return Tiles(
        [
            ("Replicas", replicas, f"bound by {sizing['bound_by'].replace('_', ' ')}" if sizing else "cannot tell"),
            ("Env cost per step", duration(step["env_cost_s"] * 1000) if step else "-", ""),
            ("Memory per session", memory_in_words(cost) if cost else "-", ""),
            ("CPU per episode", duration(cost["cpu_s"] and cost["cpu_s"] * 1000) if cost else "-", ""),
        ]
    )
