"""A counter on the real `ors-sdk` server: `real_ors_server.py PORT`.

Task N of the split `train` starts at N. `submit` ends the episode, and earns 1 if the count has risen.
"""

import asyncio
import sys

from ors import Environment, Server, TextBlock, ToolOutput, tool
from planted import Planted
from pydantic import BaseModel, Field

planted = Planted()


class Addition(BaseModel):
    amount: int = Field(ge=1, le=9)


class Text(BaseModel):
    text: str


class Counter(Environment):
    @classmethod
    def list_splits(cls):
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split):
        return [{"start": start} for start in range(4 if split == "train" else 2)]

    async def setup(self):
        self.start = self.count = self.task_spec.get("start", 0)
        await asyncio.sleep(planted.plants.setup_delay_s)
        planted.begin_setup()

    def get_prompt(self):
        return [TextBlock(text=f"The count is {self.start}. Raise it and submit.")]

    @tool
    async def add(self, addition: Addition) -> ToolOutput:
        """Add to the count."""
        if refusal := await begin_call():
            return refusal
        self.count += addition.amount
        return output(self.count)

    @tool
    async def get_count(self) -> ToolOutput:
        """Read the count."""
        return await begin_call() or output(self.count)

    @tool
    async def echo(self, text: Text) -> ToolOutput:
        """Return the text. A long one comes back in several events."""
        return await begin_call() or output(text.text)

    @tool
    async def submit(self) -> ToolOutput:
        """End the episode."""
        return await begin_call() or output(self.count, reward=float(self.count > self.start), finished=True)

    @tool
    async def crash(self) -> ToolOutput:
        """Raise an exception."""
        return await begin_call(crash=True)

    @tool
    async def refuse(self) -> ToolOutput:
        """Refuse the call."""
        return await begin_call(refuse=True)


def output(value, reward=0.0, finished=False):
    return ToolOutput(blocks=[TextBlock(text=str(value))], reward=reward, finished=finished)


async def begin_call(**forced):
    """Return a refusal or None. An ORS tool can refuse only in the text of an ordinary result."""
    refused = planted.begin_call(**forced)
    await asyncio.sleep(planted.plants.call_delay_s)
    return output("Error: this call is not allowed now", reward=None) if refused else None


class CountedSessions(dict):
    """The server's table of sessions. `teardown` cannot count them, because it is skipped after a failed setup."""

    def __setitem__(self, sid, env):
        if sid not in self:
            planted.record("opened")
        super().__setitem__(sid, env)

    def pop(self, sid, default):
        if sid in self:
            planted.record("closed")
        return super().pop(sid, default)


server = Server([Counter])
server._active_envs = CountedSessions()
server.run(host="127.0.0.1", port=int(sys.argv[1]))
