"""Plays one user's episodes, as the master's scheduler grants them."""

import inspect
import logging
import random
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from gevent import GreenletExit, getcurrent
from locust.exception import RescheduleTask, RescheduleTaskImmediately, StopTest, StopUser

from envusers.core.errors import EnvFailure
from envusers.core.text import as_cell
from envusers.harness.locust_internals import is_stopping, mark_running, mark_waiting
from envusers.harness.supervision import exit_reason
from envusers.harness.worker.run import EpisodeGrant, ServerBinding, UserInbox, WorkerRun
from envusers.transport.clock import Aborted
from envusers.users.env import EpisodeOver, RunningEnv
from envusers.users.episode import RunningEpisode
from envusers.users.hook_points import Call, HookPoints, Task
from envusers.users.session import Session
from envusers.workload.plans import Plan

logger = logging.getLogger("envusers")

_STOPS = (GreenletExit, StopUser, StopTest, KeyboardInterrupt, SystemExit)
_FIRST_BACK_OFF_S = 0.05
_LONGEST_BACK_OFF_S = 1.0

installed: list[Callable[["EpisodeRunner"], HookPoints | None]] = []
"""What `hooks.install` was given."""


class EpisodeRunner:
    """Plays one episode at a time, each on a session of its own unless sessions are reused."""

    def __init__(self, user: Any, run: WorkerRun) -> None:
        self.user = user
        self.run = run
        self.config = run.classes[type(user).__name__]
        self.episode: RunningEpisode | None = None
        self.session: Session | None = None
        self.quit_early = False
        """Whether the locustfile itself has stopped this user."""
        self.start_error: Exception | None = None
        self._bad_starts = 0
        self._abort_style: str = run.settings.abort_style
        self._fire = user.environment.events.request.fire
        user.host = self.config.servers[0].target.name
        self.hooks = [made for make in installed if (made := make(self)) is not None]
        self.inbox = self.join()

    def join(self) -> UserInbox:
        return self.run.join(type(self.user).__name__, 1, single=True)

    def play(self) -> None:
        """Play until the user is stopped."""
        try:
            mark_running(self.user)
            try:
                self.user.on_start()
            except (StopUser, StopTest):
                raise
            except Exception as error:
                # If the user stopped here, an RL step would wait for it. So its episodes fail with this error instead.
                self.start_error = error
            self.play_episodes()
        except (StopUser, StopTest):
            # Locust too stops only the user when a task raises StopTest.
            self.quit_early = self.quit_early or not is_stopping(self.user)
        except GreenletExit:
            pass
        except (SystemExit, KeyboardInterrupt) as error:
            self.run.post("impose_verdict", "invalid", exit_reason(error))
            if getcurrent().parent is None:
                # Under `run_single_user` this is the script's main greenlet, so the script must exit as it asked.
                raise
        except BaseException:
            self.quit_early = True
            raise
        finally:
            try:
                self.release_session()
            finally:
                self.run.leave(self.inbox, quit_early=self.quit_early)
            self.user.on_stop()

    def play_episodes(self) -> None:
        inbox = self.inbox
        while True:
            lost = self.wait_between_episodes(until=lambda: inbox.no_more_episodes or inbox.may_begin())
            if inbox.no_more_episodes:
                break
            self.back_off(self._play_episode(lost))
            self.run.post("ready", inbox.id)
        if self.session is not None:
            self.session.close_after_reuse()
            self.release_session()
        self.go_idle()
        inbox.clock.wait_alone()

    def wait_between_episodes(self, until: Callable[[], bool]) -> EnvFailure | None:
        """Return the failure if a reused session was lost meanwhile. Its next episode fails with that failure."""
        lost = None
        self.go_idle()
        if self.session is not None:
            try:
                self.session.idle("wait", until=until)
            except EnvFailure as failure:
                lost = failure
                self.release_session()
        if not until():
            self.inbox.clock.wait_alone(until=until)
        mark_running(self.user)
        return lost

    def go_idle(self) -> None:
        """Let a graceful stop (--stop-timeout) end the user during the wait that follows."""
        if not mark_waiting(self.user):
            raise StopUser

    def back_off(self, episode: RunningEpisode) -> None:
        """Pause after an episode of a pool has failed at its start, so that a dead server is not flooded."""
        if episode.outcome != "failed" or episode.turn > 1 or self.run.shape != "pool":
            self._bad_starts = 0
            return
        pause_s = min(_LONGEST_BACK_OFF_S, _FIRST_BACK_OFF_S * 2 ** min(self._bad_starts, 10))
        self._bad_starts += 1
        self.go_idle()
        self.inbox.clock.wait_alone(pause_s * random.uniform(0.5, 1))

    def new_episode(self, grant: EpisodeGrant, server: ServerBinding) -> RunningEpisode:
        plan = Plan(self.config.template, grant.index, grant.ordinal)
        if grant.reset_row is not None:
            plan.reset_data = grant.reset_row
            self.run.hide_secrets(grant, grant.reset_row)
        for each in self.hooks:
            each.before_episode(grant)
            plan = each.plan_for(grant, plan)
        return RunningEpisode(self.run, plan, grant, server.target.name)

    def new_session(self, server: ServerBinding) -> Session:
        session = Session(self.run, server, self.user.client_class(server.target, self.inbox.clock), self._report)
        session.on_call = self._on_call if self.hooks else None
        return session

    def _report(self, op: str, latency_ms: float, size: int, result: Any, failure: EnvFailure | None) -> None:
        self._fire(
            request_type=self.user.client_class.request_type,
            name=op,
            response_time=latency_ms,
            response_length=size,
            response=result,
            context=self.user.context(),
            exception=failure,
        )

    def _on_call(self, episode: RunningEpisode, call: Call) -> None:
        for each in self.hooks:
            each.on_call(episode, call)

    def tasks(self) -> Sequence[Task]:
        tasks: Sequence[Task] = self.user.tasks
        for each in self.hooks:
            tasks = each.tasks_for(tasks)
        return tasks

    def _play_episode(self, lost: EnvFailure | None) -> RunningEpisode:
        grant, servers, settings = self.inbox.new[-1], self.config.servers, self.run.settings
        server = self.session.server if self.session else servers[grant.ordinal % len(servers)]
        self.user.host = server.target.name
        self.user.episode = self.episode = episode = self.new_episode(grant, server)
        self.inbox.new.pop()
        self._abort_style = settings.abort_style
        try:
            if grant.aborted:
                raise Aborted
            if lost is not None:
                episode.fail(lost, "wait")
            elif self.start_error is not None:
                raise self.start_error.with_traceback(self.start_error.__traceback__)
            else:
                self._play_session(episode, server)
        except BaseException as error:
            self.end_badly(error, [episode])
        finally:
            # From here on, an abort must not interrupt the closing of the session.
            del self.inbox.grants[grant.index]
            try:
                if episode.outcome is not None or not settings.reuse_sessions:
                    self.release_session(self._abort_style if episode.outcome == "aborted" else "close")
                elif self.session is not None:
                    self.session.episodes = ()
            finally:
                self.send_record(episode)
                self.episode, self.inbox.clock.aborted = None, False
        return episode

    def end_badly(self, error: BaseException, episodes: Sequence[RunningEpisode]) -> None:
        """Give the episodes the outcome that follows from `error`, and raise it again if the user must stop."""
        if not isinstance(error, (*_STOPS, Aborted)):
            failure = error if isinstance(error, EnvFailure) else self._report_user_error(error, episodes)
            for episode in episodes:
                episode.fail(failure, "task")
            return
        for episode in episodes:
            episode.outcome = episode.outcome or ("aborted" if isinstance(error, Aborted) else "incomplete")
        if not isinstance(error, Aborted):
            self.inbox.clock.stopping = True
            raise error

    def send_record(self, episode: RunningEpisode) -> None:
        episode.settle_outcome()
        for each in self.hooks:
            each.after_episode(episode)
        self.run.post("end", episode.index, episode.outcome, episode.record(self.user.wait_time))
        if episode.grant.secrets:
            self.run.forget_secrets(episode.grant)

    def _play_session(self, episode: RunningEpisode, server: ServerBinding) -> None:
        settings, lockstep, is_new = self.run.settings, self.run.shape == "lockstep", self.session is None
        session = self.session = self.session or self.new_session(server)
        session.episodes = (episode,)
        actions = server.actions
        for each in self.hooks:
            actions = each.actions_for(episode, actions)
        self.user.env = env = RunningEnv(session, episode, actions)
        if is_new:
            session.connect()
        env.reset()
        if not lockstep:
            self.run.post("release", episode.index)
        if self.user.lists_tools:
            env.list_tools()
        session.admit()
        try:
            self.user.on_episode_start()
            if settings.hold and not lockstep:
                self._wait_at_barrier(episode.grant)
            self._play_turns(episode, lockstep)
        except BaseException as error:
            try:
                self.end_badly(error, [episode])
            finally:
                self.call_end_hook(episode)
            return
        self.call_end_hook(episode)
        if episode.outcome is None:
            ended = env.finish()
            if not settings.reuse_sessions:
                session.close("close" if ended else "done")

    def call_end_hook(self, episode: RunningEpisode) -> None:
        """Call `on_episode_end`. An error in it must not replace a stop that is being raised."""
        try:
            self.user.on_episode_end()
        except EpisodeOver:
            pass
        except Exception as error:
            self.end_badly(error, [episode])

    def _play_turns(self, episode: RunningEpisode, lockstep: bool) -> None:
        tasks, plan, wait_time, all_hooks = self.tasks(), episode.plan, self.user.wait_time, self.hooks
        while True:
            for each in all_hooks:
                each.after_turn(episode)
            if episode.turn >= episode.turns or episode.done or episode.outcome is not None:
                break
            think_s, task = plan.next_turn(len(tasks), wait_time)
            if lockstep:
                self._wait_at_barrier(episode.grant)
            self.think(think_s)
            if lockstep:
                self._wait_at_barrier(episode.grant)
            episode.turn += 1
            self.run.recorder.turns += 1
            self.run_task(tasks[task])
        for each in all_hooks:
            if episode.outcome is None and (style := each.ending_for(episode)) is not None:
                self._abort_style = style
                raise Aborted

    def run_task(self, task: Task) -> None:
        try:
            returned = task(self.user)
        except (RescheduleTask, RescheduleTaskImmediately):
            return
        # A decorator can hide an `async def` from the check that is made before the run.
        if returned is not None and (inspect.iscoroutine(returned) or inspect.isgenerator(returned)):
            returned.close()
            raise EnvFailure("user_error", "a task uses `async` or `yield`, so none of its code ran")

    def think(self, think_s: float) -> None:
        """Wait as the policy would, answering the server's pings."""
        assert self.session is not None
        for episode in self.session.episodes:
            episode.add_think(think_s)
        if think_s or is_stopping(self.user):
            self.go_idle()
            self.session.idle("think", think_s)
            mark_running(self.user)

    def think_again(self) -> None:
        assert self.episode is not None, "wait() works only during an episode"
        self.think(self.episode.plan.think_again(self.episode.random(), self.user.wait_time))

    def _wait_at_barrier(self, grant: EpisodeGrant) -> None:
        assert self.session is not None
        grant.go = False
        self.run.post("wait", grant.index)
        self.go_idle()
        self.session.idle("wait", until=lambda: grant.go)
        mark_running(self.user)

    def release_session(self, style: str = "close") -> None:
        session, self.session = self.session, None
        if session is not None:
            session.release(style)

    def _report_user_error(self, error: BaseException, episodes: Sequence[RunningEpisode]) -> EnvFailure:
        words, trace = self.run.quote(str(error), episodes), error.__traceback__
        place = traceback.extract_tb(trace)[-1]
        if (key := (type(error), place.filename, place.lineno)) not in self.run.logged_errors:
            self.run.logged_errors.add(key)
            logger.error(
                "%s raised %s: %s\n%s",
                type(self.user).__name__,
                type(error).__name__,
                words,
                "".join(traceback.format_tb(trace)),
            )
        # Locust copies the text into its page and its CSV, and it may hold a secret or a server's words.
        label = as_cell(words)
        shown = error if label == str(error) else RuntimeError(label)
        self.user.environment.events.user_error.fire(user_instance=self.user, exception=shown, tb=trace)
        return EnvFailure("user_error", f"the locustfile raised {type(error).__name__}", words)
