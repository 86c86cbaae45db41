"""What a run or a study has found. Every verdict, reason and warning is derived from findings here."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from envusers.core.errors import Verdict
from envusers.core.finding_codes import CODES, Severity
from envusers.core.text import counted


class Finding(TypedDict):
    code: str
    severity: Severity
    message: str
    """What was seen, with its figures."""
    remedy: str
    data: NotRequired[dict[str, Any]]
    """The figures for programs. `count` and `of` are added up when the findings of several runs are merged.

    `about` keeps apart the findings of one code that have different subjects, such as two thresholds.
    """
    run: NotRequired[str]
    """The folder of the run that shows it, from the study's folder."""
    waived: NotRequired[Literal[True]]


class RunWarning(TypedDict):
    code: str
    message: str


class Outcome(TypedDict):
    """The keys that every result file has."""

    verdict: Verdict
    reasons: list[str]
    warnings: list[RunWarning]
    findings: list[Finding]


def finding(
    code: str, message: str, *, severity: Severity | None = None, remedy: str = "", run: str | None = None, **data: Any
) -> Finding:
    """The severity and the remedy are those of the catalogue, unless they are given."""
    known = CODES[code]
    found = Finding(code=code, severity=severity or known.severity, message=message, remedy=remedy or known.remedy)
    if data:
        found["data"] = data
    if run:
        found["run"] = run
    return found


def outcome_of(
    findings: Iterable[Finding], *, strict: bool = False, waive: Collection[str] = (), doubts_first: bool = False
) -> Outcome:
    """Put the findings in order, the worst first, and derive the verdict from the first that is not waived.

    With `doubts_first`, `invalid` outranks `fail`. That is right for one run, whose failures may follow from whatever
    made it invalid. In a study, a failure that one run has shown stands whatever happened to the others.
    """
    listed: list[Finding] = [{**each, "waived": True} if each["code"] in waive else each for each in findings]
    codes = dict.fromkeys(each["code"] for each in _deciding(listed, "warning"))
    if strict and codes and "strict" not in waive:
        listed.append(
            finding("strict", f"With --strict any warning is a failure, and these were raised: {', '.join(codes)}.")
        )
    order = ["invalid", "fail"] if doubts_first else ["fail", "invalid"]
    order += ["warning", "note"]
    listed.sort(key=lambda each: ("waived" in each, order.index(each["severity"]), CODES[each["code"]].is_symptom))
    bad = _deciding(listed, "fail", "invalid")
    return {
        "verdict": "pass" if not bad else "fail" if bad[0]["severity"] == "fail" else "invalid",
        "reasons": [each["message"] for each in bad],
        "warnings": [{"code": e["code"], "message": e["message"]} for e in listed if e["severity"] == "warning"],
        "findings": listed,
    }


def _deciding(findings: Iterable[Finding], *severities: Severity) -> list[Finding]:
    return [each for each in findings if each["severity"] in severities and "waived" not in each]


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Make one finding of those that several runs gave with the same code and severity."""
    groups: dict[tuple[str, str, str | None], list[Finding]] = {}
    for each in findings:
        groups.setdefault((each["code"], each["severity"], each.get("data", {}).get("about")), []).append(each)
    return [each for group in groups.values() for each in _merge(group)]


def _merge(group: list[Finding]) -> list[Finding]:
    if len(runs := {each.get("run") for each in group}) == 1:
        return group
    totals: Counter[str] = Counter()
    for each in group:
        totals.update({key: value for key, value in each.get("data", {}).items() if key in ("count", "of")})
    largest = max(group, key=lambda each: each.get("data", {}).get("count", 0))
    total = CODES[largest["code"]].total
    # The parts of a larger study have each merged the findings of their own runs already.
    count = len(runs) + sum(each.get("data", {}).get("runs", 1) - 1 for each in group)
    overall = f"In {count} runs, {total.format_map(totals)}." if total and totals else f"{count} runs showed this."
    where = f" In {largest['run']}:" if "run" in largest else ""
    example = largest.get("data", {}).get("example", largest["message"])
    data = {**largest.get("data", {}), **totals, "runs": count, "example": example}
    return [{**largest, "message": f"{overall}{where} {example}", "data": data}]


def verdict_in_words(verdict: str, warnings: Sequence[RunWarning], waived: int = 0) -> str:
    """The verdict as it is shown everywhere, such as "PASS with 2 warnings"."""
    extras = [counted(count, noun) for count, noun in ((len(warnings), "warning"), (waived, "waived finding")) if count]
    return verdict.upper() + (f" with {' and '.join(extras)}" if extras else "")


def outcome_in_words(outcome: Outcome) -> str:
    """The verdict with its warnings, and with the failures and doubts that --waive has overruled."""
    waived = [each for each in outcome["findings"] if "waived" in each and each["severity"] in ("fail", "invalid")]
    return verdict_in_words(outcome["verdict"], outcome["warnings"], len(waived))


def label_of(found: Finding) -> str:
    """The words that stand before a finding's message, such as "Warning (blame_unclear)"."""
    kind = {"fail": "Failure", "invalid": "Cannot tell", "warning": "Warning", "note": "Note"}[found["severity"]]
    return f"{'Waived' if 'waived' in found else kind} ({found['code']})"
