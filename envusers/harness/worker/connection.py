"""The side of a process that plays users: it joins the master's run, and drains when that ends."""

import gc
import logging
import socket
import time
from importlib.metadata import version
from typing import Any

import gevent
from gevent.event import Event
from locust.env import Environment
from locust.runners import STATE_RUNNING, WorkerRunner

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.harness.locust_internals import send_stats_now, shift_report_times
from envusers.harness.worker.run import WorkerRun
from envusers.launch.limits import check_file_limit
from envusers.transport.address import parse_address
from envusers.transport.kernel import keep_timestamps_on
from envusers.transport.target import Target

logger = logging.getLogger("envusers")

UP = "envusers.events"
DOWN = "envusers.commands"

_MASTER_FIRST_S = 1.0
_GC_THRESHOLD = 50_000
_OBJECTS_PER_SESSION = 100


def env_user_classes(environment: Environment) -> list[Any]:
    return [user_class for user_class in environment.user_classes if hasattr(user_class, "client_class")]


class Worker:
    """In a single process the runner's messages are plain calls, so one code path serves both cases."""

    def __init__(self, environment: Environment, runner: Any) -> None:
        self._environment = environment
        self._runner = runner
        self._remote = isinstance(runner, WorkerRunner)
        self._crew: WorkerRun | None = None
        self._briefed = Event()
        self._joined = False
        self._run_id: str | None = None
        self._draining = Event()
        self._drained = Event()
        self._clock_behind_s = 0
        runner.register_message(DOWN, self._on_message)
        environment.events.report_to_master.add_listener(
            lambda data, **_: shift_report_times(data, self._clock_behind_s)
        )

    def crew(self) -> WorkerRun:
        """Waits for the master's brief."""
        while self._crew is None:
            self._briefed.wait()
        return self._crew

    def begin(self) -> None:
        if not self._joined and env_user_classes(self._environment):
            self._joined = True
            self._draining, self._drained = Event(), Event()
            self._runner.send_message(UP, {"hello": True})

    def _on_message(self, msg: Any, **_: Any) -> None:
        """This runs inside Locust's receive loop, which must not wait."""
        data = msg.data
        if "brief" in data and self._joined:
            self._run_id = data["run"]
            self._clock_behind_s = int(data["brief"]["time"] - time.time())
            gevent.spawn(self._prepare, data["brief"], data.get("targets"))
        elif "drain" in data:
            self._run_id = data["run"]
            gevent.spawn(self.drain)
        elif data["run"] == self._run_id and self._crew is not None:
            self._crew.obey(data["commands"])

    def _send(self, events: list[tuple[Any, ...]]) -> None:
        if self._remote and events[-1][0] == "drained":
            send_stats_now(self._runner)
        self._runner.send_message(UP, {"run": self._run_id, "events": events})

    def _prepare(self, brief: dict[str, Any], targets: dict[str, list[Target]] | None) -> None:
        classes = [cls for cls in env_user_classes(self._environment) if cls.__name__ in brief["servers"]]
        run_id = self._run_id
        try:
            if brief["version"] != version("envusers"):
                raise SetupError(
                    f"envusers is {version('envusers')} and the master's is {brief['version']}: match them"
                )
            if missing := set(brief["servers"]) - {cls.__name__ for cls in classes}:
                raise SetupError(f"the locustfile has no class {min(missing)}: give the worker the master's locustfile")
            crew = WorkerRun(brief, classes, targets or self._reach(brief), self._send)
        except SetupError as error:
            logger.error("envusers: %s", error)
            self._send([("refuse", f"on {socket.gethostname()}, {error}")])
            return
        if not self._joined or run_id != self._run_id:
            # The run ended while this worker was getting ready.
            crew.close("drained")
            return
        keep_timestamps_on()
        # Sessions leave no cycles, so collecting while they open would only walk live objects, at a tenth of the CPU.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD + _OBJECTS_PER_SESSION * brief["connections"] // brief["processes"])
        self._crew = crew
        self._briefed.set()

    def _reach(self, brief: dict[str, Any]) -> dict[str, list[Target]]:
        """This machine's own way to each server: its route and its credentials may differ from the master's."""
        settings = Settings(**brief["settings"])
        check_file_limit(brief["connections"], brief["processes"])
        return {
            name: [self._reach_server(server, settings, brief["ca_pem"]) for server in servers]
            for name, servers in brief["servers"].items()
        }

    def _reach_server(self, server: dict[str, Any], settings: Settings, ca_pem: str | None) -> Target:
        address = named = parse_address(server["url"])
        if server["bundled"] and address.hostname in ("0.0.0.0", "::"):
            address = address.at(self._runner.master_host)
        target = Target(address, settings, ca_pem)
        target.name, target.facts = str(named), server["facts"]
        try:
            target.reach()
        except SetupError:
            if not server["bundled"]:
                raise
            raise SetupError(
                f"the bundled server at {named} runs on the master's machine and cannot be reached from here: "
                "give the master --fixture '--host 0.0.0.0', or a --host"
            ) from None
        return target

    def stopping(self) -> None:
        """Stop the users if that is simple, ahead of Locust, which would spawn one more greenlet for each."""
        if self._crew is None:
            return
        # Stopping many users at once blocks the loop, and delays no load.
        self._crew.recorder.stop_watching_lag()
        environment, users = self._environment, self._runner.user_greenlets
        steady = self._runner.state == STATE_RUNNING and environment.shape_class is None
        if steady and not environment.stop_timeout and gevent.getcurrent() not in users:
            users.kill()

    def drain(self) -> None:
        """Stop the users, and hand in everything."""
        if self._draining.is_set():
            self._drained.wait()
            return
        self._draining.set()
        self.stopping()
        runner = self._runner
        if runner.spawning_greenlet is not None:
            runner.spawning_greenlet.kill()
        runner.stop_users(runner.user_classes_count)
        self.end()

    def end(self) -> None:
        """The users have stopped."""
        crew, self._crew = self._crew, None
        self._briefed.clear()
        joined, self._joined = self._joined, False
        if crew is not None:
            crew.close("drained")
            gc.unfreeze()
        elif joined or not self._drained.is_set():
            self._send([("drained",)])
        self._drained.set()

    def leave(self) -> None:
        """This worker got a signal. If the master got it too, as from a terminal, its drain is about to arrive."""
        if self._joined:
            self._draining.wait(_MASTER_FIRST_S)
            self.drain()
