"""The part of a process that plays users. It joins the master's run, and sends its results when that ends."""

import gc
import logging
import socket
import time
from typing import Any

import gevent
from gevent.event import Event
from locust.env import Environment
from locust.runners import STATE_RUNNING, WorkerRunner

from envusers.core.errors import ExitCode, SetupError
from envusers.core.options import split_list
from envusers.core.settings import Settings
from envusers.core.versions import version
from envusers.harness.locust_internals import send_stats_now, shift_report_times
from envusers.harness.run_config import RunConfig, ServerConfig
from envusers.harness.sources import source_digest
from envusers.harness.worker.outbox import Events, packed
from envusers.harness.worker.run import WorkerRun
from envusers.launch.limits import check_file_limit, check_machine
from envusers.protocols.python_env import PythonEnvClient
from envusers.servers.server import Server, open_server
from envusers.transport.address import parse_address
from envusers.transport.kernel import keep_timestamps_on
from envusers.transport.target import Target

logger = logging.getLogger("envusers")

UP = "envusers.events"
DOWN = "envusers.commands"

_MASTER_FIRST_S = 1.0
_HOST_ANSWERS_S = 5.0
_GC_THRESHOLD = 50_000
_OBJECTS_PER_SESSION = 100


def env_user_classes(environment: Environment) -> list[Any]:
    return [user_class for user_class in environment.user_classes if hasattr(user_class, "client_class")]


class Worker:
    """Talks to the master. In a single process the messages are plain function calls, so the same code works there."""

    def __init__(self, environment: Environment, runner: Any) -> None:
        self._environment = environment
        self._runner = runner
        self._remote = isinstance(runner, WorkerRunner)
        self._run: WorkerRun | None = None
        self._configured = Event()
        self._own_host: Server | None = None
        self._joined = False
        self._run_id: str | None = None
        self._draining = Event()
        self._drained = Event()
        self._clock_behind_s = 0
        runner.register_message(DOWN, self._on_message)
        environment.events.report_to_master.add_listener(
            lambda data, **_: shift_report_times(data, self._clock_behind_s)
        )

    def wait_for_run(self) -> WorkerRun:
        """Wait until the master has described the run."""
        while self._run is None:
            self._configured.wait()
        return self._run

    @property
    def is_playing(self) -> bool:
        return self._run is not None

    def begin(self) -> None:
        if not self._joined and env_user_classes(self._environment):
            self._joined = True
            self._draining, self._drained = Event(), Event()
            self._runner.send_message(UP, {"hello": True})

    def _on_message(self, msg: Any, **_: Any) -> None:
        """This runs inside Locust's receive loop, which must not wait."""
        data = msg.data
        if "config" in data and self._joined:
            self._run_id = data["run"]
            self._clock_behind_s = int(data["config"]["time"] - time.time())
            gevent.spawn(self._prepare, data["config"], data.get("targets"))
        elif "drain" in data:
            self._run_id = data["run"]
            gevent.spawn(self.drain)
        elif data["run"] == self._run_id and self._run is not None:
            self._run.obey(data["commands"])

    def _send(self, events: Events) -> None:
        if self._remote and events[-1][0] == "drained":
            send_stats_now(self._runner)
        self._runner.send_message(UP, {"run": self._run_id, "events": packed(events) if self._remote else events})

    def impose_verdict(self, verdict: str, reason: str) -> None:
        """Tell the master that the run cannot pass. This does not depend on the greenlet that sends other events."""
        self._send([("impose_verdict", verdict, reason)])

    def _prepare(self, config: RunConfig, targets: dict[str, list[Target]] | None) -> None:
        classes = [cls for cls in env_user_classes(self._environment) if cls.__name__ in config["servers"]]
        run_id = self._run_id
        try:
            if config["version"] != version("envusers"):
                raise SetupError(
                    f"envusers is {version('envusers')} and the master's is {config['version']}: install the same"
                )
            if missing := set(config["servers"]) - {cls.__name__ for cls in classes}:
                raise SetupError(f"the locustfile has no class {min(missing)}: give the worker the master's locustfile")
            if other := [cls.__name__ for cls in classes if source_digest(cls) != config["sources"][cls.__name__]]:
                raise SetupError(
                    f"the file that defines {other[0]} differs from the master's: "
                    "copy the master's locustfile here, or start the worker with -f -"
                )
            run = WorkerRun(config, classes, targets or self._reach(config), self._send)
        except SetupError as error:
            logger.error("envusers: %s", error)
            if self._remote:
                self._environment.process_exit_code = ExitCode.CANNOT_START
            self._send([("refuse", f"on {socket.gethostname()}, {error}")])
            return
        if not self._joined or run_id != self._run_id:
            # The run ended while this worker was getting ready.
            run.close("drained")
            return
        if self._own_host is not None:
            run.recorder.notes["own_host"] = (
                "Workers on other machines ran the env in hosts of their own, which the server's figures leave out."
            )
        keep_timestamps_on()
        # Sessions leave no reference cycles, so a garbage collection while they open would free nothing, and would take
        # a tenth of the CPU.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD + _OBJECTS_PER_SESSION * config["connections"] // config["processes"])
        self._run = run
        self._configured.set()

    def _reach(self, config: RunConfig) -> dict[str, list[Target]]:
        """Reach each server from this machine, whose route and credentials may differ from the master's."""
        settings = Settings(**config["settings"])
        check_file_limit(config["connections"], config["processes"])
        check_machine(
            config["connections"] // config["processes"],
            1,
            servers=sum(map(len, config["servers"].values())),
            source_addresses=len(split_list(settings.source_addresses)),
        )
        return {
            name: [self._reach_server(server, settings, config["ca_pem"]) for server in servers]
            for name, servers in config["servers"].items()
        }

    def _reach_server(self, server: ServerConfig, settings: Settings, ca_pem: str | None) -> Target:
        address = named = parse_address(server["url"])
        if settings.env and Target(address, settings).status_of("/health", _HOST_ANSWERS_S) != 200:
            # The master's host is on another machine, and listens only on loopback there.
            self._own_host = self._own_host or open_server(settings, None, watch=False)
            return self._own_host.inspect(PythonEnvClient)[0]
        if server["bundled"] and address.hostname in ("0.0.0.0", "::"):
            address = address.at(self._runner.master_host)
        target = Target(address, settings, ca_pem)
        target.name, target.facts = settings.env or str(named), server["facts"]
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
        """Stop the users before Locust does, where that is safe. Locust would spawn one more greenlet for each user."""
        if self._run is None:
            return
        # Stopping many users at once blocks the event loop. That delays no load, so it must not count as lag.
        self._run.recorder.stop_watching_lag()
        environment, users = self._environment, self._runner.user_greenlets
        steady = self._runner.state == STATE_RUNNING and environment.shape_class is None
        if steady and not environment.stop_timeout and gevent.getcurrent() not in users:
            users.kill()

    def drain(self) -> None:
        """Stop the users, and send all remaining results."""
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
        """Send the last results and leave the run. The users must have stopped."""
        run, self._run = self._run, None
        self._configured.clear()
        joined, self._joined = self._joined, False
        if run is not None:
            run.close("drained")
            gc.unfreeze()
        elif joined or not self._drained.is_set():
            self._send([("drained",)])
        self._drained.set()
        host, self._own_host = self._own_host, None
        if host is not None:
            host.close()

    def leave(self) -> None:
        """Handle a signal to this worker.

        If the master got it too, as from a terminal, its order to stop is about to arrive.
        """
        if self._joined:
            self._draining.wait(_MASTER_FIRST_S)
            self.drain()
