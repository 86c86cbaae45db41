"""Plays the parts of a preflight, each within its share of the time and of the sessions."""

import contextlib
import math
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from envusers.core.errors import SetupError
from envusers.core.findings import finding
from envusers.core.records import FailureRecord
from envusers.core.text import counted
from envusers.launch.handle import RunHandle
from envusers.studies.base import Study, StudyData, play
from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.study import STUDY as CAPACITY
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import CheckData
from envusers.studies.check.study import STUDY as CHECK
from envusers.studies.context import Context, CutShort
from envusers.studies.integrity.drive import why_not_applicable
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.study import STUDY as INTEGRITY
from envusers.studies.options import StudyOptions
from envusers.studies.preflight import long
from envusers.studies.preflight.groups import GROUPS, GroupsData
from envusers.studies.preflight.guards import Guards
from envusers.studies.preflight.history import PastRun, history_findings
from envusers.studies.preflight.idle import IDLE, IdleData
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.plan import (
    PARTS,
    TIME_LIMIT_S,
    USUAL_GAP_S,
    PartName,
    SessionShare,
    ThinkingEpisodes,
    TimeShare,
    plan_step,
    session_share,
    time_share,
)
from envusers.studies.preflight.pruning import prune_episodes
from envusers.studies.preflight.results import PartOutcome, PreflightData
from envusers.studies.preflight.rewards import REWARDS, RewardsData
from envusers.studies.preflight.step import STEP, StepData
from envusers.studies.soak.confirmation import suspects
from envusers.studies.soak.drive import Soak, SoakData
from envusers.studies.soak.judge import ends_training, project
from envusers.studies.soak.options import SoakOptions
from envusers.studies.soak.study import STUDY as SOAK

_FINISH_S = 1.5
_LEAST_PART_S = 2.0
_FIRST_TRIAL_USERS = _INTEGRITY_USERS = 32
_WAVES_SHARE = 0.25
_LONG_CACHE_LIFE_S = 310.0
"""Growth that would end the training must outlast a cache of five minutes, if there is time for that."""
_CONFIRMATION_IN_CACHE_LIVES = 1.5
_STEP_S = 15.0
_LEAST_SILENCE_S = 10.0
_OPEN_S = 15.0
_SLOW_CALL_MS = 2000
_SLOW_CALL_FACTOR = 20
_REFUSED_BESIDE_LONG = "the server refused sessions while the long episodes held some"

OptionsT = TypeVar("OptionsT", bound=StudyOptions)
DataT = TypeVar("DataT", bound=StudyData)


def drive(context: Context, options: PreflightOptions, data: PreflightData) -> None:
    context.say(
        f"envusers preflight: {counted(options.sessions, 'session')} on {context.targets[0].name}, "
        f"within {options.time_limit:g} s"
    )
    data.waived, data.of_server = context.spec.settings.waive, context.whole.server_findings.values()
    with ThreadPoolExecutor() as pool:
        parts = _Parts(context, options, data, pool)
        try:
            parts.play_all()
        finally:
            parts.stop_beside.update(PARTS)
    prune_episodes(context.directory, context.whole.handles)


class _Parts:
    def __init__(
        self, context: Context, options: PreflightOptions, data: PreflightData, pool: ThreadPoolExecutor
    ) -> None:
        self._context, self._options, self._data, self._pool = context, options, data, pool
        self._guards = Guards(context)
        if not options.no_official_client:
            context.spec = context.spec.changed(official_client=True)
        self._beside: dict[PartName, Future[None]] = {}
        self.stop_beside: set[PartName] = set()
        """The parts in the background that are to stop."""
        self._why_skipped: dict[PartName, str] = {}
        self._sessions = options.sessions
        """The most sessions that later parts may open. It falls to what the server is found to hold."""
        self._smooth_sessions = options.sessions
        """The most sessions with which the server's calls did not slow down."""
        self._reset_s = self._turn_s = 0.0
        self._checked, self._soaked = CheckData(), SoakData(training_batch=options.sessions)
        self._contexts: dict[PartName, Context] = {}
        self._workload = ThinkingEpisodes()
        self._share = SessionShare(0, 0, 0)
        self._admitted = options.sessions
        """The most sessions that the check has left possible."""

    def play_all(self) -> None:
        if self._context.spec.settings.group_size == 1:
            self._leave_out("groups", "no --group-size was given")
        self._check()
        self._long()
        if self._share.idle:
            self._start("idle", self._share.idle, partial(self._idle, self._share.idle))
        rewards = self._play_reference()
        try_silence = self._soak()
        if not self._share.idle:
            self._idle(self._share.soak)
        self._wait_for("idle")
        self._integrity()
        self._capacity()
        self._step()
        # This wait is as good as free, while the long episodes are still playing.
        try_silence()
        self._wait_for("long")
        self._play("rewards", REWARDS, StudyOptions(), rewards)
        self._groups()
        self._look_back()

    # The parts.

    def _check(self) -> None:
        context, data = self._context, self._data
        summary = self._play("check", CHECK, CheckOptions(), self._checked)
        episode = self._checked.episode
        if not summary or summary["verdict"] != "pass" or episode is None:
            self._skip(PARTS, "the check did not pass")
            if episode and (failure := episode["failure"]) and _is_late_turn(failure):
                # The part `integrity` can tell a reply that comes one request late from one that never comes.
                del self._why_skipped["integrity"]
            return
        if (client := context.protocol.official_client) and not self._options.no_official_client:
            data.official_client = client.name
        if self._sessions < (least := context.whole_groups(1) * context.episodes_per_user):
            raise SetupError(f"--sessions {self._sessions} is less than the {least} of one group or vector user")
        self._workload = ThinkingEpisodes.of(context.classes)
        self._share = session_share(self._users(), context.whole_groups(1))
        times_s = {op: (calls["median_ms"] or 0) / 1000 for op, calls in episode["ops"].items()}
        self._reset_s, self._turn_s = times_s.pop("reset", 0), max(times_s.values(), default=0)
        self._guards.allow_for(max(self._reset_s, self._turn_s), self._sessions, self._options.time_limit)
        sessions = self._checked.sessions
        if sessions and (context.traits.pool_size is not None or sessions["refusal"]):
            # Such a server has no room for two runs at once.
            self._admitted = sessions["admitted"]
            admitted = context.whole_groups(self._admitted // context.episodes_per_user)
            self._share = SessionShare(0, min(self._share.soak, admitted), 0)

    def _play_reference(self) -> RewardsData:
        """Play the episodes that the part `rewards` plays again at the end."""
        data = RewardsData()
        if "rewards" not in self._why_skipped:
            try:
                data.witness.play(self._part("rewards", math.inf), "first")
            except CutShort as cause:
                self._skip(["rewards"], str(cause))
            self._look_after("rewards")
        return data

    def _long(self) -> None:
        if "long" in self._why_skipped or self._workload.longest_s < long.LEAST_S:
            self._leave_out("long", "no episode lasts longer than those of the other parts")
        elif not self._share.long or self._context.protocol.batched:
            self._leave_out("long", "no session is free for it")
            self._data.not_tested.append("Episodes in real time, because no session was free beside the other parts.")
        else:
            data = long.LongData(users=self._share.long, workload=self._workload)
            limit_s = self._time_share("step").planned_s
            self._start("long", data.users, partial(self._play, "long", long.LONG, StudyOptions(), data, limit_s))

    def _idle(self, users: int) -> None:
        share = self._time_share("soak")
        spare_s = share.planned_s - 3 * self._context.run_start_s - 2 * self._episode_s(1)
        gap_s = math.floor(min(max(USUAL_GAP_S, 2 * self._workload.think_long_s), spare_s))
        if gap_s < 1:
            self._skip(["idle"], "no time was left")
        # The episode and the sessions of the check are not played again.
        data = IdleData(users=users, workload=self._workload, protocol=self._checked.protocol)
        data.traits, data.episode, data.sessions = self._checked.traits, self._checked.episode, self._checked.sessions
        summary = self._play("idle", IDLE, CheckOptions(idle_max=max(1, gap_s)), data, share.most_s)
        if summary and not (summary["idle"] or summary["idle_connection"] or data.cut_short):
            self._data.parts["idle"].not_applicable = "this protocol has no session to keep alive"

    def _soak(self) -> Callable[[], None]:
        """Play all of the soak but its silent clients, and return the function that plays those."""
        options, planned_s, soaks = self._options, self._time_share("soak").planned_s, list[Soak]()
        end = time.monotonic() + planned_s

        def play_waves(context: Context, own: SoakOptions, data: SoakData) -> None:
            self._wait_until_open()
            soaks.append(soak := Soak(context, own, data, options.replica_memory))
            soak.play_waves(_WAVES_SHARE * planned_s)
            grown = [project(each, data) for each in suspects(data.waves) if each.resource != "latency"]
            affordable_s = (end - time.monotonic()) / _CONFIRMATION_IN_CACHE_LIVES
            longer_s = min(_LONG_CACHE_LIFE_S, affordable_s) if any(ends_training(e, own) for e in grown) else 0
            soak.confirm_growth(max(own.cache_life, longer_s), end - time.monotonic())
            soak.ask_what_is_kept()

        def go_silent(context: Context, own: SoakOptions, data: SoakData) -> None:
            try:
                soaks[0].try_silence()
            except CutShort as cause:
                # What the waves have shown stands.
                context.cut_short = context.whole.stop_reason
                if data.silence is None:
                    self._data.not_tested.append(f"Clients that go silent, because {cause}.")

        def try_silence() -> None:
            if not soaks or not soaks[0].tries_silence or data.cut_short or data.failed or "soak" in self._why_skipped:
                return
            limit_s = self._time_share("step").planned_s
            if limit_s < _LEAST_SILENCE_S + 5 * self._context.run_start_s:
                self._data.not_tested.append("Clients that go silent, for lack of time. Raise --time-limit.")
            else:
                self._play("soak", replace(SOAK, drive=go_silent), own, data, limit_s)

        own = SoakOptions(users=max(1, self._share.soak), settle=1, training_steps=options.training_steps)
        data = self._soaked
        self._play("soak", replace(SOAK, drive=play_waves), own, data)
        return try_silence

    def _capacity(self) -> None:
        options, users, needed = self._options, self._users(), self._sessions - self._context.sessions_beside
        own = CapacityOptions(
            max_users=max(1, users),
            start=max(1, min(math.ceil(users / 2), _FIRST_TRIAL_USERS), users // 8),
            target=options.sessions,
            replica_memory=options.replica_memory,
            replica_cores=options.replica_cores,
        )
        # The search leaves time for the run that measures the resets.
        until = time.monotonic() + self._time_share("capacity").planned_s - 2 * self._context.run_start_s
        must_hold = min(needed, users * self._context.episodes_per_user) if self._context.sessions_beside else needed
        data = CapacityData(must_hold=must_hold, refine_until=until)
        summary = self._play("capacity", CAPACITY, own, data)
        if data.cut_short == _REFUSED_BESIDE_LONG:
            # A limit on sessions can be counted only on a server that has no others.
            self.stop_beside.add("long")
            self._wait_for("long")
            shutil.rmtree(self._contexts.pop("capacity").directory)
            return self._capacity()
        passed = [trial for trial in (summary or {}).get("trials", ()) if trial["outcome"] == "pass"]
        if best := max(passed, key=lambda trial: trial["users"], default=None):
            self._reset_s, self._turn_s = (best["reset_p95_ms"] or 0) / 1000, (best["turn_p95_ms"] or 0) / 1000
        if not summary or summary["at_least"] or (held := summary["max_sessions"]) is None:
            return None
        self._smooth_sessions = max(1, held)
        if summary["verdict"] == "fail":
            self._sessions = min(self._sessions, held + self._context.sessions_beside)
        if not held:
            self._skip(["step", "groups"], "the server held no session")
        return None

    def _step(self) -> None:
        queueing = max(1, self._sessions / self._smooth_sessions)
        # Only a time limit above the default pays for steps that take minutes.
        planned_s = min(self._time_share("step").planned_s, max(_STEP_S, self._options.time_limit - TIME_LIMIT_S))
        env_s = queueing * self._episode_s(self._workload.most_turns)
        plan = plan_step(self._workload, env_s, planned_s - self._context.run_start_s)
        self._play("step", STEP, StudyOptions(), StepData(users=self._users(), plan=plan))

    def _integrity(self) -> None:
        if "integrity" not in self._why_skipped and (
            why := why_not_applicable(self._context) or ("the server admits only one session" * (self._admitted < 2))
        ):
            self._data.not_tested.append(f"Replies under load were not compared with those alone, because {why}.")
            return self._leave_out("integrity", why)
        # Each script is played alone three times, with about ten turns, and that may take half of the time.
        planned_s = self._time_share("integrity").planned_s
        scripts = max(2, min(8, int(planned_s / 6 / max(0.01, self._episode_s(10)))))
        users = min(self._users(), self._admitted, max(_INTEGRITY_USERS, self._sessions // 8))
        if waves := self._soaked.waves:
            # Two rounds take the other half, if the server takes its calls one by one.
            turn_s = min(step.latency_ms.get("turn", math.inf) for step in waves) / 1000 / self._soaked.batch
            fitting = max(self._share.soak, int(planned_s / 40 / max(turn_s, 1e-6)))
            users = min(users, waves[0].episodes if waves[0].refused else fitting)
        self._play("integrity", INTEGRITY, IntegrityOptions(users=max(2, users), scripts=scripts), INTEGRITY.data())
        return None

    def _groups(self) -> None:
        if "groups" in self._data.parts:
            return
        if "groups" not in self._why_skipped and self._context.protocol.batched:
            self._leave_out("groups", "one env of a vector pool cannot be cancelled")
        else:
            self._play(
                "groups", GROUPS, StudyOptions(), GroupsData(episode_s=self._episode_s(self._workload.most_turns))
            )

    # What they share.

    def _users(self) -> int:
        """The most users that a part may have now."""
        context = self._context
        if self._checked.protocol is None:
            return self._sessions
        return context.whole_groups((self._sessions - context.sessions_beside) // context.episodes_per_user)

    def _episode_s(self, turns: int) -> float:
        return self._reset_s + turns * self._turn_s

    def _time_share(self, name: PartName) -> TimeShare:
        context = self._context
        left_s = context.seconds_left - _FINISH_S - context.run_start_s
        has_groups = context.spec.settings.group_size > 1 or name == "groups"
        return time_share(name, left_s, self._options.time_limit, context.run_start_s, has_groups=has_groups)

    def _skip(self, names: Iterable[PartName], why: str) -> None:
        self._why_skipped = dict.fromkeys(names, why) | self._why_skipped

    def _leave_out(self, name: PartName, why: str) -> None:
        skipped = self._why_skipped.get(name)
        self._data.parts[name] = PartOutcome(skipped=skipped, not_applicable=None if skipped else why)

    def _start(self, name: PartName, users: int, play_part: Callable[[], Any]) -> None:
        beside = self._context.whole.beside
        beside[name] = users * self._context.episodes_per_user
        self._beside[name] = self._pool.submit(play_part)
        self._beside[name].add_done_callback(lambda _: beside.pop(name))

    def _wait_until_open(self) -> None:
        """Wait for the sessions in the background, so that the soak does not take them for growth."""
        context, deadline = self._context, time.monotonic() + _OPEN_S + self._reset_s
        while context.traits.has_sessions and time.monotonic() < deadline:
            rows = {run.directory.parent.name: run.rows[-1] for run in context.whole.handles if run.rows}
            if all(name in rows and not rows[name]["in_flight"] for name in list(context.whole.beside)):
                return
            context.sleep(0.1)

    def _wait_for(self, name: PartName) -> None:
        while name in self._context.whole.beside:
            self._context.whole.checkpoint()
            with contextlib.suppress(TimeoutError):
                self._beside[name].result(timeout=0.1)
        if name in self._beside:
            self._beside[name].result()

    def _play(
        self, name: PartName, study: Study[OptionsT, DataT], options: OptionsT, data: DataT, limit_s: float = 0.0
    ) -> Any:
        """Play one part, and return its summary if it has one. Raises CutShort if the whole preflight must end."""
        context, began, outcome = self._context, time.monotonic(), PartOutcome()
        if reason := context.whole.stop_reason:
            raise CutShort(reason)
        limit_s = limit_s or self._time_share(name).most_s
        outcome.skipped = self._why_skipped.get(name) or ("no time was left" if limit_s < _LEAST_PART_S else None)
        if outcome.skipped:
            self._data.parts[name] = outcome
            return None
        context.say(f"[{name}] with {context.seconds_left:.0f} s left")
        try:
            part = self._part(name, limit_s)
            outcome.summary, outcome.cut_short = play(study, options, part, data), data.cut_short
        except (CutShort, SetupError) as cause:
            if name == "check" and isinstance(cause, SetupError):
                raise
            outcome.cut_short = str(cause)
        else:
            context.spec = context.spec.changed(locustfile=part.spec.locustfile)
        outcome.seconds = time.monotonic() - began + self._data.parts.get(name, outcome).seconds
        self._data.parts[name] = outcome
        if name not in ("check", "groups", "long", "idle") and not context.whole.stop_reason:
            self._look_after(name)
        return outcome.summary

    def _part(self, name: PartName, limit_s: float) -> Context:
        if part := self._contexts.get(name):
            self._context.give_time(part, limit_s)
            return part
        spec = self._context.spec.changed(strict=None)
        # A threshold describes the full load, which only these two parts play.
        spec = spec if name in ("capacity", "step") else spec.changed(threshold=None)
        if name == "check":
            # One episode cannot tell a lost reward from an episode that never repeats. Later parts can.
            spec = spec.changed(waive=[*spec.settings.waive, "rewards_lost"])
        part = self._contexts[name] = self._context.part(name, spec=spec, limit_s=limit_s)
        part.guard = partial(self._guard, name)
        return part

    def _guard(self, name: PartName, run: RunHandle) -> str | None:
        if name in self.stop_beside:
            return "its sessions were needed"
        if name in ("long", "idle", "groups"):
            return None
        refusals = (failure for failure in _failures([run]) if failure["kind"] == "capacity")
        if name == "capacity" and self._context.sessions_beside and any(refusals):
            return _REFUSED_BESIDE_LONG
        # The capacity search watches the memory itself, and `integrity` needs a stalled call to reach its deadline.
        return self._guards.look(run, memory=name != "capacity", stalls=name in ("capacity", "step", "soak"))

    def _look_after(self, name: PartName) -> None:
        """If calls of this part went unanswered, find out whether the server has frozen."""
        context, stalled = self._context, self._guards.stalled
        self._guards.stalled = None
        if self._why_skipped.get("step") == "the check did not pass":
            return
        runs = [run for run in context.whole.handles if run.directory.parent.name == name]
        if not stalled and not any(failure["kind"] in ("timeout", "connect") for failure in _failures(runs)):
            return
        frozen = None
        with contextlib.suppress(CutShort):
            frozen = self._guards.look_for_freeze(context.part(f"after-{name}-{len(context.whole.handles)}"))
        if frozen:
            context.whole.server_findings["server_frozen"] = {**frozen, "run": name}
            context.stop_everything("the server froze")
        elif stalled:
            self._data.findings.append(finding("call_stalled", stalled, run=name))
            self._skip(["step"], "a call stalled")

    def _look_back(self) -> None:
        """Find what shows only in all of the runs together."""
        whole, data = self._context.whole, self._data
        past = [PastRun(_folder(run), run.began_at, run.episodes, run.rows) for run in whole.handles]
        data.findings += history_findings(past, self._options.sessions, self._workload)
        for run in whole.handles:
            # These parts make calls of their own, or make calls wait on purpose.
            if run.directory.parent.name in ("check", "idle", "groups") or run.result is None:
                continue
            for op, calls in run.result["ops"].items():
                slowest_ms, median_ms = calls["ms"]["max"] or 0, calls["ms"]["p50"] or 0
                least_ms = data.slow_call["slowest_ms"] if data.slow_call else _SLOW_CALL_MS
                if slowest_ms > max(least_ms, _SLOW_CALL_FACTOR * median_ms) and not calls["failed"]:
                    data.slow_call = {"op": op, "slowest_ms": slowest_ms, "median_ms": median_ms, "run": _folder(run)}


def _folder(run: RunHandle) -> str:
    return f"{run.directory.parent.name}/{run.directory.name}"


def _failures(runs: Iterable[RunHandle]) -> Iterable[FailureRecord]:
    return (failure for run in runs for each in run.episodes if (failure := each.get("failure")))


def _is_late_turn(failure: FailureRecord) -> bool:
    return failure["kind"] == "timeout" and failure["phase"] in ("tool_call", "step")
