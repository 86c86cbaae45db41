"""Loaded beside a locustfile by `envusers integrity`: its users replay a few scripts and record every reply."""

import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from envusers.core.errors import EnvFailure
from envusers.core.records import TURN_OPERATIONS
from envusers.core.secrets import digested
from envusers.harness.worker.run import EpisodeGrant, WorkerRun
from envusers.protocols.registry import protocol_of
from envusers.protocols.replies import Reply
from envusers.studies.integrity.trace import Trace, comparable, make_marker, markers_in
from envusers.studies.probe import keep_env_users
from envusers.transport.clock import Expired
from envusers.users import hooks
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks
from envusers.users.runner import EpisodeRunner
from envusers.workload.actions import Actions, Tool, ToolPicker
from envusers.workload.plans import Plan
from envusers.workload.schema_values import Unsatisfiable, generate

_PLAN: dict[str, Any] = {}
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
    def __init__(self, runner: EpisodeRunner) -> None:
        super().__init__(runner)
        self._traits = protocol_of(runner.user.client_class).traits(runner.config.servers[0].target)

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        script, marker = grant.index % _PLAN["scripts"], make_marker(_PLAN["salt"], grant.index)
        self._trace: Trace = {"script": script, "marker": marker, "marked": False, "calls": [], "late_turn": None}
        plan = (_PlanWithoutThinking if _PLAN["alone"] else Plan)(self.runner.config.template, script, script)
        if _PLAN["seeded"]:
            plan.reset_data = {"seed": script, **plan.reset_data}
        return plan

    def actions_for(self, episode: RunningEpisode, actions: Actions) -> Actions:
        assert self.runner.session is not None
        episode.info["integrity"] = self._trace
        schema = self.runner.session.server.target.facts.get("action_schema")
        return _MarkedActions(schema, self.runner.run, self._trace["marker"])

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        if isinstance(call.result, Reply):
            self._add_to_trace(episode.turn, call, self.runner.run.masks([episode]))
        elif call.failure and call.failure.kind == "timeout" and call.op in TURN_OPERATIONS and self._answers_late():
            self._trace["late_turn"] = episode.turn

    def after_turn(self, episode: RunningEpisode) -> None:
        if self._traits.has_state and self._traits.has_sessions and episode.outcome is None and not episode.done:
            self.runner.user.env.state()

    def _add_to_trace(self, turn: int, call: Call, masks: Mapping[str, str]) -> None:
        trace, reply = self._trace, call.result
        accepted = call.op in (*TURN_OPERATIONS, "verify") and reply.agent_error is None
        trace["marked"] |= accepted and trace["marker"] in markers_in(call.arguments)
        trace["calls"].append(
            {
                "op": call.tool or call.op,
                "turn": turn,
                "is_turn": accepted,
                "request": comparable(digested(call.arguments[-1], masks)) if call.arguments else None,
                "reply": {
                    "observation": {
                        key: comparable(digested(value, masks)) for key, value in reply.observation.items()
                    },
                    "reward": reply.reward,
                    "done": reply.done,
                },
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


def install(plan: dict[str, Any]) -> None:
    _PLAN.update(plan)
    hooks.install(_IntegrityHooks)
    keep_env_users(most=1)
