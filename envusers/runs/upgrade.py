"""Gives the files of an older envusers the keys of today's, so that no other code has to know of them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from envusers.analysis.failure_causes import FailureCauses
from envusers.analysis.server import ServerTotals
from envusers.core.findings import Finding
from envusers.core.settings import Settings


def upgrade(summary: dict[str, Any], episodes: Callable[[], Iterable[Any]]) -> None:
    """Add what a stored summary lacks. Every value that it has stays as it is."""
    _fill(summary, warnings=[], errors=[], outages=[], tools_left_out=[], stopped_early=False)
    _fill(summary, groups_all_zero=None, replay=None, episode_command=None, by_replica=[], replies={})
    _fill(summary, findings=_findings(summary))
    _fill(summary["replay"] or {}, lost=None, lost_ratio=None)
    _fill(summary["server"], **ServerTotals().summarise())
    for group in (summary["ops"], summary["tools"], *(host["ops"] for host in summary["hosts"].values())):
        for calls in group.values():
            _fill(calls, held_back=0)
    for step in summary["rl_steps"]:
        _fill(step, reward_mean=None, groups_all_zero=None)
    if any("examples" not in row for row in summary["failure_rows"]):
        _describe_causes(summary["failure_rows"], episodes())


def upgrade_description(description: dict[str, Any]) -> None:
    _fill(description, data_digest=None)
    _fill(description["settings"], **Settings().model_dump())
    for user in description["users"]:
        # `compare` takes two runs for the same workload only if their plans have the same words.
        user["plan"] = re.sub(r"uniform (\S+)-\1 s", r"\1 s", user["plan"])


def upgrade_study(summary: dict[str, Any]) -> None:
    _fill(summary, warnings=[], reasons=[], not_tested=[])
    _fill(summary, command_line=None, started_at=None, version=None, workload_plan=None)
    _fill(summary, findings=_findings(summary))
    for found in summary["findings"]:
        # The findings of a preflight had only `evidence`.
        _fill(found, message=found.get("evidence"))


def upgrade_episode(episode: dict[str, Any]) -> dict[str, Any]:
    if failure := episode.get("failure"):
        _fill(failure, code=failure["kind"])
    return episode


def _fill(stored: dict[str, Any], **defaults: Any) -> None:
    for key, value in defaults.items():
        stored.setdefault(key, value)


def _findings(summary: dict[str, Any]) -> list[Finding]:
    """The reasons of a run from before findings had no codes."""
    code = "run_failed" if summary["verdict"] == "fail" else "run_invalid"
    return [
        *(Finding(code=code, severity=summary["verdict"], message=text, remedy="") for text in summary["reasons"]),
        *(Finding(code=e["code"], severity="warning", message=e["message"], remedy="") for e in summary["warnings"]),
    ]


def _describe_causes(rows: list[dict[str, Any]], episodes: Iterable[Any]) -> None:
    """The first release kept neither times nor words with a cause, but its episodes have both."""
    causes = FailureCauses()
    for episode in episodes:
        if episode["outcome"] == "failed" and (failure := episode.get("failure")):
            causes.add(episode, failure)
    described = {(row["phase"], row["kind"], row["reason"]): dict(row) for row in causes.rows()}
    for row in rows:
        _fill(row, **described.get((row["phase"], row["kind"], row["reason"]), {}))
        _fill(row, code=row["kind"], first_s=None, last_s=None, rl_steps=[], rl_step_count=0, examples=[])
