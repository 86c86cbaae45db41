"""Turns the figures of two runs into findings, and says whether the runs can be compared at all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envusers.analysis.compare.calls import latency_figures
from envusers.analysis.compare.changes import Figure, Kind, Limits, Side
from envusers.analysis.compare.episodes import episode_figures
from envusers.core.findings import Finding, Outcome, finding, outcome_of
from envusers.core.options import flag
from envusers.core.records import turn_operations
from envusers.core.text import amount, counted, listed, one_line

_NAMED_FIGURES = 4
_CODES: dict[Kind, str] = {
    "ratio": "more_errors",
    "returns": "returns_fell",
    "memory": "more_memory",
    "cost": "slower",
    "operation": "slower",
    "tool": "slower",
}
_HEADLINES = {
    "fails_now": "B fails where A does not",
    "more_errors": "B has more failures or errors than A",
    "returns_fell": "B gives lower returns than A",
    "more_memory": "B takes more memory than A",
    "slower": "B is slower than A",
    "not_comparable": "These runs cannot be judged against each other",
    "comparison_unclear": "These runs cannot tell whether B is worse than A",
    "strict": "The comparison has warnings",
}
_WORKLOAD_OPTIONS = (
    "think",
    "reset_data",
    "action",
    "text_field",
    "tool_weights",
    "exclude_tools",
    "allow_destructive",
    "empty_args",
    "replay",
    "official_client",
    "verify",
    "wait",
    "reuse_sessions",
    "abort_style",
    "stop_after_turns",
    "envs_per_user",
    "attach_session",
    "new_connection_per_call",
    "ws_compression",
)


@dataclass(frozen=True)
class Comparison:
    figures: list[Figure]
    outcome: Outcome

    @property
    def headline(self) -> str:
        if self.outcome["verdict"] != "pass":
            return _HEADLINES[self.outcome["findings"][0]["code"]]
        if any("waived" in each and each["severity"] != "warning" for each in self.outcome["findings"]):
            return "Apart from what was waived, nothing was shown to be worse in B"
        return "Nothing was shown to be worse in B than in A"

    def sentences(self) -> Iterator[str]:
        """What moved, apart from what the findings say."""
        if better := [each for each in self.figures if each.change == "better"]:
            yield f"Better: {_described(better)}."
        unclear = [each for each in self.figures if each.change == "unclear" and not each.is_suspect]
        worse = [each for each in unclear if ((each.after or 0) < (each.before or 0)) == (each.kind == "returns")]
        if worse := [each for each in worse if each.kind != "tool"]:
            yield f"Perhaps worse, but noise may be why: {_described(worse)}."

    def not_tested(self) -> list[str]:
        gaps: dict[Kind, str] = {
            "returns": "Returns, because the runs have none.",
            "memory": "The server's memory, because it was not measured in both runs.",
            "cost": "The cost per step, because the runs have no whole RL step.",
        }
        return [gap for kind, gap in gaps.items() if all(each.kind != kind for each in self.figures)]


def compare(a: Side, b: Side, limits: Limits, *, strict: bool = False, waive: Collection[str] = ()) -> Comparison:
    figures = [*episode_figures(a, b, limits), *latency_figures(a, b, limits)]
    findings = [*_obstacles(a, b), *_own_failures(a, b), *_regressions(figures)]
    # Failures often remove later calls. That gap must not hide the regression that caused it.
    if not any(each["severity"] == "fail" and each["code"] not in waive for each in findings):
        findings += [finding("comparison_unclear", gap) for gap in _gaps(figures)]
    return Comparison(figures, outcome_of(findings, strict=strict, waive=waive, doubts_first=True))


def _obstacles(a: Side, b: Side) -> Iterator[Finding]:
    for name, side in (("A", a), ("B", b)):
        if side.summary["verdict"] == "invalid":
            first = side.summary["findings"][0]
            yield finding("not_comparable", f"Run {name} is invalid. {first['message']}", remedy=first["remedy"])
    yield from (finding("not_comparable", words) for words in workload_differences(a.description, b.description))


def _own_failures(a: Side, b: Side) -> Iterator[Finding]:
    if b.summary["verdict"] != "fail":
        return
    first = b.summary["findings"][0]
    if a.summary["verdict"] == "pass":
        yield finding("fails_now", f"Run A passed, and run B failed. {first['message']}", remedy=first["remedy"])
    elif a.summary["verdict"] == "fail":
        yield finding("both_fail", f"Both runs failed by their own verdicts. In B: {first['message']}")


def _regressions(figures: Sequence[Figure]) -> Iterator[Finding]:
    for code in dict.fromkeys(_CODES.values()):
        if worse := [each for each in figures if each.change == "worse" and _CODES[each.kind] == code]:
            yield finding(code, f"Worse: {_described(worse)}.")
    if higher := [each for each in figures if each.change == "higher"]:
        yield finding("returns_rose", f"The same workload earns more: {_described(higher)}.")


def _gaps(figures: Sequence[Figure]) -> Iterator[str]:
    """Yield the reasons why the runs cannot be judged, even though no figure was found to be worse."""
    medians = [each for each in figures if each.statistic == "p50"]
    if missing := [each.subject for each in medians if each.change == "missing"]:
        yield f"Run B has no answered call of {', '.join(missing)}, which run A has."
    ops = {each.subject: each.change for each in medians if each.kind == "operation"}
    if not missing and not any(
        ops[op] in ("unchanged", "unclear", "better", "worse") for op in turn_operations(ops) or ops
    ):
        yield "There are too few calls to compare."
    if suspects := [each for each in figures if each.is_suspect and each.change != "worse"]:
        yield f"Much worse, but these runs cannot tell that from noise: {_described(suspects)}."


def _described(figures: Sequence[Figure]) -> str:
    named = [
        f"{one_line(each.name, 60)} from {shown(each, each.before)} to {shown(each, each.after)}"
        for each in figures[:_NAMED_FIGURES]
    ]
    return listed(named + [counted(len(figures) - len(named), "more figure")] * (len(figures) > len(named)))


def shown(figure: Figure, value: float | None) -> str:
    return f"{value:.4g}" if figure.unit == "number" and value is not None else amount(value, figure.unit)


def workload_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each way in which two `run.json` ask for different loads. Seeds and hosts may differ."""

    def workload(description: Mapping[str, Any]) -> dict[str, Any]:
        users = (f"{user['name']} ({user['protocol']}, {user['plan']})" for user in description["users"])
        options = {flag(name): description["settings"][name] or None for name in _WORKLOAD_OPTIONS}
        return {"the plan": description["plan"], "the users": ", ".join(users), **options}

    def given(value: object) -> str:
        return "not given" if value is None else "given" if value is True else one_line(value, 120)

    before, after = workload(a), workload(b)
    if before == after and len({a["data_digest"], b["data_digest"]} - {None}) > 1:
        return ["The workloads differ in the content of the data files."]
    return [
        f"The workloads differ in {name}. A: {given(before[name])}. B: {given(after[name])}."
        for name in before
        if before[name] != after[name]
    ]
