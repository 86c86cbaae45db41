"""Plays the parts of a preflight one after another, each within its share of the time."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from envusers.core.errors import SetupError
from envusers.core.records import TURN_OPERATIONS
from envusers.core.text import counted
from envusers.runs.directory import SUMMARY
from envusers.runs.load import read_lines
from envusers.studies.base import Study, StudyData, play
from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.drive import drive as drive_capacity
from envusers.studies.capacity.study import STUDY as CAPACITY
from envusers.studies.check.drive import CheckRuns
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import CheckData
from envusers.studies.check.study import STUDY as CHECK
from envusers.studies.integrity.drive import why_not_applicable
from envusers.studies.integrity.study import STUDY as INTEGRITY
from envusers.studies.launcher import CutShort, Launcher
from envusers.studies.preflight.guards import Guards
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.plan import (
    LEAST_GAP_S,
    PARTS,
    Latency,
    PartName,
    Workload,
    plan_idle,
    plan_soak,
    plan_step,
    time_share,
)
from envusers.studies.preflight.results import Part, PreflightData
from envusers.studies.soak.abandoned import LEAST_SILENCE_S
from envusers.studies.soak.drive import SoakData
from envusers.studies.soak.drive import drive as drive_soak
from envusers.studies.soak.study import STUDY as SOAK

HARD_LIMITS = ("session_cap", "descriptors", "memory", "blocked_loop")
"""A capacity search that ends at one of these limits makes the answer no go, however long sessions think."""

_FINISH_S = 1.5
_LEAST_PART_S = 2.0
_FIRST_TRIAL_USERS = _SOAK_USERS = _INTEGRITY_USERS = 32
_LEAST_STALL_S = 10.0
_SLOW_CALL_MS = 2000
_SLOW_CALL_FACTOR = 20


def drive(launcher: Launcher, options: PreflightOptions, data: PreflightData) -> None:
    parts = _Parts(launcher, options, data)
    launcher.say(
        f"envusers preflight: {counted(options.sessions, 'session')} on {launcher.targets[0].name}, "
        f"within {options.time_limit:g} s"
    )
    players = (parts.check, parts.capacity, parts.step, parts.integrity, parts.soak, parts.idle)
    for name, player in zip(PARTS, players, strict=True):
        if name not in data.parts:
            parts.play(name, player)


class _Parts:
    """Each public method but `play` plays one part with a launcher of its own, in about `planned_s` seconds."""

    def __init__(self, launcher: Launcher, options: PreflightOptions, data: PreflightData) -> None:
        self._launcher, self._options, self._data = launcher, options, data
        self._guards = Guards(launcher)
        self._words = [] if options.no_official_client else ["--official-client"]
        self._sessions = options.sessions
        """The most sessions that later parts may open. It falls to what the server is found to admit."""
        self._smooth_sessions = options.sessions
        """The most sessions with which the server's calls did not slow down."""
        self._silent_sessions = 0
        """The sessions that the soak keeps open while the idle test is played."""
        self._idle_sessions = 0
        self._reset_s = self._turn_s = 0.0
        self._checked = CheckData()
        self._why_skipped: dict[PartName, str] = {}

    def play(self, name: PartName, player: Callable[[Launcher, Part, float], None], most_s: float = math.inf) -> None:
        launcher, began = self._launcher, time.monotonic()
        part = self._data.parts[name] = Part(skipped=self._why_skipped.get(name))
        left_s = launcher.seconds_left - _FINISH_S - launcher.run_start_s
        think_long_s = self._data.workload.think_long_s if self._data.workload else 0
        share = time_share(name, min(left_s, most_s), self._options.time_limit, launcher.run_start_s, think_long_s)
        if not part.skipped and share.most_s < _LEAST_PART_S:
            part.skipped = "no time was left"
        if part.skipped:
            return
        launcher.say(f"[{PARTS.index(name) + 1}/{len(PARTS)}] {name}, with {launcher.seconds_left:.0f} s left")
        # A threshold describes the full load, which only these two parts play.
        arguments = launcher.arguments.changed(self._words, keep_thresholds=name in ("capacity", "step"))
        # The capacity search watches the memory itself, and `integrity` needs a stalled call to reach its deadline.
        guard = partial(self._guards.look, memory=name != "capacity", stalls=name in ("capacity", "step", "soak"))
        own = launcher.for_part(name, arguments, share.most_s, self._sessions - self._silent_sessions, guard)
        try:
            player(own, part, share.planned_s)
        except CutShort as cause:
            part.cut_short = str(cause)
        except KeyboardInterrupt:
            part.cut_short = "it was interrupted"
            raise
        except SetupError as error:
            if name == PARTS[0]:
                raise
            part.skipped = f"a run could not start ({error})"
        finally:
            part.seconds = time.monotonic() - began
            self._read_runs(name, own)
        if self._guards.stalled and not self._data.stall:
            self._data.stall = name, self._guards.stalled
            self._why_skipped.setdefault("step", "a call stalled")
        if own.server_lost:
            launcher.server_lost, self._why_skipped = own.server_lost, dict.fromkeys(PARTS, "the server went away")

    def check(self, own: Launcher, part: Part, planned_s: float) -> None:
        summary = self._study(CHECK, own, part, self._checked)
        self._launcher.locustfile, self._launcher.detected = own.locustfile, True
        if summary["verdict"] != "pass":
            self._why_skipped = dict.fromkeys(PARTS, "the check did not pass")
            failure = self._checked.episode and self._checked.episode["failure"]
            if failure and failure["kind"] == "timeout" and failure["phase"] in TURN_OPERATIONS:
                # The part `integrity` can tell a reply that comes one request late from one that never comes.
                del self._why_skipped["integrity"]
            return
        if summary["reset_data"]:
            self._words += ["--reset-data", json.dumps(summary["reset_data"])]
        if (client := own.protocol.official_client) and not self._options.no_official_client:
            self._data.official_client = client.name
        if self._sessions < own.episodes_per_user:
            raise SetupError(f"--sessions {self._sessions} is less than --envs-per-user: raise it")
        self._data.workload = _workload(own)
        # A server that takes all sessions' calls one by one is slow, and has not stalled.
        slowest_s = max(calls["median_ms"] or 0 for calls in summary["episode"]["ops"].values()) / 1000
        self._guards.stall_s = max(_LEAST_STALL_S, self._options.time_limit / 10, 3 * self._sessions * slowest_s)

    def capacity(self, own: Launcher, part: Part, planned_s: float) -> None:
        options, users = self._options, self._users(own)
        data = CapacityData(own_think_s=self._workload.think_mean_s)
        sizes = {"replica_memory": options.replica_memory, "replica_cores": options.replica_cores}
        start = max(1, min(users // 2, _FIRST_TRIAL_USERS), users // 8)
        # The search leaves time for the run that measures the resets.
        refine_until = time.monotonic() + planned_s - 2 * own.run_start_s
        study = replace(CAPACITY, drive=partial(drive_capacity, refine_until=refine_until))
        summary = self._study(study, own, part, data, max_users=users, start=start, target=options.sessions, **sizes)
        failed = [trial for trial in data.trials if data.summaries[trial].get("failure_rows")]
        part.failed_run = data.summaries[min(failed, key=lambda trial: trial.users)] if failed else None
        passed = [trial for trial in summary["trials"] if trial["outcome"] == "pass"]
        if best := max(passed, key=lambda trial: trial["users"], default=None):
            self._reset_s, self._turn_s = (best["reset_p95_ms"] or 0) / 1000, (best["turn_p95_ms"] or 0) / 1000
        held = summary["max_sessions"]
        if summary["limit"] in HARD_LIMITS or (failed and held):
            self._sessions = min(self._sessions, held or 0)
        elif held and not summary["at_least"]:
            self._smooth_sessions = held
        if not self._users(own):
            self._why_skipped = dict.fromkeys(PARTS, "the server held no session")

    def step(self, own: Launcher, part: Part, planned_s: float) -> None:
        queueing = max(1, self._sessions / self._smooth_sessions)
        latency = Latency(self._reset_s * queueing, self._turn_s * queueing, own.run_start_s)
        plan = self._data.step_plan = plan_step(self._users(own), self._workload, latency, planned_s)
        think = () if plan.think_max_s is None else ("--think=", "--think-min", 0, "--think-max", plan.think_max_s)
        own.say(f"Playing {counted(plan.steps, 'RL step')} of {counted(plan.users, 'user')}")
        try:
            run = own.run("run", "-u", plan.users, "--rl-steps", plan.steps, *think, label="the RL steps")
        finally:
            # A run that was stopped has still measured something.
            if (path := own.directory / "run" / SUMMARY).exists():
                part.summary = json.loads(path.read_bytes())
        if run.summary is None:
            raise SetupError(run.error)

    def integrity(self, own: Launcher, part: Part, planned_s: float) -> None:
        part.skipped = why_not_applicable(own) or ("the server held only one session" if self._sessions < 2 else None)
        if not part.skipped:
            # Each script is played alone twice, with about ten turns, and that may take a third of the time.
            scripts = max(2, min(8, int(planned_s / 6 / max(0.01, self._latency.of_episode(10)))))
            users = min(self._sessions, max(2, self._smooth_sessions), max(_INTEGRITY_USERS, self._sessions // 8))
            self._study(INTEGRITY, own, part, users=users, scripts=scripts)

    def soak(self, own: Launcher, part: Part, planned_s: float) -> None:
        # The soak opens a second batch while the silent one is still open, so each has half of the sessions.
        users = max(1, min(_SOAK_USERS, self._users(own) // 2, self._smooth_sessions))
        data = SoakData(training_batch=self._options.sessions)

        def play_idle(left_s: float) -> int:
            if self._sessions > data.batch:
                self._silent_sessions = data.batch
                self.play("idle", self.idle, left_s)
            return self._idle_sessions

        study = replace(SOAK, drive=partial(drive_soak, meanwhile=play_idle))
        self._study(study, own, part, data, users=users, waves=plan_soak(self._latency, planned_s), settle=1)
        if data.silence and not data.silence["ended"] and (waited_s := data.silence["waited_s"]) < LEAST_SILENCE_S:
            part.cut_short = part.cut_short or (
                f"there was time to wait only {waited_s:.0f} s for the server to end the sessions of silent clients, "
                "and the usual pings take just over 40 s"
            )

    def idle(self, own: Launcher, part: Part, planned_s: float) -> None:
        sessions = self._sessions - self._silent_sessions
        if (gap_s := plan_idle(sessions, self._workload, self._latency, planned_s)) < 1:
            part.skipped = "no time was left"
            return

        def drive_idle(launcher: Launcher, options: CheckOptions, data: CheckData) -> None:
            runs = CheckRuns(launcher, data)
            tests = runs.plan_idle_tests(gap_s)
            self._idle_sessions = len(tests)
            runs.idle(tests, min(len(tests), sessions), gap_s)

        # The episode and the sessions of the first check are not played again.
        data = replace(self._checked, notes=[], next_command=None)
        summary = self._study(replace(CHECK, drive=drive_idle), own, part, data, idle_max=gap_s)
        if own.traits.has_sessions and gap_s < round(needed_s := max(LEAST_GAP_S, self._workload.think_long_s)):
            part.cut_short = part.cut_short or (
                f"there was time only for gaps of up to {gap_s:g} s, and your workload needs a test of {needed_s:.0f} s"
            )
        part.applies = own.traits.has_sessions or bool(summary["idle_connection"])

    @property
    def _latency(self) -> Latency:
        return Latency(self._reset_s, self._turn_s, self._launcher.run_start_s)

    @property
    def _workload(self) -> Workload:
        assert self._data.workload is not None
        return self._data.workload

    def _users(self, own: Launcher) -> int:
        return self._sessions // own.episodes_per_user

    def _study(
        self, study: Study[Any, Any], own: Launcher, part: Part, data: StudyData | None = None, **options: object
    ) -> dict[str, Any]:
        data = data or study.data()
        part.summary, findings = play(study, study.options.from_options(options), own, data)
        part.evidence, part.cut_short = findings.reasons, data.cut_short
        if part.summary["interrupted"]:
            raise KeyboardInterrupt
        return part.summary

    def _read_runs(self, name: PartName, own: Launcher) -> None:
        """Keep what the parts' own results leave out: the rewards in their order, the slowest call and failures."""
        if name in ("check", "idle"):
            # These two parts make calls of their own, which the workload may never make.
            return
        data = self._data
        for path in sorted(own.directory.glob(f"*/{SUMMARY}"), key=lambda path: path.stat().st_mtime_ns):
            episodes = (each for each in read_lines(path.parent) if each["outcome"] == "ok")
            data.rewards += [(each["turns"], each["reward"]) for each in episodes if each.get("reward") is not None]
            summary = json.loads(path.read_bytes())
            if name in ("integrity", "soak") and summary["failure_rows"] and summary["verdict"] == "fail":
                data.parts[name].failed_run = summary
            for op, calls in summary["ops"].items():
                slowest_ms, median_ms = calls["ms"]["max"] or 0, calls["ms"]["p50"] or 0
                least_ms = data.slow_call["slowest_ms"] if data.slow_call else _SLOW_CALL_MS
                if slowest_ms > max(least_ms, _SLOW_CALL_FACTOR * median_ms) and not calls["failed"]:
                    data.slow_call = {"op": op, "slowest_ms": slowest_ms, "median_ms": median_ms, "part": name}


def _workload(launcher: Launcher) -> Workload:
    """Describe the episodes that a run with the user's locustfile and options would play."""
    classes = launcher.classes
    mean_s, long_s = fmean(user.think_mean_s for user in classes), max(user.think_long_s for user in classes)
    return Workload(max(user.most_turns for user in classes), mean_s, long_s)
