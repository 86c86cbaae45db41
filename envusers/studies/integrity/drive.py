"""`envusers integrity`: are observations and rewards the same under load as alone?"""

import argparse
import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envusers.cli.arguments import whole_number
from envusers.core.errors import EXIT_CODES, SetupError, Verdict
from envusers.core.text import counted, one_line
from envusers.runs.directory import EPISODES
from envusers.runs.load import read_lines
from envusers.studies.integrity.compare import Comparison, Mismatch, compare, foreign_sightings
from envusers.studies.integrity.report import sections_of
from envusers.studies.integrity.trace import Trace
from envusers.studies.launcher import SHAPE_OPTIONS, Question, question_parser

_CONTROLLED = {
    **dict.fromkeys(SHAPE_OPTIONS, "it replays scripts alone and then together; give -u, --scripts and --rounds"),
    "--empty-args": "markers travel in the arguments",
}
_TURNS = (8, 12)
_THINK_S = (0.0, 0.1)
_TIMEOUT_S = 15
_CONTROL_FACTOR = 4
_CONTROL_S = 30
_NAMED_FIELDS = 4


class _Replays:
    """The runs, and the traces that they left."""

    def __init__(self, question: Question) -> None:
        self.scripts: int = min(question.options.scripts, question.options.users)
        self.seed = secrets.randbelow(10**9) if question.settings.seed is None else question.settings.seed
        self.summaries: dict[str, dict[str, Any]] = {}
        self.cut_short: str | None = None
        self._question = question
        self._deadline = time.monotonic() + question.options.time_limit

    def play(self) -> None:
        question, options = self._question, self._question.options
        question.say(f"Playing {counted(self.scripts, 'script')} alone, twice each (seed {self.seed})")
        alone = self._run("alone", _TIMEOUT_S, "-u", 1, "--episodes", 2 * self.scripts)
        if alone is None or alone["failures"]["timeout"] or not alone["episodes"]["ok"]:
            return
        # At worst the server takes the sessions' calls one by one.
        slowest_s = max(calls["ms"]["max"] or 0 for calls in alone["ops"].values()) / 1000
        timeout_s = min(600, _TIMEOUT_S + math.ceil(slowest_s * options.users))
        question.say(f"Playing them among {counted(options.users, 'session')}, in {counted(options.rounds, 'round')}")
        loaded = self._run("loaded", timeout_s, "-u", options.users, "--hold", "--rl-steps", options.rounds)
        found = self.compare()
        if loaded and any(mismatch.kind == "value" for mismatch in (*found.mismatches, *found.unconfirmed)):
            question.say("Some replies differ. Playing alone again, to rule out the env's own randomness")
            episodes = _CONTROL_FACTOR * options.users * options.rounds
            self._run("control", _TIMEOUT_S, "-u", 1, "--episodes", episodes, "--run-time", _CONTROL_S)

    def traces(self, *runs: str) -> list[Trace]:
        episodes = [episode for name in runs for episode in read_lines(self._question.directory / name)]
        return [episode["info"]["integrity"] for episode in episodes if "integrity" in episode.get("info", {})]

    def compare(self) -> Comparison:
        return compare(self.traces("alone", "control"), self.traces("loaded"), self._question.options.ignore)

    def _run(self, name: str, timeout_s: float, *options: object) -> dict[str, Any] | None:
        """The summary, or None if the run was cut short. Raises SetupError if the first one cannot start."""
        question, alone = self._question, name != "loaded"
        seeded = question.protocol in ("openenv", "openenv_http")
        plan = {"scripts": self.scripts, "salt": secrets.token_hex(8), "alone": alone, "seeded": seeded}
        episodes = question.directory / name / EPISODES

        def timed_out() -> bool:
            """One session at a time would sit through every further timeout in turn."""
            return name == "alone" and episodes.exists() and b'"failure":{"kind":"timeout"' in episodes.read_bytes()

        run = question.run(
            name,
            *options,
            *("--seed", self.seed, *question.short_episodes(_TURNS, _THINK_S)),
            *question.unless_given("--client-timeout", timeout_s),
            # Lag changes no reply.
            *question.unless_given("--max-lag-ms", 0),
            locustfile=question.with_probe("probe_integrity"),
            limit_s=self._deadline - time.monotonic(),
            should_stop=timed_out,
            env={"ENVUSERS_INTEGRITY": json.dumps(plan)},
        )
        if run.summary is not None:
            self.summaries[name] = run.summary
        elif not self.summaries and not run.stopped:
            raise SetupError(run.error)
        if run.stopped and not timed_out():
            self.cut_short = "--time-limit was reached"
        elif run.summary is None:
            self.cut_short = f"a run ended without results ({run.error})"
        return None if self.cut_short else run.summary


def main(argv: list[str]) -> int:
    question = Question(_parser(), argv, _CONTROLLED)
    if question.protocol == "vector":
        raise SetupError(
            "integrity cannot replay a script on a vector pool: its reset takes no seed, and each env carries its "
            "random state from one episode to the next"
        )
    if len(question.classes) > 1:
        names = " and ".join(user_class.name for user_class in question.classes)
        raise SetupError(
            f"integrity replays the scripts of one user class, and this has {names}: give it a file of one"
        )
    replays = _Replays(question)
    with question.asking(question.options.users):
        replays.play()
    if question.interrupted:
        replays.cut_short = "it was interrupted"
    return EXIT_CODES[_finish(question, replays)]


def _finish(question: Question, replays: _Replays) -> Verdict:
    found, loaded = replays.compare(), replays.traces("loaded")
    traces = [*loaded, *replays.traces("alone", "control")]
    sightings = foreign_sightings(traces)
    result = {
        "mismatches": len(found.mismatches),
        "foreign_markers": len(sightings),
        "mismatch_example": _mismatch_example(found.mismatches[0]) if found.mismatches else None,
        "foreign_marker_example": _marker_example(*sightings[0]) if sightings else None,
        "mismatches_by_kind": Counter(mismatch.kind for mismatch in found.mismatches),
        "unconfirmed": len(found.unconfirmed),
        "unconfirmed_example": _mismatch_example(found.unconfirmed[0]) if found.unconfirmed else None,
        "failed_episodes": sum(summary["episodes"]["failed"] for summary in replays.summaries.values()),
        "seed": replays.seed,
        "sessions": {"alone": len(traces) - len(loaded), "loaded": len(loaded)},
        "values_compared": found.compared,
        "rewards_compared": found.rewards_compared,
        "marked_sessions": sum(trace["marked"] for trace in loaded),
        "varying_fields": found.varying,
        "by_turn": _by_turn(loaded, found.mismatches, sightings),
    }
    problems = [
        f"{'Under load' if name == 'loaded' else 'Alone'}: {' '.join(summary['reasons'])}"
        for name, summary in replays.summaries.items()
        if summary["reasons"]
    ]
    if replays.cut_short:
        problems.append(f"The check was cut short, because {replays.cut_short}.")
    verdict: Verdict
    if found.mismatches or sightings:
        verdict, headline = "fail", "Sessions are not sound"
    elif any(summary["verdict"] == "fail" for summary in replays.summaries.values()):
        verdict, headline = "fail", "The scripts did not pass"
    elif problems or found.unconfirmed or not found.compared:
        verdict, headline = "invalid", "Cannot tell"
    else:
        verdict, headline = "pass", "The same under load as alone"
    answer = [*_findings(result, verdict), *problems, *(_coverage(result, found) if loaded else ())]
    question.finish(result, verdict, headline, answer, sections_of)
    return verdict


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


def _findings(result: Mapping[str, Any], verdict: Verdict) -> Iterator[str]:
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
    if result["mismatches"] or result["foreign_markers"] or verdict == "pass":
        return
    if example := result["unconfirmed_example"]:
        yield (
            f"Cannot tell: {counted(result['unconfirmed'], 'session')} differed under load, too few to rule out the "
            f"env's own randomness. More --rounds would settle it. For example, {_describe(example)}."
        )
    elif result["sessions"]["loaded"] and not result["values_compared"] and not result["failed_episodes"]:
        yield "Cannot tell: no reply to a turn had anything that is the same twice when played alone."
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


def _coverage(result: Mapping[str, Any], found: Comparison) -> Iterator[str]:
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
        yield "Cannot tell about silent resets: that takes two turns, and a stable episode id or step count."


def _parser() -> argparse.ArgumentParser:
    parser = question_parser(
        "integrity",
        "Play seeded scripts alone and then among other sessions, and compare observations, rewards and done flags. "
        "Also looks for other sessions' text in replies, for silent resets and for replies that come one late.",
        f"Unless given, scripts have {_TURNS[0]} to {_TURNS[1]} turns, think for up to {_THINK_S[1]} s, and use "
        f"--client-timeout {_TIMEOUT_S}, or more under load if the env is slow. "
        "Exit codes: 0 the same, 1 a mismatch, a foreign marker or a failed episode, 2 could not start, 3 cannot tell.",
    )
    add, count = parser.add_argument, whole_number(1)
    add("-u", "--users", type=whole_number(2), default=32, metavar="N", help="Sessions at once (32).")
    add("--scripts", type=count, default=8, metavar="N", help="Different scripts, shared out among the sessions (8).")
    add("--rounds", type=count, default=2, metavar="N", help="How often the sessions play together (2).")
    add("--ignore", action="append", default=[], metavar="FIELD", help="Skip fields that end so; * works. Repeatable.")
    add("--time-limit", type=count, default=900, metavar="SECONDS", help="End the check after this long (900).")
    return parser
