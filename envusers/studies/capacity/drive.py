"""`envusers capacity`: how many sessions does a server hold, and what breaks first?"""

import argparse
import math
from dataclasses import dataclass, field
from typing import Any

from envusers.cli.arguments import whole_number
from envusers.core.errors import EXIT_CODES, Verdict
from envusers.core.text import counted, size
from envusers.core.units import parse_quantity
from envusers.protocols.vector import VectorClient
from envusers.runs.load import read_lines
from envusers.studies.capacity.limit import (
    Limit,
    Saturation,
    describe_saturation,
    diagnose,
    saturating_users,
    timeout_advice,
)
from envusers.studies.capacity.report import sections_of
from envusers.studies.capacity.search import COLLAPSE_FACTOR, COLLAPSE_MARGIN_MS, Trial, bracket, is_confirmed
from envusers.studies.capacity.trials import (
    CLIENT_TIMEOUT_S,
    CONNECT_TIMEOUT_S,
    OVER_BUDGET,
    THINK_S,
    TURNS,
    CutShort,
    Search,
)
from envusers.studies.launcher import SHAPE_OPTIONS, Question, question_parser

_CONTROLLED = {
    **dict.fromkeys(SHAPE_OPTIONS, "each trial is one step whose sessions are all held at once"),
    "--users": "the search chooses it; give --max-users and --start",
    "--hosts": "it measures one server; --target gives the replicas needed",
}
# Each env of the bundled vector pool is a process.
_BUNDLED_VECTOR_USERS = 8


@dataclass
class _Findings:
    limit: Limit = "unknown"
    verdict: Verdict = "info"
    evidence: list[str] = field(default_factory=list)
    saturation: Saturation | None = None
    resets: dict[str, Any] | None = None


def main(argv: list[str]) -> int:
    question = Question(_parser(), argv, _CONTROLLED)
    most, found, search = question.options.max_users, _Findings(), None
    with question.asking(min(most, _BUNDLED_VECTOR_USERS)):
        search = Search(question)
        try:
            _investigate(question, search, found)
        except CutShort as cause:
            _cut_short(found, str(cause))
    if search is None:
        raise KeyboardInterrupt
    if question.interrupted:
        _cut_short(found, "it was interrupted")
    _finish(question, search, found)
    return EXIT_CODES[found.verdict]


def _cut_short(found: _Findings, cause: str) -> None:
    if found.limit == "unknown":
        found.verdict = "invalid"
        found.evidence.append(f"The search ended early, because {cause}.")
    else:
        found.evidence.append(f"The search was complete, but then {cause}.")


def _investigate(question: Question, search: Search, found: _Findings) -> None:
    most, pool = question.options.max_users, None
    if question.protocol == "vector":
        pool = VectorClient.inspect(question.targets[0])["envs"] // question.settings.envs_per_user
        most = min(most, pool)
    question.say(f"envusers capacity: up to {counted(most, 'user')} on {question.targets[0].name}")
    alone = search.measure_baseline()
    # A threshold may be one that only a load can meet, such as a rate, so the trials judge those.
    if alone.outcome not in ("pass", "fail", "generator") or not search.baseline["episodes"]["ok"]:
        found.verdict = "fail" if alone.outcome == "fail" else "invalid"
        found.limit = "memory" if alone.outcome == "memory" else alone.full or "unknown"
        reasons = search.baseline["reasons"] if alone.outcome != "memory" else [OVER_BUDGET]
        found.evidence = [" ".join(["One session alone did not pass.", *reasons])]
        return
    question.say(f"A trial passes with {_rule(question, search)}.")
    search.search(question.options.start, most)
    ends = bracket(search.trials)
    if ends.high is not None:
        _explain(search, ends.high, found)
    elif ends.users == pool:
        found.limit, found.evidence = "session_cap", ["The limit is the size of the vector pool: every env was in use."]
    elif ends.users == most:
        found.limit, found.evidence = "not_reached", ["No limit was reached: raise --max-users to go on."]
    else:
        found.limit = "memory"
        found.evidence = [f"The limit is memory: more would take the server past {size(search.budget_bytes)}."]
    if ends.low is not None:
        found.resets = search.measure_resets(ends.users)
    elif found.verdict == "info":
        found.verdict = "fail"


def _explain(search: Search, high: Trial, found: _Findings) -> None:
    summary, tried = search.summaries[high], counted(high.users, "user")
    reasons = " ".join(summary["reasons"])
    if high.outcome == "memory":
        found.limit = "memory"
        found.evidence = [f"The limit is memory: {tried} needed more than the {size(search.budget_bytes)} allowed."]
    elif high.outcome != "fail":
        found.limit, found.verdict = "generator" if high.outcome == "generator" else "unknown", "invalid"
        found.evidence = [f"Cannot tell the server's limit: the trials of {tried} were invalid. {reasons}"]
    elif high.full == "session_cap":
        found.limit = high.full
        found.evidence = [f"The limit is its session cap: of {tried}, it admitted {high.held:,} and refused the rest."]
    elif high.full == "descriptors":
        found.limit = high.full
        found.evidence = [
            f"The limit is file descriptors: with {tried} the server had used all that it may open, and admitted "
            f"{high.held:,}. Raise its `ulimit -n`."
        ]
    elif high.users == 1:
        found.evidence = [f"Even one session alone did not pass. {reasons}"]
    elif (failures := summary["failure_rows"]) and not summary["failures"]["timeout"] and not _slow(summary):
        in_burst = all(row["phase"] in ("connect", "reset") for row in failures)
        hint = " They failed while starting, so try a lower --reset-concurrency." if in_burst else ""
        found.evidence = [f"Cannot tell what the limit is. With {tried}: {reasons}{hint}"]
    else:
        found.evidence = [f"With {tried}: {reasons}"]
        slow = (trial for trial in search.trials if trial.outcome == "fail" and not trial.full)
        worst = max(slow, key=lambda trial: trial.users)
        if seen := search.saturate(saturating_users(worst.users, search.summaries[worst])):
            found.limit, sentence = diagnose(seen)
            found.saturation, found.evidence = seen, [sentence, *found.evidence, describe_saturation(seen)]
        else:
            found.evidence.append("Cannot tell what the limit is: the run with no think time measured nothing.")


def _slow(summary: dict[str, Any]) -> bool:
    """Whether a threshold was missed that says more than that episodes failed."""
    return any(
        not threshold["passed"] and threshold["value"] is not None and "fail" not in threshold["metric"]
        for threshold in summary["thresholds"]
    )


def _rule(question: Question, search: Search) -> str:
    rules = search.thresholds
    if not any("episodes.fail_ratio" in text for text in rules):
        rules = ["no failed episode", *rules]
    rule = " and ".join(rules)
    if search.thresholds and not question.settings.threshold:
        rule += f" ({COLLAPSE_FACTOR} times one session's, plus {COLLAPSE_MARGIN_MS} ms; --threshold replaces this)"
    return rule


def _finish(question: Question, search: Search, found: _Findings) -> None:
    best, target = bracket(search.trials).low, question.options.target
    held = best.held if best else 0 if found.verdict == "fail" else None
    at_least = found.limit == "not_reached" or found.verdict == "invalid"
    result: dict[str, Any] = {
        "max_sessions": held,
        "limit": found.limit,
        "at_least": at_least,
        "confirmed": is_confirmed(search.trials),
        "thresholds": search.thresholds,
        "workload": None,
        "reset_rate": found.resets,
        "timeouts": timeout_advice(search.summaries[best]) if best else None,
        "target": target,
        "replicas": math.ceil(target / held) if target and held else None,
        "saturation": found.saturation and vars(found.saturation),
        "trials": search.rows,
        "notes": search.notes,
    }
    if best is None:
        headline = "No session was held" if held == 0 else "Cannot tell"
        answer = ["No number of sessions passed.", *found.evidence, *search.notes]
    else:
        headline = f"{'At least ' * at_least}{counted(best.held, 'session')} at once"
        played = read_lines(question.directory / next(r["directory"] for r in search.rows if r["users"] == best.users))
        result["workload"] = workload = _workload(played)
        once = "" if result["confirmed"] else " One trial showed that, and no second one confirmed it."
        first = f"The server holds {headline.lower()}, with {_rule(question, search)}.{once}"
        answer = [first, *found.evidence, *_advice(result), *search.notes]
        if found.saturation:
            answer.append(
                f"Sessions thought for {workload['think_mean_s']:.2g} s a turn. If yours think longer, it holds more: "
                "give --think-min and --think-max."
            )
    question.finish(result, found.verdict, headline, answer, sections_of)


def _workload(episodes: list[dict[str, Any]]) -> dict[str, float]:
    turns = sum(episode.get("turns", 0) for episode in episodes)
    think_s = sum(episode.get("think_s", 0) for episode in episodes)
    return {"turns_mean": turns / max(1, len(episodes)), "think_mean_s": think_s / max(1, turns)}


def _advice(result: dict[str, Any]) -> list[str]:
    timeouts, resets = result["timeouts"], result["reset_rate"]
    use = f"--connect-timeout {timeouts['connect_s']} --client-timeout {timeouts['client_s']}"
    if resets:
        rate = f"{'at least ' * resets['at_least']}{resets['per_second']:,.1f}"
        sentences = [f"It sustains {rate} resets a second. Use --reset-concurrency {resets['concurrency']} {use}."]
    else:
        sentences = [f"Cannot tell its reset rate, since the run of resets alone failed or was cut short. Use {use}."]
    if result["replicas"]:
        replicas = f"{'at most ' * result['at_least']}{counted(result['replicas'], 'replica')}"
        sentences.append(f"A target of {counted(result['target'], 'session')} needs {replicas}, with no headroom.")
    return sentences


def _bytes(text: str) -> float:
    try:
        count = parse_quantity(text, "bytes")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if count <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} leaves no memory: write a size such as 8GB")
    return count


def _parser() -> argparse.ArgumentParser:
    parser = question_parser(
        "capacity",
        "Find the most sessions that a server holds at the same moment, and name what stops it from holding more. "
        "With no --threshold, a trial passes if no episode fails and the turns' p95 stays under "
        f"{COLLAPSE_FACTOR} times that of one session plus {COLLAPSE_MARGIN_MS} ms.",
        f"Unless given, trials have {TURNS[1]} turns, think for {THINK_S[0]} to {THINK_S[1]} s, and use "
        f"--client-timeout {CLIENT_TIMEOUT_S} and --connect-timeout {CONNECT_TIMEOUT_S}. "
        "Exit codes: 0 answered, 1 not even one session passes, 2 could not start, 3 the tester ended the search.",
    )
    add, count = parser.add_argument, whole_number(1)
    add("--max-users", type=count, required=True, metavar="N", help="The largest trial allowed.")
    add("--start", type=count, default=16, metavar="N", help="The first trial's size (16).")
    add("--target", type=count, metavar="N", help="Sessions that you need, to be told how many replicas that takes.")
    add("--max-memory", type=_bytes, metavar="SIZE", help="The most for the server (what leaves its machine a tenth).")
    add("--time-limit", type=count, default=1800, metavar="SECONDS", help="End the search after this long (1800).")
    return parser
