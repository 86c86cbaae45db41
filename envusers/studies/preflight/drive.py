"""Puts the parts of a preflight in order, and sizes each by what the earlier ones have shown."""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from envusers.core.errors import SetupError
from envusers.core.records import FailureRecord
from envusers.core.text import counted
from envusers.launch.handle import RunHandle
from envusers.studies.capacity.drive import CapacityData
from envusers.studies.capacity.options import CapacityOptions
from envusers.studies.capacity.study import STUDY as CAPACITY
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import CheckData
from envusers.studies.check.study import STUDY as CHECK
from envusers.studies.context import Context, CutShort
from envusers.studies.integrity import witness
from envusers.studies.integrity.drive import why_not_applicable
from envusers.studies.integrity.options import IntegrityOptions
from envusers.studies.integrity.scripts import TURNS as SCRIPT_TURNS
from envusers.studies.integrity.study import STUDY as INTEGRITY
from envusers.studies.options import StudyOptions
from envusers.studies.preflight import long, overlap
from envusers.studies.preflight.groups import GROUPS, GroupsData
from envusers.studies.preflight.history import PastRun, history_findings
from envusers.studies.preflight.idle import IDLE, IdleData
from envusers.studies.preflight.options import PreflightOptions
from envusers.studies.preflight.plan import (
    PARTS,
    TIME_LIMIT_S,
    USUAL_GAP_S,
    SessionShare,
    ThinkingEpisodes,
    TimeShare,
    own_step_s,
    plan_step,
    script_turns,
    session_share,
)
from envusers.studies.preflight.pruning import prune
from envusers.studies.preflight.results import PreflightData
from envusers.studies.preflight.rewards import REWARDS, RewardsData
from envusers.studies.preflight.step import STEP, StepData
from envusers.studies.preflight.timetable import REFUSED_BESIDE_LONG, Timetable
from envusers.studies.soak.confirmation import suspects
from envusers.studies.soak.drive import Soak, SoakData
from envusers.studies.soak.judge import ends_training, project
from envusers.studies.soak.options import SoakOptions
from envusers.studies.soak.study import STUDY as SOAK

_FIRST_TRIAL_USERS = _INTEGRITY_USERS = 32
_WAVES_SHARE, _MOST_WAVES_S = 0.25, 35.0
_LONG_CACHE_LIFE_S = 310.0
"""Growth that would end the training must outlast a cache of five minutes, if there is time for that."""
_CONFIRMATION_IN_CACHE_LIVES = 1.5
_LEAST_STEP_S = 15.0
_STEP_SHARE = 0.6
_AFTER_STEP_S = 65.0
"""The silent clients come after the RL steps, and should end before the long episodes do."""
_LEAST_SILENCE_S = 10.0
_LEAST_SERIAL_MS = 100
"""Quicker calls leave the soak enough episodes, even one at a time."""
_SLOW_CALL_MS = 2000
_SLOW_CALL_FACTOR = 20


def drive(context: Context, options: PreflightOptions, data: PreflightData) -> None:
    context.say(
        f"envusers preflight: {counted(options.sessions, 'session')} on {context.targets[0].name}, "
        f"within {options.time_limit:g} s"
    )
    data.waived, data.of_server = context.spec.settings.waive, context.whole.server_findings.values()
    with ThreadPoolExecutor() as pool:
        timetable = Timetable(context, options.time_limit, data, pool)
        try:
            _Parts(context, options, data, timetable).play_all()
        finally:
            timetable.stop(*PARTS)
            pool.shutdown()
            prune(context.directory, context.whole.handles)


class _Parts:
    def __init__(self, context: Context, options: PreflightOptions, data: PreflightData, timetable: Timetable) -> None:
        self._context, self._options, self._data, self._timetable = context, options, data, timetable
        if not options.no_official_client:
            context.spec = context.spec.changed(official_client=True)
        self._sessions = options.sessions
        """The most sessions that later parts may open. It falls to what the server is found to hold."""
        self._smooth_sessions = options.sessions
        """The most sessions with which the server's calls did not slow down."""
        self._reset_s = self._turn_s = 0.0
        self._checked, self._soaked = CheckData(), SoakData(training_batch=options.sessions)
        self._long_ends_at: float | None = None
        self._fresh_bytes: int | None = None
        self._workload = ThinkingEpisodes()
        self._share = SessionShare(0, 0, 0)
        self._admitted = options.sessions
        """The most sessions that the check has left possible."""

    def play_all(self) -> None:
        if self._context.spec.settings.group_size == 1:
            self._timetable.leave_out("groups", "no --group-size was given")
        self._check()
        if is_serial := self._is_too_serial():
            self._capacity(start=2, share=self._timetable.time_share("soak"))
            if self._data.summary_of("capacity").get("verdict") == "fail":
                self._timetable.skip(["soak"], "the server takes its calls one at a time")
            self._share = session_share(self._users(), self._context.whole_groups(1))
        self._long()
        if self._share.idle:
            self._timetable.start("idle", self._share.idle, partial(self._idle, self._share.idle))
        rewards = self._play_reference()
        try_silence = self._soak()
        if not self._share.idle:
            self._idle(self._share.soak)
        self._timetable.wait_for("idle")
        self._integrity()
        if not is_serial:
            self._capacity()
        self._step()
        # This wait is as good as free, while the long episodes are still playing.
        try_silence()
        self._timetable.wait_for("long")
        self._rewards(rewards)
        self._groups()
        self._look_back()

    # The parts.

    def _check(self) -> None:
        context, data = self._context, self._data
        summary = self._timetable.play("check", CHECK, CheckOptions(), self._checked)
        episode = self._checked.episode
        if not summary or summary["verdict"] != "pass" or episode is None:
            self._timetable.skip(PARTS, "the check did not pass")
            if episode and (failure := episode["failure"]) and _is_late_turn(failure):
                # The part `integrity` can tell a reply that comes one request late from one that never comes.
                del self._timetable.why_skipped["integrity"]
            return
        if (client := context.protocol.official_client) and not self._options.no_official_client:
            data.official_client = client.name
        if self._sessions < (least := context.whole_groups(1) * context.episodes_per_user):
            raise SetupError(f"--sessions {self._sessions} is less than the {least} of one group or vector user")
        self._workload = ThinkingEpisodes.of(context.classes)
        self._fresh_bytes = sample.memory_bytes if (sample := context.server.sample()) else None
        self._share = session_share(self._users(), context.whole_groups(1))
        times_s = {op: (calls["median_ms"] or 0) / 1000 for op, calls in episode["ops"].items()}
        self._reset_s, self._turn_s = times_s.pop("reset", 0), max(times_s.values(), default=0)
        self._timetable.guards.allow_for(max(self._reset_s, self._turn_s), self._sessions, self._options.time_limit)
        if not context.spec.settings.replay:
            self._timetable.script_turns = script_turns(self._workload, self._turn_s, self._options.time_limit)
        script_s = self._episode_s(self._timetable.script_turns or min(self._workload.most_turns, SCRIPT_TURNS[1]))
        self._timetable.rewards_s = min(witness.last_play_s(script_s), self._options.time_limit / 10)
        sessions = self._checked.sessions
        if sessions and (context.traits.pool_size is not None or sessions["refusal"]):
            # Such a server has no room for two runs at once.
            self._admitted = sessions["admitted"]
            admitted = context.whole_groups(self._admitted // context.episodes_per_user)
            self._share = SessionShare(0, min(self._share.soak, admitted), 0)

    def _is_too_serial(self) -> bool:
        """Whether the server takes its calls one at a time, and the sessions would ask for more than that gives."""
        episode, context = self._checked.episode, self._context
        if not episode or "capacity" in self._timetable.why_skipped or context.protocol.batched:
            return False
        op, alone_ms = max(
            ((op, calls["median_ms"] or 0) for op, calls in episode["ops"].items()),
            key=lambda pair: pair[1],
            default=("", 0),
        )
        is_heavy = alone_ms >= _LEAST_SERIAL_MS and self._sessions * alone_ms / 1000 > self._workload.think_mean_s
        if is_heavy and min(self._admitted, self._sessions) >= overlap.USERS:
            with contextlib.suppress(CutShort):
                part = context.part("overlap", limit_s=self._timetable.time_share("soak").planned_s / 2)
                return overlap.takes_calls_one_by_one(part, op, alone_ms / 1000)
        return False

    def _play_reference(self) -> RewardsData:
        """Play the episodes that the part `rewards` plays again at the end."""
        data = RewardsData()
        if "rewards" not in self._timetable.why_skipped:
            try:
                data.witness.play(self._timetable.part("rewards", math.inf), "first")
            except CutShort as cause:
                self._timetable.skip(["rewards"], str(cause))
            self._timetable.look_after("rewards")
        return data

    def _long(self) -> None:
        if "long" in self._timetable.why_skipped or self._workload.longest_s < long.LEAST_S:
            self._timetable.leave_out("long", "no episode lasts longer than those of the other parts")
        elif not self._share.long or self._context.protocol.batched:
            self._timetable.leave_out(
                "long", "no session is free beside the other parts, so the RL steps stand in for it"
            )
        else:
            self._long_ends_at = time.monotonic() + self._workload.longest_s
            data = long.LongData(users=self._share.long, workload=self._workload)
            limit_s = self._timetable.time_share("step").planned_s
            self._timetable.start(
                "long", data.users, partial(self._timetable.play, "long", long.LONG, StudyOptions(), data, limit_s)
            )

    def _idle(self, users: int) -> None:
        share = self._timetable.time_share("soak")
        spare_s = share.planned_s - 3 * self._context.run_start_s - 2 * self._episode_s(1)
        gap_s = math.floor(min(max(USUAL_GAP_S, 2 * self._workload.think_long_s), spare_s))
        if gap_s < 1:
            self._timetable.skip(["idle"], "no time was left")
        # The episode and the sessions of the check are not played again.
        data = IdleData(users=users, workload=self._workload, protocol=self._checked.protocol)
        data.traits, data.episode, data.sessions = self._checked.traits, self._checked.episode, self._checked.sessions
        summary = self._timetable.play("idle", IDLE, CheckOptions(idle_max=max(1, gap_s)), data, share.most_s)
        if summary and not (summary["idle"] or summary["idle_connection"] or data.cut_short):
            self._data.parts["idle"].not_applicable = "this protocol has no session to keep alive"

    def _soak(self) -> Callable[[], None]:
        """Play all of the soak but its silent clients, and return the function that plays those."""
        options, planned_s, soaks = self._options, self._timetable.time_share("soak").planned_s, list[Soak]()
        end = time.monotonic() + planned_s

        def play_waves(context: Context, own: SoakOptions, data: SoakData) -> None:
            self._timetable.wait_until_open(self._reset_s)
            soaks.append(soak := Soak(context, own, data, options.replica_memory))
            soak.play_waves(min(_MOST_WAVES_S, _WAVES_SHARE * planned_s), planned_s)
            grown = [each for each in suspects(data.waves) if each.status == "leaks"]
            life_s, within_s = own.cache_life, end - time.monotonic()
            if any(ends_training(project(each, data), own) for each in grown):
                # This would be a no go whatever the later parts find, so it may take their time.
                self._context.give_time(context, math.inf)
                life_s = max(life_s, min(_LONG_CACHE_LIFE_S, within_s / _CONFIRMATION_IN_CACHE_LIVES))
                within_s = context.seconds_left - 5 * context.run_start_s
            soak.confirm_growth(life_s, within_s)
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
            if (
                not soaks
                or not soaks[0].tries_silence
                or data.cut_short
                or data.failed
                or "soak" in self._timetable.why_skipped
            ):
                return
            limit_s = self._timetable.time_share("step").planned_s
            if limit_s < _LEAST_SILENCE_S + 5 * self._context.run_start_s:
                self._data.not_tested.append("Clients that go silent, for lack of time. Raise --time-limit.")
            else:
                self._timetable.play("soak", replace(SOAK, drive=go_silent), own, data, limit_s)

        own = SoakOptions(users=max(1, self._share.soak), settle=1, training_steps=options.training_steps)
        data = self._soaked
        self._timetable.play("soak", replace(SOAK, drive=play_waves), own, data)
        return try_silence

    def _capacity(self, start: int = 0, share: TimeShare | None = None) -> None:
        share = share or self._timetable.time_share("capacity")
        options, users, needed = self._options, self._users(), self._sessions - self._context.sessions_beside
        own = CapacityOptions(
            max_users=max(1, users),
            start=start or max(1, min(math.ceil(users / 2), _FIRST_TRIAL_USERS), users // 8),
            target=options.sessions,
            replica_memory=options.replica_memory,
            replica_cores=options.replica_cores,
        )
        # The search leaves time for the run that measures the resets.
        until = time.monotonic() + share.planned_s - 2 * self._context.run_start_s
        must_hold = min(needed, users * self._context.episodes_per_user) if self._context.sessions_beside else needed
        data = CapacityData(must_hold=must_hold, refine_until=until)
        data.cost.fresh_bytes = self._fresh_bytes
        summary = self._timetable.play("capacity", CAPACITY, own, data, share.most_s)
        if data.cut_short == REFUSED_BESIDE_LONG:
            # A limit on sessions can be counted only on a server that has no others.
            self._timetable.stop("long")
            self._timetable.wait_for("long")
            self._timetable.forget("capacity")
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
            self._timetable.skip(["step", "groups"], "the server held no session")
        return None

    def _step(self) -> None:
        workload, queueing = self._workload, max(1, self._sessions / self._smooth_sessions)
        env_s, start_s = queueing * self._episode_s(workload.most_turns), self._context.run_start_s
        stands_in = self._long_ends_at is None and workload.longest_s >= long.LEAST_S
        free_s = (self._long_ends_at or 0) - time.monotonic() - _AFTER_STEP_S
        # Shortened think times would overstate the cost on a server that queues. A no go is not worth that wait.
        is_open = all(self._data.summary_of(name).get("verdict") != "fail" for name in PARTS)
        needed_s = own_step_s(workload, env_s) + start_s + 1 if is_open and (stands_in or queueing > 1) else 0
        # Steps that filled all of the time that is left would leave none for the later parts if they ran over.
        planned_s = _STEP_SHARE * self._timetable.time_share("step").planned_s
        needed_s = needed_s if needed_s <= planned_s else 0
        wanted_s = max(_LEAST_STEP_S, free_s, needed_s, self._options.time_limit - TIME_LIMIT_S)
        plan = plan_step(workload, env_s, min(planned_s, wanted_s) - start_s)
        played = self._timetable.play("step", STEP, StudyOptions(), StepData(users=self._users(), plan=plan))
        if played and stands_in and plan.think_max_s is not None:
            self._data.not_tested.append("Episodes in real time, for lack of time. Raise --time-limit.")

    def _integrity(self) -> None:
        if "integrity" not in self._timetable.why_skipped and (
            why := why_not_applicable(self._context) or ("the server admits only one session" * (self._admitted < 2))
        ):
            self._data.not_tested.append(f"Replies under load were not compared with those alone, because {why}.")
            return self._timetable.leave_out("integrity", why)
        # Each script is played alone three times, with about ten turns, and that may take half of the time.
        planned_s = self._timetable.time_share("integrity").planned_s
        scripts = max(2, min(8, int(planned_s / 6 / max(0.01, self._episode_s(10)))))
        users = min(self._users(), self._admitted, max(_INTEGRITY_USERS, self._sessions // 8))
        if waves := self._soaked.waves:
            # Two rounds take the other half, if the server takes its calls one by one.
            turn_s = min(step.latency_ms.get("turn", math.inf) for step in waves) / 1000 / self._soaked.batch
            fitting = max(self._share.soak, int(planned_s / 40 / max(turn_s, 1e-6)))
            users = min(users, waves[0].episodes if waves[0].refused else fitting)
        self._timetable.play(
            "integrity", INTEGRITY, IntegrityOptions(users=max(2, users), scripts=scripts), INTEGRITY.data()
        )
        return None

    def _rewards(self, data: RewardsData) -> None:
        summary = self._timetable.play("rewards", REWARDS, StudyOptions(), data)
        if summary and not (data.witness.plays or data.has_earned or data.cut_short):
            self._data.parts["rewards"].not_applicable = "no episode earned a reward, and none could be played twice"

    def _groups(self) -> None:
        if "groups" in self._data.parts:
            return
        if "groups" not in self._timetable.why_skipped and self._context.protocol.batched:
            self._timetable.leave_out("groups", "one env of a vector pool cannot be cancelled")
        else:
            self._timetable.play(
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


def _is_late_turn(failure: FailureRecord) -> bool:
    return failure["kind"] == "timeout" and failure["phase"] in ("tool_call", "step")
