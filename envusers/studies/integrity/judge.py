"""Turns the plays of `envusers integrity` into its findings, its sentences and its result file."""

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NotRequired, TypedDict

from envusers.analysis.odd_replies import growth_between
from envusers.core.findings import Finding, finding
from envusers.core.records import describe_failure
from envusers.core.text import counted, one_line
from envusers.studies.base import Conclusion
from envusers.studies.integrity.changes import change_example, change_findings, return_mismatch
from envusers.studies.integrity.compare import Mismatch, foreign_sightings
from envusers.studies.integrity.drive import Differences, IntegrityData, differences_in
from envusers.studies.integrity.examples import describe_mismatch, example_of, excerpts, marker_example, place_of
from envusers.studies.integrity.log_findings import allows_differences, log_details, log_findings
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.resets import SeedEffect, SeedResult, judge_seed
from envusers.studies.integrity.returns import logged_reward
from envusers.studies.integrity.trace import Trace

_NAMED_FIELDS = 4
_REUSE = ("on a new session", "on a reused one")
_HEADLINES = {
    "shared_state": "Sessions can see each other's data",
    "rewards_differ": "Some episodes get another reward under load than alone",
    "rewards_lost": "Episodes earn less than they did",
    "state_corrupted": "The server's replies changed for good",
    "state_kept": "A reset keeps the last episode's state",
    **dict.fromkeys(("replies_differ", "silent_reset", "late_reply"), "The server gave wrong replies to some sessions"),
}


class IntegrityResult(TypedDict):
    """The study's own keys in `integrity.json`."""

    mismatches: int
    foreign_markers: int
    mismatch_example: dict[str, Any] | None
    foreign_marker_example: dict[str, Any] | None
    mismatches_by_kind: dict[str, int]
    unconfirmed: int
    unconfirmed_example: dict[str, Any] | None
    change_example: dict[str, Any] | None
    failed_episodes: int
    seed: int | None
    sessions: dict[str, int]
    values_compared: int
    rewards_compared: int
    marked_sessions: int
    varying_fields: list[str]
    unrepeatable: int
    """This counts the scripts whose returns were left out."""
    by_turn: list[dict[str, int]]
    seed_effect: SeedEffect | None
    seed_example: dict[str, Any] | None
    reused_episodes: int
    kept_state: int
    """This counts the episodes on a reused session that showed the state of an earlier one."""
    kept_state_example: dict[str, Any] | None
    replay: NotRequired[dict[str, Any]]


def judge(options: IntegrityOptions, data: IntegrityData) -> Conclusion:
    found, sightings = differences_in(data, options.ignore), foreign_sightings([*data.loaded, *data.alone])
    mismatches, unconfirmed = _wrong_sessions(found)
    changed = [change.field for change in found.changes if change.is_sure]
    seed = judge_seed([*data.alone, *data.with_seed], [*options.ignore, *map(glob.escape, changed)])
    kept_state = found.reuse.kept_state
    result: IntegrityResult = {
        "mismatches": len(mismatches),
        "foreign_markers": len(sightings),
        "mismatch_example": _first_example(mismatches),
        "foreign_marker_example": marker_example(*sightings[0]) if sightings else None,
        "mismatches_by_kind": dict(Counter(mismatch.kind for mismatch in mismatches)),
        "unconfirmed": len(unconfirmed),
        "unconfirmed_example": _first_example(unconfirmed),
        "change_example": change_example(found.changes),
        "failed_episodes": data.failed_episodes,
        "seed": data.seed,
        "sessions": {"alone": len(data.alone), "loaded": len(data.loaded)},
        "values_compared": found.replies.compared,
        "rewards_compared": found.replies.rewards_compared,
        "marked_sessions": sum(trace["marked"] for trace in data.loaded),
        "varying_fields": [path for path in found.replies.varying if path not in changed],
        "unrepeatable": len(found.returns.unrepeatable),
        "by_turn": _by_turn(data.loaded, mismatches, sightings),
        "seed_effect": seed.effect,
        "seed_example": seed.example,
        "reused_episodes": len(data.reused),
        "kept_state": len(kept_state),
        "kept_state_example": _first_example(kept_state),
    }
    if data.logged:
        result["replay"] = log_details(data, found.returns)
    findings = list(_faults(result, data, found))
    findings += [
        each for each in log_findings(data, found.returns) if all(each["code"] != it["code"] for it in findings)
    ]
    if data.loaded and not any(each["severity"] in ("fail", "invalid") for each in (*findings, *data.run_findings)):
        findings += _doubts(result, data, found)
    if data.rate_limited and any(each["code"] == "episodes_failed" for each in data.run_findings):
        message = f"{counted(data.rate_limited, 'episode')} met a rate limit. `envusers capacity` measures it."
        findings.append(finding("rate_limit", message))
    findings += _warnings(data, found, seed)
    failure = next((each["code"] for each in findings if each["severity"] == "fail"), "")
    headlines = {
        "fail": _HEADLINES.get(failure, "The server failed while the episodes were played"),
        "invalid": "This check cannot tell whether the server's replies and rewards are right",
    }
    passed = "The server gives the same replies under load as it does to one session alone"
    return Conclusion(
        f"Only waived faults were found. {headlines['fail']}" if failure else passed,
        list(_coverage(result, data, found)) if data.loaded else [],
        findings,
        result,
        not_tested=list(_not_tested(result, data, found)) if data.loaded else [],
        headlines=None if data.server_lost else headlines,
    )


def _first_example(mismatches: Sequence[Mismatch]) -> dict[str, Any] | None:
    return example_of(mismatches[0]) if mismatches else None


def _wrong_sessions(found: Differences) -> tuple[list[Mismatch], list[Mismatch]]:
    """Return the first mismatch of each session that surely went wrong, and of each that may have by chance."""
    returns = found.returns
    of_returns = [return_mismatch(trace, returns.alone[trace["script"]]) for trace in returns.under_load]
    sure: dict[int, Mismatch] = {}
    unsure: dict[int, Mismatch] = {}
    for mismatch in (*found.replies.mismatches, *of_returns * returns.is_sure):
        sure.setdefault(id(mismatch.trace), mismatch)
    for mismatch in (*found.replies.unconfirmed, *of_returns):
        unsure.setdefault(id(mismatch.trace), mismatch)
    return list(sure.values()), [mismatch for key, mismatch in unsure.items() if key not in sure]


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


def _faults(result: IntegrityResult, data: IntegrityData, found: Differences) -> Iterator[Finding]:
    """Wrong replies give one finding, which names the most telling of their signs."""
    sessions = counted(len(data.loaded) + len(data.alone), "session")
    wrong = ""
    if example := result["mismatch_example"]:
        wrong = (
            f"{result['mismatches']:,} of {sessions} went wrong. The smallest example: {describe_mismatch(example)}."
        )
    if marker := result["foreign_marker_example"]:
        yield finding(
            "shared_state",
            f"Sessions share state: another session's marker was in {result['foreign_markers']:,} of the replies, "
            f"first in that to {marker['op']} {place_of(marker)}. {wrong}".rstrip(),
        )
        return
    if kind := next((kind for kind in ("late_reply", "silent_reset") if kind in result["mismatches_by_kind"]), None):
        first = example_of(next(each for each in found.replies.mismatches if each.kind == kind))
        count = result["mismatches_by_kind"][kind]
        yield finding(kind, f"{count:,} of {sessions} went wrong. For example, {describe_mismatch(first)}.")
    elif example and found.returns.is_sure:
        trace, count = found.returns.under_load[0], len(found.returns.under_load)
        first = example_of(return_mismatch(trace, found.returns.alone[trace["script"]]))
        earlier = f" The earliest difference: {describe_mismatch(example)}." * (".reward" not in example["field"])
        yield finding(
            "rewards_differ",
            f"{counted(count, 'episode')} got another reward under load than alone. For example, "
            f"{describe_mismatch(first)}.{earlier * (example != first)}",
            severity="warning" if allows_differences(data) else None,
        )
    elif example:
        yield finding("replies_differ", wrong)
    elif data.at_first and data.under_load and not any(change.is_sure for change in found.changes):
        # Errors that also come alone now and then make their fields vary, so that those are not compared.
        yield from growth_between(data.at_first, data.under_load, "alone", "under load")
    yield from change_findings(found.changes)
    if example := result["kept_state_example"]:
        yield finding(
            "state_kept",
            f"A reused session keeps the last episode's state, in {result['kept_state']:,} of "
            f"{counted(result['reused_episodes'], 'episode')}: {describe_mismatch(example, _REUSE)}.",
        )


def _doubts(result: IntegrityResult, data: IntegrityData, found: Differences) -> Iterator[Finding]:
    if (example := result["unconfirmed_example"]) and not allows_differences(data):
        yield finding(
            "integrity_unclear",
            f"{counted(result['unconfirmed'], 'session')} differed under load, too few to rule out the env's own "
            f"randomness. For example, {describe_mismatch(example)}.",
            remedy="Raise --rounds.",
        )
    elif not result["values_compared"] and not result.get("replay", {}).get("compared"):
        if any(call["is_turn"] for trace in data.loaded for call in trace["calls"]):
            cause, remedy = (
                "every field of the replies varies even alone",
                "Put a seed that the env obeys in --reset-data.",
            )
        else:
            cause, remedy = "the server accepted no call", "Give real calls with --replay or --action."
        yield finding("integrity_unclear", f"Nothing could be compared, because {cause}.", remedy=remedy)


def _warnings(data: IntegrityData, found: Differences, seed: SeedResult) -> Iterator[Finding]:
    if example := seed.example:
        one, other = excerpts(*example["values"])
        when = f"and the same calls, at turn {example['turn']} " if example["turn"] else "and the same data, "
        yield finding(
            "seed_ignored",
            f"The env ignores its seed: with the seed {one_line(example['seed'], 40)} {when}"
            f"{one_line(example['field'], 80)} was {one} in one session and {other} in another. The episodes of a "
            "group then play different tasks, and no episode can be repeated.",
            remedy="Draw from the seed, or --ignore the field if it is meant to vary.",
        )
    if found.reuse.other_reset and not found.reuse.kept_state:
        yield finding(
            "reused_reset_differs",
            f"With the same seed and data, {describe_mismatch(example_of(found.reuse.other_reset[0]), _REUSE)}. The "
            "reset either keeps state from the last episode or picks its task without the seed. That matters if your "
            "trainer plays several episodes on one session.",
        )


def _coverage(result: IntegrityResult, data: IntegrityData, found: Differences) -> Iterator[str]:
    replies = found.replies
    yield (
        f"{counted(replies.compared, 'value')} of {counted(replies.sessions_compared, 'session')} under load were "
        f"compared with those alone, {replies.rewards_compared:,} of them rewards."
    )
    if replay := result.get("replay"):
        played = len({trace["replay"]["position"] for trace in data.loaded if trace["replay"]})
        yield (
            f"{counted(replay['compared'], 'return')} under load were compared with the log, from {played:,} of its "
            f"{counted(data.logged, 'episode')}." + " More --rounds would play the rest." * (played < data.logged)
        )
    if result["marked_sessions"]:
        yield f"{counted(result['marked_sessions'], 'session')} left a marker."
    if varying := result["varying_fields"]:
        named, more = ", ".join(one_line(path, 80) for path in varying[:_NAMED_FIELDS]), len(varying) - _NAMED_FIELDS
        yield f"Left out, since they vary alone too: {named}{f' and {more:,} more' if more > 0 else ''}."
    if result["seed_effect"] == "repeatable":
        yield "The same seed, data and calls gave the same replies." + " The log has no seeds." * bool(data.with_seed)
    elif result["seed_effect"] == "none":
        yield "The same seed and calls gave the same replies, and every seed gave the same reply to the reset."
    if data.reused and not (any(found.reuse) or data.reuse_failure):
        yield f"Nothing was carried over in {counted(len(data.reused), 'episode')} on a reused session."
    if data.changed_connections and (
        result["mismatches"] or (data.under_load and data.under_load["failures"]["session_lost"])
    ):
        yield (
            "Under load each call had a new connection, as it may in the trainer. If the server has several workers, "
            "a call may have reached one that lacks the session's state."
        )


def _not_tested(result: IntegrityResult, data: IntegrityData, found: Differences) -> Iterator[str]:
    plays, returns = [*data.alone, *data.loaded], found.returns
    has_log = any(logged_reward(trace) is not None for trace in plays)
    if not data.gives_rewards:
        yield "Rewards, because the protocol carries none."
    elif not has_log and not any(trace["reward"] for trace in plays):
        how = "The log has no rewards either." if data.logged else "Give episodes that earn one with --replay."
        yield f"Rewards, because no episode earned one. {how}"
    elif not has_log and returns.unrepeatable:
        scripts = counted(len(returns.repeated), "script")
        yield f"The returns of {len(returns.unrepeatable):,} of {scripts}, because they vary alone too."
    elif not has_log and not data.logged:
        yield "Whether the rewards are the right ones, which takes a log: give --replay."
    elif not has_log:
        yield "Whether the rewards are the right ones, because the log has none."
    if not result["marked_sessions"]:
        why = "logged calls carry" if data.logged else "no generated call took free text, which carries"
        yield f"Text that leaks between sessions, because {why}{' no' if data.logged else ' the'} marker."
    if not found.replies.resets_watched:
        yield "Silent resets, because finding them takes two turns, and a stable episode id or step count."
    if found.reuse.kept_state or found.reuse.other_reset:
        return
    if failure := data.reuse_failure:
        yield f"Reused sessions, because an episode on one failed in {failure['phase']}: {describe_failure(failure)}."
    elif found.reuse.unconfirmed:
        example = describe_mismatch(example_of(found.reuse.unconfirmed[0]), _REUSE)
        yield f"Reused sessions, because they differed too rarely to rule out chance: {example}."
