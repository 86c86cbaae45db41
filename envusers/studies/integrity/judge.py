"""This module turns the traces of `envusers integrity` into its verdict and its sentences."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from envusers.core.errors import Verdict
from envusers.core.findings import finding
from envusers.core.text import counted, one_line
from envusers.studies.base import Conclusion
from envusers.studies.integrity.compare import Comparison, Mismatch, compare, foreign_sightings
from envusers.studies.integrity.drive import IntegrityData
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.resets import ReuseFinding, SeedEffect, SeedFinding, judge_reuse, judge_seed
from envusers.studies.integrity.trace import Trace

_NAMED_FIELDS = 4


class IntegrityResult(TypedDict):
    """The study's own keys in `integrity.json`."""

    mismatches: int
    foreign_markers: int
    mismatch_example: dict[str, Any] | None
    foreign_marker_example: dict[str, Any] | None
    mismatches_by_kind: dict[str, int]
    unconfirmed: int
    unconfirmed_example: dict[str, Any] | None
    failed_episodes: int
    seed: int | None
    sessions: dict[str, int]
    values_compared: int
    rewards_compared: int
    marked_sessions: int
    varying_fields: list[str]
    by_turn: list[dict[str, int]]
    seed_effect: SeedEffect | None
    seed_example: dict[str, Any] | None
    reused_episodes: int
    kept_state: int
    """This counts the episodes on a reused session that showed the state of an earlier one."""
    kept_state_example: dict[str, Any] | None


def judge(options: IntegrityOptions, data: IntegrityData) -> Conclusion:
    loaded = data.loaded
    found, traces = compare(data.alone, loaded, options.ignore), [*loaded, *data.alone]
    sightings = foreign_sightings(traces)
    seed, reuse = judge_seed(data.alone, options.ignore), judge_reuse(data.alone, data.reused, options.ignore)
    result: IntegrityResult = {
        "mismatches": len(found.mismatches),
        "foreign_markers": len(sightings),
        "mismatch_example": _mismatch_example(found.mismatches[0]) if found.mismatches else None,
        "foreign_marker_example": _marker_example(*sightings[0]) if sightings else None,
        "mismatches_by_kind": dict(Counter(mismatch.kind for mismatch in found.mismatches)),
        "unconfirmed": len(found.unconfirmed),
        "unconfirmed_example": _mismatch_example(found.unconfirmed[0]) if found.unconfirmed else None,
        "failed_episodes": sum(summary["episodes"]["failed"] for summary in data.summaries.values()),
        "seed": data.seed,
        "sessions": {"alone": len(traces) - len(loaded), "loaded": len(loaded)},
        "values_compared": found.compared,
        "rewards_compared": found.rewards_compared,
        "marked_sessions": sum(trace["marked"] for trace in loaded),
        "varying_fields": found.varying,
        "by_turn": _by_turn(loaded, found.mismatches, sightings),
        "seed_effect": seed.effect,
        "seed_example": seed.example,
        "reused_episodes": len(data.reused),
        "kept_state": len(reuse.kept_state),
        "kept_state_example": _mismatch_example(reuse.kept_state[0]) if reuse.kept_state else None,
    }
    problems = [
        f"{'Under load' if name == 'loaded' else 'Alone'}: {' '.join(summary['reasons'])}"
        for name, summary in data.summaries.items()
        if summary["reasons"]
    ]
    if data.cut_short:
        problems.append(f"The check was cut short, because {data.cut_short}.")
    verdict: Verdict
    if sightings:
        verdict, headline = "fail", "Sessions can see each other's data"
    elif found.mismatches:
        verdict, headline = "fail", "The server gave wrong replies to some sessions"
    elif reuse.kept_state:
        verdict, headline = "fail", "A reset keeps the last episode's state"
    elif any(summary["verdict"] == "fail" for summary in data.summaries.values()):
        verdict, headline = "fail", "The server failed while the scripts were played"
    elif problems or found.unconfirmed or not found.compared:
        verdict, headline = "invalid", "This check cannot tell whether load changes the server's replies"
    else:
        verdict, headline = "pass", "The server gives the same replies under load as it does to one session alone"
    reasons = [*_findings(result, verdict), *problems]
    was_lost = "loaded" in data.summaries and data.summaries["loaded"]["failures"]["session_lost"]
    if data.changed_connections and (found.mismatches or was_lost):
        reasons.append(
            "Under load each call had a new connection, as it may in the trainer. If the server has several workers, "
            "a call may have reached one that lacks the session's state."
        )
    coverage = [*_coverage(result, found), *_reset_coverage(data, seed, reuse)] if loaded else []
    findings = [finding(code, message) for code, message in _warnings(seed, reuse)]
    if sightings or found.mismatches or reuse.kept_state:
        kind = found.mismatches[0].kind if found.mismatches else None
        code = "shared_state" if sightings else {None: "state_kept", "value": "replies_differ"}.get(kind, kind or "")
        findings.append(finding(code, " ".join(_findings(result, verdict))))
    elif verdict == "invalid" and not problems:
        findings.append(finding("integrity_unclear", reasons[0]))
    return Conclusion(headline, [*reasons, *coverage], findings, result)


def _warnings(seed: SeedFinding, reuse: ReuseFinding) -> Iterator[tuple[str, str]]:
    if example := seed.example:
        field, one, other = (one_line(each, 80) for each in (example["field"], *example["values"]))
        yield (
            "seed_ignored",
            f"The reset ignores its seed: with the seed {one_line(example['seed'], 40)} and the same data, {field} was "
            f"{one} in one session and {other} in another. The episodes of a group then play different tasks, and no "
            "episode can be repeated. Draw from the seed, or --ignore the field if it is meant to vary.",
        )
    if reuse.other_reset and not reuse.kept_state:
        yield (
            "reused_reset_differs",
            f"With the same seed and data, {_describe_reuse(_mismatch_example(reuse.other_reset[0]))}. The reset "
            "either keeps state from the last episode or picks its task without the seed. That matters if your "
            "trainer plays several episodes on one session.",
        )


def _reset_coverage(data: IntegrityData, seed: SeedFinding, reuse: ReuseFinding) -> Iterator[str]:
    if seed.effect == "repeatable":
        yield "A reset gave the same reply for the same seed and data."
    elif seed.effect == "none":
        yield "Every seed gave the same reply to reset, so either the env has no random start or it ignores the seed."
    if reuse.kept_state or reuse.other_reset:
        return
    if data.why_reuse_failed:
        yield f"Cannot tell whether a reused session keeps state, because {data.why_reuse_failed}."
    elif reuse.unconfirmed:
        example = _describe_reuse(_mismatch_example(reuse.unconfirmed[0]))
        yield f"Cannot tell whether a reused session keeps state: {example}, but too rarely to rule out chance."
    elif data.reused:
        yield f"Nothing was carried over in {counted(len(data.reused), 'episode')} on one reused session."


def _describe_reuse(example: Mapping[str, Any]) -> str:
    place = f"at turn {example['turn']} of script {example['script']}"
    field, expected, found = (one_line(example[key], 80) for key in ("field", "expected", "found"))
    if example["kind"] == "marker":
        return f"{place}, the reply to {field} held text that an earlier episode had sent"
    return f"{place}, {field} was {expected} on a new session and {found} on a reused one"


def _script(trace: Trace, position: int) -> dict[str, Any]:
    calls = [call for call in trace["calls"][: position + 1] if call["op"] != "state"]
    shown = [{"turn": call["turn"], "op": call["op"], "request": call["request"]} for call in calls]
    return {"script": trace["script"], "calls": shown}


def _mismatch_example(mismatch: Mismatch) -> dict[str, Any]:
    example = {key: value for key, value in vars(mismatch).items() if key not in ("trace", "position")}
    return {**example, **_script(mismatch.trace, mismatch.position)}


def _marker_example(trace: Trace, position: int) -> dict[str, Any]:
    call = trace["calls"][position]
    markers = {"own_marker": trace["marker"], "foreign_marker": call["foreign"][0]}
    return {"turn": call["turn"], "op": call["op"], **markers, **_script(trace, position)}


def _by_turn(
    loaded: Sequence[Trace], mismatches: Sequence[Mismatch], sightings: Sequence[tuple[Trace, int]]
) -> list[dict[str, int]]:
    counts = {
        "sessions": Counter(turn for trace in loaded for turn in {call["turn"] for call in trace["calls"]}),
        "mismatches": Counter(mismatch.turn for mismatch in mismatches),
        "foreign_markers": Counter(trace["calls"][position]["turn"] for trace, position in sightings),
    }
    turns = sorted(set[int]().union(*counts.values()))
    return [{"turn": turn, **{name: count[turn] for name, count in counts.items()}} for turn in turns]


def _findings(result: IntegrityResult, verdict: Verdict) -> Iterator[str]:
    if verdict == "pass":
        subject = "Rewards and observations" if result["rewards_compared"] else "The replies that can be compared"
        yield f"{subject} are the same under load as alone."
    if example := result["mismatch_example"]:
        yield f"{counted(result['mismatches'], 'session')} went wrong. The smallest example: {_describe(example)}."
    if example := result["foreign_marker_example"]:
        yield (
            f"Sessions share state: another session's marker was in {result['foreign_markers']:,} of the replies, "
            f"first in that to {example['op']} at turn {example['turn']} of script {example['script']}."
        )
    if example := result["kept_state_example"]:
        yield (
            f"A reused session keeps the last episode's state, in {result['kept_state']:,} of "
            f"{counted(result['reused_episodes'], 'episode')}: {_describe_reuse(example)}. Clear it in reset, or give "
            "each episode a new session."
        )
    if result["mismatches"] or result["foreign_markers"] or result["kept_state"] or verdict == "pass":
        return
    if example := result["unconfirmed_example"]:
        yield (
            f"Cannot tell: {counted(result['unconfirmed'], 'session')} differed under load, too few to rule out the "
            f"env's own randomness. More --rounds would settle it. For example, {_describe(example)}."
        )
    elif result["sessions"]["loaded"] and not result["values_compared"] and not result["failed_episodes"]:
        yield "Cannot tell: every field of the replies to turns varies even when a script is played alone."
    else:
        yield "Cannot tell whether replies are the same under load as alone."


def _describe(example: Mapping[str, Any]) -> str:
    place = f"at turn {example['turn']} of script {example['script']}"
    field, expected, found = (one_line(example[key], 80) for key in ("field", "expected", "found"))
    if example["kind"] == "late_reply":
        return f"{place} a reply was held back and then answered the next request"
    if example["kind"] == "silent_reset":
        return f"{place} the episode was silently reset: its {field} went from {expected} to {found}"
    return f"{place}, {field} was {expected} alone and {found} under load"


def _coverage(result: IntegrityResult, found: Comparison) -> Iterator[str]:
    sessions = counted(found.sessions_compared, "session")
    yield (
        f"{counted(found.compared, 'value')} of {sessions} were compared, {found.rewards_compared:,} of them rewards. "
        + (
            f"{result['marked_sessions']:,} sessions left a marker."
            if result["marked_sessions"]
            else "No marker was left, since no generated call took free text."
        )
    )
    if found.varying:
        named = ", ".join(one_line(path, 80) for path in found.varying[:_NAMED_FIELDS])
        more = len(found.varying) - _NAMED_FIELDS
        yield f"Left out, since they vary alone too: {named}{f' and {more:,} more' if more > 0 else ''}."
    if not found.rewards_compared:
        yield "Cannot tell about rewards: the env gives none, or they vary alone too."
    if not found.resets_watched:
        yield "Cannot tell about silent resets: finding them needs two turns, and a stable episode id or step count."
