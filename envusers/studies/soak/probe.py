"""`envusers soak` loads this beside a locustfile. It makes each step wait for a reading, and end in the planned way.

The command and the users exchange files in a folder, which works with any number of processes. `at-N` says that every
step before N has ended, and holds each process's longest turn so far, in seconds. `go-N` says that the server has been
read, so that step N may begin.
"""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import gevent

from envusers.core.records import TURN_OPERATIONS
from envusers.harness.worker.run import EpisodeGrant
from envusers.studies.probe import keep_env_users
from envusers.users.base import EnvUser
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import Call, EpisodeHooks, Task, install

_PLAN = json.loads(os.environ["ENVUSERS_SOAK"])
_POLL_S = 0.02
_LATEST_CANCEL_S = 0.05
_TIMER_RESOLUTION_S = 0.002


@dataclass
class _TurnTimes:
    shortest_s: float = math.inf
    longest_s: float = 0.0


_turn_times = _TurnTimes()


@cache
def _gate(position: int) -> "gevent.Greenlet[..., None]":
    """Return a greenlet that ends once the step may begin. All the users of a process share it."""

    def wait() -> None:
        folder = Path(_PLAN["folder"])
        with (folder / f"at-{position}").open("a") as file:
            print(_turn_times.longest_s, file=file)
        while not (folder / f"go-{position}").exists():
            gevent.sleep(_POLL_S)

    return gevent.spawn(wait)


def _position(grant: EpisodeGrant) -> int:
    """Return the place of the episode's RL step in the plan, counted from 0."""
    return (grant.step or 1) - 1


class _SoakHooks(EpisodeHooks):
    def tasks_for(self, tasks: Sequence[Task]) -> Sequence[Task]:
        return [partial(self._play_and_cancel, task) for task in tasks] if "mid_call" in _PLAN["endings"] else tasks

    def before_episode(self, grant: EpisodeGrant) -> None:
        _gate(_position(grant)).join()
        self._ending: str = _PLAN["endings"][_position(grant)]

    def on_call(self, episode: RunningEpisode, call: Call) -> None:
        if call.op in TURN_OPERATIONS and call.failure is None and (session := self.runner.session):
            _turn_times.shortest_s = min(_turn_times.shortest_s, session.latency_ms / 1000)
            _turn_times.longest_s = max(_turn_times.longest_s, session.latency_ms / 1000)

    def ending_for(self, episode: RunningEpisode) -> str | None:
        # These sessions end between calls, because a FIN with a reply on its way reaches the server as an RST.
        return None if self._ending in ("normal", "mid_call") else self._ending

    def _play_and_cancel(self, task: Task, user: EnvUser) -> object:
        """In a `mid_call` step, abort the episode during the task's call. If it is too late, the next turn tries."""
        knows_turns, is_last = _turn_times.longest_s > 0, user.episode.turn == user.episode.turns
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
        if (pause_s := min(_turn_times.shortest_s / 4, _LATEST_CANCEL_S)) >= _TIMER_RESOLUTION_S:
            gevent.sleep(pause_s)
        clock.aborted = True
        clock.wake()


install(_SoakHooks)
keep_env_users()
