"""Reads the results of a preflight's parts as findings, each with its evidence and its remedy. This does no I/O."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envusers.analysis.stacks import describe_line
from envusers.core.failures import remedy_for
from envusers.core.text import counted, duration, listed, one_line
from envusers.studies.check.judge import describe_idle
from envusers.studies.preflight.drive import HARD_LIMITS
from envusers.studies.preflight.plan import PARTS, USUAL_GAP_S, PartName
from envusers.studies.preflight.remedies import LEAK_REMEDIES, REMEDIES
from envusers.studies.preflight.results import Finding, PreflightData, Severity

Summary = Mapping[str, Any]

_SEVERITIES = ("fail", "invalid", "warning")
_CONSEQUENCES = ("episodes_failed", "part_failed", "part_invalid")
_USUAL_PING_TIMEOUT_S = 20
_LEAST_LINE_SHARE = 0.2
_FEWEST_ZEROS = 30
_FEWEST_EARNED = 5
_CHANCE = 1e-6


def findings_of(data: PreflightData, sessions: int) -> list[Finding]:
    """Return the findings, worst first. One that several parts made is listed once."""
    found = [finding for name in PARTS for finding in _of_part(name, data, sessions)]
    found += [*_lost_rewards(data.rewards), *_slow_call(data)]
    # The causes that the later parts name come before the failed episodes that follow from them.
    found.sort(key=lambda each: (_SEVERITIES.index(each["severity"]), each["code"] in _CONSEQUENCES))
    first: dict[object, Finding] = {}
    for finding in found:
        first.setdefault(finding["code"] if finding["severity"] != "invalid" else finding["evidence"], finding)
    return list(first.values())


def severities_of(name: PartName, data: PreflightData, sessions: int) -> set[Severity]:
    """Return the severities of one part's findings."""
    return {finding["severity"] for finding in _of_part(name, data, sessions)}


def _of_part(name: PartName, data: PreflightData, sessions: int) -> Iterator[Finding]:
    part = data.parts.get(name)
    if part is None or (summary := part.summary) is None:
        return
    readers = {
        "check": lambda: _check(summary),
        "capacity": lambda: _capacity(summary, part.evidence, part.failed_run, sessions),
        "step": lambda: _step(summary),
        "integrity": lambda: _integrity(summary),
        "soak": lambda: _soak(summary, part.evidence),
        "idle": lambda: _idle(summary, data.workload.think_long_s if data.workload else 0),
    }
    own = list(readers[name]())
    yield from own
    reasons = " ".join(summary["reasons"][:2])
    if summary["verdict"] == "fail" and not any(finding["severity"] == "fail" for finding in own):
        if part.failed_run:
            yield _failed_episodes(part.failed_run, name)
        else:
            yield _finding("fail", "part_failed", name, f"The part {name} failed. {reasons}")
    elif summary["verdict"] == "invalid" and not part.cut_short:
        yield _finding("invalid", "part_invalid", name, f"The part {name} cannot tell. {reasons}")
    # That sessions were still open when a part was stopped says nothing about the server.
    unproven = ["silent_sessions_kept"] if part.cut_short else []
    for warning in summary.get("warnings", ()):
        if warning["code"] not in ("stopped_early", *unproven, *(finding["code"] for finding in own)):
            yield _finding("warning", warning["code"], name, warning["message"])


def _finding(severity: Severity, code: str, part: PartName, evidence: str, remedy: str = "") -> Finding:
    remedy = remedy or REMEDIES.get(code, "See the report of the part {part}, and this warning in docs/verdicts.md.")
    return {
        "severity": severity,
        "code": code,
        "part": part,
        "evidence": evidence,
        "remedy": remedy.replace("{part}", part),
    }


def _check(summary: Summary) -> Iterator[Finding]:
    if summary["verdict"] == "fail":
        yield _finding("fail", "does_not_work", "check", " ".join(summary["reasons"]))


def _capacity(
    summary: Summary, sentences: Sequence[str], failed_trial: Summary | None, sessions: int
) -> Iterator[Finding]:
    held, limit = summary["max_sessions"], summary["limit"]
    if held is None or summary["at_least"] or limit == "crash" or held >= sessions:
        return
    hot_lines = (line for line in summary["hot_lines"] or [] if line["share"] >= _LEAST_LINE_SHARE)
    lines = [f"It spends {line['share']:.0%} of its time at {describe_line(line)}." for line in hot_lines]
    cause = " ".join([*sentences[:1], *(lines[:1] or sentences[1:2])])
    evidence = f"The server holds {held:,} of the {counted(sessions, 'session')}. {cause}"
    if limit in HARD_LIMITS:
        yield _finding("fail", limit, "capacity", evidence)
    elif failed_trial:
        yield _failed_episodes(failed_trial, "capacity")
    elif not held:
        yield _finding("fail", "part_failed", "capacity", evidence)
    else:
        # The trials think for less time than most workloads, so the part `step` shows what this costs.
        think = duration(summary["workload"]["think_mean_s"] * 1000)
        slower = f"With think times of {think}, calls slowed down above {counted(held, 'session')}."
        yield _finding("warning", "slow_at_target", "capacity", f"{slower} {cause}")


def _step(summary: Summary) -> Iterator[Finding]:
    if summary["verdict"] != "fail":
        return
    if missed := [each for each in summary["thresholds"] if not each["passed"]]:
        evidence = listed([f"{each['threshold']} ({each['shown']})" for each in missed])
        yield _finding("fail", "threshold_missed", "step", f"The RL steps missed {evidence}.")
    elif summary["failure_rows"]:
        yield _failed_episodes(summary, "step")


def _failed_episodes(summary: Summary, part: PartName) -> Finding:
    row, episodes = max(summary["failure_rows"], key=lambda row: row["count"]), summary["episodes"]
    words = next((each["detail"] for each in summary["failed_episodes"] if each["reason"] == row["reason"]), "")
    in_burst = row["phase"] in ("connect", "reset") and row["kind"] in ("connect", "disconnected")
    when = "When they all started at once, " if in_burst else ""
    share = "" if row["count"] == episodes["failed"] else f", {row['count']:,} of them"
    evidence = (
        f"{when}{episodes['failed']:,} of {counted(episodes['started'], 'episode')} failed{share} in "
        f"{row['phase']}: {row['reason']}{words and f' ({one_line(words, 160)})'}."
    )
    code = "burst_dropped" if in_burst else "episodes_failed"
    return _finding("fail", code, part, evidence, remedy_for(row["code"], row["phase"]))


def _integrity(summary: Summary) -> Iterator[Finding]:
    if summary["foreign_markers"]:
        yield _finding("fail", "shared_state", "integrity", " ".join(summary["reasons"][:2]))
    elif summary["mismatches"] and summary["verdict"] == "fail":
        kind = "rewards_differ" if "replay" in summary else (summary["mismatch_example"] or {}).get("kind")
        yield _finding("fail", kind if kind in REMEDIES else "replies_differ", "integrity", summary["reasons"][0])
    elif summary.get("kept_state"):
        yield _finding("fail", "state_kept", "integrity", summary["reasons"][0])


def _soak(summary: Summary, sentences: Sequence[str]) -> Iterator[Finding]:
    for leak, sentence in zip(summary["leaks"], sentences, strict=False):
        resource = leak["resource"]
        yield _finding("fail", f"leaks_{resource}", "soak", sentence, LEAK_REMEDIES[resource])
    unclear = [name for name, finding in summary["resources"].items() if finding["status"] == "unclear"]
    if unclear and summary["verdict"] == "info":
        evidence = f"The soak saw {listed(unclear)} grow, but unevenly or less and less, as in a warm-up."
        yield _finding("warning", "growth_unclear", "soak", evidence)


def _idle(summary: Summary, think_long_s: float) -> Iterator[Finding]:
    for way, found in (summary["idle"] or {}).items():
        if (fatal_s := found["shortest_fatal_s"]) is None:
            continue
        if way != "unanswered":
            severe = fatal_s <= max(USUAL_GAP_S, think_long_s)
            yield _finding("fail" if severe else "warning", "idle_sessions_die", "idle", describe_idle(way, found))
        elif fatal_s <= _USUAL_PING_TIMEOUT_S and ping_timeout_s(summary):
            yield _finding("warning", "short_ping_timeout", "idle", describe_idle(way, found))


def ping_timeout_s(idle: Summary) -> float | None:
    """Return the shortest gap that ended a session only because its pings went unanswered."""
    fatal_s = {way: found["shortest_fatal_s"] or math.inf for way, found in (idle.get("idle") or {}).items()}
    unanswered_s: float = fatal_s.pop("unanswered", math.inf)
    return unanswered_s if unanswered_s < min(fatal_s.values(), default=math.inf) else None


def _lost_rewards(rewards: Sequence[tuple[int, float]]) -> Iterator[Finding]:
    """Notice that every reward has been 0 since some point, although episodes of the same lengths earned before."""
    last = max((position for position, (_, reward) in enumerate(rewards) if reward), default=-1)
    before, since = rewards[: last + 1], rewards[last + 1 :]
    played, earned = Counter(turns for turns, _ in before), Counter(turns for turns, reward in before if reward)
    # Adding one to the count keeps a length that was played only a few times from being taken as sure to earn.
    chance = math.prod(1 - earned[turns] / (played[turns] + 1) for turns, _ in since)
    if len(since) >= _FEWEST_ZEROS and earned.total() >= _FEWEST_EARNED and chance < _CHANCE:
        evidence = (
            f"Rewards stopped with no error: {earned.total():,} of the first {counted(len(before), 'episode')} earned "
            f"one, and all {len(since):,} after them got 0."
        )
        yield _finding("fail", "rewards_stopped", "step", evidence)


def _slow_call(data: PreflightData) -> Iterator[Finding]:
    if data.stall:
        evidence = f"The part {data.stall[0]} was stopped when {data.stall[1]}. A batch waits for its slowest episode."
        yield _finding("invalid", "call_stalled", data.stall[0], evidence)
    elif call := data.slow_call:
        evidence = (
            f"One {call['op']} call took {duration(call['slowest_ms'])}, and the median was "
            f"{duration(call['median_ms'])}. A batch waits for its slowest episode."
        )
        yield _finding("warning", "one_slow_call", call["part"], evidence)
