"""Ties envusers to Locust's events. Importing this module registers the listeners."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import gevent
import locust
from locust.env import Environment
from locust.exception import StopTest
from locust.runners import STATE_INIT, MasterRunner, WorkerRunner

from envusers.core.errors import ExitCode, SetupError
from envusers.core.options import flag
from envusers.core.settings import WEB_OPTIONS, Settings
from envusers.harness import parent, signals, supervision
from envusers.harness.cluster import check_open_master, note_for_master, protect_cluster
from envusers.harness.locust_internals import guard_start, stop_csv_writer_at_quit
from envusers.harness.master.coordinator import Coordinator
from envusers.harness.master.empty_options import refuse_empty
from envusers.harness.protocol_choice import follow_the_master
from envusers.harness.sources import source_digest
from envusers.harness.web.visitors import guard_against_other_sites
from envusers.harness.worker.connection import Worker, env_user_classes
from envusers.patching import require_patched

_SPAWN_RATE = 10_000
_NOISE = ("Your selected spawn rate is very high", "No run time limit set")


class Harness:
    """Holds the coordinator and the worker of one Locust environment. A run in a single process has both."""

    def __init__(self, environment: Environment) -> None:
        require_patched()
        for user_class in env_user_classes(environment):
            source_digest(user_class)
        self._environment = environment
        # `run_single_user` makes an environment with no runner.
        self._runner: Any = environment.runner or environment.create_local_runner()
        runner, events = self._runner, environment.events
        self.coordinator = None if isinstance(runner, WorkerRunner) else Coordinator(environment, runner)
        self.worker = None if isinstance(runner, MasterRunner) else Worker(environment, runner)
        self._final_classes: dict[str, int] = {}
        self._exiting = False
        headless = self.coordinator is not None and self.coordinator.headless
        supervision.defer_stops_by_users(runner, headless=headless)
        if self.coordinator is not None:
            guard_start(runner, self.coordinator.may_start)
            events.spawning_complete.add_listener(self.coordinator.spawned)
        if events is not locust.events:
            events.test_start.add_listener(_on_test_start)
        for event, listener in (
            (events.test_stopping, self._on_stopping),
            (events.test_stop, self._on_stop),
            (events.quitting, self._on_quitting),
        ):
            event.add_listener(
                lambda environment, listener=listener, **_: environment is self._environment and listener()
            )

    def begin(self) -> None:
        """Make sure that a run is under way, even if we were attached after Locust began it."""
        if self.coordinator is not None:
            try:
                self.coordinator.start(self._runner.target_user_count or 1)
            except SetupError as error:
                raise StopTest(f"envusers: {error}") from None
        if self.worker is not None:
            self.worker.begin()

    def _on_stopping(self) -> None:
        runner = self._runner
        classes = runner.reported_user_classes_count if self.worker is None else runner.user_classes_count
        if any(classes.values()):
            self._final_classes = dict(classes)
        if self.coordinator is not None:
            self.coordinator.stop()
        if self.worker is not None:
            self.worker.stopping()

    def _on_stop(self) -> None:
        if self.worker is not None:
            self.worker.end()
        # We stop the users before Locust counts them for its report.
        self._runner.final_user_classes_count = self._final_classes
        if self.coordinator is not None:
            self.coordinator.close()

    def _on_quitting(self) -> None:
        if self.coordinator is not None:
            self.stop()
        elif self.worker is not None:
            self.worker.leave()
            # The verdict is the master's.
            self._environment.process_exit_code = self._environment.process_exit_code or 0

    def is_running(self) -> bool:
        if self.coordinator is not None:
            return self.coordinator.run is not None
        return self.worker is not None and self.worker.is_playing

    def stop(self) -> None:
        """End the run under way, with its results written."""
        if self.coordinator is not None and self.coordinator.run is not None:
            if self.worker is not None:
                self._runner.stop()
            else:
                self._on_stopping()
            self._on_stop()

    def interrupt(self) -> None:
        """End the run and write its results, and then have Locust shut down."""
        coordinator = self.coordinator
        # Until the first users are spawned, Locust's main greenlet does not catch a KeyboardInterrupt.
        waiting = coordinator is not None and coordinator.headless and self._runner.state == STATE_INIT
        self.stop()
        if coordinator is not None and waiting:
            coordinator.print_summary()
            self._runner.quit()
            signals.interrupt_main(SystemExit(ExitCode.INVALID))
        else:
            signals.interrupt_main()

    def on_greenlet_death(self, verdict: supervision.ImposedVerdict, reason: str, greenlet: Any) -> bool:
        coordinator = self.coordinator
        if coordinator is None and self.worker is not None and self.worker.is_playing:
            gevent.spawn(self.worker.impose_verdict, verdict, reason)
            return True
        if coordinator is None or coordinator.run is None:
            return False
        coordinator.run.impose_verdict(verdict, reason)
        if verdict == "invalid" and coordinator.was_to_end_the_run(greenlet) and not self._exiting:
            # Nothing else might end the run. The results are written as the process exits.
            self._exiting = True
            signals.interrupt_main(SystemExit(ExitCode.INVALID))
        return True

    def at_exit(self) -> None:
        """Write the results if Locust has not shut down in good order, and never let a bad verdict exit with 0."""
        coordinator, self._exiting = self.coordinator, True
        was_open = coordinator is not None and coordinator.run is not None
        if coordinator is not None and coordinator.run is not None:
            if not coordinator.run.results.measured.is_invalid:
                coordinator.run.impose_verdict("invalid", "The process exited in the middle of the run: see the log.")
            coordinator.stop()
        if self.worker is not None and self.worker.is_playing:
            self.worker.drain()
        if coordinator is not None and was_open:
            coordinator.close()
            if coordinator.headless:
                coordinator.print_summary()
        if coordinator is not None and coordinator.results is not None:
            parent.tell("result", coordinator.results.final)

    def force_exit_code(self) -> None:
        if self.coordinator is not None and self.coordinator.overrules_exit_code:
            supervision.exit_now(self.coordinator.exit_code)


_harnesses: WeakKeyDictionary[Environment, Harness] = WeakKeyDictionary()


def harness_of(environment: Environment) -> Harness:
    """Create the harness at its first use.

    A worker's `test_start` can come before `init`, and a script may fire neither.
    """
    if environment not in _harnesses:
        _harnesses[environment] = Harness(environment)
    return _harnesses[environment]


def _on_parser(parser: Any) -> None:
    for name, keywords in Settings.arguments():
        parser.add_argument(
            flag(name), env_var=f"LOCUST_{name.upper()}", include_in_web_ui=name in WEB_OPTIONS, **keywords
        )
    parser.set_defaults(web_host="127.0.0.1")
    # The locustfile has been imported by now. Going last lets its own listeners set a host or start a server first.
    locust.events.init.remove_listener(_on_init)
    locust.events.init.add_listener(_on_init)


def _on_init(environment: Environment, runner: Any = None, web_ui: Any = None, **_: Any) -> None:
    if not env_user_classes(environment):
        return
    harness, options = harness_of(environment), environment.parsed_options
    if options is None or runner is None:
        return
    # Recording where each greenlet was spawned costs memory for every user. Collecting garbage at exit only costs time.
    gevent.config.track_greenlet_tree = False
    # These run in the opposite order.
    atexit.register(harness.force_exit_code)
    atexit.register(gc.freeze)
    supervision.watch_greenlets(harness.on_greenlet_death)
    signals.on_signal(signal.SIGINT, harness.interrupt)
    signals.on_hangup(harness.interrupt)
    coordinator = harness.coordinator
    if coordinator is not None and options.processes:
        signals.end_forked_workers_at_exit()
    atexit.register(harness.at_exit)
    stop_csv_writer_at_quit()
    supervision.guard_os_exit(harness.is_running, lambda: coordinator.exit_code if coordinator else 0)
    if coordinator is None:
        if options.processes:
            signals.when_orphaned(os.getppid(), harness.interrupt)
        return
    parent.listen(lambda: coordinator.run.advance() if coordinator.run else None, harness.interrupt)
    if options.headless:
        _handle_early_sigterm(harness, environment)
    _adjust_defaults(environment, options, coordinator)
    try:
        refuse_empty(options, [] if environment.host or web_ui else env_user_classes(environment))
        check_open_master(runner, vars(options), coordinator.queries)
        prepared = coordinator.check_options()
        if options.master and not options.processes and (note := note_for_master(options.master_bind_host)):
            print(note, file=sys.stderr, flush=True)
        if web_ui is not None:
            guard_against_other_sites(web_ui, prepared.settings.web_allow_host)
        if web_ui is not None or prepared.settings.metrics_port is not None:
            from envusers.harness.web.pages import add_pages  # Prometheus and the templates are slow to load.

            add_pages(coordinator, web_ui, prepared.settings.metrics_port)
        if options.headless:
            run = coordinator.open(options.num_users if options.num_users is not None else 1)
            targets = run.prepared.all_targets()
            if len(targets) == 1 and any(each.is_owned for each in run.prepared.all_servers()):
                environment.host = targets[0].name
    except SetupError as error:
        _cannot_start(runner, error)
    if options.headless:
        # This prints after Locust's own tables, so that the verdict is the last thing on the screen.
        environment.events.quit.add_listener(coordinator.print_summary)
    # Otherwise the time spent here is taken off --run-time.
    gevent.get_hub().loop.update_now()


def _handle_early_sigterm(harness: Harness, environment: Environment) -> None:
    """Locust handles SIGTERM only once its workers have connected, and with a LoadTestShape never."""

    def on_sigterm() -> None:
        if environment.shape_class is not None or (environment.runner and environment.runner.state == STATE_INIT):
            harness.interrupt()

    signals.on_signal(signal.SIGTERM, on_sigterm)


def _adjust_defaults(environment: Environment, options: argparse.Namespace, coordinator: Coordinator) -> None:
    if options.spawn_rate is None and environment.shape_class is None:
        options.spawn_rate = max(options.num_users or 0, _SPAWN_RATE)
    # Our progress lines take the place of Locust's periodic table, unless that was asked for.
    options.only_summary = options.only_summary or not options.print_stats
    for name in ("locust.main", "locust.runners"):
        logging.getLogger(name).addFilter(lambda record: not str(record.msg).startswith(_NOISE))
    holders: list[Any] = [environment, options, *(environment.available_user_classes or {}).values()]
    for holder in holders:
        if holder.host and "?" in holder.host:
            holder.host = coordinator.hide_query(holder.host)


def _cannot_start(runner: Any, error: SetupError) -> NoReturn:
    parent.refuse(error)
    logging.disable(logging.INFO)
    if isinstance(runner, MasterRunner):
        runner.quit()
    sys.exit(ExitCode.CANNOT_START)


def _on_test_start(environment: Environment, **_: Any) -> None:
    if env_user_classes(environment):
        # A worker handles the master's messages while Locust is still making its runner.
        while environment.runner is None and getattr(environment.parsed_options, "worker", False):
            gevent.sleep(0.01)
        follow_the_master(environment)
        harness_of(environment).begin()


protect_cluster()
locust.events.init_command_line_parser.add_listener(_on_parser)
locust.events.init.add_listener(_on_init)
locust.events.test_start.add_listener(_on_test_start)
