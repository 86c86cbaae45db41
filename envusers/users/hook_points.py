"""The points at which a study, or a replay, changes how episodes are played."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from envusers.core.errors import EnvFailure
from envusers.harness.worker.run import EpisodeGrant
from envusers.users.episode import RunningEpisode
from envusers.workload.actions import Actions
from envusers.workload.plans import Plan

Task = Callable[[Any], object]
"""A task takes the user, and plays one turn."""


class Call(NamedTuple):
    """An operation that has ended. It has either a result or a failure."""

    op: str
    tool: str | None
    arguments: Sequence[Any]
    result: Any
    failure: EnvFailure | None


class HookPoints:
    """The methods of `EpisodeHooks`. No hook runs while a call is being timed.

    The methods are listed in the order in which they are called. A vector user calls `tasks_for`, `before_episode`,
    `plan_for` and `after_episode`, and `on_call` with the first episode of each batch.
    """

    def tasks_for(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """Return the tasks from which this user's turns are drawn."""
        return tasks

    def before_episode(self, grant: EpisodeGrant) -> None:
        """This may wait. The episode has not connected yet."""

    def plan_for(self, grant: EpisodeGrant, plan: Plan) -> Plan:
        """Return the turns, think times and reset data to play."""
        return plan

    def actions_for(self, episode: RunningEpisode, actions: Actions) -> Actions:
        """Return the source of the episode's generated calls."""
        return actions

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        """This is called after each operation, while the session's connection is still open."""

    def after_turn(self, episode: RunningEpisode) -> None:
        """This is called after each turn, and once before the first, when `episode.turn` is 0."""

    def ending_for(self, episode: RunningEpisode) -> str | None:
        """After the last turn, return an --abort-style to abort the episode in that way, or None to end it normally."""
        return None

    def after_episode(self, episode: RunningEpisode) -> None:
        """The episode has its outcome, and its record is about to be sent to the master."""
