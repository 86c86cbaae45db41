"""Plays a soak as one run, and reads the server at the quiet point after each of its steps."""

import contextlib
import json
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from envusers.core.errors import SetupError
from envusers.core.text import counted, listed, size
from envusers.protocols.descriptor import ENDINGS
from envusers.runs.load import read_lines
from envusers.studies.base import StudyData
from envusers.studies.launcher import CutShort, Launcher
from envusers.studies.server_reader import ServerReader
from envusers.studies.soak.leaks import RESOURCES, Part, Reading
from envusers.studies.soak.options import SoakOptions

TURNS = (2, 3)
THINK_S = (0.0, 0.05)
CLIENT_TIMEOUT_S = 60

_WAVES = "waves"
_LEAST_QUIET_S = 0.25
_PAUSE_S = 0.05
_STILL_BYTES = 100_000
# An agent's sample can be a second old.
_AGENT_QUIET_S = 1.5
_SILENCE_POLL_S = 0.5


@dataclass
class SoakData(StudyData):
    batch: int = 0
    """The number of episodes in each step."""
    parts: list[Part] = field(default_factory=list)
    """The steps after which the server was read."""
    summary: dict[str, Any] | None = None
    room: dict[str, float | None] = field(default_factory=dict)
    """What the server had to spare at the start, by resource, where that is known."""
    why_unmeasured: str = ""
    """A clause that says why the server's processes may not be visible."""
    tried_silence: bool = False
    silence_s: float | None = None
    """How long the server took to end the silent sessions. This is None if it did not end them."""
    admitted_at_end: int | None = None
    notes: list[str] = field(default_factory=list)


def drive(launcher: Launcher, options: SoakOptions, data: SoakData) -> None:
    launcher.choose_locustfile()
    endings = _endings(launcher, options.endings, data.notes)
    soak = _Soak(launcher, options, endings, data)
    launcher.say(
        f"envusers soak: {counted(options.waves, 'wave')} after {soak.warm_up} to warm up, on "
        f"{', '.join(target.name for target in launcher.targets)}\n"
        f"  {counted(data.batch, 'episode')} at once for each ending: {', '.join(endings)}"
    )
    try:
        soak.play()
    finally:
        data.parts = soak.parts()


def _endings(launcher: Launcher, asked: Sequence[str], notes: list[str]) -> list[str]:
    """Return the endings asked for, or all that the protocol has. Raises SetupError for one that it lacks."""
    allowed, why = launcher.traits.endings, launcher.traits.why_no_other_endings
    if not asked:
        if others := [ending for ending in ENDINGS if ending not in allowed]:
            why = why or "this client may not be able to drop its connection; ask for them with --endings"
            notes.append(f"The endings {listed(others)} were not tried: {why}.")
        return list(allowed)
    if why and (refused := [ending for ending in asked if ending not in allowed]):
        raise SetupError(f"--endings {','.join(refused)}: {why}; choose from {', '.join(allowed)}")
    return [ending for ending in ENDINGS if ending in asked]


class _Soak:
    def __init__(self, launcher: Launcher, options: SoakOptions, endings: Sequence[str], data: SoakData) -> None:
        self._launcher, self._options, self._data = launcher, options, data
        self._server = ServerReader(launcher)
        self.warm_up = 1 + options.waves // 4
        each_wave = [ending for ending in endings if ending != "silent"]
        self._steps = [(wave, ending) for wave in range(1 - self.warm_up, options.waves + 1) for ending in each_wave]
        # The server needs its ping timeout to notice silence, which is too long to wait in every wave.
        self._steps += [(options.waves + 1, "silent")] * ("silent" in endings)
        self._readings: list[Reading] = []
        """The first is from before any load, and each other one from after a step."""
        self._silent_since: float | None = None
        self._next_look = 0.0
        self._out_of_memory = False
        self._run_options = [
            *("-u", options.users, "--hold"),
            *launcher.short_episodes(TURNS, THINK_S),
            *launcher.arguments.unless_given("--client-timeout", CLIENT_TIMEOUT_S),
            # The generator's lag changes no reading, since the server is read when it is quiet.
            *launcher.arguments.unless_given("--max-lag-ms", 0),
        ]
        data.batch = options.users * launcher.episodes_per_user
        data.room, data.why_unmeasured = self._room(), self._server.remedy

    def play(self) -> None:
        """Raises SetupError if the run cannot start."""
        launcher, data, silent = self._launcher, self._data, self._steps[-1][1] == "silent"
        with tempfile.TemporaryDirectory() as folder:
            plan = {"folder": folder, "endings": [ending for _, ending in self._steps]}
            run = launcher.run(
                _WAVES,
                *self._run_options,
                *("--rl-steps", len(self._steps), "--linger", self._options.silent_wait + 60 if silent else 0),
                label="the waves",
                locustfile=launcher.with_probe(),
                should_stop=lambda: self._attend(Path(folder)),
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
        data.tried_silence = silent
        if not silent or data.silence_s is not None:
            self._read_quietly()
        if self._readings[0]["slots"] is None and not launcher.protocol.batched:
            launcher.say("Checking that a full step is still admitted")
            summary = launcher.run("admission", *self._run_options).summary
            data.admitted_at_end = data.batch - summary["failures"]["capacity"] if summary else None

    def parts(self) -> list[Part]:
        episodes = read_lines(self._launcher.directory / _WAVES)
        refused = Counter(e["step"] for e in episodes if (e.get("failure") or {}).get("kind") == "capacity")
        readings = zip(self._steps, self._readings, self._readings[1:], strict=False)
        return [
            Part(wave, ending, self._data.batch - refused[step], refused[step], before, after)
            for step, ((wave, ending), before, after) in enumerate(readings, 1)
        ]

    def _attend(self, folder: Path) -> bool:
        """Do what the run is waiting for, if anything. Returns whether to stop it."""
        step = len(self._readings)
        if self._server.memory_is_short():
            self._out_of_memory = True
            return True
        if (folder / f"at-{step}").exists():
            self._read_quietly()
            (folder / f"go-{step}").touch()
        elif step == len(self._steps) and self._steps[-1][1] == "silent" and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _SILENCE_POLL_S
            return self._silence_is_over()
        return False

    def _silence_is_over(self) -> bool:
        wait_s = self._options.silent_wait
        if self._silent_since is None:
            if len(read_lines(self._launcher.directory / _WAVES)) < self._data.batch * len(self._steps):
                return False
            self._silent_since = time.monotonic()
            self._launcher.say(f"Waiting up to {wait_s:g} s for the server to end the silent sessions")
        waited_s = time.monotonic() - self._silent_since
        before, now = self._readings[-1]["slots"], self._server.slots()[0]
        counted_out = before is not None and now is not None and now <= before
        # A server without sessions, as over plain HTTP, counts none from the start.
        if (counted_out and self._launcher.traits.has_sessions) or not self._has_connections():
            self._data.silence_s = waited_s
        return self._data.silence_s is not None or waited_s > wait_s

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

    def _read_quietly(self) -> None:
        """Read once the counts are back where they were and memory is still, or else after --settle."""
        least_s = _AGENT_QUIET_S if self._launcher.settings.monitor_url else _LEAST_QUIET_S
        deadline = time.monotonic() + max(least_s, self._options.settle)
        time.sleep(least_s if self._readings else 0)
        reading = self._read()
        while self._readings and time.monotonic() < deadline:
            time.sleep(_PAUSE_S)
            earlier, reading, last = reading, self._read(), self._readings[-1]
            back = all((reading[name] or 0) <= (last[name] or 0) for name in RESOURCES if name != "memory")
            if back and abs((reading["memory"] or 0) - (earlier["memory"] or 0)) < _STILL_BYTES:
                break
        self._readings.append(reading)
        self._show(reading)

    def _read(self) -> Reading:
        tree = self._server.tree()
        return {
            # PSS moves whenever an unrelated process maps or unmaps the same libraries.
            "memory": tree.rss_bytes,
            "slots": self._server.slots()[0],
            "descriptors": tree.descriptors,
            "threads": tree.threads,
            "children": None if tree.children is None else tree.children - (tree.zombies or 0),
            "zombies": tree.zombies,
        }

    def _show(self, reading: Reading) -> None:
        done, waves = len(self._readings) - 1, self._options.waves
        wave = self._steps[done - 1][0]
        if done and (done == len(self._steps) or self._steps[done][0] != wave):
            name = "warm-up" if wave < 1 else "silence" if wave > waves else f"wave {wave}/{waves}"
            figures = [f"{k} {size(v) if k == 'memory' else f'{v:,}'}" for k, v in reading.items() if v is not None]
            self._launcher.say(f"{name:>12}: {', '.join(figures) or 'played'}")

    def _room(self) -> dict[str, float | None]:
        tree, (taken, most) = self._server.tree(), self._server.slots()
        used, ratio = tree.descriptors, tree.descriptors_used_ratio
        return {
            "memory": tree.system_available_bytes,
            "slots": None if taken is None or most is None else most - taken,
            "descriptors": used / ratio - used if used and ratio else None,
        }
