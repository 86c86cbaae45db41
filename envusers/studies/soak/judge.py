"""This module turns the readings of a soak into its verdict and its sentences."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, TypedDict

from envusers.core.errors import Verdict
from envusers.core.text import counted, duration, listed, size
from envusers.studies.base import Findings
from envusers.studies.soak.abandoned import Silence, describe_kept_calls, describe_silence
from envusers.studies.soak.closed_sessions import describe_kept_state, kept_sessions_leak
from envusers.studies.soak.drive import SoakData
from envusers.studies.soak.latency import Slowdown, judge_latency
from envusers.studies.soak.leaks import (
    ENDINGS,
    RESOURCES,
    Finding,
    Leak,
    amount,
    describe_leak,
    judge_admission,
    judge_resource,
)
from envusers.studies.soak.options import SoakOptions


class SoakResult(TypedDict):
    """The study's own keys in `soak.json`."""

    leaks: list[Leak]
    waves: int
    episodes: int
    episodes_per_step: int
    endings: list[str]
    resources: dict[str, dict[str, Any]]
    """For each resource, its `status` and the fields of its `Growth`."""
    steps: list[dict[str, Any]]
    """The fields of each `Part`."""
    silence: Silence | None
    not_tested: list[str]


def judge(options: SoakOptions, data: SoakData) -> Findings:
    parts = data.parts
    findings = {resource: judge_resource(resource, parts) for resource in RESOURCES}
    by_admission = findings["slots"].status == "unmeasured"
    if by_admission:
        findings["slots"] = judge_admission(parts, data.admitted_at_end)
    slowdown = judge_latency(parts)
    findings["latency"] = slowdown.finding
    leaking = [finding for finding in findings.values() if finding.status == "leaks"]
    batch = data.training_batch or data.batch
    leaks = [describe_leak(finding, parts, batch, data.room.get(finding.resource)) for finding in leaking]
    episodes = sum(part.episodes for part in parts)
    answer = [
        _slowdown_sentence(leak, slowdown, batch) if leak["resource"] == "latency" else _leak_sentence(leak, batch)
        for leak in leaks
    ]
    if data.kept_state:
        leaks.append(kept_sessions_leak(batch))
        answer.append(describe_kept_state(data.kept_state))
    answer += _other_sentences(findings, data, episodes)
    if by_admission and findings["slots"].status != "unmeasured":
        answer.append(
            f"The server has no /stats, so slots were judged by admission: {data.admitted_at_end:,} of {data.batch:,} "
            "sessions at the end. To see every lost slot and the ending that lost it, set -u to its session limit."
        )
    verdict, headline, reasons = _verdict(data, findings, leaks)
    result: SoakResult = {
        "leaks": leaks,
        "waves": options.waves,
        "episodes": episodes,
        "episodes_per_step": data.batch,
        "endings": [ending for ending in ENDINGS if any(part.ending == ending for part in parts)],
        "resources": {
            name: {"status": finding.status, "growth": finding.growth and asdict(finding.growth)}
            for name, finding in findings.items()
        },
        "steps": [asdict(part) for part in parts],
        "silence": data.silence,
        "not_tested": data.not_tested,
    }
    warnings, notes = {}, [*data.not_tested, *data.notes]
    if data.silence and data.silence["ended"]:
        notes.append(describe_silence(data.silence, data.batch))
    elif data.silence:
        slots = data.room.get("slots")
        warnings["silent_sessions_kept"] = describe_silence(data.silence, data.batch, data.training_batch, slots)
    if kept_calls := describe_kept_calls(parts):
        warnings["cancelled_calls_kept"] = kept_calls
    leak_sentences = answer[: len(leaks)]
    all_reasons = [*leak_sentences, *reasons] or answer
    return Findings(verdict, headline, [*reasons, *answer, *notes], all_reasons, result, warnings)


def _verdict(data: SoakData, findings: dict[str, Finding], leaks: list[Leak]) -> tuple[Verdict, str, list[str]]:
    """Return the verdict, its headline, and the sentences that must come before any finding."""
    reasons = [f"The soak was cut short, because {data.cut_short}."] if data.cut_short else []
    reasons += data.summary["reasons"] if data.summary else []
    leaking = [name for name, finding in findings.items() if finding.status == "leaks"]
    if leaking := leaking + ["sessions"] * bool(data.kept_state):
        leaked = [name for name in leaking if name != "latency"]
        faults = [f"leaks {listed(leaked)}"] if leaked else []
        headline = f"The server {', and '.join(faults + ['gets slower'] * ('latency' in leaking))}"
        if ends := [(leak["runs_out_at_step"], leak["resource"]) for leak in leaks if leak["runs_out_at_step"]]:
            step, resource = min(ends)
            headline += f", and would run out of {resource} in training step {step:,}"
        return "fail", headline, reasons
    if data.parts and data.parts[0].refused:
        admitted = (
            f"The server admitted only {data.parts[0].episodes:,} of {data.batch:,} sessions from the start: lower -u."
        )
        return "fail", "The server refused sessions from the start, so leaks could not be judged", [admitted]
    if data.summary and data.summary["verdict"] == "fail":
        return "fail", "The server failed under the soak's load", reasons
    if reasons or findings["memory"].growth is None or any(finding.too_short for finding in findings.values()):
        return "invalid", "This soak cannot tell whether the server leaks", reasons
    if data.silence and not data.silence["ended"]:
        return "info", "No leak was proven, but the server kept the sessions of silent clients", []
    if data.not_tested or any(finding.status == "unclear" for finding in findings.values()):
        return "info", "No leak was proven, but one could not be ruled out either", []
    return "pass", "The server showed no leak", []


def _leak_sentence(leak: Leak, batch: int) -> str:
    resource, interval = leak["resource"], leak["interval"]
    sentence = f"The server leaks {resource}: {amount(resource, leak['per_episode'])} an episode"
    if interval and amount(resource, interval[0]) != amount(resource, interval[1]):
        sentence += f" (95% interval {amount(resource, interval[0])} to {amount(resource, interval[1])})"
    if leak["every_ending"]:
        sentence += ", however it ends."
    elif leak["endings"]:
        sentence += f" whose ending is {listed(leak['endings'], 'or')}."
    else:
        sentence += ". The soak cannot tell which way of ending an episode causes it."
    if leak["runs_out_at_step"] is None:
        return f"{sentence} The limit on {resource} is not known, so the soak cannot tell when it is reached."
    whole = leak["every_ending"] or math.isclose(leak["per_step"], leak["per_episode"] * batch)
    mix = "" if whole else ", split evenly between the endings"
    step = f"training step {leak['runs_out_at_step']:,}"
    return f"{sentence} With {counted(batch, 'episode')} a step{mix}, the leak uses up {leak['limit']} in {step}."


def _slowdown_sentence(leak: Leak, slowdown: Slowdown, batch: int) -> str:
    low, high = (amount("latency", bound) for bound in leak["interval"] or ())
    return (
        f"The server slows down with use: a {slowdown.operation} went from {duration(slowdown.first_ms)} to "
        f"{duration(slowdown.last_ms)}. Each episode adds {amount('latency', leak['per_episode'])} of latency (95% "
        f"interval {low} to {high}). With {counted(batch, 'episode')} a step, each {slowdown.operation} would take "
        f"{duration(1000 * leak['per_step'])} longer after 1,000 training steps. Look for something that each episode "
        "adds to and every call goes through, such as a list of handlers."
    )


def _other_sentences(findings: dict[str, Finding], data: SoakData, episodes: int) -> Iterator[str]:
    def having(status: str) -> list[str]:
        return [name for name, finding in findings.items() if finding.status == status and name != "latency"]

    if steady := having("steady"):
        growth = findings["memory"].growth if "memory" in steady else None
        bound = f" Memory grows by at most {size(max(0, growth.high))} an episode, at 95% confidence." if growth else ""
        yield f"No leak of {listed(steady, 'or')} showed in {counted(episodes, 'episode')}.{bound}"
    if few := [name for name in having("unclear") if findings[name].growth is None]:
        yield f"Cannot tell about {listed(few)}: too few waves were played in full."
    for name in having("unclear"):
        if (growth := findings[name].growth) and findings[name].too_short:
            yield (
                f"Cannot tell about {name}: it changed by {amount(name, growth.per_episode)} an episode, but too few "
                "episodes were played to prove a leak or to rule one out. Raise --waves or -u."
            )
        elif growth:
            yield (
                f"Cannot tell about {name}: it grew by {amount(name, growth.per_episode)} an episode, but unevenly or "
                "less and less, as a warm-up does. More --waves would settle it."
            )
    if (growth := findings["latency"].growth) is None:
        yield "Cannot tell whether the server gets slower: that takes four steps whose calls were all answered."
    elif findings["latency"].status == "steady":
        yield "The server's calls did not get steadily slower."
    elif findings["latency"].status == "unclear":
        yield (
            f"Cannot tell whether the server gets slower: latency grew by {amount('latency', growth.per_episode)} "
            "an episode, but unevenly or by less than a fifth in all. More --waves would settle it."
        )
    if unmeasured := [name for name in having("unmeasured") if name != "slots"]:
        yield f"Cannot tell about {listed(unmeasured)}" + (f", because {data.why_unmeasured}." if episodes else ".")
