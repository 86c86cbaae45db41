"""Everything that happens before any load: options and files are checked, and the servers found or started."""

import hashlib
import platform
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from envusers.analysis.replicas import ReplicaTotals
from envusers.analysis.thresholds import parse_thresholds
from envusers.core.errors import SetupError
from envusers.core.official_client import OfficialClient, as_official
from envusers.core.options import split_list
from envusers.core.records import EXPECTED_REWARD
from envusers.core.results import FORMAT, RunDescription
from envusers.core.secrets import as_stored
from envusers.core.settings import Settings
from envusers.core.versions import RECORDED, version
from envusers.harness.master.replay import Replay
from envusers.harness.master.user_checks import check_pool_sizes, check_user_class
from envusers.harness.run_config import RunConfig
from envusers.harness.sources import source_digest
from envusers.inputs.option_files import Files, inputs_for
from envusers.launch.limits import check_machine
from envusers.protocols.lone_session import find_reset_data
from envusers.protocols.registry import protocol_of
from envusers.runs.directory import RUN
from envusers.servers.server import Server, command_for, open_server
from envusers.transport.target import Target
from envusers.workload.plans import make_template, new_seed
from envusers.workload.schedule import choose_schedule

_ROWS_SENT_AHEAD = 1000

started_for_detection: list[Server] = []
"""A server that had to be started before the locustfile could be chosen. The first run takes it over."""


class PreparedRun:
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
        self.seed = new_seed() if settings.seed is None else settings.seed
        self.thresholds = [] if settings.only_episode else parse_thresholds(settings.threshold)
        self.schedule = choose_schedule(settings, seed=self.seed, timed=timed, steered=steered)
        self._files = files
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
        self.servers: dict[str, Server] = {}
        """The server of each user class. Classes that name the same one share it."""
        self.targets: dict[str, list[Target]] = {}
        self.users = 0
        self.processes = 1

    def connect(self, hosts: Mapping[str, str | None], users: int, processes: int, *, local: bool) -> None:
        """Find or start the server of each class. `hosts` gives Locust's host by class name.

        `local` says that all processes are on this machine. Otherwise each worker checks its own machine.
        """
        self.users, self.processes = users, processes
        self.schedule.check_size(users * self.episodes_per_user)
        if local:
            self.check_machine(users, processes)
        known: dict[object, Server] = {}
        for user_class in self.user_classes:
            name, protocol = user_class.__name__, protocol_of(user_class.client_class)
            key = command_for(self.settings, hosts[name], protocol, users, user_class.fixture) or hosts[name]
            if key not in known:
                known[key] = self._open_server(user_class, hosts[name])
            self.servers[name] = known[key]
            self.targets[name] = known[key].inspect(user_class.client_class)
            self.notes += [note for each in self.targets[name] for note in each.notes if note not in self.notes]
            if not (self.inputs.reset_rows or user_class.reset_data or self.replay):
                for target in self.targets[name]:
                    find_reset_data(user_class.client_class, target)
        if self.settings.fixture and not self.has_bundled_server:
            raise SetupError("--fixture is for the bundled server, which runs only when there is no host: drop one")
        if local:
            # Only now is the dialect known, and a dialect may need more connections.
            self.check_machine(users, processes)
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
        return max(
            protocol_of(each.client_class).connections_for(users, self.settings, self.targets.get(each.__name__, ()))
            for each in self.user_classes
        )

    def _open_server(self, user_class: Any, host: str | None) -> Server:
        if started_for_detection:
            return started_for_detection.pop()
        return open_server(
            self.settings,
            host,
            protocol=protocol_of(user_class.client_class),
            users=self.users,
            fixture=user_class.fixture,
            ca_pem=self.ca_pem,
            sent=self._sent(),
            directory=self._waiting_directory(),
            watch=False,
        )

    def _sent(self) -> object:
        return [self._files.sent(), self.inputs.action_rows, *(template.reset_rows for template in self.templates)]

    def _waiting_directory(self) -> Path | None:
        """If --out exists and holds no run, it gets the log even of a server that fails to start."""
        out = Path(self.settings.out).expanduser() if self.settings.out else None
        return out if out and out.is_dir() and not (out / RUN).exists() else None

    def all_servers(self) -> list[Server]:
        return list(dict.fromkeys(self.servers.values()))

    @property
    def has_bundled_server(self) -> bool:
        return any(server.is_bundled for server in self.servers.values())

    def replica_totals(self) -> ReplicaTotals:
        targets = self.all_targets() if not self.settings.replica_header else []
        hosts = {target.name: target.address.netloc + target.address.path.removesuffix("/mcp") for target in targets}
        return ReplicaTotals(
            self.settings.replicas,
            self.users * self.episodes_per_user,
            hosts if len(hosts) > 1 else {},
            several_servers=len(self.all_servers()) > 1,
        )

    def keep_server_logs(self, directory: Path) -> None:
        logs = 0
        for server in self.all_servers():
            logs += server.keep_logs(directory, self._sent(), logs + 1)

    def stop_servers(self) -> None:
        for server in self.all_servers():
            server.close()

    def all_targets(self) -> list[Target]:
        """Return one target for each server."""
        return list({target.name: target for targets in self.targets.values() for target in targets}.values())

    @property
    def has_expected_rewards(self) -> bool:
        rows = (row for template in self.templates for row in template.reset_rows)
        return bool(self.settings.env) and any(EXPECTED_REWARD in row for row in rows)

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
                    {"url": replica.url, "bundled": server.is_bundled, "facts": target.facts}
                    for replica, target in zip(server.replicas, self.targets[name], strict=True)
                ]
                for name, server in self.servers.items()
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
            "bundled_server": self.has_bundled_server,
            "settings": self.settings_without_secrets(),
            "data_digest": self._data_digest(),
            "versions": {"python": platform.python_version(), **{name: version(name) for name in RECORDED}},
            "platform": f"{platform.system()} {platform.machine()}",
        }

    def _data_digest(self) -> str:
        """The digest tells whether two runs read the same data, whatever their files were called."""
        data = vars(self.inputs) | ({"replay": self.replay.store.summary.digest} if self.replay else {})
        return hashlib.sha256(orjson.dumps(data, option=orjson.OPT_SORT_KEYS)).hexdigest()[:8]
