"""Turns the readings of a soak into its findings and its sentences."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, TypedDict

from envusers.core.findings import Finding, finding
from envusers.core.text import counted, duration, listed, size
from envusers.studies.base import Conclusion
from envusers.studies.soak.abandoned import LEAST_SILENCE_S, SilentClients, describe_kept_calls, describe_silence
from envusers.studies.soak.closed_sessions import describe_kept_state, kept_sessions_leak
from envusers.studies.soak.confirmation import confirm, suspects
from envusers.studies.soak.drive import SoakData
from envusers.studies.soak.latency import judge_latency
from envusers.studies.soak.leaks import (
    ENDINGS,
    RESOURCES,
    Leak,
    Trend,
    amount,
    describe_leak,
    judge_admission,
    judge_resource,
    ran_out_of_slots,
    with_silence,
)
from envusers.studies.soak.options import SoakOptions


class SoakResult(TypedDict):
    """The study's own keys in `soak.json`."""

    leaks: list[Leak]
    waves: int
    episodes: int
    episodes_per_step: int
    training_steps: int
    endings: list[str]
    resources: dict[str, dict[str, Any]]
    """For each resource, its `status` and the fields of its `Growth`."""
    steps: list[dict[str, Any]]
    """The fields of each `WaveStep`."""
    silence: SilentClients | None


def judge(options: SoakOptions, data: SoakData) -> Conclusion:
    trends, steps = _trends(data), data.steps
    leaks = [project(trend, data) for trend in trends.values() if trend.status == "leaks"]
    findings = [_leak_finding(leak, options, data) for leak in leaks]
    if data.kept_state:
        leaks.append(kept_sessions_leak(data.training_batch or data.batch))
        # The memory that these sessions take is judged by itself.
        is_small = _allows_leaks(options) and trends["memory"].status != "unmeasured"
        message = describe_kept_state(data.kept_state)
        findings.append(finding("leaks_sessions", message, severity="warning" if is_small else "fail"))
    if steps and (first := steps[0]).refused:
        message = f"The server admitted only {first.episodes:,} of {data.batch:,} sessions from the start."
        findings.append(finding("refused_from_start", message, run="waves"))
    findings += _doubts(trends, options, data)
    not_tested, notes = list(data.not_tested), list(data.notes)
    if (silence := data.silence) and silence["ended"]:
        notes.append(describe_silence(silence, data.batch))
    elif silence:
        message = describe_silence(silence, data.batch, data.training_batch, data.room.get("slots"))
        if data.training_batch and silence["waited_s"] < LEAST_SILENCE_S:
            not_tested.append(f"Silent clients were waited for only {silence['waited_s']:.0f} s. Raise --time-limit.")
        else:
            findings.append(finding("silent_sessions_kept", message))
    if kept_calls := describe_kept_calls(data.waves):
        findings.append(finding("cancelled_calls_kept", kept_calls))
    result: SoakResult = {
        "leaks": leaks,
        "waves": options.waves,
        "episodes": sum(step.episodes for step in steps),
        "episodes_per_step": data.batch,
        "training_steps": options.training_steps,
        "endings": [ending for ending in ENDINGS if any(step.ending == ending for step in steps)],
        "resources": {
            name: {"status": trend.status, "growth": trend.growth and asdict(trend.growth)}
            for name, trend in trends.items()
        },
        "steps": [asdict(step) for step in steps],
        "silence": data.silence,
    }
    is_open = bool(not_tested) or any(trend.status == "unclear" for trend in trends.values())
    is_open = is_open or trends["memory"].status == "unmeasured" or bool(silence and not silence["ended"])
    headlines = {
        "fail": "The server failed under the soak's load",
        "invalid": "This soak cannot tell whether the server leaks",
        "info": "No leak was proven, but one could not be ruled out either",
    }
    return Conclusion(
        _leak_headline(leaks) if leaks else "The server showed no leak",
        [*_sentences(trends, data), *notes],
        findings,
        result,
        not_tested,
        good="info" if is_open else "pass",
        headlines=None if leaks or data.server_lost else headlines,
    )


def project(trend: Trend, data: SoakData) -> Leak:
    """Say when growth at this rate uses up what the server had to spare."""
    if trend.per_episode is None and trend.growth:
        trend = replace(trend, per_episode=trend.growth.per_episode)
    return describe_leak(trend, data.steps, data.training_batch or data.batch, data.room.get(trend.resource))


def ends_training(leak: Leak, options: SoakOptions) -> bool:
    """A leak whose limit is not known may."""
    return (leak["runs_out_at_step"] or 0) <= options.training_steps


def _allows_leaks(options: SoakOptions) -> bool:
    return "training_steps" in options.model_fields_set


def _trends(data: SoakData) -> dict[str, Trend]:
    trends = {resource: judge_resource(resource, data.waves) for resource in RESOURCES}
    trends["latency"] = judge_latency(data.waves).trend
    # A server that has run out of something needs no further proof.
    is_proven = data.exhausted or any(map(ran_out_of_slots, (data.confirming, data.waves + data.confirming)))
    for suspect in suspects(data.waves) if data.cache_life_s and not is_proven else ():
        trends[suspect.resource] = confirm(suspect, data.waves, data.confirming, data.cache_life_s)
    if trends["slots"].status == "unmeasured":
        trends["slots"] = judge_admission(data.waves, data.admitted_at_end)
    if data.silent:
        trends |= {resource: with_silence(trends[resource], data.silent, data.waves) for resource in RESOURCES}
    return trends


def _leak_headline(leaks: list[Leak]) -> str:
    leaked = [leak["resource"] for leak in leaks if leak["resource"] != "latency"]
    faults = ([f"leaks {listed(leaked)}"] if leaked else []) + ["gets slower"] * (len(leaked) < len(leaks))
    headline = f"The server {', and '.join(faults)}"
    if ends := [(leak["runs_out_at_step"], leak["resource"]) for leak in leaks if leak["runs_out_at_step"]]:
        step, resource = min(ends)
        headline += f", and would run out of {resource} in training step {step:,}"
    return headline


def _leak_finding(leak: Leak, options: SoakOptions, data: SoakData) -> Finding:
    batch, resource = data.training_batch or data.batch, leak["resource"]
    message = _slowdown_sentence(leak, data, batch) if resource == "latency" else _leak_sentence(leak, batch)
    if outlasts := not ends_training(leak, options):
        message += f" That is after the {options.training_steps:,} steps of the training (--training-steps)."
    return finding(f"leaks_{resource}", message, severity="warning" if outlasts and _allows_leaks(options) else "fail")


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
    mix = "" if math.isclose(leak["per_step"], leak["per_episode"] * batch) else ", split evenly between the endings"
    step = f"training step {leak['runs_out_at_step']:,}"
    return f"{sentence} With {counted(batch, 'episode')} a step{mix}, the leak uses up {leak['limit']} in {step}."


def _slowdown_sentence(leak: Leak, data: SoakData, batch: int) -> str:
    slowdown = judge_latency(data.waves)
    low, high = (amount("latency", bound) for bound in leak["interval"] or ())
    return (
        f"The server slows down with use: a {slowdown.operation} went from {duration(slowdown.first_ms)} to "
        f"{duration(slowdown.last_ms)}. Each episode adds {amount('latency', leak['per_episode'])} of latency (95% "
        f"interval {low} to {high}). With {counted(batch, 'episode')} a step, each {slowdown.operation} would take "
        f"{duration(1000 * leak['per_step'])} longer after 1,000 training steps. Look for something that each episode "
        "adds to and every call goes through, such as a list of handlers."
    )


def _doubts(trends: dict[str, Trend], options: SoakOptions, data: SoakData) -> Iterator[Finding]:
    """Yield what keeps the soak from ruling a leak out."""
    if data.why_unmeasured:
        yield finding("memory_unread", f"The server's memory could not be read, because {data.why_unmeasured}.")
    for name, trend in trends.items():
        if trend.status != "unclear" or trend.growth is None or name == "latency":
            continue
        # The figures of a server include those of its children.
        if trend.unconfirmed and name in ("memory", "descriptors", "threads") and trends["children"].unconfirmed:
            continue
        grew = f"The server's {name} grew by {amount(name, trend.per_episode or trend.growth.per_episode)} an episode"
        is_fatal = trend.growth.per_episode > 0 and ends_training(project(trend, data), options)
        if trend.too_short:
            message = f"Too few episodes were played to prove a leak of {name} or to rule one out."
            message += f" {grew}." * (trend.growth.per_episode > 0)
            yield finding("soak_too_short", message, about=name)
        elif trend.unconfirmed and is_fatal and not data.cut_short:
            why = "its episodes failed" if data.failed else "its time was up"
            message = f"{grew}, which would end the training. The soak could not see whether that levels off: {why}."
            yield finding("leak_unconfirmed", message, about=name)
        else:
            how = "and time was too short to see whether that levels off" if trend.unconfirmed else "but unevenly"
            how = "in the one step whose clients went silent" if trend.endings == ("silent",) else how
            is_harmless = _allows_leaks(options) and not (trend.unconfirmed or is_fatal)
            yield finding("growth_unclear", f"{grew}, {how}.", severity="note" if is_harmless else None, about=name)
    if trends["memory"].status == "unclear" and not (trends["memory"].growth or data.cut_short or data.failed):
        yield finding("soak_too_short", "Too few waves were played in full to tell whether memory grows.")


def _sentences(trends: dict[str, Trend], data: SoakData) -> Iterator[str]:
    def having(status: str) -> list[str]:
        return [name for name, trend in trends.items() if trend.status == status and name != "latency"]

    if steady := having("steady"):
        growth = trends["memory"].growth if "memory" in steady else None
        bound = f" Memory grows by at most {size(max(0, growth.high))} an episode, at 95% confidence." if growth else ""
        episodes = counted(sum(step.episodes for step in data.steps), "episode")
        yield f"No leak of {listed(steady, 'or')} showed in {episodes}.{bound}"
    if data.confirming and (levelled := [each.resource for each in suspects(data.waves) if each.resource in steady]):
        yield f"The server's {listed(levelled)} grew at first, and then levelled off."
    if few := [name for name in having("unclear") if trends[name].growth is None]:
        yield f"Cannot tell about {listed(few)}: too few waves were played in full."
    if (growth := trends["latency"].growth) is None:
        yield "Cannot tell whether the server gets slower: that takes four steps whose calls were all answered."
    elif trends["latency"].status == "steady":
        yield "The server's calls did not get steadily slower."
    elif trends["latency"].status == "unclear":
        yield (
            f"Cannot tell whether the server gets slower: latency grew by {amount('latency', growth.per_episode)} "
            "an episode, but unevenly or by less than a fifth in all. More --waves would settle it."
        )
    if data.admitted_at_end is not None:
        yield (
            f"The server has no /stats, so slots were judged by admission: {data.admitted_at_end:,} of {data.batch:,} "
            "sessions at the end. To see every lost slot and the ending that lost it, set -u to its session limit."
        )
