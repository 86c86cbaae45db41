"""Describes the state of the latest run, for the banner above Locust's page and for the live page."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import TypedDict

from envusers.analysis.thresholds import Threshold
from envusers.core.errors import Verdict
from envusers.core.findings import Finding, Outcome, label_of, outcome_in_words, outcome_of
from envusers.core.results import Summary, ThresholdResult
from envusers.core.text import listed
from envusers.harness.master.estimates import when_episodes_end
from envusers.harness.master.results import RunResults
from envusers.harness.web.form_words import in_the_forms_words
from envusers.protocols.registry import protocol_of
from envusers.runs import wording
from envusers.runs.progress import describe_episodes, describe_waiting, is_stalled

_NOTICEABLE_WAIT_S = 2.0
_SHOWN_NOTES = 2
_TONES: dict[str, Verdict] = {"fail": "fail", "invalid": "invalid", "warning": "invalid", "note": "info"}


class ShownFinding(TypedDict):
    tone: Verdict
    label: str
    text: str


class Status(TypedDict):
    tone: Verdict
    """The verdict whose colour the badge has."""
    badge: str
    headline: str
    hosts: str
    sentences: list[str]
    findings: list[ShownFinding]


def summary_so_far(results: RunResults) -> Summary:
    """Return the run's summary. It is computed once for each row of the time series, however many pages ask."""
    return results.final or _summary_at(results, results.rows[-1]["t_s"] if results.rows else None)


@lru_cache(maxsize=1)
def _summary_at(results: RunResults, _t_s: float | None) -> Summary:
    summary = results.summary()
    # The run goes on adding to its own list, which would no longer match the other figures.
    return {**summary, "rl_steps": [*summary["rl_steps"]]}


def status_of(results: RunResults) -> Status:
    summary, description = summary_so_far(results), results.description
    target = wording.describe_target(description)
    outcome: Outcome = summary
    if results.final is not None:
        tone, badge, headline = summary["verdict"], outcome_in_words(summary), wording.headline(summary)
        sentences = [*wording.explain_pass(summary), f"The run tested {target}."]
    else:
        undecided = undecided_thresholds(results)
        outcome, sentences = _outcome_so_far(results, undecided), [*_progress(results, undecided)]
        tone, badge = _badge_so_far(results, outcome, undecided)
        headline = f"Calls to {target} are going unanswered" if badge == "WAITING" else f"Testing {target}"
    if replay := summary["replay"]:
        logs = listed([path.rstrip("/").rpartition("/")[2] for path in results.prepared.settings.replay[:3]])
        compared = replay["compared"] or results.final
        sentences.append(f"Replay of {logs}: " + (wording.describe_replay(replay) if compared else "no reward yet."))
    return Status(
        tone=tone,
        badge=badge,
        headline=headline,
        hosts=", ".join(dict.fromkeys(host for user in description["users"] for host in user["hosts"])),
        sentences=[*sentences, *summary["notes"][:_SHOWN_NOTES]],
        findings=[*map(_shown, outcome["findings"])],
    )


def _shown(found: Finding) -> ShownFinding:
    text = f"{found['message']} {in_the_forms_words(found['remedy'])}".strip()
    return {"tone": "info" if "waived" in found else _TONES[found["severity"]], "label": label_of(found), "text": text}


def undecided_thresholds(results: RunResults) -> list[ThresholdResult]:
    """Return the thresholds that are not met, but only for want of data or time, while the run is under way."""
    if results.final is not None:
        return []
    pairs = zip(results.prepared.thresholds, summary_so_far(results)["thresholds"], strict=True)
    return [
        result for threshold, result in pairs if not result["passed"] and _may_come_right(threshold, result["value"])
    ]


def _may_come_right(threshold: Threshold, value: float | None) -> bool:
    # Until they end, the episodes under way count as incomplete.
    if value is None or threshold.name == "episodes.incomplete":
        return True
    return value <= threshold.limit and not threshold.comparison.startswith("<")


def _outcome_so_far(results: RunResults, undecided: list[ThresholdResult]) -> Outcome:
    """Judge the run without the findings that hold only if it stops now."""
    texts, settings = {each["threshold"] for each in undecided}, results.prepared.settings
    findings = [
        each
        for each in summary_so_far(results)["findings"]
        if each["code"] != "strict"
        and each.get("data", {}).get("about") not in texts
        and (each["code"] != "nothing_measured" or _any_ended(results))
    ]
    return outcome_of(findings, strict=settings.strict, waive=settings.waive, doubts_first=True)


def _badge_so_far(results: RunResults, outcome: Outcome, undecided: list[ThresholdResult]) -> tuple[Verdict, str]:
    if outcome["verdict"] != "pass":
        return outcome["verdict"], f"{outcome_in_words(outcome)} so far"
    if results.rows and is_stalled(results.rows[-1], results.measured.tally.ops):
        return "invalid", "WAITING"
    if is_silent(results) or _has_overdue_calls(results):
        return "info", "WAITING"
    if any(each["code"] == "nothing_measured" for each in summary_so_far(results)["findings"]):
        return "info", "STARTING"
    return ("info", "UNDECIDED") if undecided else ("pass", f"{outcome_in_words(outcome)} so far")


def _any_ended(results: RunResults) -> bool:
    episodes = summary_so_far(results)["episodes"]
    return bool(episodes["ok"] or episodes["failed"])


def is_silent(results: RunResults) -> bool:
    """Whether a call has waited for seconds, in which no other call was answered."""
    recent = [*islice(reversed(results.rows), 2)]
    return bool(_long_waits_s(results)) and not any(row["ops"] for row in recent)


def _long_waits_s(results: RunResults) -> dict[str, float]:
    waits_s = results.rows[-1]["longest_wait_s"] if results.rows else {}
    return {op: waited_s for op, waited_s in waits_s.items() if waited_s > _NOTICEABLE_WAIT_S}


def _has_overdue_calls(results: RunResults) -> bool:
    usual_s = {op: (calls.ms.percentile(99) or 0) / 1000 for op, calls in results.measured.tally.ops.items()}
    return any(waited_s > 2 * usual_s.get(op, 0) for op, waited_s in _long_waits_s(results).items())


def _progress(results: RunResults, undecided: list[ThresholdResult]) -> Iterator[str]:
    description = results.description
    if _long_waits_s(results):
        yield describe_waiting(results.rows[-1])
    if undecided:
        yield f"Not met yet: {listed(['{threshold} ({shown})'.format_map(each) for each in undecided])}."
    titles = listed([*dict.fromkeys(protocol_of(each.client_class).title for each in results.prepared.user_classes)])
    yield f"It started as {description['plan']}, and speaks {titles}. Episodes: {describe_episodes(description)}."
    if not _any_ended(results) and (estimate := when_episodes_end(results.prepared)):
        yield estimate
