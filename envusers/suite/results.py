"""A suite's results, as JSON, as JUnit XML and as a table."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal
from xml.etree import ElementTree

from envusers.core.errors import EXIT_CODES, ExitCode
from envusers.core.findings import Finding, RunWarning, outcome_of, verdict_in_words
from envusers.core.records import turn_operations
from envusers.core.text import counted, duration
from envusers.runs.layout import table
from envusers.runs.wording import describe_finding

AttemptVerdict = Literal["pass", "fail", "invalid", "error", "interrupted"]

_EXIT_CODES = {**EXIT_CODES, "error": ExitCode.CANNOT_START}
_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_NOT_RUN = "not run"


@dataclass(frozen=True)
class Attempt:
    verdict: AttemptVerdict
    """This is the run's verdict, or `error` if the run could not start."""
    reasons: list[str]
    directory: str
    """The path is relative to the suite's directory."""
    time_taken: float
    figures: dict[str, Any] | None
    warnings: list[RunWarning] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def verdict_text(self) -> str:
        return verdict_in_words(self.verdict, self.warnings)

    @property
    def sentences(self) -> list[str]:
        """The findings with their remedies, or else why the run has none."""
        return [*map(describe_finding, self.findings)] or self.reasons


@dataclass
class ExperimentResult:
    name: str
    file: str
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return self.attempts[-1].verdict if self.attempts else _NOT_RUN


def figures_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The few figures by which experiments are compared."""
    ops = summary["ops"]
    turns = max((ops[op] for op in turn_operations(ops)), key=lambda calls: calls["count"], default=None)
    return {
        "episodes": summary["episodes"],
        "turns_per_second": summary["turns"]["per_second"],
        "reward_mean": summary["reward"]["mean"],
        "reset_p95_ms": ops["reset"]["ms"]["p95"] if "reset" in ops else None,
        **{f"turn_{statistic}_ms": turns and turns["ms"][statistic] for statistic in ("p50", "p95")},
        "server_cpu_s": summary["server"]["cpu_s"],
    }


def exit_code(results: Sequence[ExperimentResult]) -> ExitCode:
    return max(_EXIT_CODES.get(result.verdict, ExitCode.INVALID) for result in results)


def as_json(results: Sequence[ExperimentResult], time_taken_s: float) -> dict[str, Any]:
    """The keys are those of RLlib's release tests. As there, `failures` also counts attempts before a pass."""
    attempts = [attempt for result in results for attempt in result.attempts]
    last = [result.attempts[-1] for result in results if result.attempts]
    states = Counter("ERROR" if attempt.verdict in ("error", "interrupted") else "TERMINATED" for attempt in attempts)
    states.update("PENDING" for result in results if not result.attempts)
    failures = Counter(result.name for result in results for attempt in result.attempts if attempt.verdict != "pass")
    return {
        "format": 1,
        "time_taken": time_taken_s,
        "trial_states": dict(states),
        "last_update": time.time(),
        "passed": [result.name for result in results if result.verdict == "pass"],
        "failures": dict(failures),
        "not_passed": [result.name for result in results if result.verdict != "pass"],
        "findings": outcome_of({**each, "run": attempt.directory} for attempt in last for each in attempt.findings)[
            "findings"
        ],
        "experiments": [{**asdict(result), "verdict": result.verdict} for result in results],
    }


def as_junit(results: Sequence[ExperimentResult]) -> bytes:
    """Each file is a suite. An experiment that was not run is an error, so that an unfinished suite cannot pass."""
    root = ElementTree.Element("testsuites", name="envusers")
    suites: dict[str, ElementTree.Element] = {}
    for result in results:
        if result.file not in suites:
            suites[result.file] = _child(root, "testsuite", name=result.file)
        _add_case(suites[result.file], result)
    for parent in (root, *suites.values()):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            parent.set(total, str(len(list(parent.iter(tag)))))
        parent.set("time", f"{sum(float(case.attrib['time']) for case in parent.iter('testcase')):.3f}")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _add_case(suite: ElementTree.Element, result: ExperimentResult) -> None:
    seconds = sum(attempt.time_taken for attempt in result.attempts)
    case = _child(suite, "testcase", name=result.name, classname=result.file, time=f"{seconds:.3f}")
    if result.attempts:
        last, properties = result.attempts[-1], _child(case, "properties")
        _child(properties, "property", name="verdict", value=last.verdict_text)
        for warning in last.warnings:
            _child(properties, "property", name=f"warning.{warning['code']}", value=warning["message"])
    if result.verdict != "pass":
        reasons = result.attempts[-1].sentences if result.attempts else ["The suite has not reached this experiment."]
        tag = "failure" if result.verdict == "fail" else "error"
        _child(case, tag, "\n".join(reasons), type=result.verdict, message=" ".join(reasons[:2]))
    lines = (" ".join([f"{each.directory}: {each.verdict_text}.", *each.sentences]) for each in result.attempts)
    _child(case, "system-out", "\n".join(lines))


def _child(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    child = ElementTree.SubElement(parent, tag, {key: _NOT_XML.sub(" ", value) for key, value in attributes.items()})
    child.text = _NOT_XML.sub(" ", text)
    return child


def format_results(results: Sequence[ExperimentResult]) -> Iterator[str]:
    figures = ["episodes ok", "turns/s", "reset p95", "turn p50", "turn p95", "server CPU"]
    rows = [["Experiment", "verdict", *figures]]
    for result in results:
        tries = f" (try {len(result.attempts)})" if len(result.attempts) > 1 else ""
        last = result.attempts[-1].figures if result.attempts else None
        verdict = result.attempts[-1].verdict_text if result.attempts else result.verdict
        rows.append([result.name, verdict + tries, *(_cells(last) if last else ["-"] * len(figures))])
    yield from table(rows, left=2)
    passed = sum(result.verdict == "pass" for result in results)
    yield f"\n{passed} of {counted(len(results), 'experiment')} passed."


def _cells(figures: Mapping[str, Any]) -> list[str]:
    episodes, pace, cpu_s = figures["episodes"], figures["turns_per_second"], figures["server_cpu_s"]
    return [
        f"{episodes['ok']:,}/{episodes['started']:,}",
        "-" if pace is None else f"{pace:,.1f}",
        *(duration(figures[key]) for key in ("reset_p95_ms", "turn_p50_ms", "turn_p95_ms")),
        "-" if cpu_s is None else f"{cpu_s:.2f} s",
    ]
