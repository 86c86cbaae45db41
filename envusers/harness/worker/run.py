"""One process's part in one run: what its users play, and their messages to and from the master's scheduler.

These events are sent to the master, in order and in batches:

    join, ready, leave    a user has started, can take another episode, or has stopped
    release, wait, end    an episode no longer needs its reset permit, waits at a barrier, or has ended
    sessions              this number of sessions were admitted, or are about to close if the number is negative
    sync                  the user asks for an answer once all earlier events have been answered
    report                the worker's measurements since its last report
    say                   the master is to print this text
    refuse                the worker cannot take part in the run
    cannot_start          the sessions have shown that the run cannot be played as it was asked
    impose_verdict        the run has failed or is invalid, for a reason that lies outside any episode
    drained               the worker's users have stopped, and it has sent everything
"""

import bisect
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gevent

from envusers.analysis.blame import UserRules
from envusers.core.secrets import masks_for_values, secrets_in, worth_hiding
from envusers.core.settings import Settings
from envusers.core.tally import bounded
from envusers.core.text import as_label, one_line
from envusers.harness.run_config import RunConfig
from envusers.harness.worker.outbox import Events, Outbox
from envusers.harness.worker.recorder import Recorder
from envusers.protocols.registry import protocol_of
from envusers.transport.clock import CallClock
from envusers.transport.target import Target
from envusers.workload.actions import Actions
from envusers.workload.plans import Inputs, PlanTemplate, make_template

_SILENT_FOR_S = 120.0


class LoggedGrant(NamedTuple):
    """The logged episode that a grant replays. `ReplayRecord` says what the numbers mean."""

    packed: bytes
    position: int
    group: int
    group_size: int


@dataclass(slots=True)
class EpisodeGrant:
    """This permits a user to play one episode."""

    index: int
    ordinal: int
    """The episode's number among those of its user class."""
    slot: int
    """A small number that no other user has."""
    step: int | None
    """The RL step, counted from 1. It is None in a pool."""
    reset_row: dict[str, Any] | None = None
    """The episode's row of --reset-data, if the file is so long that the worker has only its first rows."""
    logged: LoggedGrant | None = None
    secrets: Sequence[str] = ()
    """The secrets in the data that came with this grant."""
    go: bool = False
    """Whether the episode may proceed, to its reset or past a barrier."""
    aborted: bool = False


@dataclass(frozen=True)
class ServerBinding:
    """A server, with the source of the calls that are generated for it."""

    target: Target
    actions: Actions


@dataclass(frozen=True)
class UserClassConfig:
    """What one user class plays, and where."""

    template: PlanTemplate
    servers: Sequence[ServerBinding]


class UserInbox:
    """This holds the scheduler's commands for one user."""

    __slots__ = ("clock", "grants", "id", "new", "no_more_episodes", "single", "synced")

    def __init__(self, number: int, *, single: bool) -> None:
        self.id = number
        self.single = single
        """Whether the user plays one episode at a time, so that an abort may interrupt its call or wait."""
        self.clock = CallClock()
        self.grants: dict[int, EpisodeGrant] = {}
        self.new: list[EpisodeGrant] = []
        """The grants whose episodes the user has not begun."""
        self.synced = True
        self.no_more_episodes = False
        """Whether the run has no more episodes, so that a reused session is to be closed."""

    def may_begin(self) -> bool:
        return any(grant.go or grant.aborted for grant in self.new)


class WorkerRun:
    def __init__(
        self,
        config: RunConfig,
        user_classes: Sequence[Any],
        targets: Mapping[str, Sequence[Target]],
        send: Callable[[Events], None],
    ) -> None:
        """`targets` gives the servers of each user class."""
        self.settings = settings = Settings(**config["settings"])
        self.seed: int = config["seed"]
        self.shape: str = config["shape"]
        self.inputs = Inputs(**config["inputs"])
        self.recorder = Recorder()
        for user_class in user_classes if settings.official_client else ():
            for target in targets[user_class.__name__]:
                target.imitated = protocol_of(user_class.client_class).official_client
        self.classes = {
            user_class.__name__: UserClassConfig(
                make_template(
                    user_class,
                    settings,
                    self.inputs,
                    self.seed,
                    targets[user_class.__name__][0].facts.get("reset_data"),
                ),
                [
                    ServerBinding(target, Actions(target.facts.get("action_schema"), settings, self.seed))
                    for target in targets[user_class.__name__]
                ],
            )
            for user_class in user_classes
        }
        self.secrets = worth_hiding(
            itertools.chain(
                secrets_in(
                    [
                        settings.env_arguments,
                        self.inputs.action_rows,
                        *(played.template.reset_rows for played in self.classes.values()),
                    ]
                ),
                *(target.secrets for group in targets.values() for target in group),
            )
        )
        self._action_masks = masks_for_values(self.inputs.action_rows)
        self._secret_uses = Counter(self.secrets)
        self.blame_rules = UserRules(
            [re.compile(each) for each in settings.agent_error], [re.compile(each) for each in settings.server_error]
        )
        self.has_rules = any(self.blame_rules)
        self.logged_errors: set[object] = set()
        self._inboxes: dict[int, UserInbox] = {}
        self._numbers = itertools.count()
        self._labels: dict[str, str] = {}
        self._silent: deque[gevent.Greenlet[..., None]] = deque()
        self._outbox = Outbox(send, config["processes"])
        self.post = self._outbox.post

    def join(self, name: str, capacity: int, *, single: bool) -> UserInbox:
        inbox = UserInbox(next(self._numbers), single=single)
        self._inboxes[inbox.id] = inbox
        self.post("join", inbox.id, name, capacity)
        return inbox

    def leave(self, inbox: UserInbox, *, quit_early: bool) -> None:
        del self._inboxes[inbox.id]
        inbox.clock.close()
        self.post("leave", inbox.id, quit_early)

    def obey(self, commands: Sequence[Sequence[Any]]) -> None:
        """Apply the master's commands. Those for a user or an episode that has gone are dropped."""
        for command in commands:
            verb = command[0]
            if verb == "report":
                self.post("report", self.recorder.report())
            elif verb == "no_more_episodes":
                for each in self._inboxes.values():
                    each.no_more_episodes = True
                    each.clock.wake()
            elif verb == "go_all":
                for each in self._inboxes.values():
                    for grant in each.grants.values():
                        grant.go = True
                    each.clock.wake()
            elif (inbox := self._inboxes.get(command[1])) is None:
                continue
            elif verb == "start":
                self.recorder.watch_lag()
                grant = inbox.grants[command[2]] = EpisodeGrant(*command[2:])
                if grant.logged is not None:
                    grant.logged = LoggedGrant(*grant.logged)
                inbox.new.append(grant)
            elif verb == "synced":
                inbox.synced = True
                inbox.clock.wake()
            elif (known := inbox.grants.get(command[2])) is not None:
                if verb == "go":
                    known.go = True
                else:
                    known.aborted = True
                    inbox.clock.aborted = inbox.single and known not in inbox.new
                inbox.clock.wake()

    def hide_secrets(self, grant: EpisodeGrant, data: object) -> None:
        """Add the secrets in an episode's own data to `secrets`, until `forget_secrets` is called for the episode."""
        grant.secrets = worth_hiding(secrets_in(data))
        for secret in grant.secrets:
            self._secret_uses[secret] += 1
            if self._secret_uses[secret] == 1:
                bisect.insort(self.secrets, secret, key=lambda text: -len(text))

    def forget_secrets(self, grant: EpisodeGrant) -> None:
        for secret in grant.secrets:
            self._secret_uses[secret] -= 1
            if not self._secret_uses[secret]:
                del self._secret_uses[secret]
                self.secrets.remove(secret)

    def quote(self, words: object, episodes: Sequence[Any], limit: int = 300) -> str:
        """Return an error's words without secrets, and without the values of --action and of these episodes' resets."""
        return one_line(words, limit, self.secrets, self.masks(episodes))

    def masks(self, episodes: Sequence[Any]) -> dict[str, str]:
        return self._action_masks | masks_for_values([episode.reset_data for episode in episodes])

    def tool_label(self, name: str) -> str:
        """The name under which a tool's calls are counted. The number of names is limited."""
        if (label := self._labels.get(name)) is None:
            key = bounded(name, self._labels)
            label = self._labels[key] = as_label(key, self.secrets)
        return label

    def drop_later(self, drop: Callable[[], None]) -> None:
        """Leave a connection open and unread for much longer than the server's pings need to notice that."""

        def hold() -> None:
            try:
                gevent.sleep(max(_SILENT_FOR_S, self.settings.linger + 1))
            finally:
                drop()

        while self._silent and self._silent[0].dead:
            self._silent.popleft()
        self._silent.append(gevent.spawn(hold))

    def close(self, *last: Any) -> None:
        """Send what is left, then the event `last`. The users must have stopped."""
        self.recorder.stop_watching_lag()
        gevent.killall(list(self._silent))
        self.post("report", self.recorder.report())
        self.post(*last)
        self._outbox.close()
