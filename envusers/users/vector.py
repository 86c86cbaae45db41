"""The user of a batched vector env: it owns several envs, each with an episode of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.core.text import counted
from envusers.harness.locust_internals import mark_running
from envusers.harness.worker.recorder import Recorder
from envusers.harness.worker.run import EpisodeGrant, UserInbox
from envusers.protocols.replies import Reply
from envusers.protocols.vector import VectorClient
from envusers.transport.target import Target
from envusers.users.base import EnvUser
from envusers.users.env import StepResult
from envusers.users.episode import Episode
from envusers.users.session import Session, wait_alone
from envusers.workload.schedule import Schedule


class VectorEnv:
    """The envs of one user that have an episode under way."""

    episodes: dict[int, Episode]
    """By env id."""

    observations: dict[int, dict[str, Any]]
    """By env id."""

    def __init__(self, session: Session, recorder: Recorder) -> None:
        self._session = session
        self._recorder = recorder
        self._client = cast(VectorClient, session.client)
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
        self._recorder.turns += len(actions)
        replies = self._call("step", self._client.step_batch, actions, playing)
        return {env_id: StepResult(*reply[:3]) for env_id, reply in replies.items()}

    def act(self) -> dict[int, StepResult]:
        """Step every env, with an action from --action or else one of those that the server's `/info` lists."""
        return self.step({env_id: self._action(env_id, episode) for env_id, episode in self.episodes.items()})

    def _action(self, env_id: int, episode: Episode) -> dict[str, Any]:
        if rows := episode._crew.inputs.action_rows:
            return rows[(episode.turn - 1) % len(rows)]
        return self._session.venue.actions.action(self.observations[env_id], episode._random())

    def _call(
        self, op: str, method: Any, items: Mapping[int, Any], episodes: Mapping[int, Episode]
    ) -> dict[int, Reply]:
        self._session.episodes = [episodes[env_id] for env_id in items]
        replies: dict[int, Reply] = self._session.call(op, None, method, items)
        for env_id, reply in replies.items():
            episodes[env_id]._add_reply(reply)
            if reply.agent_error is None:
                self.observations[env_id] = reply.observation
        return replies


class VectorEnvUser(EnvUser):
    """Owns --envs-per-user env ids, which no other user has. One task is one turn of all its envs.

    Finished envs are reset while the others go on. In the episode hooks, `self.episode` is the one concerned.
    """

    abstract = True
    client_class = VectorClient

    env: VectorEnv  # type: ignore[assignment]

    @classmethod
    def _check(cls, settings: Settings, schedule: Schedule) -> None:
        super()._check(settings, schedule)
        refused = {
            "--shape lockstep": (schedule.shape == "lockstep", "a batch is one call already; use -u 1"),
            "--arrival-rate": (schedule.arrival_rate, "envs are reset between batches, not at arrival times"),
            "--abort-style": (settings.abort_style != "close", "an env has no connection of its own to drop"),
            "--verify": (settings.verify, "they have no tools"),
        }
        for option, (given, why) in refused.items():
            if given:
                raise SetupError(f"{option} does not apply to vector envs: {why}")

    @classmethod
    def _check_servers(cls, targets: Sequence[Target], users: int, settings: Settings) -> None:
        for position, target in enumerate(targets):
            own_users = len(range(position, users, len(targets)))
            if (needed := own_users * settings.envs_per_user) > target.facts["envs"]:
                raise SetupError(
                    f"{counted(own_users, 'user')} with --envs-per-user {settings.envs_per_user} would need "
                    f"{needed:,} envs, and {target.name} has {target.facts['envs']:,}: lower one of them"
                )

    @classmethod
    def _seats(cls, settings: Settings) -> int:
        return settings.envs_per_user

    @classmethod
    def _fixture_args(cls, users: int, settings: Settings) -> list[str]:
        return ["--num-envs", str(max(users, 1) * settings.envs_per_user)]

    def _join(self) -> UserInbox:
        return self._crew.join(type(self).__name__, self._crew.settings.envs_per_user, single=False)

    def _play_episodes(self) -> None:
        seat, venues = self._seat, self._role.venues
        self._wait_between_episodes(until=seat.may_begin)
        place, host = divmod(seat.new[0].slot, len(venues))
        count = self._crew.settings.envs_per_user
        self._ids = range(place * count, (place + 1) * count)
        self._started: set[Episode] = set()
        self.host = venues[host].target.name
        self._session = Session(self, self._crew, venues[host], seat.link)
        self.env = VectorEnv(self._session, self._crew.recorder)
        try:
            while True:
                try:
                    self._advance(self._session)
                except BaseException as error:
                    # A failed batch has named its own episodes. Any other error is that of all.
                    known = any(episode._failure is error for episode in self.env.episodes.values())
                    self._end_badly(error, [] if known else list(self.env.episodes.values()))
                self._refill()
        finally:
            for episode in self.env.episodes.values():
                episode.outcome = episode.outcome or "incomplete"
            self._hand_in_finished()
            # The envs stay on the server, so there is nothing to close.
            self._session.sound = False

    def _advance(self, session: Session) -> None:
        """Reset the envs that have a new episode, or else play one turn."""
        seat, episodes = self._seat, self.env.episodes
        if seat.new or not episodes:
            self._wait_between_episodes(until=seat.may_begin)
            self._reset_envs(session)
            return
        oldest = self.episode = self._episode = next(iter(episodes.values()))
        tickets = [episode._ticket for episode in episodes.values()]
        if self._crew.settings.hold and oldest.turn == 0:
            self._hold(tickets)
        think_s, task = oldest._plan.next_turn(len(self.tasks), self.wait_time)
        for episode in episodes.values():
            episode._add_think(think_s)
        self._go_idle()
        if think_s:
            wait_alone(seat.link, think_s, lambda: tickets[0].aborted)
        mark_running(self)
        if not tickets[0].aborted:
            for episode in episodes.values():
                episode.turn += 1
            self._run_task(self.tasks[task])

    def _hold(self, tickets: Sequence[EpisodeGrant]) -> None:
        for ticket in tickets:
            ticket.go = False
            self._crew.post("wait", ticket.index)
        self._wait_between_episodes(until=lambda: all(ticket.go or ticket.aborted for ticket in tickets))

    def _reset_envs(self, session: Session) -> None:
        seat, crew, env = self._seat, self._crew, self.env
        tickets = [ticket for ticket in seat.new if ticket.go or ticket.aborted]
        seat.new = [ticket for ticket in seat.new if not (ticket.go or ticket.aborted)]
        free = (env_id for env_id in self._ids if env_id not in env.episodes)
        new = {next(free): Episode(crew, self._role.recipe, ticket, session.venue.target.name) for ticket in tickets}
        env.episodes.update(new)
        if self._start_error is not None:
            raise self._start_error
        if not (new := {env_id: episode for env_id, episode in new.items() if not episode._ticket.aborted}):
            return
        if not session.sound:
            session.episodes = list(new.values())
            session.connect()
        env._call("reset", env._client.reset_batch, {env_id: e.reset_data for env_id, e in new.items()}, new)
        self._started.update(new.values())
        crew.post("sessions", len(new))
        for episode in new.values():
            crew.post("release", episode.index)
        for episode in new.values():
            self.episode = self._episode = episode
            self.on_episode_start()

    def _refill(self) -> None:
        """Hand in the finished episodes, and learn of their successors before the next batch."""
        seat, crew = self._seat, self._crew
        if not (finished := self._hand_in_finished()):
            return
        self._back_off(finished[0])
        for _ in finished:
            crew.post("ready", seat.id)
        seat.synced = False
        crew.post("sync", seat.id)
        self._wait_between_episodes(until=lambda: seat.synced)

    def _hand_in_finished(self) -> list[Episode]:
        finished = []
        for env_id, episode in list(self.env.episodes.items()):
            over = episode.done or episode.turn >= episode.turns
            if episode._ticket.aborted:
                episode.outcome = episode.outcome or "aborted"
            if episode.outcome is None and not over:
                continue
            if episode in self._started:
                self._started.remove(episode)
                self._crew.post("sessions", -1)
                self.episode = self._episode = episode
                self._call_end_hook(episode)
            del self.env.episodes[env_id], self._seat.tickets[episode.index]
            self.env.observations.pop(env_id, None)
            self._hand_in(episode)
            finished.append(episode)
        return finished
