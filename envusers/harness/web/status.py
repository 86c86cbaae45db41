"""Describes the state of the latest run, for the banner above Locust's page and for the live page."""

from functools import lru_cache
from typing import TypedDict, cast

from envusers.core.errors import Verdict
from envusers.core.findings import RunWarning, outcome_in_words, verdict_in_words
from envusers.core.results import Summary, TimeRow
from envusers.harness.master.outlook import when_episodes_end
from envusers.harness.master.results import RunResults
from envusers.runs import wording
from envusers.runs.progress import describe_episodes, describe_waiting, is_stalled

_NOTICEABLE_WAIT_S = 1.0


class Status(TypedDict):
    tone: Verdict
    """The verdict whose colour the badge has."""
    badge: str
    headline: str
    target: str
    sentences: list[str]
    warnings: list[RunWarning]


def summary_so_far(results: RunResults) -> Summary:
    """Return the run's summary. It is computed once for each row of the time series, however many pages ask."""
    return results.final or _summary_at(results, results.rows[-1]["t_s"] if results.rows else None)


@lru_cache(maxsize=1)
def _summary_at(results: RunResults, _t_s: float | None) -> Summary:
    return results.summary()


def verdict_so_far(results: RunResults) -> Verdict | None:
    """Return None while it is too early to judge, or while the server seems to have stopped answering."""
    summary = summary_so_far(results)
    if results.final is not None:
        return summary["verdict"]
    measured = summary["turns"]["count"] or summary["episodes"]["ok"] or summary["episodes"]["failed"]
    if not measured or (summary["verdict"] == "pass" and _is_stalled(results)):
        return None
    return summary["verdict"]


def status_of(results: RunResults) -> Status:
    summary, verdict, description = summary_so_far(results), verdict_so_far(results), results.description
    target, warnings = wording.describe_target(description), summary["warnings"] if verdict else []
    tone: Verdict = verdict or "info"
    if results.final is not None:
        badge, headline = outcome_in_words(summary), wording.headline(summary)
        sentences = [*summary["reasons"], *wording.explain_pass(summary), f"The run tested {target}."]
    else:
        badge, headline = f"{verdict_in_words(tone, warnings)} so far" if verdict else "STARTING", f"Testing {target}"
        sentences = [*_waiting(results), *(summary["reasons"] if verdict else []), *_plan(results, summary)]
        if verdict is None and _is_stalled(results):
            tone, badge, headline = "invalid", "WAITING", f"Calls to {target} are going unanswered"
    return Status(tone=tone, badge=badge, headline=headline, target=target, sentences=sentences, warnings=warnings)


def _latest_row(results: RunResults) -> TimeRow | None:
    return cast(TimeRow, results.rows[-1]) if results.rows else None


def _is_stalled(results: RunResults) -> bool:
    return (row := _latest_row(results)) is not None and is_stalled(row, results.measured.tally.ops)


def _waiting(results: RunResults) -> list[str]:
    row = _latest_row(results)
    if row is None or max(row.get("longest_wait_s", {}).values(), default=0) < _NOTICEABLE_WAIT_S:
        return []
    return [describe_waiting(row)]


def _plan(results: RunResults, summary: Summary) -> list[str]:
    description = results.description
    plan = f"It started as {description['plan']}. Episodes: {describe_episodes(description)}."
    any_ended = summary["episodes"]["ok"] or summary["episodes"]["failed"]
    return [plan, *filter(None, [None if any_ended else when_episodes_end(results.setup)])]
