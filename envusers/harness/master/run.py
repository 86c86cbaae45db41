"""One run on the master: it feeds the workers' events to the scheduler, and records the results."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gevent
from gevent.event import Event

from envusers.analysis.generator import WorkerHealth
from envusers.analysis.steps import StepTotals
from envusers.core.findings import finding
from envusers.core.text import counted, duration
from envusers.harness.master.prepared_run import PreparedRun
from envusers.harness.master.results import RunResults
from envusers.workload.shapes import Pool, Stepped, scheduler_for

Commands = list[tuple[Any, ...]]

_COMMANDS_WITH_DATA = 1024
"""The most commands in a message whose episodes come with their data. A vector user's batch fits in one."""


@dataclass
class WorkerState:
    """A worker in this run."""

    health: WorkerHealth
    sessions: int = 0
    drained: bool = False

    @property
    def present(self) -> bool:
        return not (self.drained or self.health.lost)


class Run:
    def __init__(
        self,
        prepared: PreparedRun,
        results: RunResults,
        send: Callable[[str, Commands], None],
        say: Callable[[str], None],
    ) -> None:
        self.prepared = prepared
        self.results = results
        self.workers: dict[str, WorkerState] = {}
        self.scheduler = scheduler_for(prepared.schedule, [user_class.__name__ for user_class in prepared.user_classes])
        self.finished = Event()
        """This is set once every scheduled episode has ended, or the run cannot go on."""
        self.refusal: str | None = None
        self.lost_at: float | None = None
        self._send = send
        self._say = say
        self._ids: list[str] = []
        self._sessions = self._users_that_quit = 0
        self._unreported: set[str] = set()
        self._reported = Event()
        self._first_start_s: float | None = None
        self._outbox: list[tuple[str, Commands]] = []
        self._answers: list[tuple[str, Commands]] = []
        self._step = StepTotals(prepared.schedule)
        self._sending = False
        self._timer_due_s: float | None = None

    def add_worker(self, worker_id: str) -> WorkerState:
        if worker_id not in self.workers:
            self.workers[worker_id] = state = WorkerState(WorkerHealth(len(self._ids)))
            self._ids.append(worker_id)
            self.results.measured.workers.append(state.health)
        return self.workers[worker_id]

    def expect(self, users_by_class: dict[str, int]) -> None:
        counts = {cls.__name__: users_by_class.get(cls.__name__, 0) for cls in self.prepared.user_classes}
        episodes = {name: users * self.prepared.episodes_per_user for name, users in counts.items()}
        self.results.measured.notes += self.prepared.schedule.short_groups(episodes)
        self.scheduler.expect(list(counts.values()))
        self.advance()

    def receive(self, worker_id: str, events: Sequence[Sequence[Any]]) -> None:
        """Apply a worker's events. The caller must then advance."""
        state, scheduler, now_s = self.workers.get(worker_id), self.scheduler, self.results.now_s()
        if state is None or not state.present:
            return
        worker, measured = state.health.number, self.results.measured
        # The most frequent events come first.
        for event in events:
            match event[0]:
                case "sessions":
                    state.sessions += event[1]
                    self._sessions += event[1]
                    measured.replicas.count_sessions(event[2], event[3], event[1])
                    if self._sessions > measured.sessions_peak:
                        measured.sessions_peak = self._sessions
                case "release":
                    scheduler.release(event[1], now_s)
                case "end":
                    scheduler.end(event[1], event[2], event[3], now_s)
                case "ready":
                    scheduler.ready(worker, event[1], now_s)
                case "wait":
                    scheduler.wait(event[1], now_s)
                case "join":
                    scheduler.join(worker, event[1], event[2], event[3], now_s)
                case "leave":
                    self._users_that_quit += event[2] and not scheduler.stopped
                    scheduler.leave(worker, event[1], now_s)
                case "sync":
                    self._answers.append((worker_id, [("synced", event[1])]))
                case "report":
                    self.results.add_report(state.health, event[1])
                    self._unreported.discard(worker_id)
                    if not self._unreported:
                        self._reported.set()
                case "say":
                    self._say(event[1])
                case "impose_verdict":
                    self.impose_verdict(event[1], event[2])
                case "refuse":
                    self.refusal = self.refusal or f"worker {worker} cannot take part: {event[1]}"
                    state.drained = True
                    self.finished.set()
                case "cannot_start":
                    self.refusal = self.refusal or event[1]
                    self.finished.set()
                case "drained" if scheduler.stopped:
                    state.drained = True
                case "drained":
                    self.lose(worker_id, "was stopped")
        self._collect_ended(now_s)

    def lose(self, worker_id: str, how: str) -> None:
        state = self.workers[worker_id]
        if not state.present:
            return
        state.health.lost = True
        self._sessions -= state.sessions
        self.lost_at = self.lost_at or time.monotonic()
        self.scheduler.lose(state.health.number, self.results.now_s())
        message = f"Worker {state.health.number} was lost: it {how}. Its episodes under way count as incomplete."
        self.results.add_finding(finding("worker_lost", message))
        self.advance()

    def impose_verdict(self, verdict: str, reason: str) -> None:
        """Give the run the verdict `fail` or `invalid`. An invalid run ends at once."""
        self.results.add_finding(finding("locustfile_error" if verdict == "fail" else "run_broken", reason))
        if verdict == "invalid":
            self.finished.set()

    def stop(self) -> None:
        """Start nothing more. The episodes under way end as the users are stopped."""
        if not self.scheduler.stopped:
            now_s = self.results.now_s()
            self.scheduler.stop(now_s)
            if self.scheduler.running or not self.scheduler.finished:
                self._extend_wall(now_s)
            self.advance()

    def note_the_end(self) -> None:
        """Say so if the run did not play all that was asked."""
        measured, schedule = self.results.measured, self.prepared.schedule
        short = len(measured.steps) < (schedule.steps or 0) or measured.started < (schedule.episodes or 0)
        short = short or bool((schedule.episodes or schedule.steps) and measured.totals.outcomes["incomplete"])
        measured.stopped_early = bool(short or self._was_interrupted(short))
        if self.refusal:
            self.impose_verdict("invalid", f"The run could not start, because {self.refusal}.")
        elif self._users_that_quit and not measured.is_invalid:
            quit_early = counted(self._users_that_quit, "user")
            self.impose_verdict("invalid", f"{quit_early} quit early, so the load was less than was asked.")
        elif self._was_interrupted(short) and not measured.is_invalid:
            self.results.add_finding(
                finding(
                    "stopped_early",
                    f"The run was stopped before its end, after {duration(self.results.now_s() * 1000)}. The figures "
                    "cover only what had been played by then.",
                )
            )
        elif short:
            measured.notes.append("The run was stopped before its end. The figures cover what had been played.")

    def _was_interrupted(self, short: bool) -> bool:
        """Whether something other than the run's own limits has stopped it."""
        run_time_s, turn_limit = self.results.description["run_time_s"], self.prepared.settings.stop_after_turns
        if self.scheduler.finished and not short:
            return False
        if turn_limit and self.results.measured.turns >= turn_limit:
            return False
        return self.results.now_s() < run_time_s * 0.9 - 1 if run_time_s else short

    def collect_reports(self, timeout_s: float) -> None:
        """Ask every worker for its measurements, and wait for them. Any that are later count in the next interval."""
        self._unreported = {worker_id for worker_id, state in self.workers.items() if state.present}
        self._reported.clear()
        self.advance(*((worker_id, [("report",)]) for worker_id in self._unreported))
        self._reported.wait(timeout_s)

    def close_reused_sessions(self) -> None:
        """Have the users close their reused sessions, and wait for that.

        A stop would give each close only a short time.
        """
        self.advance(
            *((worker_id, [("no_more_episodes",)]) for worker_id, state in self.workers.items() if state.present)
        )
        while self._sessions and not self.scheduler.stopped:
            gevent.sleep(0.01)

    def gauges(self) -> dict[str, int]:
        return {"sessions": self._sessions, "queued": self.scheduler.queued}

    def advance(self, *also: tuple[str, Commands]) -> None:
        """Record what has ended, and send the scheduler's commands, followed by `also`."""
        scheduler, measured, now_s = self.scheduler, self.results.measured, self.results.now_s()
        self._collect_ended(now_s)
        self._outbox += [(self._ids[worker], commands) for worker, commands in scheduler.advance(now_s).items()]
        self._outbox += [*self._answers, *also]
        self._answers.clear()
        measured.started, measured.groups = scheduler.started, scheduler.groups
        if self._first_start_s is None and scheduler.started:
            self._first_start_s = now_s
        if scheduler.running and not scheduler.stopped:
            self._extend_wall(now_s)
        if isinstance(scheduler, Pool) and scheduler.schedule.arrival_rate:
            offered = scheduler.started + scheduler.never_started
            measured.arrivals = {
                "offered": offered,
                "missed": scheduler.missed,
                "never_started": scheduler.never_started,
            }
        if scheduler.finished or (self._users_that_quit and scheduler.all_left()):
            self.finished.set()
        self._set_timer(now_s)
        self._flush()

    def _collect_ended(self, now_s: float) -> None:
        """Take the records of ended episodes from the scheduler. They all belong to the same RL step."""
        scheduler = self.scheduler
        if not (ended := scheduler.ended):
            return
        scheduler.ended = []
        self._extend_wall(now_s)
        self.results.add_episodes(ended)
        if isinstance(scheduler, Stepped):
            self._step.add(ended)
            if scheduler.completed:
                step, totals, self._step = scheduler.completed.pop(), self._step, StepTotals(scheduler.schedule)
                # A step that lost episodes to a stop or with a worker says nothing about how long a step takes.
                if not totals.outcomes["incomplete"]:
                    self.results.measured.steps.append(totals.describe(step))

    def _extend_wall(self, now_s: float) -> None:
        if self._first_start_s is not None:
            self.results.measured.wall_s = now_s - self._first_start_s

    def _set_timer(self, now_s: float) -> None:
        due_s = None if self.scheduler.stopped else self.scheduler.due_s
        if due_s is not None and due_s > now_s and due_s != self._timer_due_s:
            self._timer_due_s = due_s
            gevent.spawn_later(due_s - now_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_due_s = None
        self.advance()

    def _flush(self) -> None:
        """Send the queued commands.

        Sending can switch greenlets, so only one sends at a time, which keeps the commands in order.
        """
        if self._sending:
            return
        self._sending = True
        try:
            while self._outbox:
                worker_id, commands = self._outbox.pop(0)
                if not self.prepared.sends_episode_data:
                    self._send(worker_id, commands)
                    continue
                for first in range(0, len(commands), _COMMANDS_WITH_DATA):
                    self._send(worker_id, list(map(self._with_data, commands[first : first + _COMMANDS_WITH_DATA])))
        finally:
            self._sending = False

    def _with_data(self, command: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*command, *self.prepared.episode_data(*command[2:4])) if command[0] == "start" else command
