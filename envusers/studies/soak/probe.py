"""The probe of `envusers soak`. It ends the episodes of each RL step in the planned way."""

import math
from collections.abc import Sequence
from functools import partial

import gevent

from envusers.core.records import TURN_OPERATIONS
from envusers.harness.worker.run import EpisodeGrant
from envusers.studies.probe import keep_env_users
from envusers.users import hooks
from envusers.users.base import EnvUser
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks, Task
from envusers.users.runner import EpisodeRunner

_LATEST_CANCEL_S = 0.05
_TIMER_RESOLUTION_S = 0.002


class _SoakHooks(EpisodeHooks):
    shortest_turn_s = math.inf

    def __init__(self, endings: Sequence[str], runner: EpisodeRunner) -> None:
        super().__init__(runner)
        self._endings, self._ending = endings, "normal"

    def tasks_for(self, tasks: Sequence[Task]) -> Sequence[Task]:
        return [partial(self._play_and_cancel, task) for task in tasks] if "mid_call" in self._endings else tasks

    def before_episode(self, grant: EpisodeGrant) -> None:
        self._ending = self._endings[((grant.step or 1) - 1) % len(self._endings)]

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        if call.op in (*TURN_OPERATIONS, "verify") and call.failure is None and (session := self.runner.session):
            _SoakHooks.shortest_turn_s = min(self.shortest_turn_s, session.latency_ms / 1000)

    def ending_for(self, episode: RunningEpisode) -> str | None:
        # These sessions end between calls, because a FIN with a reply on its way reaches the server as an RST.
        return None if self._ending in ("normal", "mid_call") else self._ending

    def _play_and_cancel(self, task: Task, user: EnvUser) -> object:
        """In a `mid_call` step, abort the episode during the task's call. If it is too late, the next turn tries."""
        knows_turns, is_last = self.shortest_turn_s < math.inf, user.episode.turn == user.episode.turns
        if self._ending != "mid_call" or not (knows_turns or is_last):
            return task(user)
        canceller = gevent.spawn(self._cancel_call)
        try:
            return task(user)
        finally:
            canceller.kill(block=False)

    def _cancel_call(self) -> None:
        clock = self.runner.inbox.clock
        while not (clock.in_call and clock.sent):
            gevent.sleep(_TIMER_RESOLUTION_S)
        # The pause lets the server begin its work, and ends well before the quickest reply so far.
        if (pause_s := min(self.shortest_turn_s / 4, _LATEST_CANCEL_S)) >= _TIMER_RESOLUTION_S:
            gevent.sleep(pause_s)
        clock.aborted = True
        clock.wake()


def install(endings: Sequence[str]) -> None:
    """The run's RL steps take these endings in turn."""
    hooks.install(partial(_SoakHooks, endings))
    keep_env_users()
