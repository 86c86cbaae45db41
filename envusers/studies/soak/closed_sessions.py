"""Asks a server whether it still has the state of sessions that were verified and closed.

A session of a few hundred bytes never shows in the server's memory. But a server that answers calls for any session, as
NeMo Gym does, shows it: its answer for the closed session differs from that for a session that it has never seen.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.text import one_line
from envusers.inputs.option_files import Files
from envusers.inputs.rollouts.episodes import LoggedEpisode
from envusers.launch.locustfiles import path_of_module
from envusers.protocols.client import Client
from envusers.protocols.lone_session import LoneSession, lone_session
from envusers.protocols.replies import Reply
from envusers.studies.context import Context
from envusers.studies.soak.leaks import Leak
from envusers.transport.target import Target
from envusers.workload.actions import Tool, ToolPicker

TRIALS = 8
"""A tool that answers at random passes one trial by chance at most one time in four."""

_CALLS = 12
_LOGGED_EPISODES = 20
_TIMEOUT_S = 20.0

ToolCall = tuple[str, dict[str, Any]]


class KeptState(NamedTuple):
    tool: str
    closed: object
    """The tool's answer for a session that had been closed."""
    unknown: object
    """Its answer for a session that the server had never seen."""


def ask_about_closed_sessions(context: Context, notes: list[str], not_tested: list[str]) -> KeptState | None:
    """If no kept state is found, this adds a sentence to `notes`. If it cannot ask, it adds one to `not_tested`."""
    files, target, protocol = context.spec.files, context.targets[0], context.protocol
    reset_data, given = _users_own_calls(files)
    if not given and files.rollouts:
        return None
    if not given and context.spec.locustfile != path_of_module(protocol.locustfile):
        not_tested.append("Cannot tell whether closed sessions are kept. Give --action with calls that show a state.")
        return None
    context.say("Asking whether closed sessions are kept")
    try:
        target.facts = protocol.client.inspect(target)
        kept = find_kept_state(protocol.client, target, reset_data, given)
    except (EnvFailure, SetupError) as error:
        not_tested.append(f"Cannot tell whether closed sessions are kept, because asking failed ({error}).")
        return None
    if kept is None:
        notes.append("No tool's answer showed the state of a closed session.")
    return kept


def _users_own_calls(files: Files) -> tuple[dict[str, Any], list[ToolCall]]:
    """Return reset data with the calls of --action, or else those of the longest of the first logged episodes."""
    reset_data, actions = (files.inputs.reset_rows or [{}])[0], files.inputs.action_rows or ()
    calls = [(row["tool_name"], row.get("arguments") or {}) for row in actions if "tool_name" in row]
    if calls or not (logs := files.rollouts):
        return reset_data, calls
    first = (LoggedEpisode.from_plain(logs.episode_at(place)) for place in range(min(len(logs), _LOGGED_EPISODES)))
    logged = max(first, key=lambda episode: len(episode.calls))
    return logged.reset or reset_data, [(call.name, call.arguments or {}) for call in logged.calls if call.name]


def kept_sessions_leak(batch: int) -> Leak:
    return {
        "resource": "sessions",
        "per_episode": 1.0,
        "interval": None,
        "endings": ["normal"],
        "every_ending": False,
        "per_step": batch,
        "runs_out_at_step": None,
        "limit": None,
    }


def describe_kept_state(kept: KeptState) -> str:
    closed, unknown = (one_line(answer, 80) if answer is not None else "an error" for answer in kept[1:])
    return (
        f"The server keeps sessions after they are verified and closed: all {TRIALS} that were asked had their state. "
        f"The tool {one_line(kept.tool, 80)} gave {closed} for a closed session, and {unknown} for an unknown one."
    )


def find_kept_state(
    client_class: type[Client], target: Target, reset_data: dict[str, Any], given: Sequence[ToolCall]
) -> KeptState | None:
    """Return a call that showed kept state in every trial, if there is one. Raises EnvFailure if it cannot ask.

    Calls are generated unless some are given. Every session that this opens is closed.
    """
    calls, suspects = list(given[:_CALLS]), None
    for _ in range(TRIALS):
        with lone_session(client_class, target, _TIMEOUT_S) as session:
            client = session.client
            session.call(client.reset, reset_data)
            tools = session.call(client.list_tools)
            if not (calls or tools):
                return None
            calls = calls or _generate(tools or [], target)
            _play(session, calls)
            session.call(client.verify_episode, {})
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


def _play(session: LoneSession[Client], calls: Sequence[ToolCall]) -> list[dict[str, Any] | None]:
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
    with lone_session(client_class, target, _TIMEOUT_S) as session:
        observations = _play(session, calls)
        # The calls have opened a session, which some servers free only when it is verified.
        with suppress(EnvFailure):
            session.call(session.client.verify_episode, {})
        return observations
