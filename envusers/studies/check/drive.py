"""This module plays the runs of `envusers check`: one episode, a few sessions at once, and the idle tests."""

import contextlib
import json
import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.records import describe_failure
from envusers.core.text import counted
from envusers.launch.command import LOCUSTFILES
from envusers.protocols.detect import REPLY_TIMEOUT_S
from envusers.protocols.http_client import HttpClient
from envusers.protocols.lone_session import lone_session
from envusers.runs.load import read_lines
from envusers.studies.check.idle_connection import IdleConnection
from envusers.studies.check.judge import verdict_of
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import (
    CheckData,
    EpisodeResult,
    IdleTest,
    idle_tests,
    read_episode,
    read_idle,
    read_sessions,
)
from envusers.studies.launcher import CutShort, Launcher

SESSIONS = 4

_OPERATIONS_PER_EPISODE = 8
_OWN_TASK_TURNS = 3
_START_S = 60.0


def drive(launcher: Launcher, options: CheckOptions, data: CheckData) -> None:
    recognised = True
    if not launcher.given_locustfile:
        launcher.say(f"Asking {launcher.targets[0].name} what it speaks")
        detector = launcher.detector()
        recognised = launcher.detect(detector) is not None
        data.seen = detector.seen
    runs = CheckRuns(launcher, data)
    if recognised:
        data.protocol, data.traits = launcher.protocol, launcher.traits
    episode = runs.play_episode()
    if not recognised and episode["failure"]:
        data.episode = data.tools = None
        return
    data.protocol, data.traits = launcher.protocol, launcher.traits
    if episode["verdict"] != "pass":
        return
    tests = runs.plan_idle_tests(options.longest_idle_s)
    admitted = runs.open_sessions(len(tests) or SESSIONS)
    if verdict_of(data)[0] == "pass":
        data.next_command = _next_command(launcher, options, data, admitted)
        if options.longest_idle_s is not None:
            runs.idle(tests, admitted, options.longest_idle_s)


class CheckRuns:
    """Each method puts what it finds into the data."""

    def __init__(self, launcher: Launcher, data: CheckData) -> None:
        self._launcher, self._data = launcher, data
        gave_timeout = launcher.arguments.gave("--client-timeout")
        self._reply_s = launcher.settings.client_timeout if gave_timeout else REPLY_TIMEOUT_S

    def play_episode(self) -> EpisodeResult:
        """If the server will not reset without a scenario, this plays a second episode with one."""
        launcher, data = self._launcher, self._data
        launcher.say(f"Playing one episode of {launcher.protocol.title}")
        episode = self._episode("episode")
        failure = episode["failure"]
        if not failure or failure["kind"] != "reset_failed" or launcher.arguments.gave("--reset-data"):
            return episode
        if "scenario" not in failure["detail"].lower():
            data.notes.append("If its reset needs arguments, give them with --reset-data.")
            return episode
        with (
            contextlib.suppress(EnvFailure),
            lone_session(launcher.protocol.client, launcher.targets[0], self._reply_s) as one,
        ):
            data.reset_data = one.call(one.client.example_reset_data)
        if data.reset_data is None:
            data.notes.append("""It needs --reset-data, as in '{"scenario": "NAME", "task_idx": 0}'.""")
            return episode
        data.notes.append(
            f"It needs --reset-data, as Agent World Model does: without any, {describe_failure(failure)}. "
            f"So the check used the first scenario that it lists, {data.reset_data.get('scenario')}."
        )
        launcher.say("Playing another, with a scenario")
        return self._episode("episode-with-scenario")

    def open_sessions(self, users: int) -> int:
        """Return how many the server admits at once."""
        if (pool := self._launcher.traits.pool_size) is not None:
            self._data.sessions = {"asked": 0, "admitted": pool, "refusal": None, "failure": None, "unfinished": 0}
        else:
            self._launcher.say(f"Opening {counted(users, 'session')} at once")
            self._data.sessions = read_sessions(self._run("sessions", {"probe": "sessions"}, users, "--hold"))
        return self._data.sessions["admitted"]

    def plan_idle_tests(self, longest_s: float | None) -> list[IdleTest]:
        if longest_s is None:
            return []
        if not self._launcher.traits.has_sessions:
            self._data.notes.append("No session was left idle, because this protocol has no session to keep alive.")
            return []
        return idle_tests(longest_s, pings=self._launcher.traits.on_one_socket)

    def idle(self, tests: Sequence[IdleTest], users: int, longest_s: float) -> None:
        """Play the idle tests. Over HTTP, watch an idle connection at the same time."""
        launcher = self._launcher
        if launcher.traits.on_one_socket or launcher.settings.new_connection_per_call:
            self._idle_sessions(tests, users, lambda: None)
            return
        launcher.say(f"Watching an idle HTTP connection for up to {longest_s:g} s")
        ours = launcher.protocol.client
        token_header = ours.token_header if issubclass(ours, HttpClient) else None
        connection = IdleConnection(launcher.targets[0], self._reply_s, longest_s, token_header)
        with contextlib.closing(connection):
            self._idle_sessions(tests, users, connection.look)
            connection.watch_to_the_end()
        if not connection.answered:
            self._data.notes.append("Cannot tell when it closes an idle HTTP connection: GET /health failed.")
            return
        client = launcher.protocol.official_client
        self._data.idle_connection = {
            "closed_after_s": connection.closed_after_s,
            "watched_s": connection.watched_s,
            "client": client.name if client and client.idle_reuse_s else None,
            "client_reuses_for_s": (client.idle_reuse_s or None) if client else None,
        }

    def _idle_sessions(self, tests: Sequence[IdleTest], users: int, meanwhile: Callable[[], None]) -> None:
        if not (gaps := [test.gap_s for test in tests]):
            return
        idle_s = max(gaps) if users >= len(tests) else min(sum(gaps), sum(gaps) / users + max(gaps))
        self._launcher.say(f"Idling: {len(tests)} gaps on {counted(users, 'session')}, about {math.ceil(idle_s)} s")
        try:
            plan: dict[str, object] = {"probe": "idle", "idle_tests": tests}
            self._run("idle", plan, users, "--episodes", len(tests), idle_s=idle_s, meanwhile=meanwhile)
        finally:
            # The tests that ended before an interrupt still count.
            self._data.idle = read_idle(tests, read_lines(self._launcher.directory / "idle"))

    def _episode(self, name: str) -> EpisodeResult:
        own_tasks = self._launcher.has_own_tasks
        turns = min(_OWN_TASK_TURNS, self._launcher.classes[0].most_turns) if own_tasks else 1
        summary = self._run(name, {"probe": "episode", "own_tasks": own_tasks}, 1, turns=turns)
        record = next(iter(read_lines(self._launcher.directory / name)), {})
        self._data.episode, self._data.tools = read_episode(summary, record)
        return self._data.episode

    def _run(
        self,
        name: str,
        plan: dict[str, object],
        users: int,
        *more: object,
        turns: int = 1,
        idle_s: float = 0.0,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """Play one run with the probe, and return its summary. `probe.py` says what the plan holds.

        `meanwhile` is called ten times a second while the run lasts.
        """
        launcher, unless_given = self._launcher, self._launcher.arguments.unless_given

        def never_stop() -> bool:
            meanwhile()
            return False

        run = launcher.run(
            name,
            *(*more, *_reset_options(self._data), "--users", users, "--client-timeout", self._reply_s),
            *("--min-turns", turns, "--max-turns", turns, "--think=", "--think-min", 0, "--think-max", 0),
            *unless_given("--connect-timeout", self._reply_s),
            # A few sessions cannot saturate the generator, and the kernel's clock keeps its delays out of the times.
            *unless_given("--max-lag-ms", 0),
            locustfile=launcher.with_probe(),
            limit_s=_START_S + idle_s + (_OPERATIONS_PER_EPISODE + turns) * self._reply_s,
            should_stop=never_stop,
            env={"ENVUSERS_CHECK": json.dumps(plan)},
        )
        if run.summary is None:
            raise (
                CutShort(f"a run ended without results ({run.error})") if self._data.episode else SetupError(run.error)
            )
        return run.summary


def _reset_options(data: CheckData) -> list[str]:
    return ["--reset-data", json.dumps(data.reset_data, separators=(",", ":"))] if data.reset_data else []


def _next_command(launcher: Launcher, options: CheckOptions, data: CheckData, admitted: int) -> str:
    """The command asks for no more sessions than the server has just admitted."""
    fixture = [f"--fixture={options.fixture}"] if options.fixture else []
    server = ["--host", launcher.host] if launcher.host else fixture
    name = launcher.given_locustfile or Path(launcher.locustfile).stem
    if not launcher.given_locustfile and name not in LOCUSTFILES:
        name = launcher.protocol.key
    users = min(SESSIONS, admitted // launcher.episodes_per_user)
    short = launcher.short_episodes(turns=(3, 5), think_s=(0, 1))
    words = [name, *server, "-u", users, *short, *_reset_options(data), *launcher.arguments.words]
    return shlex.join(["envusers", "run", *map(str, words)])
