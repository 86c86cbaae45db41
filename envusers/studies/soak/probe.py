"""Loaded beside a locustfile by `envusers soak`: each step waits for leave to begin, and ends in a way of its own.

The command and the users meet in a folder, which works with any number of processes. `at-N` says that every step
before N has ended, and `go-N` that the server has been read.
"""

import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import gevent
from locust import events
from locust.env import Environment

from envusers.core.errors import EnvFailure
from envusers.harness.worker.run import EpisodeGrant
from envusers.transport.clock import Aborted
from envusers.users.base import EnvUser
from envusers.users.episode import Episode

_PLAN = json.loads(os.environ["ENVUSERS_SOAK"])
_POLL_S = 0.02


@cache
def _gate(step: int) -> "gevent.Greenlet[..., None]":
    """Ends once `step` may begin. One greenlet polls for all the users of a process."""

    def wait() -> None:
        folder = Path(_PLAN["folder"])
        (folder / f"at-{step}").touch()
        while not (folder / f"go-{step}").exists():
            gevent.sleep(_POLL_S)

    return gevent.spawn(wait)


class _Soaking(EnvUser):
    abstract = True

    _ending = "normal"

    def _wait_between_episodes(self, until: Callable[[], bool]) -> EnvFailure | None:
        lost = super()._wait_between_episodes(until)
        if self._seat.new:
            step = self._seat.new[0].index // _PLAN["seats"]
            self._ending = _PLAN["endings"][step]
            _gate(step).join()
        return lost

    def _play_turns(self, episode: Episode, lockstep: EpisodeGrant | None) -> None:
        super()._play_turns(episode, lockstep)
        # Between calls, since a FIN with a reply on its way reaches the server as an RST.
        if self._ending != "normal" and episode.outcome is None:
            raise Aborted

    def _release_session(self, style: str = "close") -> None:
        aborted = self._episode is not None and self._episode.outcome == "aborted"
        super()._release_session(self._ending if aborted else style)


def _adapt_users(environment: Environment, **_: Any) -> None:
    classes = environment.user_classes
    classes[:] = [type(user.__name__, (_Soaking, user), {}) for user in classes if issubclass(user, EnvUser)]


events.init.add_listener(_adapt_users)
