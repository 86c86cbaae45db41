"""The part of a process that controls runs. It opens a run, updates it each second, and closes it with a verdict."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import gevent
import locust.log
from gevent.event import AsyncResult, Event
from gevent.lock import Semaphore
from locust.env import Environment
from locust.runners import STATE_MISSING, MasterRunner

from envusers.core.errors import EXIT_CODES, ExitCode, SetupError
from envusers.core.finding_codes import Severity
from envusers.core.findings import Finding, finding
from envusers.core.settings import Settings
from envusers.core.text import counted
from envusers.harness import parent
from envusers.harness.locust_internals import filter_tasks_by_tags
from envusers.harness.master.only_episode import episode_command, play_with_one_user
from envusers.harness.master.pacing import Pacing
from envusers.harness.master.prepared_run import PreparedRun
from envusers.harness.master.printer import Printer
from envusers.harness.master.results import RunResults
from envusers.harness.master.run import Commands, Run
from envusers.harness.supervision import OUTSIDE_AN_EPISODE
from envusers.harness.worker.connection import DOWN, UP, env_user_classes
from envusers.harness.worker.outbox import unpacked
from envusers.inputs.option_files import Files, read_files
from envusers.workload.shapes import Stepped

logger = logging.getLogger("envusers")

_TICK_S = 0.25
_TICKS_PER_ROW = 4
_REPORTS_S = 0.75
_AFTER_A_LOSS_S = 10.0
_DRAIN_S = 60.0
_JOIN_S = 60.0
_PAUSE_S = 0.001


class Coordinator:
    def __init__(self, environment: Environment, runner: Any) -> None:
        self.environment = environment
        self.runner = runner
        self.options: dict[str, Any] = vars(environment.parsed_options) if environment.parsed_options else {}
        self.distributed = isinstance(runner, MasterRunner)
        self.headless = bool(self.options.get("headless"))
        self.printer = Printer(self.options)
        self.run: Run | None = None
        """The run under way."""
        self.results: RunResults | None = None
        """The results of the run under way, or else of the last one."""
        self.start_outcome: AsyncResult[str | None] = AsyncResult()
        """This receives the reason why the next change of the user count was refused, or None if it was accepted."""
        self.files: Files | None = parent.asked.spec.files if parent.asked.spec else None
        self.queries: dict[str, str] = {}
        """For each host, this has the query that was removed from its URL so that Locust does not show it."""
        self._class_hosts: dict[type, str | None] = {}
        self._imposed_hosts: set[str] = set()
        self._run_id = ""
        self._pacing = Pacing(runner)
        self._opening = Semaphore()
        self._ticker: gevent.Greenlet[..., None] | None = None
        self._ender: gevent.Greenlet[..., None] | None = None
        self._stopper: object = None
        self.exit_code = 0
        """The exit code for the verdict of the last run."""
        self.overrules_exit_code = False
        """Whether the process must exit with `exit_code`, because Locust may use another."""
        self._drained: Event | None = None
        runner.register_message(UP, self._on_message)
        environment.events.quit.add_listener(self._on_quit)

    def check_options(self) -> PreparedRun:
        """Validate the options and read their files, without touching the network. Raises SetupError."""
        environment, settings = self.environment, Settings.from_options(self.options)
        if self.options.get("reset_stats"):
            raise SetupError(
                "--reset-stats would clear Locust's tables but not the run's own totals, which count every episode: "
                "drop it, and warm the server up with a separate run"
            )
        if not self.headless:
            # The web form sends back every field, so only a value that differs from its default was given.
            settings = Settings(**settings.model_dump(exclude_defaults=True))
        if settings.replay and self.files is None:
            self.printer.say("Reading the logs of --replay, which takes a minute or so for each gigabyte.")
        self.files = self.files or read_files(settings, partial(gevent.sleep, _PAUSE_S))
        filter_tasks_by_tags(environment)
        if settings.only_episode:
            if not self.headless:
                raise SetupError("--only-episode prints to the terminal, so it cannot go with the web UI: drop --web")
            play_with_one_user(environment, env_user_classes(environment))
        prepared = PreparedRun(
            Path(environment.locustfile or "run").stem,
            settings,
            self.files,
            env_user_classes(environment),
            timed=bool(self.options.get("run_time")),
            steered=not self.headless or environment.shape_class is not None,
        )
        if environment.shape_class is not None and prepared.schedule.shape != "pool":
            raise SetupError(
                f"a LoadTestShape changes the user count, which the {prepared.schedule.shape} shape cannot: drop one"
            )
        prepared.episode_command = episode_command(environment, prepared.settings_without_secrets(), prepared.seed)
        return prepared

    def open(self, users: int) -> Run:
        """Prepare a run, unless one is already open. Raises SetupError."""
        with self._opening:
            if self.run is None:
                prepared = self.check_options()
                try:
                    self.run = self._open(prepared, users)
                except BaseException:
                    prepared.stop_servers()
                    raise
            return self.run

    def _open(self, prepared: PreparedRun, users: int) -> Run:
        hosts = {user_class.__name__: self._host_of(user_class) for user_class in prepared.user_classes}
        expected = self.options.get("expect_workers", 1) if self.headless else 1
        processes = max(self.runner.worker_count, expected, 1) if self.distributed else 1
        prepared.connect(hosts, users, processes, local=not self.distributed or bool(self.options.get("processes")))
        numbered = self.results is not None
        self.results = results = RunResults(
            prepared, self.runner.stats, self.options.get("run_time"), distributed=self.distributed, numbered=numbered
        )
        self._run_id, self._drained = uuid4().hex, None
        self.printer.print_plan(results)
        run = Run(prepared, results, self._send, self.printer.say)
        if parent.asked.spec and parent.asked.spec.gated and isinstance(run.scheduler, Stepped):
            run.scheduler.may_go_on = partial(parent.has_released, before_waiting=results.count_episodes)
        return run

    def hide_query(self, url: str) -> str:
        """Return `url` without its query, which may hold a token. Locust shows hosts on its pages and in its report."""
        host, mark, query = url.partition("?")
        if query:
            self.queries[host] = mark + query
        return host

    def _host_of(self, user_class: Any) -> str | None:
        # Locust overwrites each class's host with the run's, which must not carry over into a later run with none.
        if user_class.host not in self._imposed_hosts:
            self._class_hosts[user_class] = user_class.host
        if self.environment.host:
            self._imposed_hosts.add(self.environment.host)
        host = self.environment.host or self._class_hosts.get(user_class)
        return host and host + self.queries.get(host, "")

    def refusal(self, users: int) -> str | None:
        """Return the reason why the run under way cannot change to this user count now, or None if it can."""
        if self.run is None or self._ticker is None:
            return None
        if self.run.scheduler.stopped:
            return "the last run is still stopping: start again when it has stopped"
        if self.run.prepared.schedule.shape != "pool":
            return "users and workers cannot change while an RL step is under way: wait for the run to end, or stop it"
        try:
            self.run.prepared.check_users(users)
            if not self.distributed:
                self.run.prepared.check_machine(users, 1)
        except SetupError as error:
            return str(error)
        return None

    def may_start(self, users: int) -> bool:
        """Say whether the user count may change.

        This is called before every change, and the first call starts the run.
        """
        if not env_user_classes(self.environment):
            refusal = None
        elif self.distributed and not self.runner.worker_count:
            refusal = "no worker is connected: start one with --worker"
        elif (refusal := self.refusal(users)) is None:
            try:
                self.start(users)
            except SetupError as error:
                refusal = str(error)
        outcome, self.start_outcome = self.start_outcome, AsyncResult()
        outcome.set(refusal)
        if refusal is not None:
            logger.error("envusers: the start was refused: %s", refusal)
        return refusal is None

    def start(self, users: int) -> None:
        run = self.open(users)
        if self._ticker is None:
            for worker_id in self._workers():
                run.add_worker(worker_id)
            run.results.start_clock()
            self._ticker = gevent.spawn(self._tick, run)
            self._ender = gevent.spawn(self._end_when_finished, run)

    def was_to_end_the_run(self, greenlet: object) -> bool:
        """Whether this greenlet is the one that was to end the run."""
        return greenlet in (self._ender, self._stopper)

    def spawned(self, **_: Any) -> None:
        if self.run is not None:
            self.run.expect(self.runner.target_user_classes_count)

    def _workers(self) -> list[str]:
        if not self.distributed:
            return ["local"]
        return [worker.id for worker in self.runner.clients.all if worker.state != STATE_MISSING]

    def _on_message(self, msg: Any, **_: Any) -> None:
        run = self.run
        if run is None:
            return
        if "hello" not in msg.data:
            if msg.data["run"] != self._run_id:
                return
            if self.distributed:
                run.receive(msg.node_id, unpacked(msg.data["events"]))
                self._pacing.after_message(msg.node_id, run.advance)
            else:
                run.receive(msg.node_id, msg.data["events"])
                run.advance()
        elif not run.scheduler.stopped and run.add_worker(msg.node_id).present:
            own = {} if self.distributed else {"targets": run.prepared.targets}
            self._tell(msg.node_id, {"config": run.prepared.for_workers(), **own})

    def _send(self, worker_id: str, commands: Commands) -> None:
        self._tell(worker_id, {"commands": commands})

    def _tell(self, worker_id: str, message: dict[str, Any]) -> None:
        self.runner.send_message(DOWN, {"run": self._run_id, **message}, client_id=worker_id)

    def _tick(self, run: Run) -> None:
        results, turn_limit = run.results, run.prepared.settings.stop_after_turns
        shows_progress = self.headless and not run.prepared.settings.only_episode
        began, ticks = time.monotonic(), 0
        while True:
            self._notice_losses(run)
            if ticks and ticks % _TICKS_PER_ROW == 0:
                results.watch.count_now()
            if ticks and (ticks % _TICKS_PER_ROW == 0 or turn_limit):
                run.collect_reports(_REPORTS_S)
            if ticks % _TICKS_PER_ROW == 0:
                results.add_row({"users": self.runner.user_count, **run.gauges()})
                results.checkpoint()
                if shows_progress:
                    self.printer.print_progress(results)
            if self._cannot_go_on(run) or (turn_limit and results.measured.turns >= turn_limit):
                run.finished.set()
            ticks += 1
            if (wait_s := began + ticks * _TICK_S - time.monotonic()) < 0:
                began -= wait_s
            gevent.sleep(max(wait_s, 0.001))

    def _cannot_go_on(self, run: Run) -> bool:
        if not any(state.present for state in run.workers.values()):
            return True
        if run.lost_at is not None:
            return self.headless and time.monotonic() > run.lost_at + _AFTER_A_LOSS_S
        # A user whose __init__ raises never joins, and the first episodes would wait for it for ever.
        spawning, users = self.runner.spawning_greenlet, self.runner.target_user_count
        if run.scheduler.started or not users or run.prepared.schedule.arrival_rate:
            return False
        ramp_s = users / float(self.options.get("spawn_rate") or 1)
        return (spawning is not None and spawning.exception is not None) or run.results.now_s() > ramp_s + _JOIN_S

    def _notice_losses(self, run: Run) -> None:
        present = set(self._workers())
        for worker_id, state in list(run.workers.items()):
            if state.present and worker_id not in present:
                run.lose(worker_id, "stopped answering")
                # If it was only stalled, this stops the users that we no longer count.
                self._tell(worker_id, {"drain": True})

    def _end_when_finished(self, run: Run) -> None:
        run.finished.wait()
        if run.scheduler.finished:
            gevent.sleep(run.prepared.settings.linger)
            if run.prepared.settings.reuse_sessions:
                run.close_reused_sessions()
        # The code that stopped the run decides whether to quit. The exception is a stop by Locust because all workers
        # were lost, after which it would wait for ever.
        if run.scheduler.stopped and not (self.headless and run.lost_at):
            return
        if self.headless:
            self.runner.quit()
            return
        self.runner.stop()
        if self.options.get("autostart") and self.options["autoquit"] >= 0:
            gevent.sleep(self.options["autoquit"])
            self.runner.quit()
            if self.environment.web_ui is not None:
                self.environment.web_ui.stop()

    def stop(self) -> None:
        """Start nothing more. A master then waits until its workers have sent all their results."""
        run = self.run
        if run is None:
            return
        if self._drained is not None:
            self._drained.wait()
            return
        drained = self._drained = Event()
        self._stopper = gevent.getcurrent()
        try:
            run.stop()
            if self.distributed:
                self._drain(run)
        finally:
            drained.set()

    def _drain(self, run: Run) -> None:
        for worker_id in list(run.workers):
            self._tell(worker_id, {"drain": True})
        deadline = time.monotonic() + (self.environment.stop_timeout or 0) + _DRAIN_S
        while waiting := [worker_id for worker_id, state in run.workers.items() if state.present]:
            self._notice_losses(run)
            if time.monotonic() > deadline:
                for worker_id in waiting:
                    run.lose(worker_id, "did not send its results")
            gevent.sleep(0.01)

    def close(self) -> None:
        """Write the results of the run under way, and set the exit code. Its users must have stopped."""
        with self._opening:
            if (run := self.run) is None:
                return
            run.stop()
            if self._ticker is not None:
                self._ticker.kill()
            run.results.watch.count_now()
            run.results.add_row({"users": 0, **run.gauges()})
            run.note_the_end()
            for found in self._other_failures(run):
                run.results.add_finding(found)
            run.results.close()
            run.prepared.stop_servers()
            run.finished.set()
            self.run = self._ticker = None
        if run.refusal:
            parent.tell("refused", {"message": run.refusal, "code": None})
        self.exit_code = ExitCode.CANNOT_START if run.refusal else self._exit_code_of(run.results)
        # An exit code that another listener has set is kept, unless ours is worse.
        set_by_others = (self.environment.process_exit_code or 0) if self.headless else 0
        self.environment.process_exit_code = max(self.exit_code, set_by_others)
        self.overrules_exit_code = bool(self.exit_code)
        if not self.headless:
            self.print_summary()

    def _exit_code_of(self, results: RunResults) -> int:
        code: int = EXIT_CODES[results.summary()["verdict"]]
        return int(self.options.get("exit_code_on_error", code)) if code == ExitCode.FAIL else code

    def _on_quit(self, exit_code: int, **_: Any) -> None:
        """Make the results and the exit code agree, now that no listener can change the code any more."""
        if (results := self.results) is None or results.final is None:
            return
        if exit_code > self.exit_code:
            message = f"A listener in the locustfile set the exit code to {exit_code}."
            severity: Severity = "invalid" if exit_code == ExitCode.INVALID else "fail"
            results.add_finding(finding("exit_code_set", message, severity=severity))
            if "exit_code_set" not in results.prepared.settings.waive:
                self.exit_code = exit_code
        self.overrules_exit_code = exit_code != self.exit_code

    def _other_failures(self, run: Run) -> Iterator[Finding]:
        """Yield the causes, apart from our own users' calls, for which a plain Locust run would have failed."""
        ours = {cls.client_class.request_type for cls in run.prepared.user_classes} | {"EPISODE"}
        if others := sum(error.occurrences for error in self.runner.errors.values() if error.method not in ours):
            yield finding("other_users_failed", f"{counted(others, 'request')} of other user classes failed.")
        our_own = run.results.measured.totals.failures_by_kind()["user_error"]
        if (self.runner.exceptions and not our_own) or locust.log.unhandled_greenlet_exception:
            yield finding("locustfile_error", OUTSIDE_AN_EPISODE)

    def print_summary(self, **_: Any) -> None:
        if self.results is not None and self.results.final is not None:
            self.printer.print_summary(self.results)
