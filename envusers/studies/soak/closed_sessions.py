"""Asks a server whether it still has the state of sessions that were verified and closed.

A session of a few hundred bytes never shows in the server's memory. But a server that answers calls for any session, as
NeMo Gym does, gives it away: it answers for the closed session in another way than for one that it has never seen.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from envusers.core.errors import EnvFailure
from envusers.protocols.client import Client
from envusers.protocols.replies import Reply
from envusers.protocols.visit import Visit, visit
from envusers.transport.target import Target
from envusers.workload.actions import Tool, ToolPicker

TRIALS = 8
"""A tool that answers at random passes one trial by chance at most one time in four."""

_CALLS = 12
_TIMEOUT_S = 20.0

ToolCall = tuple[str, dict[str, Any]]


class KeptState(NamedTuple):
    tool: str
    closed: object
    """The tool's answer for a session that had been closed."""
    unknown: object
    """Its answer for a session that the server had never seen."""


def find_kept_state(
    client_class: type[Client], target: Target, reset_data: dict[str, Any], given: Sequence[ToolCall]
) -> KeptState | None:
    """Return a call that showed kept state in every trial, if there is one. Raises EnvFailure if it cannot ask.

    Calls are generated unless some are given. Every session that this opens is closed.
    """
    calls, suspects = list(given[:_CALLS]), None
    for _ in range(TRIALS):
        with visit(client_class, target, _TIMEOUT_S) as session:
            client = session.client
            session.call(client.reset, reset_data)
            calls = calls or _generate(session.call(client.list_tools) or [], target)
            _play(session, calls)
            session.call(client.verify, {})
            session.call(client.close)
            closed = _play(session, calls)
        unknown, again = (_play_without_reset(client_class, target, calls) for _ in range(2))
        suspects = [
            place
            for place in (range(len(calls)) if suspects is None else suspects)
            if closed[place] is not None and closed[place] != unknown[place] == again[place]
        ]
        if not suspects:
            return None
    assert suspects
    return KeptState(calls[suspects[0]][0], closed[suspects[0]], unknown[suspects[0]])


def _generate(tools: Sequence[Tool], target: Target) -> list[ToolCall]:
    picker, rng = ToolPicker(tools, target.settings, seed=0), random.Random(0)
    return [picker.pick(rng, prefer_reads=place % 2 == 1) for place in range(_CALLS)]


def _play(session: Visit[Client], calls: Sequence[ToolCall]) -> list[dict[str, Any] | None]:
    """Return each call's observation, or None if the server refused the call or failed in it."""
    observations: list[dict[str, Any] | None] = []
    for call in calls:
        reply: Reply | None = None
        try:
            reply = session.call(session.client.call_tool, *call)
        except EnvFailure as failure:
            if failure.kind not in ("server_error", "session_lost"):
                raise
        observations.append(reply and reply.observation)
    return observations


def _play_without_reset(
    client_class: type[Client], target: Target, calls: Sequence[ToolCall]
) -> list[dict[str, Any] | None]:
    with visit(client_class, target, _TIMEOUT_S) as session:
        observations = _play(session, calls)
        # The calls have opened a session, which some servers free only when it is verified.
        with suppress(EnvFailure):
            session.call(session.client.verify, {})
        return observations
