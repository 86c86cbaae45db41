"""Makes the users of a run play the scripts of `envusers integrity`, and record every reply."""

import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from locust import events
from locust.env import Environment

from envusers.core.errors import EnvFailure
from envusers.core.records import TURN_OPERATIONS, WORK_OPERATIONS
from envusers.harness.master.replay import Replay
from envusers.harness.worker.run import EpisodeGrant, LoggedGrant, WorkerRun
from envusers.protocols.registry import protocol_of
from envusers.protocols.replies import Reply
from envusers.studies.integrity.recording import recorded_reply, recorded_request
from envusers.studies.integrity.scripts import ScriptPlan
from envusers.studies.integrity.trace import ProbeTrace, comparable, make_marker, markers_in
from envusers.studies.probe import keep_env_users
from envusers.transport.clock import Expired
from envusers.users import hooks
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks
from envusers.users.replay import ReplayHooks
from envusers.users.runner import EpisodeRunner
from envusers.workload.actions import Actions, Tool, ToolPicker
from envusers.workload.plans import Plan
from envusers.workload.schema_values import Unsatisfiable, generate

# A server refuses a marker in text that must name something, such as a table. So some calls carry no marker.
_MARKED_SHARE = 0.7
_LATE_REPLY_S = 1.0


def _marked(plain: dict[str, Any], schema: Any, rng: random.Random, marker: str) -> dict[str, Any]:
    if rng.random() < _MARKED_SHARE:
        with contextlib.suppress(Unsatisfiable):
            if isinstance(value := generate(schema, rng, text=marker), dict):
                return value
    return plain


class _MarkedPicker(ToolPicker):
    def __init__(self, tools: Sequence[Tool], run: WorkerRun, marker: str) -> None:
        super().__init__(tools, run.settings, run.seed)
        self._marker = marker

    def pick(self, rng: random.Random, prefer_reads: bool) -> tuple[str, dict[str, Any]]:
        name, arguments = super().pick(rng, prefer_reads)
        return name, _marked(arguments, self.schemas[name], rng, self._marker)


class _MarkedActions(Actions):
    def __init__(self, schema: Any, run: WorkerRun, marker: str) -> None:
        super().__init__(schema, run.settings, run.seed)
        self._run = run
        self._marker = marker

    def picker(self, fingerprint: bytes, tools: Sequence[Tool]) -> ToolPicker:
        return _MarkedPicker(tools, self._run, self._marker)

    def action(self, observation: Mapping[str, Any], rng: random.Random) -> dict[str, Any]:
        action = super().action(observation, rng)
        has_legal_moves = any(key.startswith("legal_") for key in observation)
        return action if has_legal_moves else _marked(action, self._schema, rng, self._marker)


class _PlanWithoutThinking(Plan):
    """An episode that plays alone need not wait. Its think times are still drawn, so that its script is the same."""

    def think_again(self, rng: random.Random, wait_time: Callable[[], float]) -> float:
        super().think_again(rng, wait_time)
        return 0.0

    def next_turn(self, tasks: int, wait_time: Callable[[], float]) -> tuple[float, int]:
        return 0.0, super().next_turn(tasks, wait_time)[1]


class _IntegrityHooks(EpisodeHooks):
    def __init__(self, runner: EpisodeRunner, plan: ScriptPlan, replay: Replay | None) -> None:
        super().__init__(runner)
        self._plan, self._replay = plan, replay
        self._traits = protocol_of(runner.user.client_class).traits(runner.config.servers[0].target)
        self._traces: dict[int, ProbeTrace] = {}

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        scripts, size, template = self._plan, self._plan.settings.group_size, self.runner.config.template
        group = scripts.groups[grant.ordinal // size % len(scripts.groups)]
        number = group * size + grant.ordinal % size
        if self._replay:
            grant.logged = LoggedGrant(*self._replay.episode_for(grant.index, number))
            plan, number = ReplayHooks(self.runner).plan_for(grant, plan), grant.logged.position
        else:
            template = replace(template, group_size=size, reset_rows=scripts.reset_rows or template.reset_rows)
            plan = (Plan if scripts.thinks else _PlanWithoutThinking)(template, number, number)
            self.runner.run.hide_secrets(grant, plan.reset_data)
        if scripts.adds_seed and self._traits.takes_seed:
            plan.reset_data = {"seed": group, **plan.reset_data}
        self._traces[grant.index] = {
            "script": number * len(scripts.classes) + scripts.classes.index(type(self.runner.user).__name__),
            "group": group,
            "seed": comparable(plan.reset_data.get("seed")),
            "marker": make_marker(scripts.salt, grant.index),
            "marked": False,
            "calls": [],
            "late_call": None,
        }
        return plan

    def actions_for(self, episode: RunningEpisode, actions: Actions) -> Actions:
        assert self.runner.session is not None
        schema = self.runner.session.server.target.facts.get("action_schema")
        return _MarkedActions(schema, self.runner.run, self._traces[episode.index]["marker"])

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        if isinstance(call.result, Reply):
            self._add_to_trace(episode, call)
        elif call.failure and call.failure.kind == "timeout" and call.op in TURN_OPERATIONS and self._answers_late():
            late = {"turn": episode.turn, "op": call.tool or call.op, "request": recorded_request(episode, call)}
            self._traces[episode.index]["late_call"] = late

    def after_turn(self, episode: RunningEpisode) -> None:
        if self._traits.has_state and self._traits.has_sessions and episode.outcome is None and not episode.done:
            self.runner.user.env.state()

    def after_episode(self, episode: RunningEpisode) -> None:
        episode.info["integrity"] = self._traces.pop(episode.index)

    def _add_to_trace(self, episode: RunningEpisode, call: Call) -> None:
        trace, reply = self._traces[episode.index], call.result
        accepted = call.op in WORK_OPERATIONS and reply.agent_error is None
        trace["marked"] |= accepted and trace["marker"] in markers_in(call.arguments)
        trace["calls"].append(
            {
                "op": call.tool or call.op,
                "turn": episode.turn,
                "is_turn": accepted,
                "request": recorded_request(episode, call),
                "reply": recorded_reply(episode, reply),
                "foreign": [marker for marker in markers_in(reply.observation) if marker != trace["marker"]],
            }
        )

    def _answers_late(self) -> bool:
        """Ask for the state on a socket whose episode has timed out, to see whether the missing reply comes instead."""
        session = self.runner.session
        if session is None or not (self._traits.on_one_socket and self._traits.has_state):
            return False
        session.clock.begin(_LATE_REPLY_S, in_call=True)
        try:
            session.client.state()
        except EnvFailure as failure:
            return failure.kind == "protocol"
        except Expired:
            pass
        return False


def install(plan: ScriptPlan) -> None:
    def on_init(environment: Environment, **_: Any) -> None:
        classes = environment.user_classes
        for user_class in classes:
            user_class.fixed_count = plan.users_per_class
        replay = Replay(plan.logs, plan.settings, classes) if plan.logs else None
        # These hooks replace the plans of all others, so they are installed last.
        hooks.install(lambda runner: _IntegrityHooks(runner, plan, replay))

    keep_env_users()
    events.init.add_listener(on_init)
