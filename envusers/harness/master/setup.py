"""Everything that happens before any load: options and files are checked, and the servers found or started."""

import hashlib
import math
import platform
import random
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import orjson

from envusers.analysis.thresholds import parse_thresholds
from envusers.core.errors import SetupError
from envusers.core.official_client import OfficialClient, as_official
from envusers.core.options import split_list
from envusers.core.results import FORMAT, RunDescription
from envusers.core.secrets import as_stored
from envusers.core.settings import Settings
from envusers.harness.master.replay import Replay
from envusers.harness.master.user_checks import check_pool_sizes, check_user_class
from envusers.harness.run_config import RunConfig
from envusers.harness.sources import source_digest
from envusers.inputs.option_files import Files, inputs_for
from envusers.launch.bundled_server import BundledServers, server_arguments
from envusers.launch.limits import check_machine, raise_file_limit
from envusers.protocols.lone_session import find_reset_data
from envusers.protocols.registry import protocol_of
from envusers.transport.address import parse_address
from envusers.transport.target import Target
from envusers.workload.plans import make_template
from envusers.workload.schedule import choose_schedule

_ROWS_SENT_AHEAD = 1000
_VERSIONED = ("envusers", "locust", "gevent", "websocket-client", "websockets", "geventhttpclient")


class Setup:
    """One run, checked and ready to start. The constructor and `connect` raise SetupError if it cannot start."""

    def __init__(
        self, name: str, settings: Settings, files: Files, user_classes: Sequence[Any], *, timed: bool, steered: bool
    ) -> None:
        self.name = name
        self.user_classes = sorted(user_classes, key=lambda user_class: user_class.__name__)
        protocols = [protocol_of(user_class.client_class) for user_class in self.user_classes]
        if settings.official_client:
            settings = as_official(settings, [each.official_client for each in protocols if each.official_client])
        self.settings = settings
        self.seed = random.SystemRandom().randrange(10**9) if settings.seed is None else settings.seed
        self.thresholds = [] if settings.only_episode else parse_thresholds(settings.threshold)
        self.schedule = choose_schedule(settings, seed=self.seed, timed=timed, steered=steered)
        self.inputs = inputs_for(settings, files)
        unchanged = [name for name in files.notes if getattr(settings, name) == getattr(files.named_by, name)]
        self.notes = [note for name in unchanged for note in files.notes[name]]
        self.ca_pem = files.ca_pem
        self.templates = [
            make_template(user_class, settings, self.inputs, self.seed) for user_class in self.user_classes
        ]
        for user_class in self.user_classes:
            check_user_class(user_class, settings)
        self.notes += dict.fromkeys(
            f"envusers knows no official client for {each.title}, so --official-client changes nothing for it."
            for each in protocols
            if settings.official_client and each.official_client is None
        )
        self.episodes_per_user, *others = {settings.envs_per_user if each.batched else 1 for each in protocols}
        if others:
            raise SetupError("with --envs-per-user, vector users cannot share a run with others: run them apart")
        self.replay = Replay(files.rollouts, settings, self.user_classes) if files.rollouts else None
        self.notes += self.replay.notes() if self.replay else ()
        self.episode_command: str | None = None
        """The command that plays one episode of this run again, once `--only-episode N` is added to it."""
        self.fixtures = BundledServers()
        self.fixture_pids: set[int] = set()
        self.targets: dict[str, list[Target]] = {}
        self.users = 0
        self.processes = 1
        self._urls: dict[str, list[tuple[str, bool]]] = {}

    def connect(self, hosts: Mapping[str, str | None], users: int, processes: int, *, local: bool) -> None:
        """Find or start the server of each class. `hosts` gives Locust's host by class name.

        `local` says that all processes are on this machine. Otherwise each worker checks its own machine.
        """
        self.users, self.processes = users, processes
        self.schedule.check_size(users * self.episodes_per_user)
        if local:
            self.check_machine(users, processes)
        known: dict[tuple[type, str], Target] = {}
        for user_class in self.user_classes:
            name, client_class = user_class.__name__, user_class.client_class
            urls = split_list(self.settings.hosts) or ([host] if (host := (hosts[name] or "").strip()) else [])
            self._urls[name] = [(url, False) for url in urls] or [(self._start_fixture(user_class), True)]
            for url, _ in self._urls[name]:
                if (client_class, url) not in known:
                    target = known[client_class, url] = Target(parse_address(url), self.settings, self.ca_pem)
                    target.reach()
                    self.notes += [note for note in target.notes if note not in self.notes]
                    target.facts = client_class.inspect(target)
                    if not (self.inputs.reset_rows or user_class.reset_data or self.replay):
                        find_reset_data(client_class, target)
            self.targets[name] = [known[client_class, url] for url, _ in self._urls[name]]
        if self.settings.fixture and not self.fixture_pids:
            raise SetupError("--fixture is for the bundled server, which runs only when there is no host: drop one")
        self.check_users(users)
        if self.replay is not None:
            for user_class, template in zip(self.user_classes, self.templates, strict=True):
                target = self.targets[user_class.__name__][0]
                self.notes += self.replay.check_tools(user_class, target, dict(template.reset_rows[0]))

    def check_users(self, users: int) -> None:
        """Raises SetupError if the servers cannot take this many users."""
        for user_class in self.user_classes:
            check_pool_sizes(protocol_of(user_class.client_class), self.targets[user_class.__name__], users)

    def check_machine(self, users: int, processes: int) -> None:
        """Raises SetupError if these processes of this machine cannot hold this many users."""
        # Each class may have a server of its own.
        servers = len(split_list(self.settings.hosts)) or len(self.user_classes)
        sources = len(split_list(self.settings.source_addresses))
        check_machine(self.connections(users), processes, servers=servers, source_addresses=sources)

    def connections(self, users: int) -> int:
        each = max(protocol_of(user_class.client_class).connections for user_class in self.user_classes)
        return users * (each + self.settings.attach_session)

    def _start_fixture(self, user_class: Any) -> str:
        sizing = []
        # The kernel spreads connections unevenly over the server's workers, so each needs spare descriptors.
        if (workers := math.ceil(self.connections(self.users) / (0.85 * raise_file_limit()))) > 1:
            sizing += ["--workers", str(workers)]
        name, options = user_class.__name__, protocol_of(user_class.client_class).bundled_server
        protocol = options and options(self.users * self.episodes_per_user)
        fixture = self.fixtures.get(server_arguments(name, protocol, sizing, user_class.fixture, self.settings.fixture))
        self.fixture_pids.add(fixture.pid)
        return fixture.url

    def all_targets(self) -> list[Target]:
        """Return one target for each server."""
        return list({target.name: target for targets in self.targets.values() for target in targets}.values())

    @property
    def sends_episode_data(self) -> bool:
        """Whether workers get data with each episode, because there is too much to send it all at the start."""
        return self.replay is not None or len(self.inputs.reset_rows or ()) > _ROWS_SENT_AHEAD

    def episode_data(self, index: int, ordinal: int) -> tuple[Any, Any]:
        """Return the `reset_row` and `logged` of an episode's grant."""
        if self.replay is not None:
            return None, self.replay.episode_for(index, ordinal)
        rows = self.inputs.reset_rows or [{}]
        return rows[ordinal // self.settings.group_size % len(rows)], None

    def official_clients(self) -> dict[str, OfficialClient]:
        """Return the official client of each host whose protocol has one."""
        return {
            target.name: client
            for user_class in self.user_classes
            if (client := protocol_of(user_class.client_class).official_client)
            for target in self.targets[user_class.__name__]
        }

    def for_workers(self) -> RunConfig:
        rows = self.inputs.reset_rows
        return {
            "version": version("envusers"),
            "time": time.time(),
            "settings": self.settings.model_dump(),
            "seed": self.seed,
            "shape": self.schedule.shape,
            "inputs": vars(self.inputs) | {"reset_rows": rows and rows[:_ROWS_SENT_AHEAD]},
            "ca_pem": self.ca_pem,
            "connections": self.connections(self.users),
            "processes": self.processes,
            "sources": {user_class.__name__: source_digest(user_class) for user_class in self.user_classes},
            "servers": {
                name: [
                    {"url": url, "bundled": bundled, "facts": target.facts}
                    for (url, bundled), target in zip(urls, self.targets[name], strict=True)
                ]
                for name, urls in self._urls.items()
            },
        }

    def settings_without_secrets(self) -> dict[str, Any]:
        settings: dict[str, Any] = as_stored(self.settings.model_dump())
        return settings

    def describe(self, run_time_s: float | None) -> RunDescription:
        """The content of `run.json`."""
        plan = self.schedule.describe(self.users * self.episodes_per_user)
        return {
            "format": FORMAT,
            "name": self.name,
            "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "plan": plan + (f", for {run_time_s:g} s" if run_time_s else ""),
            "shape": self.schedule.shape,
            "seed": self.seed,
            "user_count": self.users,
            "run_time_s": run_time_s,
            "users": [
                {
                    "name": user_class.__name__,
                    "protocol": user_class.client_class.request_type,
                    "plan": self.replay.describe(template.describe_think()) if self.replay else template.describe(),
                    "hosts": [target.name for target in self.targets[user_class.__name__]],
                }
                for user_class, template in zip(self.user_classes, self.templates, strict=True)
            ],
            "bundled_server": bool(self.fixture_pids),
            "settings": self.settings_without_secrets(),
            "data_digest": self._data_digest(),
            "versions": {"python": platform.python_version(), **{name: version(name) for name in _VERSIONED}},
            "platform": f"{platform.system()} {platform.machine()}",
        }

    def _data_digest(self) -> str:
        """The digest tells whether two runs read the same data, whatever their files were called."""
        data = vars(self.inputs) | ({"replay": self.replay.store.summary.digest} if self.replay else {})
        return hashlib.sha256(orjson.dumps(data, option=orjson.OPT_SORT_KEYS)).hexdigest()[:8]
