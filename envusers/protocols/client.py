"""The base class of protocol clients."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from envusers.core.errors import EnvFailure
from envusers.protocols.replies import Reply
from envusers.transport.clock import CallClock
from envusers.transport.target import Target
from envusers.workload.tools import Tool


class KeepAlive(NamedTuple):
    """A session's request to have `ping` called at an interval. The pings use `client`, and not the session's own."""

    client: "Client"
    every_s: float
    ping: Callable[[], object]


class Client:
    """One session with a server. A subclass speaks one protocol; the caller times, counts and reports each method.

    A method raises EnvFailure when the server fails. It never retries or reconnects.
    """

    request_type: ClassVar[str] = "ENV"
    """The Type column in Locust's statistics."""

    keeps_deadline: ClassVar[bool] = False
    """Whether all waiting goes through `call_clock`. Otherwise the caller interrupts a call that takes too long."""

    has_done_tool = False
    """Whether the env has a `done` tool that it does not list."""

    on_keep_alive: Callable[[KeepAlive], None] | None = None
    """During a run, the caller sets this to the function that starts a session's pings."""

    reads_text = False
    """Whether the env reads the policy's text: as the `final_answer` of `verify_episode`, or as a step's `text`."""

    next_action: dict[str, Any] | None = None
    """An action that the env itself has offered for the next turn. It is played in place of a generated one."""

    executes_tools = True
    """This is false if the task's tools exist only for the verifier, which compares the calls with the right ones."""

    hides_crashes = False
    """Whether the server passes on the words of a tool's deliberate refusal and never those of its crash."""

    def __init__(self, target: Target, clock: CallClock) -> None:
        self.target = target
        self.call_clock = clock
        """The clock that times the calls and keeps their deadlines."""

    @property
    def host(self) -> str:
        """The server's URL, with no trailing slash."""
        return self.target.name

    @classmethod
    def inspect(cls, target: Target) -> dict[str, Any]:
        """Runs once before the load, without opening a session. Returns plain data, which becomes `target.facts`.

        Raises SetupError if the run cannot work. The facts may hold `action_schema`, `has_tools`, `reset_data`
        and `notes`. With `needs_reset_data`, `example_reset_data` is asked if the user gives none.
        """
        return {}

    def example_reset_data(self) -> dict[str, Any] | None:
        """Ask the server for reset data that it accepts. Returns None if the protocol has no way to ask."""
        return None

    def connect(self) -> None:
        """Open the session."""

    def reset(self, data: dict[str, Any]) -> Reply | None:
        """Begin an episode. If the protocol has no reset, send nothing and return None."""
        return None

    def list_tools(self) -> list[Tool] | None:
        """Return the server's tools. If the protocol has no tools, send nothing and return None."""
        return None

    def step(self, action: dict[str, Any]) -> Reply:
        raise self._lacks("step")

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Reply:
        raise self._lacks("call_tool")

    def state(self) -> Reply:
        raise self._lacks("state")

    @property
    def has_verifier(self) -> bool:
        """Whether the episode is to end with `verify_episode`."""
        return type(self).verify_episode is not Client.verify_episode

    def verify_episode(self, arguments: dict[str, Any]) -> Reply:
        """Have the episode scored. If a subclass defines this, it is called after the last turn of every episode.

        The arguments are empty, unless a task or a replay has called the tool `verify` with some.
        """
        raise self._lacks("verify")

    def close(self) -> Reply | None:
        """End the session, and wait for the server to confirm that."""
        return None

    def idle(self) -> None:
        """Keep the session alive until `call_clock` raises an exception to end the wait."""
        self.call_clock.sleep()

    def drop(self, *, reset: bool = False) -> None:
        """Release the connection at once, and send nothing. This is always called last, and may be called twice."""

    @property
    def outlives_connection(self) -> bool:
        """Whether the server holds a session that only `close` frees. If so, `close` is tried after a failure too."""
        return False

    def _lacks(self, operation: str) -> EnvFailure:
        return EnvFailure("user_error", f"this protocol has no {operation}")
