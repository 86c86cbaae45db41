"""The ways in which trainers load a server: in steps (batch, oversample, lockstep) or as a pool."""

import heapq
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter, itemgetter

from envusers.core.records import EpisodeOutcome, EpisodeRecord, PlayedEpisode
from envusers.workload.schedule import Schedule
from envusers.workload.scheduler import Scheduler

_FEW_WORKERS = 8


@dataclass
class Step:
    number: int
    start_s: float
    groups: int = 0
    kept: int = 0
    barriers: int = 0
    last_episode: EpisodeRecord | None = None
    """The episode whose end ended the step: the last one, or the last one kept."""
    permit_s: float = 0.0


class Stepped(Scheduler):
    """All episodes of a step start together, and the next step waits for all of them."""

    def __init__(self, schedule: Schedule, classes: Sequence[str]) -> None:
        super().__init__(schedule, classes)
        self.completed: list[Step] = []
        """Steps that the caller has not taken yet."""
        self.may_go_on: Callable[[int], bool] = lambda step: True
        """This is asked between steps, with the number of the next one, and also after the last."""
        self._held = False
        self._limit = schedule.steps
        self._begun = 0
        self._step: Step | None = None
        self._next_s = 0.0
        self._at_barrier: set[int] = set()

    @property
    def finished(self) -> bool:
        return self._step is None and not self._held and (self._begun == self._limit or self.all_left())

    @property
    def due_s(self) -> float | None:
        return self._next_s if self._step is None and self._begun else None

    def lose(self, worker: int, now_s: float) -> None:
        """The step under way goes on. No later step is played, because it would be smaller than was asked for."""
        self._limit = self._begun
        super().lose(worker, now_s)

    def wait(self, index: int, now_s: float) -> None:
        if not self.running[index].aborted:
            super().wait(index, now_s)
            self._at_barrier.add(index)

    def end(self, index: int, outcome: EpisodeOutcome, played: PlayedEpisode, now_s: float) -> EpisodeRecord:
        record, step = super().end(index, outcome, played, now_s), self._step
        assert step is not None
        self._at_barrier.discard(index)
        if record["outcome"] == "ok":
            step.kept += 1
            if step.kept == self.schedule.keep:
                step.last_episode = record
                self._at_barrier.clear()
                for episode in self.running.values():
                    self._abort(episode, now_s)
        if not self.running:
            step.last_episode = step.last_episode or record
            step.permit_s, self.permit_s = self.permit_s, 0.0
            self.completed.append(step)
            self._step = None
            self._next_s = step.last_episode["end_s"] + self.schedule.train_time_s
        return record

    def decide(self, now_s: float) -> None:
        if self._step is None:
            self._held = self._all_joined() and not self.may_go_on(self._begun + 1)
            if not (self._held or self.finished) and self._all_joined() and now_s >= self._next_s and self._all_free():
                self._begin(now_s)
        elif len(self._at_barrier) == len(self.running):
            self._at_barrier.clear()
            self._step.barriers += 1
            # In lockstep two barriers alternate: all leave the first together to think, and the second one by one.
            if self.schedule.shape == "lockstep" and self._step.barriers % 2 == 0:
                self._queue.extend(self.running[index] for index in sorted(self.running))
            else:
                self._go_all(now_s)

    def _all_free(self) -> bool:
        step_size = sum(self._episodes_at_once)
        if sum(map(len, self._free)) < step_size:
            return False
        return sum(not user.left for free in self._free for user, _ in free) == step_size

    def _begin(self, now_s: float) -> None:
        self._begun += 1
        self._step = Step(self._begun, now_s)
        by_class, groups_before = [], self.groups
        # Workers take turns in the queue, so that they share the permits. Many workers take them in blocks, because
        # a message for every few permits would keep the master busy.
        block = max(1, self.schedule.reset_concurrency // _FEW_WORKERS) if len(self._users) > _FEW_WORKERS else 1
        for kind, free in enumerate(self._free):
            # A group never spans two steps.
            self._ordinals[kind] += -self._ordinals[kind] % self.schedule.group_size
            users = [user for user, _ in free if not user.left]
            free.clear()
            users.sort(key=attrgetter("id"))
            users.sort(key=attrgetter("worker"))
            users.sort(key=lambda user: user.id // block)
            by_class.append([self._start(user, now_s, self._begun) for user in users])
        self._step.groups = self.groups - groups_before
        # The classes take turns in the queue, in proportion to their sizes.
        places = (zip(count(0, 1 / len(episodes)), episodes) for episodes in by_class if episodes)
        self._queue.extend(episode for _, episode in heapq.merge(*places, key=itemgetter(0)))


class Pool(Scheduler):
    """Gives each free user a new episode, either at once or at the next Poisson arrival."""

    def __init__(self, schedule: Schedule, classes: Sequence[str]) -> None:
        super().__init__(schedule, classes)
        self.missed = 0
        """Arrivals that found no free user, whether or not they started later."""
        self.never_started = 0
        self._rng = random.Random(f"arrivals {schedule.seed}")
        self._arrival_s: float | None = None

    @property
    def finished(self) -> bool:
        budget = self.schedule.episodes
        return budget is not None and not self.running and (self.started == budget or self.all_left())

    @property
    def due_s(self) -> float | None:
        return self._arrival_s

    def stop(self, now_s: float) -> None:
        super().stop(now_s)
        while self._arrival_s is not None and self._arrival_s < now_s and self._has_budget(self.never_started):
            self.never_started += 1
            self.missed += 1
            self._draw_arrival(self._arrival_s)
        self._arrival_s = None

    def _has_budget(self, besides: int = 0) -> bool:
        return self.schedule.episodes is None or self.started + besides < self.schedule.episodes

    def _draw_arrival(self, after_s: float) -> None:
        assert self.schedule.arrival_rate
        self._arrival_s = after_s + self._rng.expovariate(self.schedule.arrival_rate)

    def decide(self, now_s: float) -> None:
        paced = self.schedule.arrival_rate is not None
        if paced and self._arrival_s is None:
            if not self._all_joined():
                return
            self._draw_arrival(now_s)
        while self._has_budget() and (self._arrival_s is None or self._arrival_s <= now_s):
            for kind in self._open_kinds():
                if taken := self._take_free_user(kind):
                    break
            else:
                return
            user, free_since_s = taken
            late_s = None
            if self._arrival_s is not None:
                late_s = now_s - self._arrival_s
                self.missed += free_since_s > self._arrival_s
                self._draw_arrival(self._arrival_s)
            self._queue.append(self._start(user, now_s, late_s=late_s))

    def _open_kinds(self) -> Sequence[int]:
        """The classes that may start an episode, the one furthest behind its share first.

        A budget is split by user count, so that the same episodes are played whichever class is quicker. The share
        of a class whose users have all gone is open to the others.
        """
        kinds, users, budget = range(len(self._classes)), self._expected, self.schedule.episodes
        if len(kinds) == 1 or not users or not any(users):
            return kinds
        behind = sorted((kind for kind in kinds if users[kind]), key=lambda kind: self._ordinals[kind] / users[kind])
        if budget is None or not all(self._episodes_at_once[kind] for kind in behind):
            return behind
        bounds = [budget * sum(users[:kind]) // sum(users) for kind in range(len(users) + 1)]
        return [kind for kind in behind if self._ordinals[kind] < bounds[kind + 1] - bounds[kind]]


class OnlyEpisodes(Pool):
    """Plays the episodes of --only-episode, one after the other."""

    def decide(self, now_s: float) -> None:
        if not self.running and self._has_budget():
            ordinal, kind = divmod(self.schedule.only[self.started], len(self._classes))
            if taken := self._take_free_user(kind):
                self._ordinals[kind] = ordinal
                self._queue.append(self._start(taken[0], now_s))
                self.groups = self.started


def scheduler_for(schedule: Schedule, classes: Sequence[str]) -> Scheduler:
    if schedule.only:
        return OnlyEpisodes(schedule, classes)
    return (Pool if schedule.shape == "pool" else Stepped)(schedule, classes)
