"""This module plays a soak as one run, and reads the server when it is quiet after each step."""

import contextlib
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from envusers.core.errors import SetupError
from envusers.core.text import counted, listed, size
from envusers.runs.load import read_lines
from envusers.studies.base import StudyData
from envusers.studies.launcher import CutShort, Launcher
from envusers.studies.server_reader import ServerReader
from envusers.studies.soak.abandoned import LEAST_SILENCE_S, Silence
from envusers.studies.soak.closed_sessions import KeptState, ask_about_closed_sessions
from envusers.studies.soak.latency import step_latencies_ms
from envusers.studies.soak.leaks import ENDINGS, Part, Reading, Room
from envusers.studies.soak.options import SoakOptions
from envusers.studies.soak.readings import QuietReading, read, read_when_quiet, room

TURNS = (2, 3)
THINK_S = (0.0, 0.05)
CLIENT_TIMEOUT_S = 60

_WAVES = "waves"
_STARTS_AFTER_SILENCE = 3
_SILENCE_POLL_S = 0.5

Meanwhile = Callable[[float], int]
"""This may use the server for up to the given seconds while the soak waits for it to end the silent sessions. It
returns the number of sessions that it opened and closed."""


@dataclass
class SoakData(StudyData):
    batch: int = 0
    """The number of episodes in each step."""
    parts: list[Part] = field(default_factory=list)
    """The steps after which the server was read."""
    summary: dict[str, Any] | None = None
    room: dict[str, Room] = field(default_factory=dict)
    """What the server had to spare at the start, by resource, where that is known."""
    why_unmeasured: str = ""
    """A clause that says why the server's processes may not be visible."""
    silence: Silence | None = None
    admitted_at_end: int | None = None
    kept_state: KeptState | None = None
    notes: list[str] = field(default_factory=list)
    not_tested: list[str] = field(default_factory=list)
    """A sentence for each kind of leak that the soak could not look for."""
    training_batch: int | None = None
    """The episodes in a step of the training run, if that is known. Leaks are projected for it, and not for `batch`."""


def drive(launcher: Launcher, options: SoakOptions, data: SoakData, meanwhile: Meanwhile = lambda left_s: 0) -> None:
    launcher.choose_locustfile()
    endings = _endings(launcher, options.endings, data.notes)
    soak = _Soak(launcher, options, endings, data, meanwhile)
    launcher.say(
        f"envusers soak: {counted(options.waves, 'wave')} after {soak.warm_up} to warm up, on "
        f"{', '.join(target.name for target in launcher.targets)}\n"
        f"  {counted(data.batch, 'episode')} at once for each ending: {', '.join(endings)}"
    )
    try:
        soak.play()
    finally:
        data.parts = soak.parts()
    if launcher.traits.answers_unknown_sessions and data.summary and data.summary["episodes"]["ok"]:
        data.kept_state = ask_about_closed_sessions(launcher, data.notes, data.not_tested)


def _endings(launcher: Launcher, asked: Sequence[str], notes: list[str]) -> list[str]:
    """Return the endings asked for, or all that the protocol has. Raises SetupError for one that it lacks."""
    can_cancel = launcher.protocol.client.keeps_deadline and not launcher.protocol.batched
    allowed = [name for name in ENDINGS if name in launcher.traits.endings or (name == "mid_call" and can_cancel)]
    why = launcher.traits.why_no_other_endings
    if not asked:
        if others := [ending for ending in ENDINGS if ending not in allowed]:
            why = why or "this client may not be able to drop its connection; ask for them with --endings"
            notes.append(f"The endings {listed(others)} were not tried: {why}.")
        # A server without sessions holds nothing for a silent client but an idle connection.
        return [ending for ending in allowed if ending != "silent" or launcher.traits.has_sessions]
    if why and (refused := [ending for ending in asked if ending not in allowed]):
        raise SetupError(f"--endings {','.join(refused)}: {why}; choose from {', '.join(allowed)}")
    return [ending for ending in ENDINGS if ending in asked]


class _Soak:
    def __init__(
        self, launcher: Launcher, options: SoakOptions, endings: Sequence[str], data: SoakData, meanwhile: Meanwhile
    ) -> None:
        self._launcher, self._options, self._data, self._meanwhile = launcher, options, data, meanwhile
        self._server = ServerReader(launcher)
        self.warm_up = 1 + options.waves // 4
        each_wave = [ending for ending in endings if ending != "silent"]
        self._steps = [(wave, ending) for wave in range(1 - self.warm_up, options.waves + 1) for ending in each_wave]
        # The server needs its ping timeout to notice silence, which is too long to wait in every wave.
        self._steps += [(options.waves + 1, "silent")] * ("silent" in endings)
        self._readings: list[QuietReading] = []
        """The first is from before any load, and each other one from after a step."""
        self._silent_since: float | None = None
        self._silent_sessions = self._other_sessions = 0
        self._silent_wait_s = options.silent_wait
        self._next_look = 0.0
        self._longest_turn_s = 0.0
        self._out_of_memory = False
        self._run_options = [
            *("-u", options.users, "--hold"),
            *launcher.short_episodes(TURNS, THINK_S),
            *launcher.arguments.unless_given("--client-timeout", CLIENT_TIMEOUT_S),
            # The generator's lag changes no reading, since the server is read when it is quiet.
            *launcher.arguments.unless_given("--max-lag-ms", 0),
        ]
        data.batch = options.users * launcher.episodes_per_user
        data.room, data.why_unmeasured = room(self._server), self._server.remedy

    def play(self) -> None:
        """Raises SetupError if the run cannot start."""
        launcher, data, silent = self._launcher, self._data, self._steps[-1][1] == "silent"
        # The silent connections stay open until the soak stops the run.
        linger_s = self._options.silent_wait + 3600 if silent else 0
        with tempfile.TemporaryDirectory() as folder:
            plan = {"folder": folder, "endings": [ending for _, ending in self._steps]}
            run = launcher.run(
                _WAVES,
                *self._run_options,
                *("--rl-steps", len(self._steps), "--linger", linger_s),
                label="the waves",
                locustfile=launcher.with_probe(),
                should_stop=lambda: self._poll(Path(folder)),
                env={"ENVUSERS_SOAK": json.dumps(plan)},
            )
        if run.could_not_start and not self._readings:
            raise SetupError(run.error)
        data.summary = run.summary
        if launcher.server_lost:
            raise CutShort("the server went away")
        if run.summary is None:
            raise CutShort(f"its run ended without results ({run.error})")
        if self._out_of_memory:
            raise CutShort("the machine's memory was nearly used up")
        if self._silent_since is None and (run.stopped or len(self._readings) < len(self._steps)):
            raise CutShort("its run ended early")
        if not data.silence or data.silence["ended"]:
            self._read()
        if self._readings[0].reading["slots"] is None and not launcher.protocol.batched:
            beside_silent = data.silence["admitted"] if data.silence else None
            data.admitted_at_end = data.batch if beside_silent == data.batch else self._admitted("admission")

    def parts(self) -> list[Part]:
        by_step = defaultdict(list)
        for episode in read_lines(self._launcher.directory / _WAVES):
            by_step[episode["step"]].append(episode)
        parts = []
        steps = zip(self._steps, self._readings, self._readings[1:], strict=False)
        for step, ((wave, ending), before, after) in enumerate(steps, 1):
            refused = sum(map(_was_refused, by_step[step]))
            # A cancelled turn has no latency, and a step that was partly refused put less load on the server.
            latency_ms = {} if ending == "mid_call" or refused else step_latencies_ms(by_step[step])
            episodes, others = self._data.batch - refused, self._other_sessions if ending == "silent" else 0
            parts.append(Part(wave, ending, episodes, refused, before.reading, *after, latency_ms, others))
        return parts

    def _poll(self, folder: Path) -> bool:
        """Do what the run is waiting for, if anything. Return whether to stop it."""
        step = len(self._readings)
        if self._server.memory_is_short():
            self._out_of_memory = True
            return True
        if (waiting := folder / f"at-{step}").exists():
            self._longest_turn_s = max([self._longest_turn_s, *map(float, waiting.read_text().split())])
            self._read()
            (folder / f"go-{step}").touch()
        elif step == len(self._steps) and self._steps[-1][1] == "silent" and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _SILENCE_POLL_S
            return self._silence_is_over()
        return False

    def _silence_is_over(self) -> bool:
        launcher, data = self._launcher, self._data
        if self._silent_since is None:
            episodes = read_lines(launcher.directory / _WAVES)
            if len(episodes) < data.batch * len(self._steps):
                return False
            self._silent_since = time.monotonic()
            self._silent_sessions = sum(episode["outcome"] == "aborted" for episode in episodes[-data.batch :])
            # The wait leaves time to start one more run and to stop both, unless it would then be too short to tell.
            least_s = min(LEAST_SILENCE_S, launcher.seconds_left - launcher.run_start_s - _SILENCE_POLL_S)
            spare_s = int(max(0, least_s, launcher.seconds_left - _STARTS_AFTER_SILENCE * launcher.run_start_s))
            self._silent_wait_s = min(self._silent_wait_s, spare_s)
            launcher.say(f"Waiting up to {self._silent_wait_s:g} s for the server to end the silent sessions")
            self._other_sessions = self._meanwhile(spare_s)
        waited_s, ended = time.monotonic() - self._silent_since, self._silent_sessions_have_ended()
        if not ended and waited_s <= self._silent_wait_s:
            return False
        if self._silent_sessions:
            data.silence = {"sessions": self._silent_sessions, "waited_s": waited_s, "ended": ended, "admitted": None}
        if data.silence and not ended and launcher.seconds_left > 2 * launcher.run_start_s:
            # This must be tried before the run stops, because closing the silent connections would free their slots.
            data.silence["admitted"] = self._admitted("admission-beside-silent")
        return True

    def _silent_sessions_have_ended(self) -> bool:
        traits = self._launcher.traits
        before, now = self._readings[-1].reading["slots"], self._server.slots()[0]
        if not traits.has_sessions or (before is not None and now is not None and now <= before):
            return True
        # Over HTTP a session outlives its connections, so closed connections do not show that it has ended.
        return traits.on_one_socket and not self._has_connections()

    def _admitted(self, name: str) -> int | None:
        """Play one more step in a run of its own, and return how many of its sessions were admitted."""
        self._launcher.say("Checking that a full step is still admitted")
        summary = self._launcher.run(name, *self._run_options, keep_warnings=lambda summary: False).summary
        if summary is None:
            return None
        # A full server may refuse a session, refuse its connection, or let it wait.
        rows = (row for row in summary["failure_rows"] if row["kind"] == "capacity" or _was_not_admitted(row))
        return self._data.batch - sum(int(row["count"]) for row in rows)

    def _has_connections(self) -> bool:
        """Whether the run has a connection that the server has not closed."""
        ports = {target.endpoint[1][1] for target in self._launcher.targets}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                for connection in process.net_connections("tcp"):
                    peer = connection.raddr
                    if connection.status == psutil.CONN_ESTABLISHED and peer and peer.port in ports:
                        return True
        return False

    def _read(self) -> None:
        if not self._readings:
            self._readings.append(QuietReading(read(self._server)))
            return
        was_cancelled = self._steps[len(self._readings) - 1][1] == "mid_call"
        quiet = read_when_quiet(
            self._server,
            self._readings[-1].reading,
            settle_s=self._options.settle,
            running_call_s=self._longest_turn_s if was_cancelled else 0.0,
            through_agent=bool(self._launcher.settings.monitor_url),
        )
        self._readings.append(quiet)
        self._show(quiet.reading)

    def _show(self, reading: Reading) -> None:
        done, waves = len(self._readings) - 1, self._options.waves
        wave = self._steps[done - 1][0]
        if done == len(self._steps) or self._steps[done][0] != wave:
            name = "warm-up" if wave < 1 else "silence" if wave > waves else f"wave {wave}/{waves}"
            figures = [f"{k} {size(v) if k == 'memory' else f'{v:,}'}" for k, v in reading.items() if v is not None]
            self._launcher.say(f"{name:>12}: {', '.join(figures) or 'played'}")


def _was_not_admitted(failure: dict[str, Any]) -> bool:
    return failure["kind"] in ("connect", "timeout") and failure["phase"] in ("connect", "reset")


def _was_refused(episode: dict[str, Any]) -> bool:
    return (episode.get("failure") or {}).get("kind") == "capacity"
