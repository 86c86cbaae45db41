"""Turns the findings of a preflight's parts into go, no go or cannot tell, with an answer that fits on one screen."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from envusers.core.findings import Finding, Outcome, finding
from envusers.core.text import counted, duration, listed, size
from envusers.studies.base import Conclusion
from envusers.studies.capacity.cost import SessionCost
from envusers.studies.capacity.limit import timeout_advice
from envusers.studies.preflight.causes import joined
from envusers.studies.preflight.idle import ping_timeout_s
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.plan import PARTS, PartName
from envusers.studies.preflight.results import (
    Check,
    PartOutcome,
    PreflightData,
    PreflightResult,
    Status,
    TrainerSetting,
)

STATUS_WORDS: dict[Status, str] = {
    "pass": "passed",
    "fail": "failed",
    "invalid": "could not tell",
    "cut_short": "was cut short",
    "skipped": "was skipped",
    "not_applicable": "does not apply",
}

_DECISIONS = {"pass": "go", "fail": "no_go", "invalid": "cannot_tell"}
_CURED_BY_REPLICAS = {"session_cap", "descriptors", "memory", "blocked_loop"}
_OF_REPEATED_PLAYS = ("rewards_lost", "episodes_unrepeatable")
_NO_SIZE = {
    "server_worn_out",
    "server_lost",
    "server_restarted",
    "server_frozen",
    "rate_limit",
    "leaks_slots",
    "does_not_work",
}
"""After one of these, what the trials held is not a number of sessions that a replica carries."""


def judge(options: PreflightOptions, data: PreflightData) -> Conclusion:
    parts = {name: data.parts.get(name, PartOutcome(skipped=data.cut_short or "it was not reached")) for name in PARTS}
    of_parts = [each for name, part in parts.items() for each in _findings_of(name, part)]
    if any(each["run"].startswith("integrity") and each["code"] in _OF_REPEATED_PLAYS for each in of_parts):
        # Only that part leaves out the episodes that never repeat.
        of_parts = [each for each in of_parts if each["code"] != "rewards_lost" or each["run"].startswith("integrity")]
    if any(each["run"].startswith("capacity") and each["code"] == "episodes_failed" for each in of_parts):
        # That part has looked for what the failures depend on.
        of_parts = [e for e in of_parts if e["code"] != "episodes_failed" or e["run"].startswith("capacity")]
    own = [*data.of_server, *data.findings, *_slow_call(data)]
    # The preflight has seen more than any of its parts.
    seen = {each["code"] for each in own}
    findings = joined([*own, *(each for each in of_parts if each["code"] not in seen)], data.waived)
    deciding = [e for e in findings if e["severity"] in ("fail", "invalid") and e["code"] not in data.waived]
    not_tested = [*(each for part in parts.values() for each in (part.summary or {}).get("not_tested", ()))]
    # A part that a finding kept from being played needs no finding of its own.
    if unfinished := _unfinished(parts):
        if deciding or data.cut_short:
            not_tested.insert(0, unfinished["message"])
        else:
            findings.append(unfinished)
    codes = {each["code"] for each in findings if each["severity"] == "fail"}
    capacity = {} if codes & _NO_SIZE else data.summary_of("capacity")
    result: PreflightResult = {
        "sessions": options.sessions,
        "official_client": data.official_client,
        "checks": [_check(name, part, data) for name, part in parts.items()],
        "replicas": capacity.get("replicas"),
        "sizing": capacity.get("sizing"),
        "session_cost": data.summary_of("capacity").get("session_cost"),
        "step_cost": data.summary_of("step").get("step_cost"),
        "trainer_settings": list(_trainer_settings(data, findings)),
    }
    last_part = next((name for name, part in reversed(data.parts.items()) if part.summary), PARTS[0])

    def with_decision(outcome: Outcome) -> dict[str, Any]:
        named = [
            {**each, "part": each.get("run", last_part).partition("/")[0], "evidence": each["message"]}
            for each in outcome["findings"]
        ]
        return {"decision": _DECISIONS[outcome["verdict"]], "findings": named}

    headlines = {
        verdict: f"{decision.replace('_', ' ').capitalize()} for {counted(options.sessions, 'session')}"
        for verdict, decision in _DECISIONS.items()
    }
    if waived := [e["code"] for e in findings if e["severity"] in ("fail", "invalid") and e["code"] in data.waived]:
        headlines["pass"] += f", with {listed(list(dict.fromkeys(waived)))} waived"
    is_slow = any(each["code"] == "slow_at_target" for each in findings)
    return Conclusion(
        headlines["pass"],
        [
            *_replicas_in_words(capacity, deciding, is_slow),
            *_figures_in_words(result),
            _parts_in_words(result["checks"]),
        ],
        findings,
        result,
        [*not_tested, *data.not_tested],
        is_complete=any(each["severity"] == "fail" for each in deciding),
        headlines=headlines,
        from_outcome=with_decision,
    )


def _findings_of(name: PartName, part: PartOutcome) -> Iterator[Finding]:
    for found in (part.summary or {}).get("findings", ()):
        if found["code"] != "cut_short" and (name, found["code"]) != ("check", "rewards_lost"):
            own: Any = {key: value for key, value in found.items() if key != "waived"}
            yield own | {"run": f"{name}/{found['run']}" if "run" in found else name}


def _slow_call(data: PreflightData) -> Iterator[Finding]:
    if call := data.slow_call:
        yield finding(
            "one_slow_call",
            f"One {call['op']} call took {duration(call['slowest_ms'])}, and the median was "
            f"{duration(call['median_ms'])}. A batch waits for its slowest episode.",
            run=call["run"],
        )


def _why_unfinished(part: PartOutcome) -> str | None:
    """A part may have its answer although it was stopped."""
    has_answer = part.summary and all(each["code"] != "cut_short" for each in part.summary["findings"])
    return part.skipped or (None if has_answer else part.cut_short)


def _unfinished(parts: dict[PartName, PartOutcome]) -> Finding | None:
    by_cause: dict[str, list[PartName]] = {}
    for name, part in parts.items():
        if cause := _why_unfinished(part):
            by_cause.setdefault(cause, []).append(name)
    if not by_cause:
        return None
    sentences = (f"The preflight did not finish {listed(names)}, because {why}." for why, names in by_cause.items())
    found = finding("part_unfinished", " ".join(sentences))
    played = [name for names in by_cause.values() for name in names if parts[name].summary]
    return {**found, "run": played[0]} if played else found


def _check(name: PartName, part: PartOutcome, data: PreflightData) -> Check:
    status: Status
    own = [each for each in (*data.of_server, *data.findings) if each.get("run") == name]
    found = [each for each in (*own, *_findings_of(name, part)) if each["code"] not in data.waived]
    failures, doubts = ([each for each in found if each["severity"] == it] for it in ("fail", "invalid"))
    if part.skipped:
        status, result = "skipped", f"It was skipped, because {part.skipped}."
    elif part.not_applicable:
        status, result = "not_applicable", f"It does not apply, because {part.not_applicable}."
    elif failures:
        status, result = "fail", failures[0]["message"]
    elif why := _why_unfinished(part):
        status, result = "cut_short", f"It was cut short, because {why}."
    elif doubts:
        status, result = "invalid", doubts[0]["message"]
    else:
        status, result = "pass", f"{part.summary['headline']}."
    directory = name if part.summary else None
    return {"name": name, "status": status, "result": result, "seconds": part.seconds, "directory": directory}


def _trainer_settings(data: PreflightData, findings: Sequence[Finding]) -> Iterator[TrainerSetting]:
    capacity, codes = data.summary_of("capacity"), {each["code"] for each in findings}
    # The RL steps play the whole workload, so their slowest calls may be slower than those of the trials.
    advised = list(filter(None, (capacity.get("timeouts"), data.summary_of("step").get("timeouts"))))
    if call := data.slow_call:
        advised.append(timeout_advice({"ops": {call["op"]: {"ms": {"max": call["slowest_ms"]}}}}))
    # How long a stalled call would have taken is not known, so no timeout can be advised.
    if advised and not codes & {"call_stalled", "server_frozen"}:
        for key, what in (("connect_s", "connect"), ("client_s", "reply")):
            seconds = max(each[key] for each in advised)
            advice = f"Set the {what} timeout to at least {seconds:g} s."
            yield {"name": f"{what}_timeout_s", "value": seconds, "advice": advice}
    held = 0 if codes & _NO_SIZE else capacity.get("max_sessions") or 0
    most = min(held, resets["concurrency"]) if (resets := capacity.get("reset_rate")) else held
    if most and (2 * most <= held or "burst_dropped" in codes):
        yield {"name": "reset_concurrency", "value": most, "advice": f"Start at most {most:,} rollouts at once."}
    if fatal_s := ping_timeout_s(idle := data.summary_of("idle").get("idle") or {}):
        # A whole gap that was survived is not safe, because a ping can come at the very start of a block.
        safe_s = math.floor(min(idle["unanswered"]["longest_ping_wait_s"] or 0, fatal_s))
        longer = f" for more than {safe_s} s" if safe_s else ""
        advice = f"Do not block the trainer's event loop{longer}, because unanswered pings end a session."
        yield {"name": "longest_block_s", "value": safe_s, "advice": advice}
    if example := data.summary_of("check").get("reset_data"):
        yield {"name": "reset_data", "value": example, "advice": f"Reset with data like {json.dumps(example)}."}


def _replicas_in_words(capacity: dict[str, Any], deciding: Sequence[Finding], is_slow: bool) -> Iterator[str]:
    if (sizing := capacity.get("sizing")) and (replicas := capacity["replicas"]):
        why = _whether_replicas_help(replicas, deciding, is_slow)
        yield f"Replicas: {replicas:,}. {why}{sizing['sentences'][0]}" + (
            " No trial was that large, so this is an estimate." * sizing["extrapolated"]
        )
    elif sizing and not deciding:
        yield f"Replicas: cannot tell. {' '.join(sizing['sentences'])}"
    elif not deciding:
        yield f"Replicas: cannot tell, because {capacity.get('why_no_sizing') or 'the part capacity gave no result'}."


def _figures_in_words(result: PreflightResult) -> Iterator[str]:
    """Yield a line each for a session's cost, a step's cost and the settings, if they are known."""
    if (cost := result["session_cost"]) and cost["memory_interval_bytes"] and cost["cpu_s"] is not None:
        cpu = duration(cost["cpu_s"] * 1000)
        yield f"Cost per session: {memory_in_words(cost)} of memory, and {cpu} of CPU time for a short episode."
    if step := result["step_cost"]:
        how = "think times shortened to fit" if step["think_shortened"] else "your own think times"
        hours = step["idle_gpu_hours_per_1000_steps"]
        yield (
            f"Cost per step: the env adds {duration(step['env_cost_s'] * 1000)} to an RL step of "
            f"{counted(step['sessions'], 'episode')}, with {how}."
            + (f" That is {hours:,.1f} idle GPU-hours in 1,000 steps." if hours is not None else "")
        )
    if settings := result["trainer_settings"]:
        yield f"Trainer settings: {' '.join(setting['advice'] for setting in settings)}"


def memory_in_words(cost: SessionCost) -> str:
    if (interval := cost["memory_interval_bytes"]) and not interval[0]:
        return f"under {size(interval[1])}"
    return size(cost["memory_bytes"])


def _whether_replicas_help(replicas: int, deciding: Sequence[Finding], is_slow: bool) -> str:
    if deciding and all(each["severity"] == "invalid" for each in deciding):
        return ""
    codes = list(dict.fromkeys(each["code"] for each in deciding))
    if others := [code for code in codes if code not in _CURED_BY_REPLICAS]:
        return f"No number of replicas makes this a go, because they do not cure {listed(others)}. "
    if codes and replicas > 1:
        return f"With {replicas:,} replicas this would be a go, because its only fault is the size of one. "
    how = "its calls slowed down" if is_slow else "with little to spare"
    return f"This server held them all, but {how}. " * (replicas > 1)


def _parts_in_words(checks: Sequence[Check]) -> str:
    by_status = {status: [each["name"] for each in checks if each["status"] == status] for status in STATUS_WORDS}
    words = {"cut_short": "cut short", "skipped": "skipped", "not_applicable": "not applicable"}
    described = (f"{words.get(it, STATUS_WORDS[it])}: {', '.join(names)}" for it, names in by_status.items() if names)
    return f"Parts {'; '.join(described)}."
