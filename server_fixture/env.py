"""Defines what all environments have in common, and the interface that OpenEnv's routes use."""

import os
from abc import ABC, abstractmethod
from typing import ClassVar

from .costs import allocate_resident
from .validation import Json
from .worker import Call, Worker


class Env:
    """This is one instance of an environment. A stateless instance serves a single HTTP request."""

    def __init__(self, worker: Worker, stateless: bool) -> None:
        self.worker = worker
        self.stateless = stateless
        self.episode_id: str | None = None
        self.step_count = 0
        self.unfinished_turns = 0
        """This counts the turns that are waiting now, and those that were cancelled while they waited."""
        # With --isolation process, the session's child process holds this memory instead.
        self._memory = allocate_resident(0 if worker.options.isolation == "process" else worker.options.session_memory)

    def close(self) -> None:
        self._memory = None

    def begin_episode(self, episode_id: object = None) -> None:
        self.episode_id = episode_id if isinstance(episode_id, str) else os.urandom(16).hex()
        self.step_count = 0

    async def wait_in_turn(self, seconds: float) -> None:
        self.unfinished_turns += 1
        await self.worker.wait(seconds)
        self.unfinished_turns -= 1

    def count_turn(self) -> None:
        self.step_count += 1
        worker = self.worker
        rate = worker.options.silent_reset_rate
        if rate and worker.live_sessions > 1 and worker.faults.should_inject(rate, "field_faults.silent_reset"):
            self.restart_silently()

    def restart_silently(self) -> None:
        """Start a new episode without telling the client, for ``--silent-reset-rate``."""
        self.begin_episode()


class SteppedEnv(Env, ABC):
    """OpenEnv's routes can serve this kind of environment.

    ``reset`` and ``step`` return an object with ``observation``, ``reward`` and ``done``. Both may raise Invalid,
    EnvError or one of WIRE_FAULTS.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    action_schema: ClassVar[Json]
    observation_schema: ClassVar[Json]
    has_done_tool: ClassVar[bool]

    @abstractmethod
    async def reset(self, data: Json) -> Json: ...

    @abstractmethod
    async def step(self, call: Call, action: Json) -> Json: ...

    def state(self) -> Json:
        self.worker.counts.add("served.state")
        return {"episode_id": self.episode_id, "step_count": self.step_count}
