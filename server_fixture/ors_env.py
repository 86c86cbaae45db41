"""The shop as an ORS session, whose setup and calls run in the background, apart from any request."""

import asyncio
import os
from collections.abc import Coroutine
from typing import Any, NamedTuple

from .faults import Disconnect, EnvError
from .sandboxes import OpenSandbox
from .shop_env import ShopEnv, ToolOutcome
from .validation import Json
from .worker import Worker


class CallResult(NamedTuple):
    outcome: ToolOutcome
    reward: float | None = None
    finished: bool = False


class OrsEnv(ShopEnv):
    """The call that solves the task earns 1 and every other call earns 0. A ``checkout`` finishes the episode."""

    setup: asyncio.Task[EnvError | Disconnect | None]
    """This task returns the exception with which the setup failed, or None."""

    def __init__(self, worker: Worker, stateless: bool, open_sandbox: OpenSandbox) -> None:
        super().__init__(worker, stateless, open_sandbox)
        self.calls: dict[str, asyncio.Task[CallResult]] = {}
        """This maps each ``task_id`` to its call, so that a client can ask for the result again."""
        self._rewarded = False

    def start_setup(self) -> None:
        self.setup = asyncio.create_task(self._try_setup())

    def start_call(self, work: Coroutine[Any, Any, CallResult]) -> str:
        """Run the call in the background, and return its ``task_id``."""
        task_id = os.urandom(16).hex()
        self.calls[task_id] = asyncio.create_task(work)
        return task_id

    async def run_and_score(self, name: str, arguments: Json) -> CallResult:
        outcome = await self.run_tool(name, arguments, start=True)
        if not outcome.ok:
            return CallResult(outcome)
        finished = name == "checkout"
        if finished:
            self.worker.counts.add("served.verify")
            await self.worker.wait_for_verifier()
        if self._rewarded:
            return CallResult(outcome, 0.0, finished)
        check = await self.check_solved(start=True)
        if not check.ok:
            return CallResult(check)
        # Another call of this session may have taken the reward during the check.
        earned = check.text == "true" and not self._rewarded
        self._rewarded |= earned
        return CallResult(outcome, self.worker.reported_reward(float(earned)), finished)

    def close(self) -> None:
        for task in (self.setup, *self.calls.values()):
            task.cancel()
        super().close()

    async def _try_setup(self) -> EnvError | Disconnect | None:
        try:
            await self.set_up()
        except (EnvError, Disconnect) as failure:
            return failure
        return None
