"""Loaded beside a locustfile by `envusers integrity`: its users replay a few scripts and record every reply."""

import contextlib
import json
import os
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from locust import events
from locust.env import Environment

from envusers.core.errors import EnvFailure
from envusers.core.records import TURN_OPERATIONS
from envusers.harness.worker.run import EpisodeGrant, ServerBinding, WorkerRun
from envusers.protocols.openenv.websocket import OpenEnvClient
from envusers.protocols.replies import Reply
from envusers.studies.integrity.trace import Trace, comparable, make_marker, markers_in
from envusers.transport.clock import Expired
from envusers.users.base import EnvUser
from envusers.users.episode import Episode
from envusers.users.session import Session
from envusers.workload.actions import Actions, Tool, ToolPicker
from envusers.workload.plans import Plan, rng_for
from envusers.workload.schema_values import Unsatisfiable, generate

_PLAN = json.loads(os.environ["ENVUSERS_INTEGRITY"])
# Text that must name something, such as a table, is refused with a marker in it, so some calls go without.
_MARKED_SHARE = 0.7
_LATE_REPLY_S = 1.0


def _marked(plain: dict[str, Any], schema: Any, rng: random.Random, marker: str) -> dict[str, Any]:
    if rng.random() < _MARKED_SHARE:
        with contextlib.suppress(Unsatisfiable):
            if isinstance(value := generate(schema, rng, text=marker), dict):
                return value
    return plain


class _MarkedToolbox(ToolPicker):
    def __init__(self, tools: Sequence[Tool], crew: WorkerRun, marker: str) -> None:
        super().__init__(tools, crew.settings, crew.seed)
        self._marker = marker

    def pick(self, rng: random.Random, prefer_reads: bool) -> tuple[str, dict[str, Any]]:
        name, arguments = super().pick(rng, prefer_reads)
        return name, _marked(arguments, dict(self.tools)[name], rng, self._marker)


class _MarkedActions(Actions):
    def __init__(self, schema: Any, crew: WorkerRun, marker: str) -> None:
        super().__init__(schema, crew.settings, crew.seed)
        self._crew = crew
        self._marker = marker

    def toolbox(self, fingerprint: bytes, tools: Sequence[Tool]) -> ToolPicker:
        return _MarkedToolbox(tools, self._crew, self._marker)

    def action(self, observation: Mapping[str, Any], rng: random.Random) -> dict[str, Any]:
        action = super().action(observation, rng)
        has_legal_moves = any(key.startswith("legal_") for key in observation)
        return action if has_legal_moves else _marked(action, self._schema, rng, self._marker)


class _RecordedSession(Session):
    episode: Episode
    trace: Trace

    def call(
        self, op: str, tool: str | None, method: Callable[..., Any], *arguments: Any, limit: str | None = None
    ) -> Any:
        try:
            result = super().call(op, tool, method, *arguments, limit=limit)
        except EnvFailure as failure:
            if failure.kind == "timeout" and op in TURN_OPERATIONS and self._answers_late():
                self.trace["late_turn"] = self.episode.turn
            raise
        if isinstance(result, Reply):
            self._add_to_trace(op, tool, arguments, result)
        return result

    def _add_to_trace(self, op: str, tool: str | None, arguments: Sequence[Any], reply: Reply) -> None:
        trace = self.trace
        accepted = op in (*TURN_OPERATIONS, "verify") and reply.agent_error is None
        trace["marked"] |= accepted and trace["marker"] in markers_in(arguments)
        trace["calls"].append(
            {
                "op": tool or op,
                "turn": self.episode.turn,
                "is_turn": accepted,
                "request": comparable(arguments[-1]) if arguments else None,
                "reply": {
                    "observation": {key: comparable(value) for key, value in reply.observation.items()},
                    "reward": reply.reward,
                    "done": reply.done,
                },
                "foreign": [marker for marker in markers_in(reply.observation) if marker != trace["marker"]],
            }
        )

    def _answers_late(self) -> bool:
        """Ask for the state on a socket whose episode has timed out, to see whether the missing reply comes instead."""
        if not isinstance(self.client, OpenEnvClient):
            return False
        self.link.begin(_LATE_REPLY_S, in_call=True)
        try:
            self.client.state()
        except EnvFailure as failure:
            return failure.kind == "protocol"
        except Expired:
            pass
        return False


class _Scripted(EnvUser):
    abstract = True

    def _play_session(self, episode: Episode, ticket: EpisodeGrant, venue: Any) -> None:
        crew, script = self._crew, episode.index % _PLAN["scripts"]
        plan = episode._plan = Plan(self._role.recipe, script, script)
        crew.recorder.turns_planned += plan.turns - episode.turns
        episode.turns, episode._rng = plan.turns, rng_for(crew.seed, script, 1)
        episode.reset_data = {"seed": script, **plan.reset_data} if _PLAN["seeded"] else plan.reset_data
        marker = make_marker(_PLAN["salt"], episode.index)
        venue = ServerBinding(venue.target, _MarkedActions(venue.target.facts.get("action_schema"), crew, marker))
        self._session = session = _RecordedSession(self, crew, venue, self._seat.link)
        session.episode, session.episodes = episode, (episode,)
        session.trace = {"script": script, "marker": marker, "marked": False, "calls": [], "late_turn": None}
        try:
            session.connect()
            super()._play_session(episode, ticket, venue)
        finally:
            episode.info["integrity"] = session.trace

    def on_episode_start(self) -> None:
        super().on_episode_start()
        self._look_at_state()

    def _run_task(self, task: Any) -> None:
        super()._run_task(task)
        self._look_at_state()

    def _look_at_state(self) -> None:
        if issubclass(self.client_class, OpenEnvClient) and self.episode.outcome is None and not self.episode.done:
            self.env.state()

    def _think(self, think_s: float) -> None:
        # Alone there is nobody to interleave with. The time is still drawn, so that the script stays the same.
        super()._think(0.0 if _PLAN["alone"] else think_s)


def _adapt_users(environment: Environment, **_: Any) -> None:
    user = next(user for user in environment.user_classes if issubclass(user, EnvUser))
    environment.user_classes[:] = [type(user.__name__, (_Scripted, user), {})]


events.init.add_listener(_adapt_users)
