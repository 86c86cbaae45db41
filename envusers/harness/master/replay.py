"""The master's part in --replay. It checks the logs before the load, and assigns their episodes to the run's."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.secrets import secrets_in, worth_hiding
from envusers.core.settings import Settings
from envusers.core.text import counted, listed, one_line
from envusers.inputs.rollouts.episodes import LoggedEpisode
from envusers.inputs.rollouts.store import RolloutStore
from envusers.inputs.rollouts.tool_names import ServerTools
from envusers.protocols.lone_session import lone_session
from envusers.protocols.registry import protocol_of
from envusers.transport.target import Target
from envusers.workload.actions import Tool
from envusers.workload.plans import Plan, PlanTemplate, rng_for

_NAMED_TOOLS = 10
_LONGEST_WAIT_S = 60.0


class Replay:
    def __init__(self, store: RolloutStore, settings: Settings, user_classes: Sequence[Any]) -> None:
        """Raises SetupError if the logs cannot be played by these classes."""
        self.store = store
        self._settings = settings
        self._class_count = len(user_classes)
        summary = store.summary
        if not summary.calls and (summary.malformed_calls or not summary.final_answers):
            raise SetupError("the logs of --replay hold no call to play; `envusers rollouts` says what they hold")
        self._protocols = [protocol_of(user_class.client_class) for user_class in user_classes]
        if (summary.tools or summary.text_moves) and any(protocol.batched for protocol in self._protocols):
            raise SetupError(
                "a vector env takes no tool calls or text, and the logs of --replay have some; give each an `action`"
            )
        # With --group-size, each group of the run is filled from one logged group, starting at one of these positions.
        self._group_starts = array("I")
        if settings.group_size > 1:
            self._group_starts.extend(start for group in store.groups() for start in group[:: settings.group_size])

    def episode_for(self, index: int, ordinal: int) -> tuple[bytes, int, int, int]:
        """Return the fields of a `LoggedGrant` for the episode with this index and this number within its class."""
        store, size = self.store, self._settings.group_size
        if size == 1:
            position = ordinal % len(store)
            group = store.group_at(position)
            place_in_group, size = position - group.start, len(group)
        else:
            number, place_in_group = divmod(ordinal, size)
            start = self._group_starts[number % len(self._group_starts)]
            group = store.group_at(start)
            position = group[(start - group.start + place_in_group) % len(group)]
        return store.packed_at(position), position, index - place_in_group * self._class_count, size

    def think_s(self, template: PlanTemplate, index: int) -> float:
        """Estimate how long an episode thinks in all. The template supplies the times that the log does not."""
        _, position, _, _ = self.episode_for(index, index)
        plan, rng = Plan(template, index, index), rng_for(template.seed, index, 0)
        calls = LoggedEpisode.from_plain(self.store.episode_at(position)).calls
        turn_starts = [call for call in calls if not call.same_turn]
        return sum(
            plan.think_again(rng, float) if call.think_s is None or self._settings.sets_think_time else call.think_s
            for call in turn_starts[: self._settings.max_turns]
        )

    def describe(self, think: str) -> str:
        """Return the plan of a user class whose own think time is described by `think`."""
        summary = self.store.summary
        if summary.has_think_times and not self._settings.sets_think_time:
            think = "as logged" if summary.think_s.count == summary.turns.total else f"as logged or else {think}"
        return (
            f"replays {counted(summary.episodes, 'logged episode')} with {counted(summary.calls, 'call')}, which "
            f"really run on the server (shell commands included), think {think}"
        )

    def notes(self) -> Iterator[str]:
        """Say what was left out of the logs, and what they lack."""
        summary = self.store.summary
        yield from summary.left_out()
        if (most := self._settings.max_turns) is not None and most < summary.turns.most:
            yield f"--max-turns stops a logged episode after {counted(most, 'turn')}, so its reward is not checked."
        if summary.cut_episodes:
            yield f"The logs have {counted(summary.cut_episodes, 'episode')} that a limit or an error cut short."
        yield from summary.notes
        yield from summary.missing_for_rewards()
        for protocol in dict.fromkeys(self._protocols):
            if summary.has_rewards and not protocol.gives_rewards:
                yield f"The logged rewards cannot be checked, because {protocol.title} carries no reward."

    def check_tools(self, user_class: Any, target: Target, reset_data: dict[str, Any]) -> Iterator[str]:
        """Name the logged tools that the server does not list. `reset_data` is for logs that have no task."""
        if not (called := self.store.tools_of_first_scenario - {"verify", "done"}) or self._settings.only_episode:
            return
        reset_data = self.store.episode_at(0).get("reset", reset_data)
        try:
            tools = target.facts.get("tools") or self._tools_of_a_session(user_class, target, reset_data)
        except EnvFailure as failure:
            reason = one_line(failure.reason, 120, worth_hiding([*target.secrets, *secrets_in(reset_data)]))
            yield f"The logged tools were not checked, because {target.name} did not list its own: {reason}."
            return
        if tools is None:
            return
        served = {name for name, _ in tools}
        name_for = ServerTools(served, called).name_for
        if unknown := sorted(name for name in called if name_for(name) == name and name not in served):
            names = [one_line(name, 80) for name in unknown[:_NAMED_TOOLS]]
            names += [f"{len(unknown) - _NAMED_TOOLS:,} more"] * (len(unknown) > _NAMED_TOOLS)
            yield f"The logs call {counted(len(unknown), 'tool')} that {target.name} does not list: {listed(names)}."

    def _tools_of_a_session(self, user_class: Any, target: Target, reset_data: dict[str, Any]) -> list[Tool] | None:
        """Open a session and reset it before listing the tools, because many servers list them only after a reset."""
        with lone_session(
            user_class.client_class, target, min(self._settings.client_timeout, _LONGEST_WAIT_S)
        ) as session:
            session.call(session.client.reset, reset_data)
            tools: list[Tool] | None = session.call(session.client.list_tools)
        return tools
