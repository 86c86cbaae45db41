"""`self.env`: the calls that a task can make."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import orjson
from gevent import GreenletExit

from envusers.core.text import as_label
from envusers.protocols.client import Client
from envusers.protocols.replies import Reply
from envusers.transport.messages import malformed
from envusers.users.episode import RunningEpisode
from envusers.users.session import Session
from envusers.workload.actions import GUESSED_ACTIONS, Actions, ToolPicker
from envusers.workload.answers import GENERATED_ANSWERS, answer_for, expected_calls, move_for
from envusers.workload.tools import Tool, cut_deep_parts, describe_left_out

_OWN_OPERATIONS = ("verify", "done")


class StepResult(NamedTuple):
    observation: dict[str, Any]
    reward: float | None
    done: bool


class Env:
    """The env of one episode.

    Each call is one timed operation. A failure raises EnvFailure and ends the episode, even if the task catches it.
    An action that the server refuses as the agent's mistake returns normally and sets `agent_error`.
    """

    observation: dict[str, Any]
    """The observation of the latest reset, step or tool call."""

    agent_error: str | None
    """The server's words if it refused the latest call, else None."""

    def __init__(self, session: Session, episode: RunningEpisode, actions: Actions) -> None:
        self._actions = actions
        self._session = session
        self._episode = episode
        self._picker: ToolPicker | None = None
        self._verified_tools: ToolPicker | None = None
        """The task's tools, if their calls are only verified and never executed."""
        self._called_done = self._verified = False
        self.observation = {}
        session.accepted, session.tools = {}, ()
        self.agent_error = None

    @property
    def tools(self) -> tuple[Tool, ...]:
        """What the server listed, each with a `name` and an `input_schema`."""
        return self._picker.tools if self._picker else ()

    @property
    def latency_ms(self) -> float:
        """The latency of the latest call."""
        return self._session.latency_ms

    def step(self, action: Mapping[str, Any]) -> StepResult:
        """`{"text": ...}` is a text move. On an env that takes no steps, it is the answer to verify."""
        if "text" in action and len(action) == 1 and isinstance(text := action["text"], str):
            if self._only_verifies():
                return self.call_tool("verify", {"final_answer": text})
            action = self._actions.for_text(text)
        elif "tool_name" in action and action.get("type", "call_tool") == "call_tool" and self._takes_tools(action):
            return self.call_tool(action["tool_name"], action.get("arguments"))
        return self._play("step", None, self._session.client.step, action if type(action) is dict else dict(action))

    def _only_verifies(self) -> bool:
        client = self._session.client
        return type(client).step is Client.step and client.has_verifier

    def _takes_tools(self, action: Mapping[str, Any]) -> bool:
        return "type" in action or self._picker is not None

    def call_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> StepResult:
        """The tools `verify` and `done` count as the operations of those names."""
        if not isinstance(name, str):
            raise TypeError(f"a tool's name is text, not {name!r}")
        method, arguments = self._session.client.call_tool, dict(arguments or {})
        if name not in _OWN_OPERATIONS:
            return self._play("tool_call", self._episode.run.tool_label(name), method, name, arguments)
        if name == "verify" and self._session.client.has_verifier:
            result = self._play(name, None, self._session.client.verify_episode, arguments)
            self._verified = True
            return result
        result = self._play(name, None, method, name, arguments)
        if name == "done":
            self._called_done = self._episode.done = True
        return result

    def state(self) -> dict[str, Any]:
        if self._episode.outcome is not None:
            raise self._episode.failure or EpisodeOver
        reply: Reply = self._session.call("state", None, self._session.client.state)
        return reply.observation

    def act(self, *, prefer_reads: bool = False) -> StepResult:
        """Make one call that does real work: from --action, or else generated from a tool's or the action's schema.

        On an env that only verifies, that call is `verify` with an answer, and it ends the episode.
        With `prefer_reads`, a tool named like `get_*` or `search_*` is chosen if there is one.
        """
        episode = self._episode
        if rows := episode.run.inputs.action_rows:
            return self.step(rows[(episode.turn - 1) % len(rows)])
        if (picker := self._picker) is not None:
            if picker.withheld and not picker.has_choice:
                return self._end_without_a_call()
            return self.call_tool(*picker.pick(episode.random(), prefer_reads))
        if (offered := self._session.client.next_action) is not None:
            return self.step(offered)
        if self._session.client.reads_text:
            return self._reply_to_task()
        actions = self._actions
        action = actions.action(self._session.accepted, episode.random())
        if actions.guessed:
            episode.run.recorder.notes["actions"] = GUESSED_ACTIONS
        return self.step(action)

    def _reply_to_task(self) -> StepResult:
        """Play the policy's reply to a task that has no tool to execute."""
        episode, session = self._episode, self._session
        task, rng = episode.reset_data, episode.random()
        if not self._only_verifies():
            return self.step({"text": move_for(task, session.accepted, rng).text})
        if episode.final_answer is not None:
            return self.step({"text": episode.final_answer})
        answer = answer_for(task, session.accepted, rng)
        calls = [] if session.client.executes_tools else expected_calls(task)
        if answer.is_generated and not calls:
            episode.run.recorder.notes["answers"] = GENERATED_ANSWERS
            if (tools := self._verified_tools) is not None and tools.has_choice:
                calls = [tools.pick(rng, False)]
        for name, arguments in calls:
            session.client.call_tool(name, arguments)
        return self.call_tool("verify") if calls else self.step({"text": answer.text})

    def _end_without_a_call(self) -> StepResult:
        """Every tool of this task may do harm. End its turns, or the whole run if no other task has a tool to call."""
        episode = self._episode
        if not self._actions.any_tool_to_call:
            left_out = describe_left_out(episode.run.recorder.tools_left_out)
            episode.run.post("cannot_start", f"no tool is left to call. {left_out}".removesuffix("."))
            raise GreenletExit
        episode.turns = episode.turn
        return StepResult(self.observation, None, False)

    def _play(self, op: str, tool: str | None, method: Any, *arguments: Any) -> StepResult:
        if self._episode.outcome is not None:
            raise self._episode.failure or EpisodeOver
        reply: Reply = self._session.call(op, tool, method, *arguments)
        self._episode.add_reply(reply)
        self.observation, self.agent_error = reply.observation, reply.agent_error
        if reply.agent_error is None:
            self._session.accepted = reply.observation
        return StepResult(reply.observation, reply.reward, reply.done)


class RunningEnv(Env):
    """An env with the calls that the runner makes before and after the turns. They are not for locustfiles."""

    _first_observation: dict[str, Any] = {}
    """The prompt is kept only for an env that will read an answer to it."""

    def reset(self) -> None:
        session = self._session
        if (reply := session.call("reset", None, session.client.reset, self._episode.reset_data)) is not None:
            session.admit()
            self.observation = self._session.accepted = reply.observation
            self._episode.done = reply.done

    def list_tools(self) -> None:
        session = self._session
        tools = session.call("list_tools", None, session.client.list_tools)
        if session.client.reads_text:
            self._first_observation = self.observation
        if tools:
            picker = self._picker_for(tools)
            if not session.client.executes_tools:
                self._verified_tools = picker
                return
            self._picker = picker
            session.tools = picker.tools
            run = self._episode.run
            run.recorder.tool_names |= picker.names
            if picker.withheld and not (run.settings.action or run.settings.replay):
                run.recorder.tools_left_out.update(as_label(name, run.secrets) for name in picker.withheld)

    def _picker_for(self, tools: list[Tool]) -> ToolPicker:
        with suppress(TypeError):
            return self._actions.picker(orjson.dumps(tools), tools)
        tools = [replace(tool, input_schema=cut_deep_parts(tool.input_schema), output_schema=None) for tool in tools]
        try:
            return self._actions.picker(orjson.dumps(tools), tools)
        except TypeError as error:
            raise malformed("the tool list is malformed", str(error)) from None

    def finish(self) -> bool:
        """Verify, and call the `done` tool if there is one. Returns whether that tool has ended the episode."""
        client, episode = self._session.client, self._episode
        if (episode.verifies or client.has_verifier) and not (self._called_done or self._verified):
            arguments, answer = {"verifier_mode": "code"} if client.has_done_tool else {}, episode.final_answer
            if answer is None and client.reads_text and not episode.run.settings.replay:
                answer = answer_for(episode.reset_data, self._first_observation, episode.random()).text
            if answer is not None and (client.has_done_tool or client.has_verifier):
                arguments["final_answer"] = answer
            if episode.reasoning is not None and client.reads_text:
                arguments["reasoning"] = episode.reasoning
            self.call_tool("verify", arguments)
        has_done_tool = client.has_done_tool or (self._picker is not None and self._picker.has_done_tool)
        if has_done_tool and not self._episode.done:
            self.call_tool("done", {"keep_session": False} if client.has_done_tool else {})
        return self._called_done


class EpisodeOver(Exception):
    """This is raised by a call in `on_episode_end` of an episode that was aborted or stopped."""
