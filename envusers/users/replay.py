"""Plays the calls of a logged episode in place of the locustfile's tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import orjson

from envusers.core.records import Departure, DepartureKind
from envusers.core.settings import Settings
from envusers.core.text import as_label
from envusers.harness.worker.run import EpisodeGrant
from envusers.inputs.rollouts.argument_types import type_arguments
from envusers.inputs.rollouts.digests import results_differ
from envusers.inputs.rollouts.episodes import LoggedCall, LoggedEpisode
from envusers.inputs.rollouts.tool_names import ServerTools
from envusers.inputs.values import as_object, find
from envusers.protocols.client import Client
from envusers.protocols.registry import protocol_of
from envusers.protocols.replies import Reply
from envusers.protocols.swe_rex import SweRexClient
from envusers.users.env import StepResult
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks, Task
from envusers.users.runner import EpisodeRunner
from envusers.workload.plans import Plan, PlanTemplate, rng_for
from envusers.workload.tools import Tool

_RESULT_KEYS = ("tool_result", "result", "blocks", "output", "error")
"""The keys under which servers put the part of an observation that a trainer shows to the policy, and logs."""
_THINK_STREAM = 2


class _ServerForms:
    """Puts the calls of a logged episode into the forms that this session's server takes."""

    def __init__(self, logged: LoggedEpisode, client: Client, tools: Sequence[Tool]) -> None:
        self._schemas = {tool.name: tool.input_schema for tool in tools}
        accepted = (call.name for call in logged.calls if call.name and not call.refused)
        self._tools = ServerTools(self._schemas, accepted)
        self._action_schema = client.target.facts.get("action_schema")
        has_step = type(client).step is not Client.step
        self._only_steps = has_step and type(client).call_tool is Client.call_tool
        self.has_verifier = client.has_verifier or client.has_done_tool or "verify" in self._schemas
        self._has_one_off_commands = isinstance(client, SweRexClient)
        self._takes_moves = has_step and (client.reads_text or not tools)

    def call_for(self, call: LoggedCall) -> LoggedCall | None:
        """Return None if nothing is sent. A verifier gets the last reply of the policy when the episode ends."""
        if call.text is not None:
            return replace(call, action={"text": call.text}) if self._takes_moves or not self.has_verifier else None
        if call.name not in (None, "verify", "done") and self._stands_for_a_step(call):
            # The logged result is the client's own rendering of the observation.
            return LoggedCall(action=type_arguments(call, self._action_schema).arguments or {}, refused=call.refused)
        if call.own_shell and self._has_one_off_commands:
            return replace(call, arguments={**as_object(call.arguments), "shell": True})
        served = self._tools.call_for(call)
        return served and type_arguments(served, self._schemas.get(served.name or ""))

    def _stands_for_a_step(self, call: LoggedCall) -> bool:
        """A client such as `openenv collect` shows the policy a tool of its own for the env's plain action."""
        if self._schemas:
            return False
        fields = as_object(find(self._action_schema, "properties"))
        return self._only_steps or (bool(call.arguments) and fields.keys() >= as_object(call.arguments).keys())


class LoggedPlan(Plan):
    """The plan of a logged episode. A turn is one reply of the policy, and may hold several calls."""

    def __init__(self, template: PlanTemplate, grant: EpisodeGrant, logged: LoggedEpisode, settings: Settings) -> None:
        """A think option replaces the think times of the log, and --max-turns cuts a longer episode short."""
        super().__init__(template, grant.index, grant.ordinal)
        self.logged = logged
        self.calls_by_turn: list[list[LoggedCall]] = []
        for call in logged.calls:
            # A vector env takes one action in a turn, so only the calls of tools can share one.
            if not (call.same_turn and call.name and self.calls_by_turn):
                self.calls_by_turn.append([])
            self.calls_by_turn[-1].append(call)
        self.turns = len(self.calls_by_turn[: settings.max_turns])
        if logged.reset is not None:
            self.reset_data = logged.reset
        self.calls_played = self.next_think = 0
        self.env_is_done = False
        """Whether the env itself said `done`, at the reset or after a logged call."""
        self.departure: Departure | None = None
        self.verifier_reward: float | None = None
        self.last_reward: float | None = None
        self.server: _ServerForms | None = None
        self._seed = template.seed
        self._own_think = settings.sets_think_time

    def next_turn(self, tasks: int, wait_time: Callable[[], float]) -> tuple[float, int]:
        calls = self.calls_by_turn[self.next_think] if self.next_think < len(self.calls_by_turn) else None
        self.next_think += 1
        if calls is None or calls[0].think_s is None or self._own_think:
            rng = rng_for(self._seed, self.index << 32 | self.next_think, _THINK_STREAM)
            return self.think_again(rng, wait_time), 0
        return sum(call.think_s or 0.0 for call in calls), 0

    def compare(self, call: LoggedCall, reply: StepResult, *, refused: bool) -> None:
        """Count a call as played, and remember it if it is the first whose reply departs from the log."""
        self.calls_played += 1
        self.last_reward = self.last_reward if reply.reward is None else reply.reward
        self.env_is_done = reply.done or call.name == "done"
        if self.departure is not None or (refused and call.refused):
            return
        differences = (results_differ(call.result_digest, result) for result in _results_in(reply.observation))
        # A log may hold the words of a refusal without marking it as one, and the other way round.
        if False in differences:
            return
        if refused or call.refused:
            self.depart(self.calls_played, "refused" if refused else "accepted")
        elif results_differ(call.result_digest, reply.observation):
            self.depart(self.calls_played, "result")

    def depart(self, number: int, kind: DepartureKind) -> None:
        self.departure = self.departure or {"call": number, "tool": self.logged.calls[number - 1].name, "kind": kind}


def _results_in(observation: dict[str, Any]) -> Iterator[Any]:
    yield from (observation[key] for key in _RESULT_KEYS if observation.get(key) is not None)
    yield observation


def _plan_of(episode: RunningEpisode) -> LoggedPlan:
    assert isinstance(episode.plan, LoggedPlan)
    return episode.plan


def _play_turn(user: Any) -> None:
    env, episode = user.env, user.episode
    plan = _plan_of(episode)
    assert plan.server is not None
    for logged in plan.calls_by_turn[episode.turn - 1]:
        if episode.done:
            break
        if (call := plan.server.call_for(logged)) is None:
            plan.calls_played += 1
            continue
        episode.refusal_expected = call.refused
        result = env.step(call.action) if call.name is None else env.call_tool(call.name, call.arguments)
        episode.refusal_expected = False
        plan.compare(call, result, refused=env.agent_error is not None)


def _play_batched_turn(user: Any) -> None:
    """Step each env of a vector user with the next action of its own episode."""
    episodes: dict[int, RunningEpisode] = user.env.episodes
    calls = {env_id: _plan_of(episode).calls_by_turn[episode.turn - 1][0] for env_id, episode in episodes.items()}
    refusals = {env_id: episode.agent_errors for env_id, episode in episodes.items()}
    for env_id, result in user.env.step({env_id: call.action for env_id, call in calls.items()}).items():
        episode, plan = episodes[env_id], _plan_of(episodes[env_id])
        # A batch thinks for as long as its oldest episode, so the think times of the others are skipped.
        plan.next_think = episode.turn
        plan.compare(calls[env_id], result, refused=episode.agent_errors > refusals[env_id])


class ReplayHooks(EpisodeHooks):
    @classmethod
    def if_asked_for(cls, runner: EpisodeRunner) -> "ReplayHooks | None":
        return cls(runner) if runner.run.settings.replay else None

    def __init__(self, runner: EpisodeRunner) -> None:
        super().__init__(runner)
        self._protocol = protocol_of(runner.user.client_class)

    def tasks_for(self, tasks: Sequence[Task]) -> Sequence[Task]:
        return [_play_batched_turn if self._protocol.batched else _play_turn]

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        assert grant.logged is not None
        run, plain = self.runner.run, orjson.loads(grant.logged.packed)
        run.hide_secrets(grant, plain)
        logged = LoggedEpisode.from_plain(plain)
        return LoggedPlan(self.runner.config.template, grant, logged, run.settings)

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        if isinstance(call.result, Reply) and call.op == "verify":
            _plan_of(episode).verifier_reward = call.result.reward
        elif isinstance(call.result, Reply) and call.op == "reset":
            _plan_of(episode).env_is_done = call.result.done

    def after_turn(self, episode: RunningEpisode) -> None:
        """Have the episode end with one verification, if the server has a verifier and the log does not call it."""
        plan = _plan_of(episode)
        if plan.server is None:
            assert self.runner.session is not None
            plan.server = _ServerForms(plan.logged, self.runner.session.client, self.runner.user.env.tools)
            episode.final_answer, episode.reasoning = plan.logged.final_answer, plan.logged.reasoning
        if episode.turn >= episode.turns or episode.done:
            calls_verifier = any(call.name == "verify" for call in plan.logged.calls)
            is_due = episode.verifies or (plan.server.has_verifier and not episode.done)
            episode.verifies = is_due and not calls_verifier

    def after_episode(self, episode: RunningEpisode) -> None:
        plan, place, secrets = _plan_of(episode), episode.grant.logged, self.runner.run.secrets
        assert place is not None
        logged = plan.logged
        is_whole = plan.calls_played == len(logged.calls)
        if plan.env_is_done and not is_whole:
            plan.depart(plan.calls_played + 1, "not_played")
        if plan.departure and (tool := plan.departure["tool"]):
            plan.departure["tool"] = as_label(tool, secrets)
        reward = plan.verifier_reward if logged.reward_is_verifiers else episode.reward
        if logged.reward_is_last and plan.last_reward is not None:
            reward = plan.last_reward
        # A study may play turns of its own in place of the logged ones, and some protocols carry no reward.
        is_comparable = (is_whole or plan.env_is_done) and (reward is not None or self._protocol.gives_rewards)
        episode.replay = {
            "file": logged.file,
            "line": logged.line,
            "position": place.position,
            "group": place.group,
            "group_size": place.group_size,
            "logged_reward": logged.reward if is_comparable else None,
            "reward": reward,
            "departure": plan.departure,
        }
