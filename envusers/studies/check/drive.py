"""Plays the runs of `envusers check`: one episode, a few sessions at once, and the idle tests."""

import contextlib
import math
import shlex
from collections.abc import Sequence

from envusers.core.options import option_words
from envusers.core.text import counted
from envusers.launch.handle import PlayedRun
from envusers.launch.locustfiles import LOCUSTFILES, path_of_module, shortest_name
from envusers.launch.spec import Probe, RunSpec
from envusers.protocols.detect import REPLY_TIMEOUT_S
from envusers.protocols.http_client import HttpClient
from envusers.protocols.lone_session import find_reset_data
from envusers.protocols.registry import DEFAULT, protocols
from envusers.studies.check.idle_connection import IdleConnection
from envusers.studies.check.judge import failure_or_doubt
from envusers.studies.check.options import CheckOptions
from envusers.studies.check.results import (
    CheckData,
    EpisodeResult,
    IdleTest,
    ProbePlan,
    idle_tests,
    read_episode,
    read_idle,
    read_sessions,
)
from envusers.studies.context import Context, Watch
from envusers.studies.files import stored_words

SESSIONS = 4

_OPERATIONS_PER_EPISODE = 8
_OWN_TASK_TURNS = 3
_START_S = 60.0


def drive(context: Context, options: CheckOptions, data: CheckData) -> None:
    recognised = bool(context.spec.locustfile or context.spec.settings.env) or _detect(context, data)
    runs = CheckRuns(context, data)
    if recognised:
        data.protocol, data.traits = context.protocol, context.traits
    episode = runs.play_episode()
    if not recognised and episode["failure"]:
        data.episode = data.tools = None
        return
    data.protocol, data.traits = context.protocol, context.traits
    if not (context.has_own_tasks or context.spec.settings.reset_data):
        find_reset_data(context.protocol.client, context.targets[0])
        data.reset_data = next(iter(context.targets[0].facts.get("reset_data", ())), None)
    if episode["failure"] or episode["verdict"] != "pass":
        return
    tests = runs.plan_idle_tests(options.longest_idle_s)
    admitted = runs.open_sessions(len(tests) or SESSIONS)
    if not failure_or_doubt(data):
        data.next_command = _next_command(context, admitted)
        if options.longest_idle_s is not None:
            runs.idle(tests, admitted, options.longest_idle_s)


def _detect(context: Context, data: CheckData) -> bool:
    """Unlike other commands, the check may open a session to recognise a server, and it keeps what it saw."""
    context.say(f"Asking {context.targets[0].name} what it speaks")
    detector = context.server.detector(opens_sessions=True)
    found = context.server.protocol = detector.detect(protocols().values())
    data.seen, context.spec = (
        detector.seen,
        context.spec.changed(locustfile=path_of_module((found or DEFAULT).locustfile)),
    )
    return found is not None


class CheckRuns:
    """Each method puts what it finds into the data."""

    def __init__(self, context: Context, data: CheckData) -> None:
        self._context, self._data = context, data
        spec = context.spec.unless_given(client_timeout=REPLY_TIMEOUT_S)
        self._reply_s = spec.settings.client_timeout
        # A few sessions cannot saturate the generator, and the kernel's clock keeps its delays out of the times.
        self._spec = spec.unless_given(connect_timeout=self._reply_s, max_lag_ms=0).thinking(0, 0)

    def play_episode(self) -> EpisodeResult:
        context, data, own_tasks = self._context, self._data, self._context.has_own_tasks
        users = context.whole_groups(1)
        context.say(f"Playing one {'episode' if users == 1 else 'group'} of {context.protocol.title}")
        turns = min(_OWN_TASK_TURNS, context.classes[0].most_turns) if own_tasks else 1
        run = self._play("episode", ProbePlan("episode", own_tasks), self._spec.changed(users=users), turns)
        data.episode, data.tools = read_episode(run)
        data.run_findings = [{**each, "run": "episode"} for each in run.summary["findings"]]
        failure = data.episode["failure"]
        if failure and failure["kind"] == "reset_failed" and "reset_data" not in context.spec.given:
            data.notes.append("If its reset needs arguments, give them with --reset-data.")
        return data.episode

    def open_sessions(self, users: int) -> int:
        """Return how many the server admits at once."""
        context = self._context
        if (pool := context.traits.pool_size) is not None:
            self._data.sessions = {"asked": 0, "admitted": pool, "refusal": None, "failure": None, "unfinished": 0}
        else:
            spec = self._spec.changed(users=context.whole_groups(users), hold=True)
            context.say(f"Opening {counted(spec.users or 0, 'session')} at once")
            self._data.sessions = read_sessions(self._play("sessions", ProbePlan("sessions"), spec).summary)
        return self._data.sessions["admitted"]

    def plan_idle_tests(self, longest_s: float | None) -> list[IdleTest]:
        if longest_s is None:
            return []
        if not self._context.traits.has_sessions:
            self._data.notes.append("No session was left idle, because this protocol has no session to keep alive.")
            return []
        return idle_tests(longest_s, pings=self._context.traits.on_one_socket)

    def idle(self, tests: Sequence[IdleTest], users: int, longest_s: float) -> None:
        """Play the idle tests. Over HTTP, watch an idle connection at the same time."""
        context = self._context
        if context.traits.on_one_socket or context.spec.settings.env or context.spec.settings.new_connection_per_call:
            self._idle_sessions(tests, users, lambda run: None)
            return
        context.say(f"Watching an idle HTTP connection for up to {longest_s:g} s")
        ours = context.protocol.client
        token_header = ours.token_header if issubclass(ours, HttpClient) else None
        connection = IdleConnection(context.targets[0], self._reply_s, longest_s, token_header)
        with contextlib.closing(connection):
            self._idle_sessions(tests, users, lambda run: connection.look())
            connection.watch_to_the_end(context.sleep)
        if not connection.answered:
            self._data.notes.append("Cannot tell when it closes an idle HTTP connection: GET /health failed.")
            return
        client = context.protocol.official_client
        self._data.idle_connection = {
            "closed_after_s": connection.closed_after_s,
            "watched_s": connection.watched_s,
            "client": client.name if client and client.idle_reuse_s else None,
            "client_reuses_for_s": (client.idle_reuse_s or None) if client else None,
        }

    def _idle_sessions(self, tests: Sequence[IdleTest], users: int, watch: Watch) -> None:
        if not (gaps := [test.gap_s for test in tests]):
            return
        # Each test is played by a whole group.
        size = self._context.whole_groups(1)
        groups = max(1, users // size) if size == 1 else len(tests)
        idle_s = max(gaps) if groups >= len(tests) else min(sum(gaps), sum(gaps) / groups + max(gaps))
        self._context.say(
            f"Idling: {counted(len(tests), 'gap')} on {counted(min(groups, len(tests)) * size, 'session')}, "
            f"about {math.ceil(idle_s)} s"
        )
        spec = self._spec.changed(users=groups * size, episodes=len(tests) * size)
        plan = ProbePlan("idle", self._context.has_own_tasks, [test for test in tests for _ in range(size)])
        run = self._play("idle", plan, spec, idle_s=idle_s, watch=watch)
        self._data.idle = read_idle(tests, run.episodes, size)

    def _play(
        self,
        name: str,
        plan: ProbePlan,
        spec: RunSpec,
        turns: int = 1,
        idle_s: float = 0.0,
        watch: Watch = lambda run: None,
    ) -> PlayedRun:
        # A logged episode is played whole, or its reward could not be earned.
        if not (spec.settings.replay and name == "episode"):
            spec = spec.changed(min_turns=turns, max_turns=turns)
        spec = spec.changed(probe=Probe("envusers.studies.check.probe", plan))
        most_turns = self._context.classes[0].most_turns if spec.settings.replay else turns
        limit_s = _START_S + idle_s + (_OPERATIONS_PER_EPISODE + most_turns) * self._reply_s
        return self._context.play(name, spec, limit_s=limit_s, watch=watch)


def _next_command(context: Context, admitted: int) -> str:
    """The command asks for no more sessions than the server has just admitted."""
    name = shortest_name(context.spec.locustfile)
    if not context.asked.locustfile and name not in LOCUSTFILES:
        name = context.protocol.key
    users = context.whole_groups(min(SESSIONS, admitted // context.episodes_per_user))
    own, short = context.spec.settings.given(), context.short_episodes(turns=(3, 5), think_s=(0, 1)).settings.given()
    added = [
        word for option, value in short.items() if own.get(option) != value for word in option_words(option, value)
    ]
    return shlex.join(["envusers", "run", str(name), *stored_words(context.asked.words), "-u", str(users), *added])
