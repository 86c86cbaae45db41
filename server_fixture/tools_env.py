"""This environment offers the shop over OpenEnv. Like Agent World Model, it reports a failure as an observation."""

import random

from .env import SteppedEnv
from .faults import EnvError
from .sandboxed_env import NOT_RUNNING
from .shop_env import TASK, ShopEnv, ToolOutcome
from .shop_tools import TOOLS, listing
from .validation import Invalid, Json, field, forbid_extras
from .worker import Call

_DEFAULT_SCENARIO = "shop"
_TOOL_LIST = listing("input_schema")
_SCENARIOS = [{"name": _DEFAULT_SCENARIO, "description": "A small shop.", "num_tasks": 1, "tasks": [TASK]}]
_UNLISTED_COUNTERS = {"verify": "served.verify", "done": "served.done", "__list_scenarios__": "served.list_tools"}
_REWARDS = {"complete": 1.0, "invalid_args": -1.0, "tool_not_found": -1.0}
_ACTIONS: dict[str, Json] = {
    "list_tools": {"type": {"const": "list_tools", "type": "string"}, "metadata": {"type": "object"}},
    "call_tool": {
        "type": {"const": "call_tool", "type": "string"},
        "tool_name": {"type": "string"},
        "arguments": {"type": "object"},
        "metadata": {"type": "object"},
    },
}


class ToolsEnv(ShopEnv, SteppedEnv):
    name = "tools"
    description = "A shop with a database for each session, driven by tool calls."
    has_done_tool = True
    action_schema = {
        "$defs": {
            title: {
                "title": title,
                "type": "object",
                "properties": _ACTIONS[kind],
                "required": required,
                "additionalProperties": False,
            }
            for title, kind, required in (
                ("ListToolsAction", "list_tools", ["type"]),
                ("CallToolAction", "call_tool", ["type", "tool_name"]),
            )
        },
        "oneOf": [{"$ref": "#/$defs/ListToolsAction"}, {"$ref": "#/$defs/CallToolAction"}],
    }
    observation_schema = {
        "title": "ToolsObservation",
        "type": "object",
        "properties": {name: {"type": "string"} for name in ("reward_type", "tool_name", "tool_result", "error")},
    }

    _done = False

    async def reset(self, data: Json) -> Json:
        scenario, task_idx = data.get("scenario", _DEFAULT_SCENARIO), data.get("task_idx", 0)
        options = self.worker.options
        if not options.reset_keeps_state:
            self._stop()
        self._done = False
        try:
            await self.worker.begin_reset()
            if not isinstance(scenario, str) or scenario.startswith("missing"):
                return _result({"reward_type": "reset_error", "error": f"Scenario {scenario!r} not found"})
            if type(task_idx) is not int or task_idx < 0:
                error = f"task_idx must be an integer of 0 or more, not {task_idx!r}"
                return _result({"reward_type": "reset_error", "error": error})
            if not self._sandbox:
                await self._start()
        except (EnvError, TimeoutError) as error:
            if self.stateless:
                raise
            return _result({"reward_type": "reset_error", "error": f"Sub-environment start failed: {error}"})
        self.begin_episode(data.get("episode_id"))
        observation = {
            "reward_type": "reset_ok",
            "scenario": scenario,
            "task": TASK,
            "task_idx": task_idx,
            "has_verifier": {"sql": False, "code": True},
            "num_tools": len(TOOLS),
        }
        if (seed := data.get("seed")) is not None:
            observation["budget"] = random.Random(None if options.ignore_seed else str(seed)).randrange(50, 1000)
        return _result(observation)

    async def step(self, call: Call, action: Json) -> Json:
        counts = self.worker.counts
        try:
            name, arguments = _parse_action(action)
        except Invalid:
            counts.add("served.step")
            counts.add("agent_errors")
            raise
        counter = "served.list_tools" if name is None else _UNLISTED_COUNTERS.get(name)
        if counter or self._done:
            counts.add(counter or "served.tool_call")
        if self._done:
            error = "The episode has ended. Call reset to start another."
            return _result({"reward_type": "episode_already_done", "error": error}, done=True)
        match name:
            case None if self._sandbox or self.stateless:
                return _result({"tools": _TOOL_LIST})
            case None:
                return _result({"tools": [], "error": NOT_RUNNING})
            case "__list_scenarios__":
                return _result({"reward_type": "tool_call_ok", "scenarios": _SCENARIOS, "total": len(_SCENARIOS)})
            case "verify":
                return await self._verify()
            case "done":
                return await self._finish()
        outcome = await self.call_tool(call, name, arguments, start=self.stateless)
        return self._observe(name, outcome)

    def restart_silently(self) -> None:
        # A client of OpenEnv sees the restart in the state, so the shop is left as it is.
        self.begin_episode()

    def _observe(self, name: str, outcome: ToolOutcome) -> Json:
        observation = {"reward_type": outcome.reward_type, "tool_name": name}
        observation["tool_result" if outcome.ok else "error"] = outcome.text
        if self.worker.padding:
            observation["padding"] = self.worker.padding
        return _result(observation, self._reward(outcome.reward_type))

    async def _verify(self) -> Json:
        await self.worker.wait_for_verifier()
        outcome = await self.check_solved(start=self.stateless)
        if not outcome.ok:
            return self._observe("verify", outcome)
        verdict = "complete" if outcome.text == "true" else "others"
        details = {"result": verdict, "execution_status": "success", "raw_result": {"result": verdict}}
        observation = {"reward_type": verdict, "verify_result": details, "steps_taken": self.step_count}
        return _result(observation, self._reward(verdict))

    def _reward(self, reward_type: str) -> float:
        return self.worker.reported_reward(_REWARDS.get(reward_type, 0.0))

    async def _finish(self) -> Json:
        await self.worker.wait(self.worker.options.done_delay)
        if not self.worker.options.reset_keeps_state:
            self._stop()
        self._done = True
        return _result({"reward_type": "episode_done", "steps_taken": self.step_count}, 0.0, done=True)


def _parse_action(action: Json) -> tuple[str | None, Json]:
    """Return the tool's name and arguments. The name is None for a request to list the tools."""
    kind = field(action, "type", "string")
    if kind not in _ACTIONS:
        raise Invalid("union_tag_invalid", "type", "Input should be 'list_tools' or 'call_tool'", kind)
    forbid_extras(action, _ACTIONS[kind].keys())
    if kind == "list_tools":
        return None, {}
    return field(action, "tool_name", "string"), field(action, "arguments", "object", {})


def _result(observation: Json, reward: float | None = None, *, done: bool = False) -> Json:
    return {"observation": observation, "reward": reward, "done": done}
