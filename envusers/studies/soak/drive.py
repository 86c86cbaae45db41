"""Plays the runs of a soak. Each waits after every step, so that the server can be read when it is quiet."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psutil

from envusers.core.errors import SetupError
from envusers.core.records import EpisodeRecord
from envusers.core.results import FailureRow
from envusers.core.text import counted, listed, size
from envusers.launch.handle import RunHandle
from envusers.launch.spec import Probe, RunSpec
from envusers.studies.base import StudyData
from envusers.studies.context import Context, CutShort, is_about_server
from envusers.studies.soak.abandoned import SilentClients
from envusers.studies.soak.closed_sessions import KeptState, ask_about_closed_sessions
from envusers.studies.soak.confirmation import FEWEST_WAVES, REPEATS, confirm, endings_that_fit, pace, suspects
from envusers.studies.soak.latency import step_latencies_ms
from envusers.studies.soak.leaks import ENDINGS, Reading, Room, WaveStep, judge_resource
from envusers.studies.soak.options import SoakOptions
from envusers.studies.soak.readings import SLOW_SOURCE_S, read, read_when_quiet, room

TURNS = (2, 3)
THINK_S = (0.0, 0.05)
CLIENT_TIMEOUT_S = 60

_FEWEST_FIRST_WAVES = 2
_MOST_CONFIRMING_WAVES = 500
_CONFIRMING_CACHE_LIVES = 2
_STARTS_AFTER_SILENCE = 3
_SILENCE_POLL_S = 0.5


@dataclass
class SoakData(StudyData):
    batch: int = 0
    """The number of episodes in each step of the first waves."""
    waves: list[WaveStep] = field(default_factory=list)
    confirming: list[WaveStep] = field(default_factory=list)
    silent: WaveStep | None = None
    cache_life_s: float = 0.0
    """How long growth had to go on to be a leak."""
    exhausted: bool = False
    """Whether the soak stopped because the server's machine was nearly out of memory."""
    failed: int = 0
    """The episodes that failed."""
    room: dict[str, Room] = field(default_factory=dict)
    """What the server had to spare at the start, by resource, where that is known."""
    why_unmeasured: str = ""
    """A clause that says why a reading lacks the server's processes."""
    silence: SilentClients | None = None
    admitted_at_end: int | None = None
    kept_state: KeptState | None = None
    notes: list[str] = field(default_factory=list)
    not_tested: list[str] = field(default_factory=list)
    """A sentence for each kind of leak that the soak could not look for."""
    training_batch: int | None = None
    """The episodes in a step of the training run, if that is known. Leaks are projected for it, and not for `batch`."""

    @property
    def steps(self) -> list[WaveStep]:
        return [*self.waves, *self.confirming, *filter(None, [self.silent])]


def drive(context: Context, options: SoakOptions, data: SoakData) -> None:
    soak = Soak(context, options, data)
    soak.play_waves()
    soak.confirm_growth(options.cache_life)
    soak.try_silence()
    soak.ask_what_is_kept()


def _endings(context: Context, asked: Sequence[str], notes: list[str]) -> list[str]:
    """Return the endings asked for, or all that the protocol has. Raises SetupError for one that it lacks."""
    can_cancel = context.protocol.client.keeps_deadline and not context.protocol.batched
    allowed = [name for name in ENDINGS if name in context.traits.endings or (name == "mid_call" and can_cancel)]
    why = context.traits.why_no_other_endings
    if not asked:
        if others := [ending for ending in ENDINGS if ending not in allowed]:
            why = why or "this client may not be able to drop its connection; ask for them with --endings"
            notes.append(f"The endings {listed(others)} were not tried: {why}.")
        if context.server.sources.interval_s > SLOW_SOURCE_S:
            notes.append("Only two endings were tried, because each reading waits for a scrape: see --endings.")
            allowed = allowed[:1] + [ending for ending in allowed[1:] if ending != "silent"][-1:]
        # A server without sessions holds nothing for a silent client but an idle connection.
        return [ending for ending in allowed if ending != "silent" or context.traits.has_sessions]
    if why and (refused := [ending for ending in asked if ending not in allowed]):
        raise SetupError(f"--endings {','.join(refused)}: {why}; choose from {', '.join(allowed)}")
    return [ending for ending in ENDINGS if ending in asked]


class Soak:
    """`play_waves` comes first. Each method puts what it finds into the data, and may raise CutShort."""

    def __init__(
        self, context: Context, options: SoakOptions, data: SoakData, replica_memory: float | None = None
    ) -> None:
        self._context, self._options, self._data, self._server = context, options, data, context.server
        endings = _endings(context, options.endings, data.notes)
        self._has_silent_ending = "silent" in endings
        self._endings = [ending for ending in endings if ending != "silent"]
        # The generator's lag changes no reading, since the server is read when it is quiet.
        spec = context.short_episodes(TURNS, THINK_S, always=context.is_part)
        spec = spec.unless_given(client_timeout=CLIENT_TIMEOUT_S, max_lag_ms=0)
        self._spec = spec.changed(users=context.whole_groups(options.users), hold=True)
        self._began = time.monotonic()
        self._longest_call_s = 0.0
        self._is_broken = False
        data.batch = self._batch(self._spec)
        data.room = room(self._server, replica_memory)

    @property
    def tries_silence(self) -> bool:
        return self._has_silent_ending and not self._is_broken

    def play_waves(self, within_s: float = math.inf, most_s: float = math.inf) -> None:
        """No wave begins after `within_s`, unless too few episodes were played and it would end within `most_s`."""
        context, waves, steps = self._context, self._options.waves, self._data.waves
        warm_up, began = 2 if context.is_part else 1 + waves // 4, time.monotonic()
        context.say(
            f"envusers soak: {counted(waves, 'wave')} after {warm_up} to warm up, on "
            f"{', '.join(target.name for target in context.targets)}\n"
            f"  {counted(self._data.batch, 'episode')} at once for each ending: {', '.join(self._endings)}"
        )

        def is_over() -> bool:
            spent_s, wave = time.monotonic() - began, steps[-1].wave
            if wave < _FEWEST_FIRST_WAVES or spent_s <= within_s:
                return False
            another_fits = spent_s * (1 + 1 / (warm_up + wave)) < most_s
            return not (another_fits and judge_resource("memory", steps).too_short)

        self._play_waves("waves", self._spec, self._endings, range(1 - warm_up, waves + 1), steps, is_over)

    def confirm_growth(self, cache_life_s: float, within_s: float = math.inf) -> None:
        """Go on with whatever has grown, until it has levelled off or has outlasted the caches."""
        context, data = self._context, self._data
        data.cache_life_s = cache_life_s
        if self._is_broken or not cache_life_s or not (trends := suspects(data.waves)):
            return
        episodes, step_s = pace(trends, data.waves, cache_life_s)
        if not (chosen := endings_that_fit(trends, data.waves, within_s / step_s if step_s else math.inf)):
            return
        trends = [each for each in trends if chosen == self._endings or each.status == "leaks"]
        context.say(f"Playing on, to see whether the growth of {listed([each.resource for each in trends])} levels off")
        began = time.monotonic()
        deadline = began + within_s

        def is_over() -> bool:
            found = [confirm(each, data.waves, data.confirming, cache_life_s) for each in trends]
            waves = len(data.confirming) // (REPEATS * len(chosen))
            undecided = any(each.status == "unclear" for each in found)
            now = time.monotonic()
            is_late = now - self._began > _CONFIRMING_CACHE_LIVES * cache_life_s and waves >= 2 * FEWEST_WAVES
            return not undecided or is_late or now + (now - began) / waves / 2 > deadline

        spec = self._spec.changed(users=context.whole_groups(episodes // context.episodes_per_user), threshold=None)
        endings = [ending for ending in chosen for _ in range(REPEATS)]
        first = data.waves[-1].wave + 1
        numbers = range(first, first + _MOST_CONFIRMING_WAVES)
        self._play_waves("confirmation", spec, endings, numbers, data.confirming, is_over, step_s)

    def ask_what_is_kept(self) -> None:
        """Look for lost slots and kept sessions that no reading shows."""
        context, data = self._context, self._data
        if data.waves and data.waves[0].before["slots"] is None and not context.protocol.batched:
            beside_silent = data.silence["admitted"] if data.silence else None
            data.admitted_at_end = data.batch if beside_silent == data.batch else self._admitted("admission")
        if context.traits.answers_unknown_sessions and not data.failed:
            data.kept_state = ask_about_closed_sessions(context, data.notes, data.not_tested)

    def _batch(self, spec: RunSpec) -> int:
        return (spec.users or 1) * self._context.episodes_per_user

    def _play_waves(
        self,
        name: str,
        spec: RunSpec,
        endings: Sequence[str],
        numbers: range,
        steps: list[WaveStep],
        is_over: Callable[[], bool],
        step_s: float = 0.0,
    ) -> None:
        """Play a wave for each of `numbers` into `steps`. `is_over` is asked after each wave."""
        data, batch, planned = self._data, self._batch(spec), list(itertools.product(numbers, endings))
        before, began_s, ended = read(self._server), -math.inf, False

        def watch(run: RunHandle) -> None:
            nonlocal before, began_s, ended
            if self._server.memory_is_short():
                data.exhausted = True
                raise CutShort("the machine's memory was nearly used up")
            if run.waiting_before is None:
                return
            if len(steps) < run.waiting_before - 1:
                steps.append(self._step(*planned[len(steps)], run.episodes[-batch:], before, began_s, name != "waves"))
                before = steps[-1].after
                if all((it := each.get("failure")) and it["kind"] == "timeout" for each in run.episodes[-batch:]):
                    raise CutShort("every call of a step timed out")
                if len(steps) % len(endings) == 0:
                    self._show(steps[-1])
                    failed = sum(each["outcome"] == "failed" for each in run.episodes[-batch * len(endings) :])
                    refused = sum(step.refused for step in steps[-len(endings) :])
                    was_refused = data.waves[0].refused * len(endings)
                    self._is_broken = 2 * (failed - min(refused, was_refused)) > batch * len(endings)
                    ended = len(steps) == len(planned) or self._is_broken or is_over() or bool(self._server.replaced())
            if ended and len(steps) < len(planned):
                run.stop()
            elif ended or time.monotonic() - self._began >= began_s + step_s:
                began_s = time.monotonic() - self._began
                run.release()

        probe = Probe("envusers.studies.soak.probe", endings)
        spec = spec.changed(rl_steps=len(planned), gated=True, probe=probe)
        run = self._context.play(name, spec, watch=watch, keep=is_about_server, label=f"the {name}")
        data.failed += run.summary["episodes"]["failed"]
        if "server_restarted" in self._context.whole.server_findings:
            raise CutShort("the server was restarted")
        if not ended:
            self._context.sleep(0)
            raise CutShort("its run ended early")

    def _step(
        self,
        wave: int,
        ending: str,
        episodes: Sequence[EpisodeRecord],
        before: Reading,
        began_s: float,
        confirms: bool = False,
    ) -> WaveStep:
        """Read the server after a step that has played these episodes."""
        calls = (call for each in episodes if each["outcome"] != "failed" and (call := each.get("slowest")))
        turns_s = [call["ms"] / 1000 for call in calls if call["op"] not in ("connect", "reset", "close")]
        self._longest_call_s = max([self._longest_call_s, *turns_s])
        running_call_s = self._longest_call_s if ending == "mid_call" else 0.0
        quiet = read_when_quiet(self._server, before, settle_s=self._options.settle, running_call_s=running_call_s)
        if quiet.reading["memory"] is None:
            self._data.why_unmeasured = self._server.unwatched
        failures = [failure for each in episodes if (failure := each.get("failure"))]
        refused = sum(each["kind"] == "capacity" and each["phase"] != "verify" for each in failures)
        # A cancelled turn has no latency, and a step that was partly refused put less load on the server.
        latency_ms = {} if ending == "mid_call" or refused else step_latencies_ms(episodes)
        admitted, others = len(episodes) - refused, self._context.sessions_beside
        return WaveStep(wave, ending, admitted, refused, before, *quiet, latency_ms, began_s, confirms, others)

    def try_silence(self) -> None:
        """The server needs its ping timeout to notice silence, which is too long to wait in every wave."""
        if not self.tries_silence:
            return
        context, data, before, slots_before = self._context, self._data, read(self._server), self._own_slots()
        # The wait leaves time to start one more run and to stop both.
        spare_s = context.seconds_left - _STARTS_AFTER_SILENCE * context.run_start_s
        wait_s, since, next_look = min(self._options.silent_wait, int(max(0, spare_s))), math.inf, 0.0

        def watch(run: RunHandle) -> None:
            nonlocal since, next_look
            if run.waiting_before == 1:
                run.release()
            if run.waiting_before != 2 or (now := time.monotonic()) < next_look:
                return
            if now < since:
                since = now
                context.say(f"Waiting up to {wait_s:g} s for the server to end the silent sessions")
            next_look, ended = now + _SILENCE_POLL_S, self._silent_sessions_have_ended(run, slots_before)
            if not ended and now - since <= wait_s:
                return
            if sessions := sum(each["outcome"] == "aborted" for each in run.episodes):
                data.silence = {"sessions": sessions, "waited_s": now - since, "ended": ended, "admitted": None}
            if data.silence and not ended and context.seconds_left > 3 * context.run_start_s:
                # Closing the silent connections would free their slots, so the run must still be there.
                data.silence["admitted"] = self._admitted("admission-beside-silent")
            run.release()

        probe = Probe("envusers.studies.soak.probe", ["silent"])
        spec = self._spec.changed(rl_steps=1, gated=True, probe=probe, threshold=None)
        run = context.play("silence", spec, watch=watch, keep=is_about_server, label="the silent step")
        # A server that has ended a session may keep its socket until the client answers, so it is read only now.
        if data.silence and data.silence["ended"]:
            data.silent = self._step(data.steps[-1].wave + 1, "silent", run.episodes, before, since - self._began)
            self._show(data.silent)
        context.sleep(0)

    def _own_slots(self) -> int | None:
        """The slots that are taken, apart from those of a preflight's other parts."""
        taken = self._server.sessions()[0]
        return None if taken is None else taken - self._context.sessions_beside

    def _silent_sessions_have_ended(self, run: RunHandle, slots_before: int | None) -> bool:
        traits, slots = self._context.traits, self._own_slots()
        if not traits.has_sessions or (slots is not None and slots_before is not None and slots <= slots_before):
            return True
        # Over HTTP a session outlives its connections, so closed connections do not show that it has ended.
        return traits.on_one_socket and not self._has_connections(run.pid)

    def _has_connections(self, pid: int) -> bool:
        """Whether the run has a connection that the server has not closed."""
        ports = {target.endpoint[1][1] for target in self._context.targets}
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
                for connection in process.net_connections("tcp"):
                    peer = connection.raddr
                    if connection.status == psutil.CONN_ESTABLISHED and peer and peer.port in ports:
                        return True
        return False

    def _admitted(self, name: str) -> int:
        """Play one more step in a run of its own, and return how many of its sessions were admitted."""
        self._context.say("Checking that a full step is still admitted")
        run = self._context.play(name, self._spec.changed(threshold=None), keep=lambda found: False)
        return self._data.batch - sum(row["count"] for row in run.summary["failure_rows"] if _was_not_admitted(row))

    def _show(self, step: WaveStep) -> None:
        name = "silence" if step.ending == "silent" else f"wave {step.wave}" if step.wave > 0 else "warm-up"
        figures = [f"{k} {size(v) if k == 'memory' else f'{v:,}'}" for k, v in step.after.items() if v is not None]
        self._context.say(f"{name:>12}: {', '.join(figures) or 'played'}")


def _was_not_admitted(row: FailureRow) -> bool:
    """A full server may refuse a session, refuse its connection, or let it wait."""
    return row["phase"] in ("connect", "reset") and row["kind"] in ("capacity", "connect", "timeout")
