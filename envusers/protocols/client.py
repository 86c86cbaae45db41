"""The base class of protocol clients."""

from typing import Any, ClassVar

from envusers.core.errors import EnvFailure
from envusers.protocols.replies import Reply
from envusers.transport.clock import CallClock
from envusers.transport.target import Target
from envusers.workload.actions import Tool


class Client:
    """One session with a server. A subclass speaks one protocol; the caller times, counts and reports each method.

    A method raises EnvFailure when the server fails. It never retries or reconnects.
    """

    request_type: ClassVar[str] = "ENV"
    """The Type column in Locust's statistics."""

    keeps_deadline: ClassVar[bool] = False
    """Whether all waiting goes through the link. Otherwise the caller interrupts a call that takes too long."""

    has_done_tool = False
    """Whether the env has a `done` tool that it does not list."""

    def __init__(self, target: Target, link: CallClock) -> None:
        self.target = target
        self.link = link
        """The clock that times the calls and keeps their deadlines."""

    @property
    def host(self) -> str:
        """The server's URL, with no trailing slash."""
        return self.target.name

    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        """Runs once before the load, without opening a session. Returns plain data, which becomes `target.facts`.

        Raises SetupError if the run cannot work. The facts may hold `action_schema`, `has_tools` and `notes`.
        """
        return {}

    def example_reset_data(self) -> dict[str, Any] | None:
        """Ask the server for reset data that it accepts. Returns None if the protocol has no way to ask."""
        return None

    def connect(self) -> None:
        """Open the session."""

    def reset(self, data: dict[str, Any]) -> Reply | None:
        """Begin an episode. None, with nothing sent, if the protocol has no reset."""
        return None

    def list_tools(self) -> list[Tool] | None:
        """None, with nothing sent, if the protocol has no tools."""
        return None

    def step(self, action: dict[str, Any]) -> Reply:
        raise self._lacks("step")

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        raise self._lacks("call_tool")

    def state(self) -> Reply:
        raise self._lacks("state")

    def close(self) -> None:
        """End the session properly, and wait for the server to agree."""

    def idle(self) -> None:
        """Keep the session alive until the link raises."""
        self.link.sleep()

    def drop(self, *, reset: bool = False) -> None:
        """Release the connection at once, without a word. Called last, whatever happened, and maybe twice."""

    @property
    def outlives_connection(self) -> bool:
        """Whether the server still holds a session that only `close` frees. Then `close` is called after `drop` too."""
        return False

    def _lacks(self, operation: str) -> EnvFailure:
        return EnvFailure("user_error", f"this protocol has no {operation}")
