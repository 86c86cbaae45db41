"""The base of all user classes: it plays episodes, with the tasks as their turns."""

import logging
import random
import traceback
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from gevent import GreenletExit
from locust import User
from locust.env import Environment
from locust.exception import RescheduleTask, RescheduleTaskImmediately, StopTest, StopUser

from envusers.core.errors import EnvFailure, SetupError
from envusers.core.settings import Settings
from envusers.core.text import as_label, one_line
from envusers.harness.listeners import harness_of
from envusers.harness.locust_internals import is_stopping, mark_running, mark_waiting
from envusers.harness.worker.run import EpisodeGrant, UserClassConfig, UserInbox, WorkerRun
from envusers.protocols.client import Client
from envusers.transport.clock import Aborted
from envusers.transport.target import Target
from envusers.users.env import Env, EpisodeOver
from envusers.users.episode import Episode
from envusers.users.session import Session, wait_alone
from envusers.workload.plans import DEFAULT_THINK_S, DEFAULT_TURNS
from envusers.workload.schedule import Schedule
from envusers.workload.think import uniform

logger = logging.getLogger("envusers")

_STOPS = (GreenletExit, StopUser, StopTest, KeyboardInterrupt, SystemExit)

_FIRST_BACK_OFF_S = 0.05
_LONGEST_BACK_OFF_S = 1.0


class EnvUser(User):
    """Plays episodes: connect, reset, list tools, weighted `@task` turns with think time before each, done.

    Subclass one of the protocols' users. For a new protocol, subclass this and set `client_class`.
    """

    abstract = True

    client_class: ClassVar[type[Client]] = Client
    """Speaks the protocol."""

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
        self._harness = harness_of(environment)
        self._harness.begin()
        self._session: Session | None = None
        self._own_rng: random.Random | None = None
        self._episode: Episode | None = None
        self._start_error: Exception | None = None
        self._bad_starts = 0

    @property
    def rng(self) -> random.Random:
        """During an episode, random numbers that the seed and the episode's index fix."""
        if self._episode is not None:
            return self._episode._random()
        self._own_rng = self._own_rng or random.Random()
        return self._own_rng

    def on_episode_start(self) -> None:
        """Called after the reset and the tool list, before the first think time."""

    def on_episode_end(self) -> None:
        """Called after the last turn and before `done`, if `on_episode_start` was.

        It is also called for an episode that ends badly. `self.episode.outcome` is then set, and a call to the env
        ends the hook.
        """

    def wait(self) -> None:
        """Think once more inside a task, answering the server's pings. Use this and not `time.sleep`."""
        self._think(self.episode._plan.think_again(self.rng, self.wait_time))

    @classmethod
    def _check(cls, settings: Settings, schedule: Schedule) -> None:
        """Raises SetupError if this class cannot play such a run."""
        name = cls.__name__
        if cls.client_class is Client:
            raise SetupError(f"{name} speaks no protocol: subclass OpenEnvUser, or set client_class")
        if not cls.tasks:
            hint = "did you mean 'tasks'?" if getattr(cls, "task", None) else "add a @task method, or check --tags"
            raise SetupError(f"{name} has no tasks to play as turns: {hint}")
        if any(hasattr(task, "tasks") for task in cls.tasks):
            raise SetupError(f"{name} has a TaskSet, which never ends its turn: make its tasks methods of the user")

    @classmethod
    def _check_servers(cls, targets: Sequence[Target], users: int, settings: Settings) -> None:
        """Raises SetupError if these servers cannot take so many users."""

    @classmethod
    def _seats(cls, settings: Settings) -> int:
        return 1

    @classmethod
    def _fixture_args(cls, users: int, settings: Settings) -> list[str]:
        return []

    def run(self) -> None:  # type: ignore[misc]
        worker = self._harness.worker
        assert worker is not None
        mark_waiting(self)
        self._crew: WorkerRun = worker.crew()
        self._role: UserClassConfig = self._crew.roles[type(self).__name__]
        self.host = self._role.venues[0].target.name
        self._seat: UserInbox = self._join()
        try:
            mark_running(self)
            try:
                self.on_start()
            except (StopUser, StopTest):
                raise
            except Exception as error:
                # Ending here would leave a step short of this user, so its episodes fail in its name.
                self._start_error = error
            self._play_episodes()
        except (GreenletExit, StopUser):
            pass
        finally:
            try:
                self._release_session()
            finally:
                self._crew.leave(self._seat)
            self.on_stop()  # type: ignore[no-untyped-call]

    def _join(self) -> UserInbox:
        return self._crew.join(type(self).__name__, 1, single=True)

    def _play_episodes(self) -> None:
        seat = self._seat
        while True:
            lost = self._wait_between_episodes(until=lambda: seat.dismissed or seat.may_begin())
            if seat.dismissed:
                break
            episode = self._play(seat.new.pop(), lost)
            self._back_off(episode)
            self._crew.post("ready", seat.id)
        if self._session is not None:
            self._session.close_after_reuse()
            self._release_session()
        self._go_idle()
        wait_alone(seat.link)

    def _wait_between_episodes(self, until: Callable[[], bool]) -> EnvFailure | None:
        """Returns how a reused session was lost meanwhile. Its next episode fails by that: there is no reconnect."""
        lost = None
        self._go_idle()
        if self._session is not None:
            try:
                self._session.idle("wait", until=until)
            except EnvFailure as failure:
                lost = failure
                self._release_session()
        if not until():
            wait_alone(self._seat.link, until=until)
        mark_running(self)
        return lost

    def _go_idle(self) -> None:
        if not mark_waiting(self):
            raise StopUser

    def _back_off(self, episode: Episode) -> None:
        """A pool whose episodes fail at once, as against a dead server, must not spin."""
        if episode.outcome != "failed" or episode.turn > 1 or self._crew.shape != "pool":
            self._bad_starts = 0
            return
        pause_s = min(_LONGEST_BACK_OFF_S, _FIRST_BACK_OFF_S * 2 ** min(self._bad_starts, 10))
        self._bad_starts += 1
        self._go_idle()
        wait_alone(self._seat.link, pause_s * random.uniform(0.5, 1))

    def _play(self, ticket: EpisodeGrant, lost: EnvFailure | None) -> Episode:
        crew, link, venues = self._crew, self._seat.link, self._role.venues
        venue = self._session.venue if self._session else venues[ticket.ordinal % len(venues)]
        self.host = venue.target.name
        self.episode = self._episode = episode = Episode(crew, self._role.recipe, ticket, venue.target.name)
        try:
            if ticket.aborted:
                raise Aborted
            if lost is not None:
                episode._fail(lost, "wait")
            elif self._start_error is not None:
                raise self._start_error.with_traceback(self._start_error.__traceback__)
            else:
                self._play_session(episode, ticket, venue)
        except BaseException as error:
            self._end_badly(error, [episode])
        finally:
            # From here on an abort has nothing to interrupt but the goodbye.
            del self._seat.tickets[ticket.index]
            try:
                if episode.outcome is not None or not crew.settings.reuse_sessions:
                    self._release_session(crew.settings.abort_style if episode.outcome == "aborted" else "close")
                elif self._session is not None:
                    self._session.episodes = ()
            finally:
                self._hand_in(episode)
                self._episode, link.aborted = None, False
        return episode

    def _end_badly(self, error: BaseException, episodes: Sequence[Episode]) -> None:
        """Give the episodes their outcome. Raises `error` again if the user must stop."""
        if not isinstance(error, (*_STOPS, Aborted)):
            failure = error if isinstance(error, EnvFailure) else self._report_user_error(error)
            for episode in episodes:
                episode._fail(failure, "task")
            return
        for episode in episodes:
            episode.outcome = episode.outcome or ("aborted" if isinstance(error, Aborted) else "incomplete")
        if not isinstance(error, Aborted):
            self._seat.link.stopping = True
            raise error

    def _hand_in(self, episode: Episode) -> None:
        episode.outcome = episode.outcome or "ok"
        self._crew.post("end", episode.index, episode.outcome, episode._record(self.wait_time))

    def _play_session(self, episode: Episode, ticket: EpisodeGrant, venue: Any) -> None:
        crew, settings = self._crew, self._crew.settings
        lockstep, fresh = crew.shape == "lockstep", self._session is None
        session = self._session = self._session or Session(self, crew, venue, self._seat.link)
        session.episodes = (episode,)
        self.env = env = Env(session, episode)
        if fresh:
            session.connect()
        env._reset()
        if not lockstep:
            crew.post("release", ticket.index)
        if self.lists_tools:
            env._list_tools()
        session.admit()
        try:
            self.on_episode_start()
            if settings.hold and not lockstep:
                self._wait_at_barrier(ticket)
            self._play_turns(episode, ticket if lockstep else None)
        except BaseException as error:
            try:
                self._end_badly(error, [episode])
            finally:
                self._call_end_hook(episode)
            return
        self._call_end_hook(episode)
        if episode.outcome is None:
            ended = env._finish(verify=settings.verify)
            if not settings.reuse_sessions:
                session.close("close" if ended else "done")

    def _call_end_hook(self, episode: Episode) -> None:
        """What the hook raises must not replace a stop that is on its way up."""
        try:
            self.on_episode_end()
        except EpisodeOver:
            pass
        except Exception as error:
            self._end_badly(error, [episode])

    def _play_turns(self, episode: Episode, lockstep: EpisodeGrant | None) -> None:
        tasks, plan, wait_time = self.tasks, episode._plan, self.wait_time
        while episode.turn < episode.turns and not episode.done and episode.outcome is None:
            think_s, task = plan.next_turn(len(tasks), wait_time)
            if lockstep:
                self._wait_at_barrier(lockstep)
            self._think(think_s)
            if lockstep:
                self._wait_at_barrier(lockstep)
            episode.turn += 1
            self._crew.recorder.turns += 1
            self._run_task(tasks[task])

    def _run_task(self, task: Any) -> None:
        try:
            task(self)
        except (RescheduleTask, RescheduleTaskImmediately):
            pass

    def _think(self, think_s: float) -> None:
        assert self._session is not None
        for episode in self._session.episodes:
            episode._add_think(think_s)
        if think_s or is_stopping(self):
            self._go_idle()
            self._session.idle("think", think_s)
            mark_running(self)

    def _wait_at_barrier(self, ticket: EpisodeGrant) -> None:
        assert self._session is not None
        ticket.go = False
        self._crew.post("wait", ticket.index)
        self._go_idle()
        self._session.idle("wait", until=lambda: ticket.go)
        mark_running(self)

    def _release_session(self, style: str = "close") -> None:
        session, self._session = self._session, None
        if session is not None:
            session.release(style)

    def _report_user_error(self, error: BaseException) -> EnvFailure:
        secrets, trace = self._crew.secrets, error.__traceback__
        words = one_line(str(error), 300, secrets)
        place = traceback.extract_tb(trace)[-1]
        if (key := (type(error), place.filename, place.lineno)) not in self._crew.logged_errors:
            self._crew.logged_errors.add(key)
            logger.error(
                "%s raised %s: %s\n%s",
                type(self).__name__,
                type(error).__name__,
                words,
                "".join(traceback.format_tb(trace)),
            )
        # Locust copies the text into its page and its CSV, and it may hold a secret or a server's words.
        label = as_label(str(error), secrets, 300)
        shown = error if label == str(error) else RuntimeError(label)
        self.environment.events.user_error.fire(user_instance=self, exception=shown, tb=trace)
        return EnvFailure("user_error", f"the locustfile raised {type(error).__name__}", words)
