"""The user of a batched vector env: it owns several envs, each with an episode of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from envusers.harness.locust_internals import mark_running
from envusers.harness.worker.recorder import Recorder
from envusers.harness.worker.run import EpisodeGrant, UserInbox
from envusers.protocols.replies import Reply
from envusers.protocols.vector import VectorClient
from envusers.users.base import EnvUser
from envusers.users.env import StepResult
from envusers.users.episode import RunningEpisode
from envusers.users.runner import EpisodeRunner
from envusers.users.session import Session


class VectorEnv:
    """The envs of one user that have an episode under way."""

    episodes: dict[int, RunningEpisode]
    """The episode of each env, by env id."""

    observations: dict[int, dict[str, Any]]
    """The latest observation of each env, by env id."""

    def __init__(self, session: Session, recorder: Recorder) -> None:
        self._session = session
        self._recorder = recorder
        self.client = cast(VectorClient, session.client)
        self.episodes = {}
        self.observations = {}

    def step(self, action: Mapping[str, Any] | Mapping[int, Mapping[str, Any]]) -> dict[int, StepResult]:
        """Step in one batch: every env with the same action, or the envs of a mapping from env id to action."""
        playing = {env_id: e for env_id, e in self.episodes.items() if e.outcome is None and not e.done}
        if action and all(isinstance(key, int) for key in action):
            if foreign := [env_id for env_id in action if env_id not in self.episodes]:
                raise ValueError(f"env {foreign[0]} is not this user's: step only the ids in self.env.episodes")
            actions: dict[Any, Any] = {env_id: one for env_id, one in action.items() if env_id in playing}
        else:
            actions = dict.fromkeys(playing, action)
        if not actions:
            return {}
        for env_id, one in actions.items():
            if "text" in one and len(one) == 1:
                actions[env_id] = self._session.server.actions.for_text(one["text"])
        self._recorder.turns += len(actions)
        replies = self.call("step", self.client.step_batch, actions, playing)
        return {env_id: StepResult(*reply[:3]) for env_id, reply in replies.items()}

    def act(self) -> dict[int, StepResult]:
        """Step every env, with an action from --action or else one of those that the server's `/info` lists."""
        return self.step({env_id: self._action(env_id, episode) for env_id, episode in self.episodes.items()})

    def _action(self, env_id: int, episode: RunningEpisode) -> dict[str, Any]:
        if rows := episode.run.inputs.action_rows:
            return rows[(episode.turn - 1) % len(rows)]
        return self._session.server.actions.action(self.observations[env_id], episode.random())

    def call(
        self, op: str, method: Any, items: Mapping[int, Any], episodes: Mapping[int, RunningEpisode]
    ) -> dict[int, Reply]:
        self._session.episodes = [episodes[env_id] for env_id in items]
        result = self._session.call(op, None, method, items)
        # --agent-error can turn the failure of a whole batch into one refusal.
        replies: dict[int, Reply] = dict.fromkeys(items, result) if isinstance(result, Reply) else result
        for env_id, reply in replies.items():
            episodes[env_id].add_reply(reply)
            if reply.agent_error is None:
                self.observations[env_id] = reply.observation
        return replies


class VectorRunner(EpisodeRunner):
    """Plays several episodes at once, with one batched call for each reset and turn."""

    def join(self) -> UserInbox:
        return self.run.join(type(self.user).__name__, self.run.settings.envs_per_user, single=False)

    def play_episodes(self) -> None:
        inbox, servers = self.inbox, self.config.servers
        self.wait_between_episodes(until=inbox.may_begin)
        place, host = divmod(inbox.new[0].slot, len(servers))
        count = self.run.settings.envs_per_user
        self._ids = range(place * count, (place + 1) * count)
        self._started: set[RunningEpisode] = set()
        self.user.host = servers[host].target.name
        self.session = self.new_session(servers[host])
        self.env = self.user.env = VectorEnv(self.session, self.run.recorder)
        try:
            while True:
                try:
                    self._advance(self.session)
                except BaseException as error:
                    # A failed batch has already failed its own episodes. Any other error applies to all of them.
                    known = any(episode.failure is error for episode in self.env.episodes.values())
                    self.end_badly(error, [] if known else list(self.env.episodes.values()))
                self._refill()
        finally:
            for episode in self.env.episodes.values():
                episode.outcome = episode.outcome or "incomplete"
            self._send_finished()
            # The envs stay on the server, so there is nothing to close.
            self.session.connection_usable = False

    def _advance(self, session: Session) -> None:
        """Reset the envs that have a new episode, or else play one turn."""
        inbox, episodes = self.inbox, self.env.episodes
        if inbox.new or not episodes:
            self.wait_between_episodes(until=inbox.may_begin)
            self._reset_envs(session)
            return
        oldest = self.user.episode = self.episode = next(iter(episodes.values()))
        grants = [episode.grant for episode in episodes.values()]
        if self.run.settings.hold and oldest.turn == 0:
            self._hold(grants)
        tasks = self.tasks()
        think_s, task = oldest.plan.next_turn(len(tasks), self.user.wait_time)
        for episode in episodes.values():
            episode.add_think(think_s)
        self.go_idle()
        if think_s:
            inbox.clock.wait_alone(think_s, lambda: grants[0].aborted)
        mark_running(self.user)
        if not grants[0].aborted:
            for episode in episodes.values():
                episode.turn += 1
            self.run_task(tasks[task])

    def _hold(self, grants: Sequence[EpisodeGrant]) -> None:
        for grant in grants:
            grant.go = False
            self.run.post("wait", grant.index)
        self.wait_between_episodes(until=lambda: all(grant.go or grant.aborted for grant in grants))

    def _reset_envs(self, session: Session) -> None:
        inbox, run, env = self.inbox, self.run, self.env
        grants = [grant for grant in inbox.new if grant.go or grant.aborted]
        inbox.new = [grant for grant in inbox.new if not (grant.go or grant.aborted)]
        free = (env_id for env_id in self._ids if env_id not in env.episodes)
        new = {next(free): self.new_episode(grant, session.server) for grant in grants}
        env.episodes.update(new)
        if self.start_error is not None:
            raise self.start_error
        if not (new := {env_id: episode for env_id, episode in new.items() if not episode.grant.aborted}):
            return
        if not session.connection_usable:
            session.episodes = list(new.values())
            session.connect()
        env.call("reset", env.client.reset_batch, {env_id: e.reset_data for env_id, e in new.items()}, new)
        self._started.update(new.values())
        run.post("sessions", len(new), self.user.host, None)
        for episode in new.values():
            run.post("release", episode.index)
        for episode in new.values():
            self.user.episode = self.episode = episode
            self.user.on_episode_start()

    def _refill(self) -> None:
        """Send the records of the finished episodes, and wait for their successors before the next batch."""
        inbox, run = self.inbox, self.run
        if not (finished := self._send_finished()):
            return
        self.back_off(finished[0])
        for _ in finished:
            run.post("ready", inbox.id)
        inbox.synced = False
        run.post("sync", inbox.id)
        self.wait_between_episodes(until=lambda: inbox.synced)

    def _send_finished(self) -> list[RunningEpisode]:
        finished = []
        for env_id, episode in list(self.env.episodes.items()):
            over = episode.done or episode.turn >= episode.turns
            if episode.grant.aborted:
                episode.outcome = episode.outcome or "aborted"
            if episode.outcome is None and not over:
                continue
            if episode in self._started:
                self._started.remove(episode)
                self.run.post("sessions", -1, self.user.host, None)
                self.user.episode = self.episode = episode
                self.call_end_hook(episode)
            del self.env.episodes[env_id], self.inbox.grants[episode.index]
            self.env.observations.pop(env_id, None)
            self.send_record(episode)
            finished.append(episode)
        return finished


class VectorEnvUser(EnvUser):
    """Owns --envs-per-user env ids, which no other user has. One task is one turn of all its envs.

    Finished envs are reset while the others go on. In a hook, `self.episode` is the episode that starts or ends.
    """

    abstract = True
    client_class = VectorClient
    runner_class = VectorRunner

    env: VectorEnv  # type: ignore[assignment]
