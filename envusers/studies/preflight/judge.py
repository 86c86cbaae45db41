"""Turns the findings of a preflight into go, no go or cannot tell, and writes the answer that fits on one screen."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envusers.core.errors import Verdict
from envusers.core.text import counted, duration, listed, one_line, size
from envusers.studies.base import Findings
from envusers.studies.capacity.limit import timeout_advice
from envusers.studies.capacity.replicas import BoundName, Sizing
from envusers.studies.check.idle_connection import describe_idle_connection
from envusers.studies.preflight.findings import findings_of, ping_timeout_s, severities_of
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.plan import PARTS, PartName
from envusers.studies.preflight.remedies import REMEDIES
from envusers.studies.preflight.results import (
    Check,
    Finding,
    Part,
    PreflightData,
    PreflightResult,
    Status,
    StepCost,
    TrainerSetting,
)
from envusers.workload.tools import describe_left_out

SEVERITY_WORDS = {"fail": "No go", "invalid": "Cannot tell", "warning": "Warning"}
STATUS_WORDS: dict[Status, str] = {
    "pass": "passed",
    "fail": "failed",
    "invalid": "could not tell",
    "cut_short": "was cut short",
    "skipped": "was skipped",
    "not_applicable": "does not apply",
}
BOUND_WORDS: dict[BoundName, str] = {
    "measured_limit": "the limit that the trials reached",
    "session_cap": "its session cap",
    "memory": "its memory",
    "cpu": "its CPU time",
    "descriptors": "its file descriptors",
    "reset_burst": "its rate of resets",
}

_SHOWN_FINDINGS = 5
_SHOWN_EVIDENCE = 400


def judge(options: PreflightOptions, data: PreflightData) -> Findings:
    checks = [_check(name, data, options.sessions) for name in PARTS]
    findings = findings_of(data, options.sessions)
    if data.server_lost:
        findings.insert(0, _server_lost(data, data.server_lost))
    causes = sum(finding["severity"] == "fail" or finding["code"] == "call_stalled" for finding in findings)
    findings[causes:causes] = _unfinished(data, already_failed=causes > 0)
    worst = findings[0]["severity"] if findings else "warning"
    verdict: Verdict = "pass" if worst == "warning" else worst
    if verdict == "pass" and findings and options.strict:
        verdict = "fail"
    capacity = data.summary_of("capacity") or {}
    result: PreflightResult = {
        "decision": "go" if verdict == "pass" else "no_go" if verdict == "fail" else "cannot_tell",
        "sessions": options.sessions,
        "official_client": data.official_client,
        "checks": checks,
        "findings": findings,
        "replicas": capacity.get("replicas"),
        "sizing": capacity.get("sizing"),
        "session_cost": capacity.get("session_cost"),
        "step_cost": _step_cost(data),
        "trainer_settings": list(_trainer_settings(data, findings)),
        "not_tested": list(_not_tested(data)),
    }
    headline = f"{result['decision'].replace('_', ' ').capitalize()} for {counted(options.sessions, 'session')}"
    reasons = [finding["evidence"] for finding in findings if finding["severity"] == worst]
    warnings = {finding["code"]: finding["evidence"] for finding in findings if finding["severity"] == "warning"}
    return Findings(verdict, headline, [f"{headline}.", *_screen(result)], reasons, result, warnings)


def _server_lost(data: PreflightData, sentence: str) -> Finding:
    last = [name for name, part in data.parts.items() if not part.skipped][-1]
    remedy = REMEDIES["server_lost"]
    return {"severity": "fail", "code": "server_lost", "part": last, "evidence": sentence, "remedy": remedy}


def _check(name: PartName, data: PreflightData, sessions: int) -> Check:
    part = data.parts.get(name, Part(skipped=data.cut_short))
    severities = severities_of(name, data, sessions)
    status: Status
    if part.skipped:
        status, result = "skipped", f"It was skipped, because {part.skipped}."
    elif part.summary is None or (part.cut_short and "fail" not in severities):
        status, result = "cut_short", f"It was cut short, because {part.cut_short}."
    elif not part.applies:
        status, result = "not_applicable", "This protocol has no session to keep alive."
    else:
        status = "fail" if "fail" in severities else "invalid" if "invalid" in severities else "pass"
        result = _describe(name, part.summary, data)
        result += f" It was cut short, because {part.cut_short}." if part.cut_short else ""
    directory = None if part.summary is None else f"{name}/run" if name == "step" else name
    return {"name": name, "status": status, "result": result, "seconds": part.seconds, "directory": directory}


def _describe(name: PartName, summary: Mapping[str, Any], data: PreflightData) -> str:
    """Say what a part found, and how far it looked."""
    if name == "step":
        episodes = summary["episodes"]
        return f"{episodes['ok']:,} of {counted(episodes['started'], 'episode')} were ok."
    if name == "idle" and summary["idle"]:
        return f"Idle gaps of up to {next(iter(summary['idle'].values()))['rungs'][-1]['gap_s']:g} s were tried."
    if name == "idle" and (connection := summary["idle_connection"]):
        return describe_idle_connection(connection)
    if name == "capacity" and summary["max_sessions"]:
        return f"The server held {counted(summary['max_sessions'], 'session')} at once without slowing down."
    played = f" It played {counted(summary['episodes'], 'episode')}." if name == "soak" else ""
    return f"{summary['headline']}.{played}"


def _unfinished(data: PreflightData, *, already_failed: bool) -> Iterator[Finding]:
    """Yield one finding that names the parts that were not played to their end, if there are any."""
    by_cause: dict[str, list[PartName]] = {}
    for name in PARTS:
        part = data.parts.get(name, Part(skipped=data.cut_short))
        if cause := part.skipped or part.cut_short:
            by_cause.setdefault(cause, []).append(name)
    if by_cause:
        sentences = (f"The preflight did not finish {listed(names)}, because {why}." for why, names in by_cause.items())
        yield {
            "severity": "invalid",
            "code": "part_unfinished",
            "part": next(iter(by_cause.values()))[0],
            "evidence": " ".join(sentences),
            "remedy": "Fix the faults above, and repeat." if already_failed else REMEDIES["part_unfinished"],
        }


def _step_cost(data: PreflightData) -> StepCost | None:
    summary, plan = data.summary_of("step"), data.step_plan
    # A failed episode ends early, so a step that has many of them seems cheaper than it is.
    if summary is None or plan is None or not (cost := summary["step_cost"]) or summary["verdict"] == "invalid":
        return None
    if 2 * summary["episodes"]["failed"] > summary["episodes"]["started"]:
        return None
    return {
        "sessions": summary["rl_steps"][0]["episodes"],
        "steps": len(summary["rl_steps"]),
        "env_cost_s": cost["env_cost_mean_s"],
        "wall_s": cost["wall_mean_s"],
        "think_shortened": plan.think_max_s is not None,
        "idle_gpu_hours_per_1000_steps": cost["idle_gpu_hours_per_1000_steps"],
    }


def _trainer_settings(data: PreflightData, findings: Sequence[Finding]) -> Iterator[TrainerSetting]:
    capacity, check, idle = (data.summary_of(name) or {} for name in ("capacity", "check", "idle"))
    # The RL steps play the whole workload, so their slowest calls may be slower than those of the trials.
    step = data.summary_of("step")
    advised = [each for each in (capacity.get("timeouts"), step and timeout_advice(step)) if each]
    if call := data.slow_call:
        advised.append(timeout_advice({"ops": {call["op"]: {"ms": {"max": call["slowest_ms"]}}}}))
    # How long a stalled call would have taken is not known, so no timeout can be advised.
    for key, what in (("connect_s", "connect"), ("client_s", "reply")) if advised and not data.stall else ():
        seconds = max(each[key] for each in advised)
        advice = f"Set the {what} timeout to at least {seconds:g} s."
        yield {"name": f"{what}_timeout_s", "value": seconds, "advice": advice}
    held = capacity.get("max_sessions") or 0
    most = min(held, resets["concurrency"]) if (resets := capacity.get("reset_rate")) else held
    if most and (2 * most <= held or any(finding["code"] == "burst_dropped" for finding in findings)):
        yield {"name": "reset_concurrency", "value": most, "advice": f"Start at most {most:,} rollouts at once."}
    if fatal_s := ping_timeout_s(idle):
        # A whole gap that was survived is not safe, because a ping can come at the very start of a block.
        safe_s = math.floor(min(idle["idle"]["unanswered"]["longest_ping_wait_s"] or 0, fatal_s))
        longer = f" for more than {safe_s} s" if safe_s else ""
        advice = f"Do not block the trainer's event loop{longer}, because unanswered pings end a session."
        yield {"name": "longest_block_s", "value": safe_s, "advice": advice}
    if example := check.get("reset_data"):
        yield {"name": "reset_data", "value": example, "advice": f"Reset with data like {json.dumps(example)}."}


def _not_tested(data: PreflightData) -> Iterator[str]:
    """Yield a sentence for each kind of fault that this workload could not have shown."""
    if (check := data.summary_of("check")) and check["tools"] and (left_out := check["tools"]["left_out"]):
        yield describe_left_out(left_out)
    if (step := data.summary_of("step")) and "list_tools" in step["ops"] and "verify" not in step["ops"]:
        yield "No episode called a verifier. If the env has a verify tool, add --verify."
    if data.rewards and not any(reward for _, reward in data.rewards):
        yield "Every reward was 0, so a lost reward could not show. Give episodes that earn one with --replay."
    if soak := data.summary_of("soak"):
        yield from soak["not_tested"]


def figures_in_words(result: PreflightResult) -> Iterator[str]:
    """Yield a line each for the replicas, a session's cost, a step's cost, the settings and what was not tested."""
    if sizing := result["sizing"]:
        yield _replicas_in_words(result["replicas"], sizing)
    else:
        yield "Replicas: cannot tell, because neither a limit nor the cost of a session was measured."
    if (cost := result["session_cost"]) and cost["memory_bytes"] is not None and cost["cpu_s"] is not None:
        cpu = duration(cost["cpu_s"] * 1000)
        yield f"Cost per session: {size(cost['memory_bytes'])} of memory, and {cpu} of CPU time for a short episode."
    if step := result["step_cost"]:
        how = "think times shortened to fit" if step["think_shortened"] else "your own think times"
        hours = step["idle_gpu_hours_per_1000_steps"]
        yield (
            f"Cost per step: the env adds {duration(step['env_cost_s'] * 1000)} to an RL step of "
            f"{counted(step['sessions'], 'episode')}, with {how}."
            + (f" That is {hours:,.1f} idle GPU-hours in 1,000 steps." if hours is not None else "")
        )
    else:
        yield "Cost per step: cannot tell, because no RL step was played properly to its end."
    if settings := result["trainer_settings"]:
        yield f"Trainer settings: {' '.join(setting['advice'] for setting in settings)}"
    if result["not_tested"]:
        yield f"Not tested: {' '.join(result['not_tested'])}"


def _replicas_in_words(replicas: int | None, sizing: Sizing) -> str:
    if replicas is None:
        return f"Replicas: cannot tell. {sizing['sentences'][0]}"
    sessions, limit = counted(sizing["sessions_per_replica"], "session"), BOUND_WORDS[sizing["bound_by"]]
    if sizing["bound_by"] == "measured_limit" and sizing["extrapolated"]:
        limit += ", scaled to your think times and cores"
    headroom = f", with {sizing['headroom']:.0%} headroom" if sizing["headroom"] else ""
    untried = " No trial was that large, so this is an estimate." if sizing["extrapolated"] else ""
    return f"Replicas: {replicas:,}. One replica carries {sessions}{headroom}. That follows from {limit}.{untried}"


def _screen(result: PreflightResult) -> Iterator[str]:
    findings = result["findings"]
    for number, finding in enumerate(findings[:_SHOWN_FINDINGS], 1):
        yield f"{number}. {SEVERITY_WORDS[finding['severity']]}: {one_line(finding['evidence'], _SHOWN_EVIDENCE)}"
        yield f"   Remedy: {finding['remedy']}"
    if rest := findings[_SHOWN_FINDINGS:]:
        yield f"The report has {counted(len(rest), 'more finding')}: {listed([each['code'] for each in rest])}."
    yield from figures_in_words(result)
    for check in result["checks"]:
        ended_early = check["status"] in ("skipped", "cut_short")
        yield f"  {check['name']} {STATUS_WORDS[check['status']]}.{'' if ended_early else ' ' + check['result']}"
