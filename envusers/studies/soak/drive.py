"""Plays a soak as one run, and reads the server at the quiet point after each of its steps."""

import contextlib
import json
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from envusers.core.errors import SetupError
from envusers.core.text import size
from envusers.runs.load import read_lines
from envusers.studies.launcher import Question
from envusers.studies.server_reader import ServerReader
from envusers.studies.soak.leaks import RESOURCES, Part, Reading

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


class Soak:
    """What was read stays in the attributes, however `play` ends."""

    def __init__(self, question: Question, endings: Sequence[str]) -> None:
        options = question.options
        self.warm_up = 1 + options.waves // 4
        self.seats: int = options.users * (question.settings.envs_per_user if question.protocol == "vector" else 1)
        self.gauge = ServerReader(question)
        self.summary: dict[str, Any] | None = None
        self.cut_short: str | None = None
        """Why the waves were not all played, as a clause."""
        self.silence_s: float | None = None
        """How long the server took to end the silent sessions. None if it did not."""
        self.admitted_at_end: int | None = None
        self._question = question
        each_wave = [ending for ending in endings if ending != "silent"]
        self._steps = [(wave, ending) for wave in range(1 - self.warm_up, options.waves + 1) for ending in each_wave]
        # The server needs its ping timeout to notice silence, which is too long to wait in every wave.
        self._steps += [(options.waves + 1, "silent")] * ("silent" in endings)
        self._readings: list[Reading] = []
        """The first is from before any load, and each other one from after a step."""
        self._silent_since: float | None = None
        self._next_look = 0.0
        self._options = [
            *("-u", options.users, "--hold"),
            *question.short_episodes(TURNS, THINK_S),
            *question.unless_given("--client-timeout", CLIENT_TIMEOUT_S),
            # Lag changes no reading at a quiet point.
            *question.unless_given("--max-lag-ms", 0),
        ]
        self.room = self._room()
        """What the server had to spare at the start, by resource, where that is known."""

    def play(self) -> None:
        """Raises SetupError if the run cannot start."""
        question, silent = self._question, self._steps[-1][1] == "silent"
        with tempfile.TemporaryDirectory() as folder:
            plan = {"folder": folder, "seats": self.seats, "endings": [ending for _, ending in self._steps]}
            run = question.run(
                _WAVES,
                *self._options,
                *("--rl-steps", len(self._steps), "--linger", question.options.silent_wait + 60 if silent else 0),
                locustfile=question.with_probe("probe_soak"),
                limit_s=question.options.time_limit,
                should_stop=lambda: self._attend(Path(folder)),
                env={"ENVUSERS_SOAK": json.dumps(plan)},
            )
        if run.could_not_start and not self._readings:
            raise SetupError(run.error)
        self.summary = run.summary
        if run.summary is None:
            self.cut_short = f"its run ended without results ({run.error})"
        elif self._silent_since is None and (run.stopped or len(self._readings) < len(self._steps)):
            self.cut_short = self.cut_short or ("--time-limit was reached" if run.stopped else "its run ended early")
        if self.cut_short:
            return
        if not silent or self.silence_s is not None:
            self._read_quietly()
        if self._readings[0]["slots"] is None and question.protocol != "vector":
            question.say("Checking that a full step is still admitted")
            summary = question.run("admission", *self._options, limit_s=question.options.time_limit).summary
            self.admitted_at_end = self.seats - summary["failures"]["capacity"] if summary else None

    def parts(self) -> list[Part]:
        """The steps that have a reading after them."""
        episodes = read_lines(self._question.directory / _WAVES)
        refused = Counter(e["step"] for e in episodes if (e.get("failure") or {}).get("kind") == "capacity")
        readings = zip(self._steps, self._readings, self._readings[1:], strict=False)
        return [
            Part(wave, ending, self.seats - refused[step], refused[step], before, after)
            for step, ((wave, ending), before, after) in enumerate(readings, 1)
        ]

    def _attend(self, folder: Path) -> bool:
        """Do what the run is waiting for, if anything. Returns whether to stop it."""
        step = len(self._readings)
        if self.gauge.memory_is_short():
            self.cut_short = "the machine's memory was nearly used up"
            return True
        if (folder / f"at-{step}").exists():
            self._read_quietly()
            (folder / f"go-{step}").touch()
        elif step == len(self._steps) and self._steps[-1][1] == "silent" and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _SILENCE_POLL_S
            return self._silence_is_over()
        return False

    def _silence_is_over(self) -> bool:
        wait_s = self._question.options.silent_wait
        if self._silent_since is None:
            if len(read_lines(self._question.directory / _WAVES)) < self.seats * len(self._steps):
                return False
            self._silent_since = time.monotonic()
            self._question.say(f"Waiting up to {wait_s:g} s for the server to end the silent sessions")
        waited_s = time.monotonic() - self._silent_since
        before, now = self._readings[-1]["slots"], self.gauge.slots()[0]
        counted_out = before is not None and now is not None and now <= before
        # A server without sessions, as over plain HTTP, counts none from the start.
        if (counted_out and self._question.protocol == "openenv") or not self._has_connections():
            self.silence_s = waited_s
        return self.silence_s is not None or waited_s > wait_s

    def _has_connections(self) -> bool:
        """Whether the run has a connection that the server has not closed."""
        ports = {target.endpoint[1][1] for target in self._question.targets}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                for connection in process.net_connections("tcp"):
                    peer = connection.raddr
                    if connection.status == psutil.CONN_ESTABLISHED and peer and peer.port in ports:
                        return True
        return False

    def _read_quietly(self) -> None:
        """Read once the counts are back where they were and memory is still, or else after --settle."""
        least_s = _AGENT_QUIET_S if self._question.settings.monitor_url else _LEAST_QUIET_S
        deadline = time.monotonic() + max(least_s, self._question.options.settle)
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
        tree = self.gauge.tree()
        return {
            # PSS moves whenever an unrelated process maps or unmaps the same libraries.
            "memory": tree.rss_bytes,
            "slots": self.gauge.slots()[0],
            "descriptors": tree.descriptors,
            "threads": tree.threads,
            "children": None if tree.children is None else tree.children - (tree.zombies or 0),
            "zombies": tree.zombies,
        }

    def _show(self, reading: Reading) -> None:
        done, waves = len(self._readings) - 1, self._question.options.waves
        wave = self._steps[done - 1][0]
        if done and (done == len(self._steps) or self._steps[done][0] != wave):
            name = "warm-up" if wave < 1 else "silence" if wave > waves else f"wave {wave}/{waves}"
            figures = [f"{k} {size(v) if k == 'memory' else f'{v:,}'}" for k, v in reading.items() if v is not None]
            self._question.say(f"{name:>12}: {', '.join(figures) or 'played'}")

    def _room(self) -> dict[str, float | None]:
        tree, (taken, most) = self.gauge.tree(), self.gauge.slots()
        used, ratio = tree.descriptors, tree.descriptors_used_ratio
        return {
            "memory": tree.system_available_bytes,
            "slots": None if taken is None or most is None else most - taken,
            "descriptors": used / ratio - used if used and ratio else None,
        }
