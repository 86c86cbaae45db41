"""This environment only waits in each step, like the benchmark environment of openenv-scaling."""

import os
import socket
import time

import orjson

from .env import SteppedEnv
from .validation import Invalid, Json, field, forbid_extras
from .worker import Call, Worker

_ACTION_FIELDS = frozenset({"wait_seconds", "metadata"})
_HOSTNAME = socket.gethostname()


class BenchmarkEnv(SteppedEnv):
    name = "benchmark"
    description = "Each step waits for wait_seconds and says which process served it."
    has_done_tool = False
    action_schema = {
        "title": "BenchmarkAction",
        "type": "object",
        "properties": {"metadata": {"type": "object"}, "wait_seconds": {"type": "number", "default": 0.0}},
        "additionalProperties": False,
    }
    observation_schema = {
        "title": "BenchmarkObservation",
        "type": "object",
        "properties": {
            "host_url": {"type": "string"},
            "pid": {"type": "integer"},
            "session_hash": {"type": "string"},
            "waited_seconds": {"type": "number"},
            "step_count": {"type": "integer"},
            "timestamp": {"type": "number"},
        },
    }

    def __init__(self, worker: Worker, stateless: bool) -> None:
        super().__init__(worker, stateless)
        self._host_url = f"{_HOSTNAME}:{worker.options.port}"
        self._pid = os.getpid()
        self._session_hash = os.urandom(6).hex()

    async def reset(self, data: Json) -> Json:
        await self.worker.begin_reset()
        self.begin_episode(data.get("episode_id"))
        return {"observation": self._observe(0.0), "reward": 0.0, "done": False}

    async def step(self, call: Call, action: Json) -> Json:
        worker = self.worker
        try:
            forbid_extras(action, _ACTION_FIELDS)
            wait_s = max(0.0, float(field(action, "wait_seconds", "number", 0.0)))
        except Invalid:
            # A client can learn that this environment has no tools only by asking, so that is not an agent error.
            if action.get("type") == "list_tools":
                worker.counts.add("served.list_tools")
            else:
                worker.counts.add("served.step")
                worker.counts.add("agent_errors")
            raise
        call.begin_turn("served.step")
        await self.wait_in_turn(wait_s + worker.tool_delay)
        self.count_turn()
        observation = self._observe(wait_s)
        if worker.padding:
            # A Fragment is written as it is. Searching the padding for characters to escape would take longer than the
            # rest of the step, and it has none.
            observation["padding"] = orjson.Fragment(f'"{worker.padding}"')
        return {"observation": observation, "reward": worker.reported_reward(1 / (1 + wait_s)), "done": False}

    def _observe(self, waited_s: float) -> Json:
        return {
            "host_url": self._host_url,
            "pid": self._pid,
            "session_hash": self._session_hash,
            "waited_seconds": waited_s,
            "step_count": self.step_count,
            "timestamp": time.time(),
        }
