"""Finds out why episodes failed in a trial, by changing one thing at a time.

The number of sessions is the cause only if the same work does not fail one session at a time, and the same sessions
still fail when they start a few at a time. The other causes are a rate, chance, a session's age, the calls so far, a
burst and a frozen process.
"""

import math
import time
from collections.abc import Sequence
from statistics import median

from envusers.core.failures import RATE_FAILURES
from envusers.core.findings import finding
from envusers.core.records import EpisodeRecord, describe_failure, turn_operations
from envusers.core.results import FailureRow, succeeded
from envusers.core.text import counted, elapsed, one_line
from envusers.launch.handle import PlayedRun, RunHandle
from envusers.launch.spec import RunSpec
from envusers.studies.capacity.log import OtherLimit
from envusers.studies.capacity.runs import Runs, has_finding
from envusers.studies.capacity.search import ADMISSION, main_failure

_ANSWER_S = 10
_ALONE_S = 8
_EXPECTED_FAILURES = 8
"""Enough episodes are played alone to see this many failures, if they come at the same rate as in the trial."""
_MOST_ALONE = 2000
_NEARLY_ALL = 0.8
_RECOVERY_S = 75
"""Most rate limits count the calls of a minute."""
_LONGEST_PAUSE_S = 5
_PROOFS_OF_RECOVERY = 4
_FEWEST_IN_A_BURST = 3
_YOUNGEST_S = 2.0
_SAME_AGE = 0.35


class FailureTests:
    """Each method may raise CutShort."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self._context, self._log = runs, runs.context, runs.log
        self._answered_at_first = runs.server.answers()
        self._not_alone: set[str] = set()
        """The codes of the failures that one session at a time did not meet."""
        self._tried_age = self._tried_burst = False

    def explain(self, run: PlayedRun) -> OtherLimit | None:
        """Return the cause of a run's failures, or None if it may be the number of sessions."""
        row = main_failure(run.summary)
        if row["kind"] == "timeout" and (frozen := self.frozen()):
            return frozen
        if other := self._fails_alone(run, row) or self._age(run, row):
            return other
        if row["code"] in RATE_FAILURES and row["phase"] not in ADMISSION:
            return self._rate_limit(run, row, "One session at a time stayed under that limit.")
        return None

    def frozen(self) -> OtherLimit | None:
        """See whether the server still answers a plain request, now that it has no load."""
        server = self._runs.server
        if not self._answered_at_first or server.answers(1) or server.refusing():
            return None
        self._context.say("The server does not answer. Waiting to see whether it comes back")
        was_silent = has_finding(self._runs.played[-1][1], "server_frozen")
        end = time.monotonic() + (1 if was_silent else 3) * _ANSWER_S + self._backlog_s()
        while time.monotonic() < end:
            if server.answers(_ANSWER_S):
                return None
            self._context.sleep(1)
        return self._frozen("With no load at all, it does not answer even a plain HTTP request")

    def _backlog_s(self) -> float:
        """How long an overloaded server may go on working through the calls of sessions that have gone."""
        counts = (run.summary["episodes"] for _, run in self._runs.played[-2:])
        return max(each["failed"] + each["incomplete"] for each in counts) * self._runs.alone_s()

    def _frozen(self, how: str) -> OtherLimit:
        where = f" Its stacks stand at {line}." if (line := self._runs.server.where_it_waits()) else ""
        message = f"The server froze after about {counted(self._turns_answered(), 'turn')}. {how}.{where}"
        return OtherLimit("frozen", finding("server_frozen", message, run=self._runs.played[-1][1].directory.name))

    def _turns_answered(self) -> int:
        all_ops = [run.summary["ops"] for _, run in self._runs.played]
        return sum(succeeded(ops[op]) for ops in all_ops for op in turn_operations(ops))

    def _one_at_a_time(self) -> RunSpec:
        deadline_s = min(self._runs.spec.settings.client_timeout, max(_ANSWER_S, 10 * self._runs.alone_s()))
        return self._runs.spec.changed(users=self._runs.one_group, client_timeout=deadline_s).thinking(0, 0)

    def _name(self, kind: str) -> str:
        return f"{kind}-{len(self._log.rows):02}"

    def _fails_alone(self, trial: PlayedRun, row: FailureRow) -> OtherLimit | None:
        runs, started = self._runs, trial.summary["episodes"]["started"]
        passed = sum(run.summary["episodes"]["ok"] for _, run in runs.played)
        wanted = min(_MOST_ALONE, max(started, math.ceil(_EXPECTED_FAILURES * (passed + row["count"]) / row["count"])))
        # After a timeout or a rate limit, or if this size has passed before, the server may have changed meanwhile.
        has_passed = any(each.outcome == "pass" and each.held >= started for each in self._log.trials)
        if row["code"] in self._not_alone and not (
            has_passed or row["kind"] == "timeout" or row["code"] in RATE_FAILURES
        ):
            return None
        if row["kind"] == "timeout" and 4 * row["count"] >= started:
            wanted = _EXPECTED_FAILURES
        self._context.say(f"Looking for the cause: up to {counted(wanted, 'episode')}, one session at a time")
        steps, end = math.ceil(wanted / runs.one_group), time.monotonic() + self._context.run_start_s + _ALONE_S

        def has_enough(run: RunHandle) -> bool:
            is_between = 1 < (run.waiting_before or 0) <= steps
            return is_between and (time.monotonic() > end or len(_failed(run.episodes)) >= _EXPECTED_FAILURES)

        alone = runs.play(self._name("alone"), self._one_at_a_time().changed(rl_steps=steps, gated=True), has_enough)
        if not (failed := _failed(alone.episodes)):
            self._not_alone.add(row["code"])
            self._log.passed_alone += alone.summary["episodes"]["ok"]
            return None
        since_first = len(alone.episodes) - alone.episodes.index(failed[0])
        own = main_failure(alone.summary)
        keeps_failing = len(failed) > _NEARLY_ALL * since_first and (since_first > 2 or own["kind"] == "timeout")
        if own["code"] in RATE_FAILURES or keeps_failing:
            return self._wait_for_recovery(alone, own)
        return self._random(trial, alone, own)

    def _random(self, trial: PlayedRun, alone: PlayedRun, row: FailureRow) -> OtherLimit:
        counts = [run.summary["episodes"] for run in (alone, trial)]
        failed, started = (sum(each[key] for each in counts) for key in ("failed", "started"))
        message = (
            f"Episodes fail whatever the number of sessions: {counts[0]['failed']:,} of {counts[0]['started']:,} did "
            f"with one session at a time, and {counts[1]['failed']:,} of {counts[1]['started']:,} at once. "
            f"{_in_words(alone, row)}"
        )
        share = min(99, math.ceil(300 * failed / started))
        remedy = (
            "Look for the error in the server's log. More replicas will not help. To search in spite of it, give "
            f"--threshold 'episodes.fail_ratio<{share}%'."
        )
        return OtherLimit("errors", finding("episodes_failed", message, remedy=remedy, run=alone.directory.name))

    def _wait_for_recovery(self, alone: PlayedRun, row: FailureRow) -> OtherLimit | None:
        """Even one session fails now. Play an episode every few seconds, to see whether that passes with time."""
        context, began, is_named = self._context, time.monotonic(), row["code"] in RATE_FAILURES
        end = began + min(_RECOVERY_S + self._backlog_s() * (row["kind"] == "timeout"), context.seconds_left / 2)
        context.say(f"Even one session fails now. Waiting up to {elapsed(end - began)} for the server to recover")
        size, proofs = self._runs.one_group * context.episodes_per_user, 1 if is_named else _PROOFS_OF_RECOVERY

        def has_recovered(episodes: Sequence[EpisodeRecord]) -> bool:
            return len(episodes) >= size * proofs and not _failed(episodes[-size * proofs :])

        def is_over(run: RunHandle) -> bool:
            if run.waiting_before is None:
                return False
            if has_recovered(run.episodes) or (run.episodes and time.monotonic() > end):
                return True
            is_failing = bool(_failed(run.episodes[-size:]))
            context.sleep(min(_LONGEST_PAUSE_S, 1 + (time.monotonic() - began) / 4) if is_failing else 1)
            return False

        spec = self._one_at_a_time().changed(rl_steps=10**6, gated=True)
        waited = self._runs.play(self._name("recovery"), spec, is_over)
        waited_s, recovered = time.monotonic() - began, has_recovered(waited.episodes)
        if recovered and row["kind"] == "timeout":
            return None  # It was still working through the calls of the trial.
        if recovered:
            return self._rate_limit(alone, row, f"It served an episode again after {elapsed(waited_s)} of rest.")
        if is_named:
            return self._rate_limit(
                alone, row, f"It still refused {elapsed(waited_s)} later, so a quota may be used up."
            )
        if waited.summary["episodes"]["ok"]:
            return self._random(waited, alone, row)
        if row["kind"] == "timeout":
            return self._frozen(f"For {elapsed(waited_s)} it did not play even one episode alone")
        message = (
            f"The server worked for about {counted(self._turns_answered(), 'turn')}. Then even one session alone "
            f"failed, and still did {elapsed(waited_s)} later. {_in_words(alone, row)}"
        )
        return OtherLimit("worn_out", finding("server_worn_out", message, run=alone.directory.name))

    def _rate_limit(self, run: PlayedRun, row: FailureRow, after: str) -> OtherLimit:
        op, played = row["phase"], self._runs.played
        refused_at = next(at for at, each in played if _has_failure(each, row))
        window = [(at, each.summary["ops"].get(op)) for at, each in played if at > refused_at - _RECOVERY_S]
        accepted = sum(succeeded(calls) for _, calls in window if calls)
        span_s = time.monotonic() - window[0][0]
        figures = (
            "Earlier load had already used it up, so it was not measured."
            if _has_failure(played[0][1], row)
            else f"The server accepted {counted(accepted, f'{op} call')} of this search in {elapsed(span_s)}, which "
            f"is about {accepted / span_s * 60:,.0f} a minute, and refused others."
        )
        message = f"The limit is a rate of calls, and not a number of sessions. {figures} {_in_words(run, row)} {after}"
        found = finding("rate_limit", message, run=run.directory.name, op=op, calls=accepted, period_s=span_s)
        return OtherLimit("rate_limit", found)

    def _age(self, trial: PlayedRun, row: FailureRow) -> OtherLimit | None:
        """If the episodes that failed outlived all the others, play one session that is busy until it is older."""
        ages = [_age_s(each) for each in _failed(trial.episodes)]
        oldest_ok_s = max((_age_s(each) for each in trial.episodes if each["outcome"] == "ok"), default=0)
        is_late = row["phase"] not in ADMISSION and min(ages) >= max(_YOUNGEST_S, (1 - _SAME_AGE) * oldest_ok_s)
        if self._tried_age or row["kind"] == "timeout" or not is_late:
            return None
        self._tried_age, age_s = True, min(ages)
        turns = max(each.get("turns_planned", 1) for each in trial.episodes) or 1
        self._context.say(f"Looking for the cause: one session that stays busy for {elapsed(2 * age_s)}")
        spec = self._one_at_a_time()
        if not spec.settings.replay:
            turns = max(turns, 16)
            spec = spec.changed(min_turns=turns, max_turns=turns)
        alone = self._runs.play(self._name("age"), spec.thinking(2 * age_s / turns, 2 * age_s / turns))
        died = [
            each for each in _failed(alone.episodes) if each.get("turns", 0) > 1 and _age_s(each) >= _YOUNGEST_S / 2
        ]
        if not died:
            return None
        message = (
            f"A session that played alone died at an age of {elapsed(median(map(_age_s, died)))}, although it made a "
            f"call every {elapsed(2 * age_s / turns)}, and quicker episodes pass. "
            + _in_words(alone, main_failure(alone.summary))
        )
        return OtherLimit("session_age", finding("session_age_limit", message, run=alone.directory.name))

    def starts_to_try(self, trial: PlayedRun) -> list[int]:
        """If sessions failed as they started, return lower values of --reset-concurrency with which to try again."""
        summary, row = trial.summary, main_failure(trial.summary)
        in_start = all(each["phase"] in ADMISSION for each in summary["failure_rows"])
        if self._tried_burst or not in_start or row["count"] < _FEWEST_IN_A_BURST:
            return []
        self._tried_burst = True
        at_once = min(summary["episodes"]["ok"], self._runs.spec.settings.reset_concurrency or math.inf)
        tries = dict.fromkeys(max(1, int(at_once // part)) for part in (2, 8))
        # Starting them one by one must not take longer than a trial may.
        start_s = summary["episodes"]["started"] * 2 * self._runs.alone_s(ADMISSION)
        return [count for count in tries if start_s / count < self._context.seconds_left / 4]


def burst_limit(trial: PlayedRun, starts: int) -> OtherLimit:
    episodes = trial.summary["episodes"]
    message = (
        f"When {counted(episodes['started'], 'session')} started at once, {episodes['failed']:,} failed. "
        f"{_in_words(trial, main_failure(trial.summary))} Starting {starts:,} at a time, none did."
    )
    remedy = (
        f"Have the trainer start at most {starts:,} at a time, as --reset-concurrency {starts} does, or raise the "
        "server's accept backlog. More replicas are not needed for this."
    )
    found = finding("burst_dropped", message, remedy=remedy, run=trial.directory.name, reset_concurrency=starts)
    return OtherLimit("burst", found)


def _has_failure(run: PlayedRun, row: FailureRow) -> bool:
    return any((each["phase"], each["code"]) == (row["phase"], row["code"]) for each in run.summary["failure_rows"])


def _failed(episodes: Sequence[EpisodeRecord]) -> list[EpisodeRecord]:
    return [episode for episode in episodes if episode["outcome"] == "failed"]


def _age_s(episode: EpisodeRecord) -> float:
    return episode["end_s"] - episode["start_s"] - episode["queue_s"]


def _in_words(run: PlayedRun, row: FailureRow) -> str:
    failure = next(each for episode in run.episodes if (each := episode.get("failure")) and each["code"] == row["code"])
    return f"The failure in {row['phase']} was: {one_line(describe_failure(failure), 200)}."
