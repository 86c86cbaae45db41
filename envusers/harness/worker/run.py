"""One process's part in one run: what its users play, and their line to the scheduler.

Events go up to the master in order, in batches:

    join, ready, leave           a user appears, has a free seat, is gone
    release, wait, end           an episode needs its permit no more, is at a barrier, has ended
    sessions                     sessions were admitted (+) or are about to close (-)
    sync                         answer once everything before this has been answered
    report, refuse, drained      from the worker itself
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gevent
from gevent.event import Event

from envusers.core.secrets import secrets_in, worth_hiding
from envusers.core.settings import Settings
from envusers.core.tally import bounded
from envusers.core.text import as_label
from envusers.harness.worker.recorder import Recorder
from envusers.transport.clock import CallClock
from envusers.transport.target import Target
from envusers.workload.actions import Actions
from envusers.workload.plans import Inputs, PlanTemplate, make_template

_SILENT_FOR_S = 120.0


@dataclass(slots=True)
class EpisodeGrant:
    """Leave to play one episode."""

    index: int
    ordinal: int
    slot: int
    go: bool = False
    aborted: bool = False


@dataclass(frozen=True)
class ServerBinding:
    target: Target
    actions: Actions


@dataclass(frozen=True)
class UserClassConfig:
    """What one user class plays, and where."""

    recipe: PlanTemplate
    venues: Sequence[ServerBinding]


class UserInbox:
    """One user's end of the line."""

    __slots__ = ("dismissed", "id", "link", "new", "single", "synced", "tickets")

    def __init__(self, number: int, *, single: bool) -> None:
        self.id = number
        self.single = single
        """Whether the user's link serves one episode at a time, so that an abort may interrupt it."""
        self.link = CallClock()
        self.tickets: dict[int, EpisodeGrant] = {}
        self.new: list[EpisodeGrant] = []
        """Tickets that the user has not taken up."""
        self.synced = True
        self.dismissed = False
        """Whether the run has no more episodes, so that a reused session is to be closed."""

    def may_begin(self) -> bool:
        return any(ticket.go or ticket.aborted for ticket in self.new)


class WorkerRun:
    def __init__(
        self,
        brief: Mapping[str, Any],
        user_classes: Sequence[Any],
        targets: Mapping[str, Sequence[Target]],
        send: Callable[[list[tuple[Any, ...]]], None],
    ) -> None:
        """`brief` is the master's description of the run, and `targets` the servers of each class."""
        self.settings = settings = Settings(**brief["settings"])
        self.seed: int = brief["seed"]
        self.shape: str = brief["shape"]
        self.inputs = Inputs(**brief["inputs"])
        self.recorder = Recorder()
        self.roles = {
            user_class.__name__: UserClassConfig(
                make_template(user_class, settings, self.inputs, self.seed),
                [
                    ServerBinding(target, Actions(target.facts.get("action_schema"), settings, self.seed))
                    for target in targets[user_class.__name__]
                ],
            )
            for user_class in user_classes
        }
        self.secrets = worth_hiding(
            itertools.chain(
                secrets_in([self.inputs.action_rows, *(role.recipe.reset_rows for role in self.roles.values())]),
                *(target.secrets for group in targets.values() for target in group),
            )
        )
        self.logged_errors: set[object] = set()
        self._send = send
        self._seats: dict[int, UserInbox] = {}
        self._numbers = itertools.count()
        self._labels: dict[str, str] = {}
        self._silent: deque[gevent.Greenlet[..., None]] = deque()
        self._outbox: list[tuple[Any, ...]] = []
        self._pending = Event()
        self._closed = False
        self._sender = gevent.spawn(self._keep_sending)

    def join(self, name: str, seats: int, *, single: bool) -> UserInbox:
        seat = UserInbox(next(self._numbers), single=single)
        self._seats[seat.id] = seat
        self.post("join", seat.id, name, seats)
        return seat

    def leave(self, seat: UserInbox) -> None:
        del self._seats[seat.id]
        seat.link.close()
        self.post("leave", seat.id)

    def post(self, *event: Any) -> None:
        if not self._outbox:
            self._pending.set()
        self._outbox.append(event)

    def _keep_sending(self) -> None:
        while self._outbox or not self._closed:
            self._pending.wait()
            self._pending.clear()
            events, self._outbox = self._outbox, []
            if events:
                self._send(events)

    def obey(self, commands: Sequence[Sequence[Any]]) -> None:
        """Apply the master's commands. Those for a user or an episode that has gone are dropped."""
        for command in commands:
            verb = command[0]
            if verb == "report":
                self.post("report", self.recorder.report())
            elif verb == "dismiss":
                for each in self._seats.values():
                    each.dismissed = True
                    each.link.wake()
            elif (seat := self._seats.get(command[1])) is None:
                continue
            elif verb == "start":
                self.recorder.watch_lag()
                ticket = seat.tickets[command[2]] = EpisodeGrant(*command[2:])
                seat.new.append(ticket)
            elif verb == "synced":
                seat.synced = True
                seat.link.wake()
            elif (known := seat.tickets.get(command[2])) is not None:
                if verb == "go":
                    known.go = True
                else:
                    known.aborted = True
                    seat.link.aborted = seat.single and known not in seat.new
                seat.link.wake()

    def tool_label(self, name: str) -> str:
        """A tool's row. Rows are bounded in number, whatever a server lists or a task calls."""
        if (label := self._labels.get(name)) is None:
            key = bounded(name, self._labels)
            label = self._labels[key] = as_label(key, self.secrets)
        return label

    def drop_later(self, drop: Callable[[], None]) -> None:
        """Leave a connection open and unread, well past the time in which keep-alives should notice."""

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
        self._closed = True
        self._sender.join()
