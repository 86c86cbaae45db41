"""`envusers soak`: will a server last, or does it leak?"""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from envusers.cli.arguments import seconds, whole_number
from envusers.core.errors import EXIT_CODES, SetupError, Verdict, did_you_mean
from envusers.core.options import split_list
from envusers.core.text import counted, size
from envusers.protocols.mcp import McpClient
from envusers.studies.launcher import SHAPE_OPTIONS, Question, question_parser
from envusers.studies.soak.drive import CLIENT_TIMEOUT_S, THINK_S, TURNS, Soak
from envusers.studies.soak.leaks import ENDINGS, RESOURCES, Finding, Part, describe_leak, judge, judge_admission
from envusers.studies.soak.report import amount, sections_of

_CONTROLLED = dict.fromkeys(SHAPE_OPTIONS, "it plays equal waves; give --waves, -u and --endings")


def main(argv: list[str]) -> int:
    question = Question(_parser(), argv, _CONTROLLED)
    options, soak, notes = question.options, None, list[str]()
    with question.asking(options.users):
        endings = _endings(question, notes)
        soak = Soak(question, endings)
        question.say(
            f"envusers soak: {counted(options.waves, 'wave')} after {soak.warm_up} to warm up, on "
            f"{', '.join(target.name for target in question.targets)}\n"
            f"  {counted(soak.seats, 'episode')} at once for each ending: {', '.join(endings)}"
        )
        soak.play()
    if soak is None:
        raise KeyboardInterrupt
    if question.interrupted:
        soak.cut_short = "it was interrupted"
    elif "silent" in endings and not soak.cut_short:
        notes.append(_silence(soak.silence_s, options.silent_wait))
    return EXIT_CODES[_finish(question, soak, notes)]


def _endings(question: Question, notes: list[str]) -> list[str]:
    """Those asked for, or all that the protocol has. Raises SetupError if it lacks one that was asked for."""
    protocol, allowed, why = question.protocol, list(ENDINGS), ""
    if protocol == "vector":
        allowed, why = allowed[:1], "a vector env has no connection of its own to drop"
    elif question.settings.attach_session or (
        protocol == "mcp" and McpClient.inspect(question.targets[0])["dialect"] in ("handshake", "openenv")
    ):
        allowed, why = allowed[:2], "these sessions outlive their connections by design"
    elif protocol == "custom" and not question.options.endings:
        allowed, why = allowed[:2], "a custom client may not drop its connection; ask for them with --endings"
    if not question.options.endings:
        if why:
            notes.append(f"The endings {_listed(ENDINGS[len(allowed) :])} were not tried: {why}.")
        return allowed
    if refused := [ending for ending in question.options.endings if ending not in allowed]:
        raise SetupError(f"--endings {','.join(refused)}: {why}; choose from {', '.join(allowed)}")
    return [ending for ending in allowed if ending in question.options.endings]


def _silence(ended_after_s: float | None, wait_s: float) -> str:
    if ended_after_s is not None:
        return f"Silent sessions were tried once, and the server ended them within about {ended_after_s + 1:.0f} s."
    return (
        f"Cannot tell whether silent sessions leak: the server still held their connections after {wait_s:g} s. Its "
        "pings are off or slower than that; --silent-wait waits longer."
    )


def _finish(question: Question, soak: Soak, notes: Sequence[str]) -> Verdict:
    parts = soak.parts()
    findings = {resource: judge(resource, parts) for resource in RESOURCES}
    by_admission = findings["slots"].status == "unmeasured"
    if by_admission:
        findings["slots"] = judge_admission(parts, soak.admitted_at_end)
    leaking = [finding for finding in findings.values() if finding.status == "leaks"]
    leaks = [describe_leak(finding, parts, soak.seats, soak.room.get(finding.resource)) for finding in leaking]
    episodes = sum(part.episodes for part in parts)
    answer = [_leak_sentence(leak, soak.seats) for leak in leaks]
    answer += _other_sentences(findings, soak, episodes)
    if by_admission and findings["slots"].status != "unmeasured":
        answer.append(
            f"The server has no /stats, so slots were judged by admission: {soak.admitted_at_end:,} of {soak.seats:,} "
            "sessions at the end. Only a -u at its limit shows every lost slot, and the ending that lost it."
        )
    verdict, headline, reasons = _verdict(soak, parts, findings)
    result = {
        "leaks": leaks,
        "waves": question.options.waves,
        "episodes": episodes,
        "episodes_per_step": soak.seats,
        "endings": [ending for ending in ENDINGS if any(part.ending == ending for part in parts)],
        "resources": {
            name: {"status": finding.status, "growth": finding.growth and asdict(finding.growth)}
            for name, finding in findings.items()
        },
        "steps": [asdict(part) for part in parts],
    }
    question.finish(result, verdict, headline, [*reasons, *answer, *notes], sections_of)
    return verdict


def _verdict(soak: Soak, parts: Sequence[Part], findings: dict[str, Finding]) -> tuple[Verdict, str, list[str]]:
    """With a headline, and the sentences that must come before any finding."""
    reasons = [f"The soak was cut short, because {soak.cut_short}."] if soak.cut_short else []
    reasons += soak.summary["reasons"] if soak.summary else []
    if leaking := [name for name, finding in findings.items() if finding.status == "leaks"]:
        return "fail", f"It leaks {_listed(leaking)}", reasons
    if parts and parts[0].refused:
        admitted = (
            f"The server admitted only {parts[0].episodes:,} of {soak.seats:,} sessions from the start: lower -u."
        )
        return "fail", "The waves were refused", [admitted]
    if soak.summary and soak.summary["verdict"] == "fail":
        return "fail", "The waves did not pass", reasons
    if reasons or findings["memory"].growth is None:
        return "invalid", "Cannot tell", reasons
    unclear = any(finding.status == "unclear" for finding in findings.values())
    return ("info", "No leak was proven", []) if unclear else ("pass", "No leak", [])


def _leak_sentence(leak: dict[str, Any], seats: int) -> str:
    resource, interval = leak["resource"], leak["interval"]
    sentence = f"It leaks {resource}: {amount(resource, leak['per_episode'])} an episode"
    if interval and amount(resource, interval[0]) != amount(resource, interval[1]):
        sentence += f" (95% interval {amount(resource, interval[0])} to {amount(resource, interval[1])})"
    if leak["every_ending"]:
        sentence += ", however it ends."
    elif leak["endings"]:
        sentence += f" whose ending is {_listed(leak['endings'], 'or')}."
    else:
        sentence += "; cannot tell by which ending."
    if leak["runs_out_at_step"] is None:
        return f"{sentence} Its limit is not known, so cannot tell when that runs out."
    whole = leak["every_ending"] or math.isclose(leak["per_step"], leak["per_episode"] * seats)
    mix = "" if whole else ", split evenly between the endings"
    step = f"training step {leak['runs_out_at_step']:,}"
    return f"{sentence} With {counted(seats, 'episode')} a step{mix}, that runs out in {step}."


def _other_sentences(findings: dict[str, Finding], soak: Soak, episodes: int) -> Iterator[str]:
    def having(status: str) -> list[str]:
        return [name for name, finding in findings.items() if finding.status == status]

    if steady := having("steady"):
        growth = findings["memory"].growth if "memory" in steady else None
        bound = f" Memory grows by at most {size(max(0, growth.high))} an episode, at 95% confidence." if growth else ""
        yield f"No leak of {_listed(steady, 'or')} showed in {counted(episodes, 'episode')}.{bound}"
    if few := [name for name in having("unclear") if findings[name].growth is None]:
        yield f"Cannot tell about {_listed(few)}: too few waves were played in full."
    for name in having("unclear"):
        if growth := findings[name].growth:
            yield (
                f"Cannot tell about {name}: it grew by {amount(name, growth.per_episode)} an episode, but unevenly or "
                "less and less, as a warm-up does. More --waves would settle it."
            )
    if unmeasured := [name for name in having("unmeasured") if name != "slots"]:
        yield f"Cannot tell about {_listed(unmeasured)}" + (f", because {soak.gauge.remedy}." if episodes else ".")


def _listed(words: Sequence[str], joint: str = "and") -> str:
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if len(words) > 1 else words[0]


def _ending_list(text: str) -> list[str]:
    endings = split_list(text.lower())
    for ending in endings:
        if ending not in ENDINGS:
            hint = did_you_mean(ending, ENDINGS) or f"; choose from {', '.join(ENDINGS)}"
            raise argparse.ArgumentTypeError(f"there is no ending {ending!r}{hint}")
    if not set(endings) - {"silent"}:
        raise argparse.ArgumentTypeError("the waves need an ending other than silent, as in normal,silent")
    return endings


def _parser() -> argparse.ArgumentParser:
    parser = question_parser(
        "soak",
        "Play equal waves of episodes, read the server when it is quiet, and report what grows, by which way of "
        "ending a session, and when it will run out. A wave has one step of -u episodes for each ending.",
        f"Unless given, episodes have {TURNS[0]} or {TURNS[1]} turns, think for up to {THINK_S[1]} s, and use "
        f"--client-timeout {CLIENT_TIMEOUT_S}. "
        "Exit codes: 0 no leak, 1 a leak or a failed episode, 2 could not start, 3 cannot tell.",
    )
    add, count = parser.add_argument, whole_number(1)
    add("--waves", type=whole_number(2, 2000), default=8, metavar="N", help="Waves to measure, after a warm-up (8).")
    add("-u", "--users", type=count, default=32, metavar="N", help="Episodes at once (32).")
    add("--endings", type=_ending_list, metavar="A,B,...", help=f"Some of {', '.join(ENDINGS)} (all that apply).")
    add("--settle", type=seconds(0), default=2, metavar="SECONDS", help="Longest wait for a step's cleanup (2).")
    add("--silent-wait", type=seconds(0), default=60, metavar="SECONDS", help="Longest wait for a ping timeout (60).")
    add("--time-limit", type=count, default=3600, metavar="SECONDS", help="End the soak after this long (3600).")
    return parser
