"""Loaded beside a locustfile by `envusers soak`: each step waits for leave to begin, and ends in a way of its own.

The command and the users meet in a folder, which works with any number of processes. `at-N` says that every step
before N has ended, and `go-N` that the server has been read.
"""

import json
import os
from functools import cache
from pathlib import Path

import gevent

from envusers.harness.worker.run import EpisodeGrant
from envusers.studies.probe import keep_env_users
from envusers.users.episode import RunningEpisode
from envusers.users.hooks import EpisodeHooks, install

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


def _position(grant: EpisodeGrant) -> int:
    """The place of the episode's RL step in the plan, counted from 0."""
    return (grant.step or 1) - 1


class _SoakHooks(EpisodeHooks):
    def before_episode(self, grant: EpisodeGrant) -> None:
        _gate(_position(grant)).join()

    def ending_for(self, episode: RunningEpisode) -> str | None:
        # The session ends between calls, since a FIN with a reply on its way reaches the server as an RST.
        ending: str = _PLAN["endings"][_position(episode.grant)]
        return None if ending == "normal" else ending


install(_SoakHooks)
keep_env_users()
