"""The server under test. One object starts, reaches, inspects, samples and stops it, in a run or in a study."""

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import psutil

from envusers.analysis.stacks import Stacks
from envusers.core.errors import SetupError
from envusers.core.options import split_list
from envusers.core.secrets import secrets_in
from envusers.core.settings import Settings
from envusers.protocols.client import Client
from envusers.protocols.descriptor import Protocol
from envusers.protocols.detect import DETECT_TIMEOUT_S, Detector, explain_unknown
from envusers.protocols.python_env import PYTHON_ENV, PythonEnvClient
from envusers.protocols.registry import DEFAULT, protocols
from envusers.servers.cgroups import Cgroup
from envusers.servers.commands import PORT, Command, bundled_command, host_command, users_command
from envusers.servers.fleet import Fleet, count_replicas
from envusers.servers.owned import OwnedReplica
from envusers.servers.ports import free_port
from envusers.servers.remote import fetch_stacks
from envusers.servers.sample import MonitorError, TreeSample, combine
from envusers.servers.sources import TIMEOUT_S, Sources, is_here
from envusers.servers.stacks import TIMEOUT_S as STACKS_TIMEOUT_S
from envusers.servers.stacks import StacksUnavailable, record_stacks
from envusers.transport.address import parse_address
from envusers.transport.target import Target

SERVER_LOG = "server.log"

_ROWS_TO_MASK = 1000
_RESERVE_SHARE = 0.1
_NOT_READY = (None, 502, 503, 504)


@dataclass(frozen=True)
class Replica:
    """One address of the server. A load balancer may have several replicas behind it."""

    url: str
    """This may hold a token. `target.name` is safe to show."""
    target: Target
    owned: OwnedReplica | None = None
    """If envusers started it, this has its `pid`, and `kill`, `pause`, `resume` and `restart`."""


def open_server(
    settings: Settings,
    host: str | None,
    *,
    protocol: Protocol | None = None,
    users: int = 1,
    fixture: str | None = None,
    ca_pem: str | None = None,
    sent: object = None,
    directory: Path | None = None,
    watch: bool = True,
) -> "Server":
    """Start or reach the server that the options name. Use the result in `with`, or close it. Raises SetupError.

    With no host or command it is the bundled server for `protocol`, with room for `users`, and with the options
    `fixture` of the user class. The log of a server that is started goes to `directory`, without the secrets in
    `sent`, which is the reset data and the actions.
    A caller that will take no samples can save the search for the server's processes with `watch=False`.
    """
    server = Server(settings, ca_pem)
    protocol = protocol or (PYTHON_ENV if settings.env else None)
    command = command_for(settings, host, protocol or DEFAULT, users, fixture)
    try:
        if command is None:
            server.reach(split_list(settings.hosts) or [str(host).strip()])
        else:
            server.start(command, sent, directory)
        if watch:
            server.sources  # noqa: B018
    except BaseException:
        server.close()
        raise
    if protocol is not None or (server.is_bundled and "--env" not in (settings.fixture or "")):
        server.protocol = protocol or DEFAULT
    return server


def command_for(
    settings: Settings, host: str | None, protocol: Protocol, users: int, fixture: str | None
) -> Command | None:
    """The command that starts each replica. Returns None for a server that is running already."""
    host = (host or "").strip()
    # A host with a key is one that `Server.pin` has given to a run.
    if settings.env and "?key=" not in host:
        if host not in ("", settings.env):
            raise SetupError("--env names the env to test, and --host is about a server: drop one")
        return host_command(settings)
    if settings.server_command:
        return users_command(settings, host)
    if host or split_list(settings.hosts):
        return None
    return bundled_command(settings, protocol, users, fixture)


class Server:
    """Made by `open_server`. It needs no gevent, and under gevent it blocks only the greenlet."""

    def __init__(self, settings: Settings, ca_pem: str | None) -> None:
        self.settings = settings
        self.replicas: list[Replica] = []
        self.is_bundled = False
        self._ca_pem = ca_pem
        self._owned: list[OwnedReplica] = []
        self._inspected: dict[type[Client], list[Target]] = {}
        self._problem: str | None = None
        self._started_at: dict[str, float | None] = {}

    # Starting and stopping.

    def reach(self, urls: Sequence[str]) -> None:
        owned: Sequence[OwnedReplica | None] = self._owned or [None] * len(urls)
        self.replicas = [Replica(url, self._reached(url), each) for url, each in zip(urls, owned, strict=True)]

    def _reached(self, url: str) -> Target:
        target = Target(parse_address(url), self.settings, self._ca_pem)
        target.reach()
        return target

    def start(self, command: Command, sent: object, directory: Path | None) -> None:
        self.is_bundled = "envusers.server_fixture" in command.words and command.host is None
        of_host = Target(parse_address((command.host or "localhost").replace(PORT, "1")), self.settings, self._ca_pem)
        ports: set[int] = set()
        while len(ports) < (self.settings.replicas or 1):
            ports.add(free_port())
        timeout_s = self.settings.server_timeout
        replica = partial(OwnedReplica, secrets=of_host.secrets, timeout_s=timeout_s, answers=self._is_ready)
        self._owned = [replica(command, port if command.host else 0) for port in sorted(ports)]
        self.keep_logs(directory, sent)
        for each in self._owned:
            each.start()
        for each in self._owned:
            each.wait_until_ready()
        self.reach([each.url for each in self._owned])

    def _is_ready(self, url: str) -> bool:
        return Target(parse_address(url), self.settings, self._ca_pem).status_of("/health", 1.0) not in _NOT_READY

    def keep_logs(self, directory: Path | None, sent: object, first: int = 1) -> int:
        """Write the output of the replicas that we started to server.log, server-2.log and so on. Returns how many."""
        if self.is_bundled or not self._owned:
            return 0  # The bundled server logs nothing.
        sent = [_first_rows(sent), {"secrets": [*{*secrets_in(sent)}]}, self.settings.env_arguments]
        for number, each in enumerate(self._owned, first):
            each.keep_log(directory and directory / (SERVER_LOG if number == 1 else f"server-{number}.log"), sent)
        return len(self._owned)

    def close(self) -> None:
        for each in self._owned:
            each.ask_to_stop()
        for each in self._owned:
            each.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_owned(self) -> bool:
        return bool(self._owned)

    @property
    def pids(self) -> list[int]:
        """The root process of each replica that we started and that runs."""
        return [each.pid for each in self._owned if each.running]

    @property
    def targets(self) -> list[Target]:
        return [replica.target for replica in self.replicas]

    def pin(self, settings: Settings) -> tuple[str | None, Settings]:
        """Return the host and the settings that point a run at this server, so that the run starts none of its own."""
        urls = [replica.url for replica in self.replicas]
        changes = {"server_command": None, "fixture": None, "hosts": ",".join(urls) if len(urls) > 1 else None}
        replicas = {"replicas": count} if (count := self.fleet.count or 0) > 1 else {}
        pids = {"server_pid": self.pids} if self._owned and not settings.server_pid else {}
        return urls[0] if len(urls) == 1 else None, settings.model_copy(update=changes | replicas | pids)

    # What it is.

    @cached_property
    def fleet(self) -> Fleet:
        """How many replicas there are. Finding that out may take a few dozen requests."""
        if self._owned:
            return Fleet(len(self._owned), f"envusers started {len(self._owned)}")
        return count_replicas(self.settings.replicas, self.targets, self.sources)

    def detector(self, *, opens_sessions: bool = False) -> Detector:
        given = "connect_timeout" in self.settings.model_fields_set
        timeout_s = self.settings.connect_timeout if given else DETECT_TIMEOUT_S
        return Detector(self.targets[0], timeout_s, opens_sessions=opens_sessions)

    @cached_property
    def protocol(self) -> Protocol | None:
        """What the first replica speaks, or None if that is unknown. Assign to it if a locustfile has decided that.

        Raises SetupError for a server with an API of its own, since no built-in protocol is then worth trying.
        """
        found = (detector := self.detector()).detect(protocols().values())
        if any(row["code"] == "own_api" for row in detector.seen):
            raise SetupError(" ".join(explain_unknown(detector.seen)))
        return found

    def inspect(self, client_class: type[Client]) -> list[Target]:
        """Return a target for each replica, with the facts that this client has learnt. Raises SetupError."""
        if self.settings.env and not issubclass(client_class, PythonEnvClient):
            raise SetupError("--env needs users that subclass PythonEnvUser: change the locustfile, or name none")
        if client_class not in self._inspected:
            targets = [self._reached(replica.url) for replica in self.replicas] if self._inspected else self.targets
            for target in targets:
                target.facts = client_class.inspect(target)
            self._inspected[client_class] = targets
        return self._inspected[client_class]

    # How it is doing.

    def answers(self, timeout_s: float = TIMEOUT_S) -> bool:
        """Whether every address answers an HTTP request in time. A proxy's 502 to 504 is not the server's answer."""
        return all(target.status_of("/health", timeout_s) not in _NOT_READY for target in self.targets)

    def refusing(self) -> list[str]:
        """The names of the addresses that refuse connections. A server that is only overloaded lets them wait."""
        return [target.name for target in self.targets if _refuses_connections(target)]

    def exits(self) -> list[str]:
        """A sentence for each replica that we started and that has exited."""
        see = "" if self.is_bundled else f": see {SERVER_LOG}"
        gone = [each.target.name for each in self.replicas if each.owned and not each.owned.running]
        return [f"The server at {name} exited during the run{see}." for name in gone]

    def sessions(self) -> tuple[int | None, int | None]:
        """The open sessions and the most there may be, as far as `/stats` says."""
        if (self.fleet.count or 0) > len(self.replicas):
            return None, None  # Behind a load balancer, the answer would be that of just one replica.
        answers = [target.get_json("/stats", TIMEOUT_S) for target in self.targets]

        def total(key: str) -> int | None:
            counts = [answer[key] for answer in answers if isinstance(answer, dict) and type(answer.get(key)) is int]
            return sum(counts) if len(counts) == len(answers) else None

        return total("total_sessions"), total("max_sessions")

    @cached_property
    def sources(self) -> Sources:
        """The first use finds the server's processes, and raises SetupError for a wrong pid or source."""
        sources = Sources(self.settings, self.targets, self.pids, self._ca_pem, counts_workers=True)
        self._started_at = {each.name: each.started_at for one in sources.first.values() for each in one.replicas}
        for replica in sources.local.replicas if sources.local else ():
            self._started_at[replica.name] = replica.started_at
        return sources

    @cached_property
    def is_local(self) -> bool:
        return all(map(is_here, self.targets))

    def sample(self, *, fresh: bool = False) -> TreeSample | None:
        """Returns None if the server cannot be watched, and `unwatched` then says why.

        Unless `fresh`, it may be `sources.interval_s` old. With --prometheus, a fresh one waits for the next scrape.
        """
        sample = self._read(fresh)
        return sample if sample and sample.rss_bytes is not None else None

    def _read(self, fresh: bool) -> TreeSample | None:
        sources, samples, self._problem = self.sources, [], None
        for option, read in sources.remote.items():
            try:
                samples.append(read(fresh))
            except MonitorError as error:
                self._problem = f"{option} gave no sample: {error}"
                return None
        return combine([*samples, sources.local.sample()] if sources.local else samples)

    @property
    def unwatched(self) -> str:
        """A clause that says why `sample` has returned None, with the remedy."""
        sources = self.sources
        if sources.local and any(process["proxy"] for process in sources.local.tree.watched):
            return "a proxy listens on its port: give --server-pid or --server-metrics for each replica behind it"
        if sources.unseen:
            return sources.unseen[1]
        return self._problem or "its processes have exited, or may not be read: check --server-pid"

    def replaced(self) -> list[str]:
        """The names of the replicas whose processes have been replaced since it was opened."""
        sample = self._read(fresh=self.sources.interval_s <= 1)
        now = {each.name: each.started_at for each in sample.replicas if each.started_at} if sample else {}
        # Kubernetes gives the successor of a pod another name.
        renamed = bool(now.keys() - self._started_at.keys())
        return [name for name, at in self._started_at.items() if at and now.get(name, None if renamed else at) != at]

    def stacks(self) -> Stacks:
        """Record the Python stacks for two seconds. Raises StacksUnavailable, whose text gives the cause."""
        stacks, local = Stacks(), self.sources.local
        try:
            for url in self.settings.monitor_url:
                stacks.add(fetch_stacks(url, 2 * STACKS_TIMEOUT_S))
        except MonitorError as error:
            raise StacksUnavailable(str(error)) from None
        if local or not self.settings.monitor_url:
            stacks.add(record_stacks(local.sample().watched if local else ())[0])
        return stacks

    def where_it_waits(self) -> str | None:
        """The line at which most threads of a frozen server stand, as `FILE:LINE in FUNCTION`. None if unknown."""
        with suppress(StacksUnavailable):
            return self.stacks().commonest_place()
        return None

    def spare_bytes(self) -> float | None:
        """What the server may still take, leaving a tenth of its machine's memory and of its cgroup's limit."""
        if self.is_local and not self.sources.remote:
            return self._spare_here()
        sample, spare = self._read(fresh=False) or TreeSample(), [self._spare_here()] if self.is_local else []
        if sample.system_available_bytes is not None and sample.system_memory_percent is not None:
            total = sample.system_available_bytes / max(0.001, 1 - sample.system_memory_percent / 100)
            spare.append(sample.system_available_bytes - _RESERVE_SHARE * total)
        if sample.memory_limit_bytes is not None and sample.memory_spare_bytes is not None:
            spare.append(sample.memory_spare_bytes - _RESERVE_SHARE * sample.memory_limit_bytes)
        return min(spare, default=None)

    def memory_is_short(self) -> bool:
        """Whether a server on this machine is nearly out of memory. This is cheap enough to call ten times a second."""
        return self.is_local and self._spare_here() < 0

    @cached_property
    def _cgroups(self) -> list[Cgroup]:
        return (self.sources.local.tree.cgroups if self.sources.local else []) or [Cgroup(os.getpid())]

    def _spare_here(self) -> float:
        memory = psutil.virtual_memory()
        room = [(memory.total, memory.total - memory.available)]
        room += [each for group in self._cgroups for each in group.memory_room()]
        return min(limit * (1 - _RESERVE_SHARE) - used for limit, used in room)


def _first_rows(data: object) -> object:
    """A keeper would be slow to take in a whole data set, and masks only its most frequent values anyway."""
    return [_first_rows(item) for item in data[:_ROWS_TO_MASK]] if isinstance(data, list | tuple) else data


def _refuses_connections(target: Target) -> bool:
    family, address = target.endpoint
    with socket.socket(family) as probe:
        probe.settimeout(DETECT_TIMEOUT_S)
        return probe.connect_ex(address) == errno.ECONNREFUSED
