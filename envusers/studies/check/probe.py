"""The probe of `envusers check`. It replaces the tasks, and writes what it finds to `episode.info`."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from envusers.core.errors import EnvFailure
from envusers.core.text import one_line
from envusers.harness.worker.run import EpisodeGrant
from envusers.protocols.client import Client
from envusers.protocols.registry import protocol_of
from envusers.studies.check.results import ProbePlan
from envusers.studies.probe import keep_env_users
from envusers.users import hooks
from envusers.users.base import EnvUser
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import EpisodeHooks, Task
from envusers.users.runner import EpisodeRunner
from envusers.workload.actions import ToolPicker
from envusers.workload.plans import Plan

_MOST_TOOLS = 100
_READ_PINGS_S = 0.02
_TOOLS_S = 10.0
_TRIES = 3


class _CheckHooks(EpisodeHooks):
    def __init__(self, plan: ProbePlan, runner: EpisodeRunner) -> None:
        super().__init__(runner)
        self._plan = plan
        protocol = protocol_of(runner.user.client_class)
        self._batched = protocol.batched
        target = runner.config.servers[0].target
        self._has_state = protocol.traits(target).has_state
        has_tools = runner.user.client_class.list_tools is not Client.list_tools
        self._generates_actions = bool(has_tools or target.facts.get("action_schema") or runner.run.settings.action)
        self._own_tasks: Sequence[Task] = ()

    def tasks_for(self, tasks: Sequence[Task]) -> Sequence[Task]:
        self._own_tasks = tasks
        plays_own = self._plan.purpose != "episode" or self._plan.own_tasks or self._batched
        return tasks if plays_own else [self._try_everything]

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        if self._plan.purpose == "sessions":
            # With --hold, the peak number of sessions is all that this probe needs, so it plays no turn.
            plan.turns = 0
        elif self._plan.purpose == "idle":
            plan.turns = min(plan.turns, 1)
        return plan

    def after_turn(self, episode: RunningEpisode) -> None:
        if self._plan.purpose == "idle" and episode.turn == 0:
            self._idle(self.runner.user)

    def after_episode(self, episode: RunningEpisode) -> None:
        if "survived" in episode.info:
            episode.info["survived"] = episode.outcome == "ok"
        episode.info["guessed"] = any(server.actions.guessed for server in self.runner.config.servers)

    def _try_everything(self, user: EnvUser) -> None:
        user.episode.info.update(listed=len(user.env.tools), tools=[])
        if user.env.tools and not self.runner.run.settings.action:
            self._try_tools(user)
            if not user.episode.info["tools"] and self.runner.run.recorder.tools_left_out:
                # This ends the run, with the reason why no tool is left to call.
                user.env.act()
        else:
            for _ in range(_TRIES):
                if not user.episode.done:
                    self._act(user)
                    user.episode.info["refusal"] = self._refusal(user) or None
        if self._has_state:
            user.env.state()

    def _try_tools(self, user: EnvUser) -> None:
        deadline = time.monotonic() + _TOOLS_S
        for picker in islice(self._callable_tools(user), _MOST_TOOLS):
            if user.episode.done or time.monotonic() > deadline:
                return
            # A failure raises, and leaves this entry as it is.
            entry: dict[str, object] = {"name": one_line(picker.tools[0].name, 80), "result": "failed"}
            user.episode.info["tools"].append(entry)
            for _ in range(_TRIES):
                user.env.call_tool(*picker.pick(user.rng, False))
                if user.env.agent_error is None or user.episode.done:
                    break
            result = "accepted" if user.env.agent_error is None else "refused"
            entry.update(result=result, ms=user.env.latency_ms, words=self._refusal(user))

    def _refusal(self, user: EnvUser) -> str:
        return self.runner.run.quote(user.env.agent_error or "", [user.episode], 200)

    def _callable_tools(self, user: EnvUser) -> Iterator[ToolPicker]:
        """Yield a picker for each tool that a run with these options could pick."""
        for tool in user.env.tools:
            picker = ToolPicker([tool], self.runner.run.settings, self.runner.run.seed)
            try:
                picker.pick(user.rng, False)
            except EnvFailure:
                continue
            yield picker

    def _idle(self, user: EnvUser) -> None:
        """The episode then goes on with a turn of the user's own, or with its verification."""
        idle_s, answers_pings = self._plan.idle_tests[user.episode.index]
        before = self._episode_id(user)
        user.episode.info["survived"] = False
        if answers_pings:
            self.runner.think(idle_s)
        else:
            user.episode.info["ping_waited_s"] = self._ignore_pings(idle_s)
        if (after := self._episode_id(user)) != before:
            raise EnvFailure("session_lost", "the episode id changed", f"from {before} to {after}")

    def _ignore_pings(self, idle_s: float) -> float | None:
        """Return how long the server's last ping had waited by the end, or None if no ping with a timestamp came."""
        session = self.runner.session
        assert session is not None
        time.sleep(idle_s)
        ended_at, clock = time.perf_counter(), session.clock
        # Only the first read has the ping's timestamp. A later one may be the answer to a ping of our own.
        session.idle("think", _READ_PINGS_S, until=lambda: clock.received > 0)
        return round(max(0.0, ended_at - clock.arrived_at()), 3) if clock.stamp_ns else None

    def _act(self, user: EnvUser) -> None:
        """Play one turn. With no tools and no schema, only the locustfile knows a valid action."""
        if self._generates_actions and not self._plan.own_tasks:
            user.env.act()
        else:
            user.rng.choice(self._own_tasks)(user)

    def _episode_id(self, user: EnvUser) -> object:
        return user.env.state().get("episode_id") if self._has_state else None


def install(plan: ProbePlan) -> None:
    hooks.install(partial(_CheckHooks, plan))
    keep_env_users(most=None if plan.purpose == "idle" else 1)
