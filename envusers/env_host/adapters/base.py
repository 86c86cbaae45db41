"""The interface between the host and a framework."""

import random
from collections.abc import Awaitable, Callable, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

TEXT_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
"""The action of an env whose moves are text."""


class BadEnv(Exception):
    """The env cannot be played as it was named. The text says why and what to do, and is shown with no traceback."""


class Reported(Exception):
    """The framework has caught an exception of the env, and this is its description."""


class Turn(NamedTuple):
    observation: Any = None
    reward: Any = None
    done: Any = False
    info: Any = None


class Adapter:
    """Plays the envs of one framework. One is made for each process, and each session gets a shallow copy of it."""

    runner = "threads"
    """How this framework's trainers run many envs."""

    threads: int | None = 32
    """The size of their thread pool, or None for one thread for each env."""

    is_async = False
    """Whether the env's plain functions too expect a running event loop."""

    call: Callable[..., Awaitable[Any]]
    """Make every call of the env as `await self.call(function, *args, **kwargs)`. The runner runs and times it."""

    env: Any = None
    """The session's env."""

    tools: list[dict[str, Any]] | None = None
    """The `name` and `input_schema` of each tool, once the env is reset."""

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        """Import the framework here. `name` is the ID in `--env`, and `kwargs` is `--env-kwargs`."""
        self.name, self.kwargs = name, kwargs

    async def describe(self) -> dict[str, Any]:
        """Check that the env exists, before any load. The keys are all optional.

        action_schema   the JSON schema from which actions are generated, if `suggest` gives none
        takes_seed      whether a row may hold a `seed`
        scores          whether `score` is to be called after the last turn
        reads_text      whether the policy's replies are to be written from the task's row
        reset_data      the env's own tasks, which are played if the user gives none
        only_scores     whether an episode has no turns
        needs_rows      why the env cannot be played without --reset-data
        guessed         a sentence that says how actions are guessed, if they are
        """
        return {}

    async def open(self) -> None:
        """Make the session's env."""

    async def reset(self, row: dict[str, Any]) -> Turn:
        return Turn()

    def suggest(self, rng: random.Random) -> dict[str, Any] | None:
        """An action that the env accepts now, drawn with `rng` alone. It is played unless the user gives others."""
        return None

    async def step(self, action: dict[str, Any]) -> Turn:
        """A text move is `{"text": ...}`, and a value that is no object is `{"action": ...}`."""
        raise BadEnv("it has no `step`, so give calls of its tools in place of actions")

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Turn:
        raise BadEnv(f"it has no tools, and {name!r} was called")

    async def score(self, arguments: dict[str, Any]) -> Turn:
        """`arguments` may hold the policy's `final_answer`."""
        return Turn()

    async def close(self) -> None:
        """This is called after a failure too."""


def text_of(action: dict[str, Any]) -> str:
    if not isinstance(text := action.get("text", action.get("action")), str):
        raise BadEnv('its moves are text, so write each as {"text": "..."}')
    return text


def check_name(name: str, known: Iterable[str], owner: str) -> None:
    if name not in (known := list(known)):
        near = get_close_matches(name, known, n=1)
        raise BadEnv(f"{owner} has no {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
