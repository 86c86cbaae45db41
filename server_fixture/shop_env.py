"""Runs one session's episodes in the shop, for every protocol that offers the shop's tools."""

from typing import NamedTuple

from .faults import EnvError
from .sandboxed_env import SandboxedEnv
from .sandboxes import CHILD_TIMEOUT_S
from .shop_tools import TOOLS
from .validation import Json, first_violation
from .worker import Call

TASK = "Put at least one product in the cart."


class ToolOutcome(NamedTuple):
    """This is the result of a tool call.

    ``reward_type`` and ``text`` are what Agent World Model would report. ``text`` is the tool's result as JSON if the
    call worked, and the error otherwise. ``status`` is the HTTP status that a web API would answer with, and ``detail``
    is the error without Agent World Model's words around it. The detail of a refusal is JSON.
    """

    reward_type: str
    text: str
    status: int
    detail: str = ""
    refused: bool = False
    """This is true if the tool itself refused arguments that fit its schema."""

    @property
    def ok(self) -> bool:
        return self.status == 200


class ShopEnv(SandboxedEnv):
    async def call_tool(self, call: Call, name: str, arguments: Json, *, start: bool) -> ToolOutcome:
        """Run one tool call as a turn, with the faults of a turn. Raises one of WIRE_FAULTS."""
        try:
            call.begin_turn("served.tool_call")
        except EnvError as error:
            return self._server_error(name, error)
        return await self.run_tool(name, arguments, start=start)

    async def run_tool(self, name: str, arguments: Json, *, start: bool) -> ToolOutcome:
        """Do the work of a turn that has begun. With ``start``, open the shop first if it is not open."""
        await self.wait_in_turn(self.worker.tool_delay)
        self.count_turn()
        if name not in TOOLS:
            return self._agent_error(ToolOutcome("tool_not_found", f"Unknown tool: {name!r}", 404))
        if problem := first_violation(arguments, TOOLS[name]["schema"]):
            return self._agent_error(ToolOutcome("invalid_args", f"Input validation error: {problem}", 422, problem))
        return await self._run(name, arguments, start)

    async def check_solved(self, *, start: bool) -> ToolOutcome:
        """Ask the shop whether the task is solved. If that works, the text is ``true`` or ``false``."""
        return await self._run("verify", {}, start)

    async def _run(self, name: str, arguments: Json, start: bool) -> ToolOutcome:
        try:
            status, text = await self._run_in_sandbox(name, arguments, start)
        except EnvError as error:
            return self._server_error(name, error)
        except TimeoutError:
            message = f"Tool call timed out after {CHILD_TIMEOUT_S} s"
            return ToolOutcome("timeout", message, 500, message)
        if status == 200:
            return ToolOutcome("tool_call_ok", text, 200)
        # Agent World Model chooses reward_type from words in the error. A client can therefore tell a tool's refusal
        # from a crash only by the status code in the text.
        reward_type = "tool_not_found" if status == 404 else "server_error"
        return self._agent_error(_failed_call(reward_type, name, status, text)._replace(refused=True))

    def _agent_error(self, outcome: ToolOutcome) -> ToolOutcome:
        self.worker.counts.add("agent_errors")
        return outcome

    def _server_error(self, name: str, error: EnvError) -> ToolOutcome:
        if self.stateless:
            raise error
        return server_error(name, error)


def server_error(name: str, error: EnvError) -> ToolOutcome:
    return _failed_call("server_error", name, 500, str(error))


def _failed_call(reward_type: str, name: str, status: int, detail: str) -> ToolOutcome:
    return ToolOutcome(reward_type, f"Error calling {name}. Status code: {status}. Response: {detail}", status, detail)
