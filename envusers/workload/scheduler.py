"""Decides, for all workers, which episode may do what and when. The shapes build on this.

A scheduler is told what happened, with the time. `advance` then returns the commands to send:

    ("start", user, index, ordinal, slot, step)   begin this episode, and wait for "go" before connecting
    ("go", user, index)                           the episode may proceed: to its reset, or past a barrier
    ("go_all",)                                   all of the worker's episodes may go past their barrier
    ("abort", user, index)                        give the episode up
"""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from envusers.core.records import EpisodeOutcome, EpisodeRecord, PlayedEpisode
from envusers.workload.schedule import Schedule

Command = tuple[Any, ...]


@dataclass(slots=True, eq=False)
class ScheduledUser:
    """One Locust user."""

    worker: int
    id: int
    kind: int
    """The position of its class among the run's classes."""
    slot: int
    """The lowest number that no other present user has."""
    episodes_at_once: int
    episodes: tuple[int, ...] = ()
    left: bool = False


@dataclass(slots=True)
class Running:
    index: int
    user: ScheduledUser
    step: int | None
    start_s: float
    late_s: float | None
    waiting_since_s: float | None
    queue_s: float = 0.0
    aborted: bool = False


class Scheduler(ABC):
    def __init__(self, schedule: Schedule, classes: Sequence[str]) -> None:
        self.schedule = schedule
        self.started = self.groups = 0
        self.running: dict[int, Running] = {}
        self.ended: list[EpisodeRecord] = []
        """Records that the caller has not taken yet."""
        self.queued = 0
        """How many episodes wait for a permit or at a barrier."""
        self.stopped = False
        self.permit_s = 0.0
        """The total time for which reset permits were held."""
        self._classes = classes
        self._users: defaultdict[int, dict[int, ScheduledUser]] = defaultdict(dict)
        """The users by worker, and then by their id."""
        self._episodes_at_once = [0] * len(classes)
        self._joined = 0
        self._expected: list[int] | None = None
        self._free_slots: list[int] = []
        self._next_slot = 0
        self._free: list[deque[tuple[ScheduledUser, float]]] = [deque() for _ in classes]
        self._ordinals = [0] * len(classes)
        self._queue: deque[Running] = deque()
        self._permits: dict[int, float] = {}
        self._commands: defaultdict[int, list[Command]] = defaultdict(list)

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether all that was scheduled has ended."""

    @property
    @abstractmethod
    def due_s(self) -> float | None:
        """When to call `advance` even if nothing happens."""

    @abstractmethod
    def decide(self, now_s: float) -> None:
        """Start, release or abort episodes."""

    def expect(self, users_by_class: Sequence[int]) -> None:
        """Locust has finished spawning this many users."""
        self._expected = list(users_by_class)

    def join(self, worker: int, user_id: int, name: str, at_once: int, now_s: float) -> None:
        slot = heapq.heappop(self._free_slots) if self._free_slots else self._next_slot
        self._next_slot = max(self._next_slot, slot + 1)
        user = self._users[worker][user_id] = ScheduledUser(worker, user_id, self._classes.index(name), slot, at_once)
        self._joined += 1
        self._episodes_at_once[user.kind] += at_once
        self._free[user.kind].extend([(user, now_s)] * at_once)

    def ready(self, worker: int, user_id: int, now_s: float) -> None:
        """The user can begin one more episode."""
        user = self._users[worker][user_id]
        self._free[user.kind].append((user, now_s))

    def leave(self, worker: int, user_id: int, now_s: float) -> None:
        user = self._users[worker].pop(user_id)
        self._remove(user, now_s)
        heapq.heappush(self._free_slots, user.slot)

    def lose(self, worker: int, now_s: float) -> None:
        """Remove a lost worker. Its slots are not reused, because a stalled worker may still use their envs."""
        for user in self._users.pop(worker, {}).values():
            self._remove(user, now_s)
        self._commands.pop(worker, None)

    def _remove(self, user: ScheduledUser, now_s: float) -> None:
        user.left = True
        self._episodes_at_once[user.kind] -= user.episodes_at_once
        for index in user.episodes:
            self.end(index, "incomplete", {}, now_s)

    def release(self, index: int, now_s: float) -> None:
        """The episode no longer needs its permit."""
        if (since_s := self._permits.pop(index, None)) is not None:
            self.permit_s += now_s - since_s

    def wait(self, index: int, now_s: float) -> None:
        """The episode has reached a barrier."""
        self.release(index, now_s)
        episode = self.running[index]
        self.queued += episode.waiting_since_s is None
        episode.waiting_since_s = now_s

    def end(self, index: int, outcome: EpisodeOutcome, played: PlayedEpisode, now_s: float) -> EpisodeRecord:
        if index in self._permits:
            self.release(index, now_s)
        episode = self.running.pop(index)
        if episode.waiting_since_s is not None:
            self._stop_waiting(episode, now_s)
        user, kinds = episode.user, len(self._classes)
        user.episodes = tuple(other for other in user.episodes if other != index) if user.episodes[1:] else ()
        record: EpisodeRecord = {
            "index": index,
            "user": self._classes[user.kind],
            "worker": user.worker,
            "step": episode.step,
            "group": index // kinds // self.schedule.group_size * kinds + user.kind,
            # An episode that finished while its abort was being sent still counts as aborted.
            "outcome": "aborted" if episode.aborted and outcome == "ok" else outcome,
            "start_s": episode.start_s,
            "end_s": now_s,
            "queue_s": episode.queue_s,
        }
        if episode.late_s is not None:
            record["late_s"] = episode.late_s
        record.update(played)  # type: ignore[typeddict-item]
        self.ended.append(record)
        return record

    def stop(self, now_s: float) -> None:
        """Start and release nothing more."""
        self.stopped = True

    def advance(self, now_s: float) -> dict[int, list[Command]]:
        """The commands to send now, by worker."""
        if not self.stopped:
            self.decide(now_s)
            limit = self.schedule.reset_concurrency
            while self._queue and (not limit or len(self._permits) < limit):
                episode = self._queue.popleft()
                if episode.waiting_since_s is not None:
                    self._permits[episode.index] = now_s
                    self._go(episode, now_s)
        commands, self._commands = self._commands, defaultdict(list)
        return commands

    def _all_joined(self) -> bool:
        return self._expected is not None and self._joined >= sum(self._expected)

    def all_left(self) -> bool:
        return self._all_joined() and not any(self._episodes_at_once)

    def _take_free_user(self, kind: int) -> tuple[ScheduledUser, float] | None:
        """Return the user of a class that has been free the longest, and since when."""
        free = self._free[kind]
        while free:
            if not (taken := free.popleft())[0].left:
                return taken
        return None

    def _start(
        self, user: ScheduledUser, now_s: float, step: int | None = None, late_s: float | None = None
    ) -> Running:
        # Each class counts its own episodes, so an index means the same plan however the classes interleave.
        kinds, ordinal = len(self._classes), self._ordinals[user.kind]
        self._ordinals[user.kind] += 1
        index = ordinal * kinds + user.kind
        episode = self.running[index] = Running(index, user, step, now_s, late_s, now_s)
        user.episodes += (index,)
        self.queued += 1
        self.started += 1
        self.groups += ordinal % self.schedule.group_size == 0
        self._commands[user.worker].append(("start", user.id, index, ordinal, user.slot, step))
        return episode

    def _go(self, episode: Running, now_s: float) -> None:
        self._stop_waiting(episode, now_s)
        self._commands[episode.user.worker].append(("go", episode.user.id, episode.index))

    def _abort(self, episode: Running, now_s: float) -> None:
        episode.aborted = True
        self._stop_waiting(episode, now_s)
        self._commands[episode.user.worker].append(("abort", episode.user.id, episode.index))

    def _go_all(self, now_s: float) -> None:
        """Every running episode must be at the barrier."""
        for episode in self.running.values():
            self._stop_waiting(episode, now_s)
        for worker in self._users:
            self._commands[worker].append(("go_all",))

    def _stop_waiting(self, episode: Running, now_s: float) -> None:
        if episode.waiting_since_s is not None:
            episode.queue_s += now_s - episode.waiting_since_s
            episode.waiting_since_s = None
            self.queued -= 1
