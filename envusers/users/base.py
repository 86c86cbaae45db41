"""The base of all user classes: it plays episodes, with the tasks as their turns."""

import random
from collections.abc import Sequence
from typing import Any, ClassVar

import gevent
from locust import User
from locust.env import Environment

from envusers.harness.listeners import harness_of
from envusers.harness.locust_internals import mark_waiting
from envusers.protocols.client import Client
from envusers.users.env import Env
from envusers.users.episode import Episode
from envusers.users.hooks import install
from envusers.users.replay import ReplayHooks
from envusers.users.runner import EpisodeRunner
from envusers.users.transcript import TranscriptHooks
from envusers.workload.plans import DEFAULT_THINK_S, DEFAULT_TURNS
from envusers.workload.think import uniform

install(ReplayHooks.if_asked_for)
install(TranscriptHooks.if_asked_for)


class EnvUser(User):
    """Plays episodes: connect, reset, list tools, weighted `@task` turns with think time before each, done.

    Subclass one of the protocols' users. For a new protocol, subclass this and set `client_class`.
    """

    abstract = True

    client_class: ClassVar[type[Client]] = Client
    """The client that speaks the protocol."""

    runner_class: ClassVar[type[EpisodeRunner]] = EpisodeRunner

    turns: int | tuple[int, int] = DEFAULT_TURNS
    """Turns in an episode, or the fewest and the most. --min-turns and --max-turns override it."""

    wait_time: Any = uniform(*DEFAULT_THINK_S)
    """The think time before each turn: one of our wait functions, or any of Locust's. --think* overrides it."""

    reset_data: Sequence[dict[str, Any]] | dict[str, Any] | None = None
    """Arguments for reset. A list is cycled by episode. --reset-data overrides it."""

    lists_tools = True
    """Whether an episode begins by listing the tools, if the server has any."""

    fixture: str | None = None
    """Options for the bundled server, which runs when there is no host. --fixture adds to them."""

    env: Env
    episode: Episode

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        harness_of(environment).begin()
        self._episode_runner: EpisodeRunner | None = None
        self._own_rng: random.Random | None = None

    @property
    def rng(self) -> random.Random:
        """Random numbers. During an episode, the seed and the episode's index determine them."""
        if self._episode_runner is not None and self._episode_runner.episode is not None:
            return self._episode_runner.episode.random()
        self._own_rng = self._own_rng or random.Random()
        return self._own_rng

    def on_episode_start(self) -> None:
        """Called after the reset and the tool list, before the first think time."""

    def on_episode_end(self) -> None:
        """Called after the last turn and before `done`, for every episode in which `on_episode_start` was called.

        It is also called for an episode that ends badly. `self.episode.outcome` is then set, and a call to the env
        ends the hook.
        """

    def wait(self) -> None:
        """Wait for one more think time inside a task. Unlike `time.sleep`, this answers the server's pings."""
        assert self._episode_runner is not None
        self._episode_runner.think_again()

    def stop(self, force: bool = False) -> bool:
        if self._episode_runner is not None and gevent.getcurrent() is self.greenlet:
            self._episode_runner.quit_early = True
        return bool(super().stop(force))

    def run(self) -> None:  # type: ignore[misc]
        mark_waiting(self)
        worker = harness_of(self.environment).worker
        assert worker is not None
        self._episode_runner = self.runner_class(self, worker.wait_for_run())
        self._episode_runner.play()
