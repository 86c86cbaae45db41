"""Finds or starts a study's server, and starts the study's runs."""

import contextlib
import copy
import math
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, Self

from envusers.core.errors import SetupError
from envusers.core.options import split_list
from envusers.core.secrets import hide, secrets_in, worth_hiding
from envusers.launch.child import ChildRun, run_child
from envusers.launch.command import LOCUSTFILES, find_locustfile, path_of_module
from envusers.launch.locustfile import UserClass, user_classes
from envusers.protocols.descriptor import Protocol, Traits
from envusers.protocols.detect import DETECT_TIMEOUT_S, Detector
from envusers.protocols.registry import DEFAULT, protocol_named, protocols
from envusers.servers.server import Server, command_for, open_server
from envusers.studies.options import EMPTY_HOST, RunArguments, StudyOptions
from envusers.studies.workload import as_replayed
from envusers.transport.target import Target
from envusers.workload.tools import describe_left_out

_LEAST_RUN_START_S = 1.0


class CutShort(Exception):
    """The study cannot go on, and reports what it has. The text says why, as a clause."""


class _PartLimits(NamedTuple):
    most_sessions: int
    guard: Callable[[], None] | None


class Launcher:
    """Starts the runs of a study. Its methods raise SetupError for a mistake of the user's."""

    directory: Path
    """The study's directory. Each run has a folder in it."""

    def __init__(
        self,
        command: str,
        options: StudyOptions,
        locustfile: str | None,
        arguments: RunArguments,
        say: Callable[[str], None],
    ) -> None:
        self.arguments = arguments
        self.settings = arguments.settings
        self.host = options.host or arguments.value_of("--host")
        if self.host is not None and not self.host.strip():
            raise SetupError(EMPTY_HOST)
        if not locustfile and (late := arguments.late_locustfile):
            raise SetupError(f"name the locustfile before the options, as in `envusers {command} {late} ...`")
        self.given_locustfile = locustfile = locustfile or arguments.configured_locustfile
        """The name or path that the user gave, if any."""
        self.locustfile = find_locustfile(locustfile or LOCUSTFILES[0])
        self.detected = False
        """Whether `locustfile` already follows from the server's protocol."""
        self.targets: list[Target] = []
        """The servers, for requests beside the load."""
        self.bundled = False
        self.warnings: dict[str, str] = {}
        """The first message of each warning code in the runs so far."""
        self.tools_left_out: set[str] = set()
        """The tools that the generated calls of any run have left out, because they may destroy data."""
        self._starts_s: list[float] = []
        self.run_directories: list[Path] = []
        self.server_lost: str | None = None
        """A sentence that says when the server stopped listening, if it did."""
        self.command = command
        """The study's name, which is also that of its package."""
        self._options, self._say = options, say
        self._server_options: list[str] = []
        self._classes: dict[str, list[UserClass]] = {}
        self._deadline = time.monotonic() + (options.time_limit or math.inf)
        self._part: _PartLimits | None = None

    def for_part(
        self, name: str, arguments: RunArguments, limit_s: float, most_sessions: int, guard: Callable[[], None] | None
    ) -> Self:
        """Return a launcher for one part of a larger study, on the same servers and in the folder `name`.

        Its runs open at most `most_sessions`, and always shorten long episodes. `guard` is called ten times a second
        during them, and may raise CutShort.
        """
        part = copy.copy(self)
        part.directory, part.arguments, part.settings = self.directory / name, arguments, arguments.settings
        part.warnings, part._deadline = {}, time.monotonic() + limit_s
        part._part, part._say = _PartLimits(most_sessions, guard), lambda line: self._say(textwrap.indent(line, "  "))
        if part.directory.is_file() or any(part.directory.glob("*")):
            raise SetupError(f"{str(part.directory)!r} is in use, and is never overwritten: choose another --out")
        part.directory.mkdir(exist_ok=True)
        return part

    @property
    def run_start_s(self) -> float:
        """How long a run takes apart from its load, going by the latest runs."""
        return max([_LEAST_RUN_START_S, *self._starts_s[-3:]])

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @contextlib.contextmanager
    def servers(self, users: int) -> Iterator[None]:
        """Reach the user's servers, or run the bundled one with room for `users` users until the block ends."""
        with self._open_server(users) as self.server:
            self.targets, self.bundled = self.server.targets, self.server.is_bundled
            host, pinned = self.server.pin(self.settings)
            self._server_options = ["--host", host] if host else ["--hosts", str(pinned.hosts)]
            if self.server.is_owned:
                pids = [] if self.settings.server_pid else self.server.pids
                self._server_options += ["--fixture=", "--server-command=", *(f"--server-pid={pid}" for pid in pids)]
            yield

    def detect(self, detector: Detector | None = None) -> Protocol | None:
        """Ask the first server what it speaks, and play that protocol's locustfile from now on."""
        found = (detector or self.detector(opens_sessions=False)).detect(protocols().values())
        if found is not None:
            self.locustfile = path_of_module(found.locustfile)
        return found

    def detector(self, *, opens_sessions: bool = True) -> Detector:
        gave_timeout = self.arguments.gave("--connect-timeout")
        timeout_s = self.settings.connect_timeout if gave_timeout else DETECT_TIMEOUT_S
        return Detector(self.targets[0], timeout_s, opens_sessions=opens_sessions)

    def choose_locustfile(self) -> None:
        """Detect the protocol if the user gave a host and no locustfile, and say what was found."""
        if self.given_locustfile or self.detected or (self.bundled and "--env" not in (self._options.fixture or "")):
            return
        if found := self.detect():
            self.say(f"The server speaks {found.title}.")
        else:
            self.say(f"The server's protocol was not recognised, so the study tries {DEFAULT.title}.")

    @property
    def has_own_tasks(self) -> bool:
        """Whether the user said what an episode does, so that the study must not choose calls by itself."""
        return bool(self.given_locustfile or self.settings.replay)

    @property
    def classes(self) -> list[UserClass]:
        """The locustfile's classes. With --replay, they have the turns and think times of the logs."""
        if self.locustfile not in self._classes:
            classes = user_classes(self.locustfile, self.settings)
            if logs := self.arguments.files.rollouts:
                classes = [as_replayed(user, logs, self.settings) for user in classes]
            self._classes[self.locustfile] = classes
        return self._classes[self.locustfile]

    @property
    def protocol(self) -> Protocol:
        """The protocol of the locustfile's users."""
        keys = sorted({user_class.protocol for user_class in self.classes})
        if len(keys) > 1:
            raise SetupError(f"{self.command} asks about one protocol, and these users speak {' and '.join(keys)}")
        return protocol_named(keys[0])

    @cached_property
    def traits(self) -> Traits:
        """What the first server can do. Choose the locustfile before using this."""
        target = self.targets[0]
        target.facts = self.protocol.client.inspect(target)
        return self.protocol.traits(target)

    @property
    def episodes_per_user(self) -> int:
        return self.settings.envs_per_user if self.protocol.batched else 1

    def short_episodes(self, turns: tuple[int, int], think_s: tuple[float, float]) -> list[object]:
        """Options for these turns and think times, unless the user has set some or the locustfile has fewer turns.

        A logged episode keeps its turns, and also its think times if they are that short already.
        """
        options: list[object] = []
        if self.settings.replay and all(user.think_long_s <= think_s[1] for user in self.classes):
            return options
        many_turns = not self.settings.replay and any(user.most_turns > turns[1] for user in self.classes)
        long_thinks = any(user.think_mean_s > think_s[1] for user in self.classes)
        if many_turns and (self._part or not self.arguments.gave("--min-turns", "--max-turns")):
            options += ["--min-turns", turns[0], "--max-turns", turns[1]]
        if (self._part and long_thinks) or not self.arguments.gave("--think", "--think-min", "--think-max"):
            options += [*["--think="] * bool(self.settings.think), "--think-min", think_s[0], "--think-max", think_s[1]]
        return options

    def with_probe(self) -> str:
        """The locustfile followed by the study's `probe.py`, which adapts its users to the study."""
        return f"{self.locustfile},{files(f'envusers.studies.{self.command}') / 'probe.py'}"

    def run(
        self,
        name: str,
        *options: object,
        locustfile: str | None = None,
        limit_s: float = math.inf,
        should_stop: Callable[[], bool] | None = None,
        env: Mapping[str, str] = {},
        label: str | None = None,
        keep_warnings: Callable[[dict[str, Any]], bool] = lambda summary: True,
    ) -> ChildRun:
        """Play one run in the folder `name`. Raises CutShort at the study's time limit, or if the server is gone.

        `options` override the user's. `limit_s`, `should_stop` and `env` are as for `run_child`. `label` names the
        run in messages. The run's warnings become the study's, unless `keep_warnings` refuses its summary.
        """

        def must_stop() -> bool:
            if self._part and self._part.guard:
                self._part.guard()
            return should_stop is not None and should_stop()

        if self.server_lost:
            raise CutShort("the server went away")
        if (left_s := self.seconds_left) > 0:
            words = [*self.arguments.words, *self._server_options, *self._within_limits(list(map(str, options)))]
            argv = [locustfile or self.locustfile, *words]
            # Warnings fail the study as a whole, and must not change the outcome of one of its runs.
            env = {**env, "LOCUST_STRICT": "false"}
            self.run_directories.append(self.directory / name)
            began = time.monotonic()
            run = run_child(argv, self.directory / name, limit_s=min(limit_s, left_s), should_stop=must_stop, env=env)
            if run.summary and run.could_not_start:
                raise SetupError(run.summary["reasons"][0])
            if run.summary and not self.tools_left_out.issuperset(run.summary["tools_left_out"]):
                self.tools_left_out.update(run.summary["tools_left_out"])
                self.say(describe_left_out(self.tools_left_out))
            # A run that lingers waits on purpose after its load, and that wait is no cost of starting a run.
            if run.summary and "--linger" not in options:
                self._starts_s.append(time.monotonic() - began - run.summary["wall_s"])
            self._keep_warnings(run, keep_warnings)
            self._look_for_lost_server(run, label or f"the run {name!r}")
            if not run.stopped or self.seconds_left > 0:
                return run
        if self._part:
            raise CutShort("the part's share of --time-limit was used up")
        raise CutShort(f"--time-limit {self._options.time_limit:g} s was reached")

    def say(self, line: str) -> None:
        """Show a line of progress."""
        self._say(self.without_secrets(line))

    def without_secrets(self, data: Any) -> Any:
        of_targets = (secret for target in self.targets for secret in target.secrets)
        return hide(data, worth_hiding([*self._secrets_in_files, *of_targets]))

    @cached_property
    def _secrets_in_files(self) -> set[str]:
        inputs = self.arguments.files.inputs
        return set(secrets_in([inputs.reset_rows, inputs.action_rows]))

    def _within_limits(self, options: list[str]) -> list[str]:
        """Lower the number of users, if the run is for a part that may not open so many sessions."""
        if self._part is None:
            return options
        most = max(1, self._part.most_sessions // self.episodes_per_user)
        pairs = zip(["", *options], options, strict=False)
        return [str(min(int(word), most)) if before in ("-u", "--users") else word for before, word in pairs]

    def _keep_warnings(self, run: ChildRun, wanted: Callable[[dict[str, Any]], bool]) -> None:
        for warning in run.summary.get("warnings", ()) if run.summary and wanted(run.summary) else ():
            # A study stops runs on purpose, and says so itself when it was cut short.
            if warning["code"] != "stopped_early":
                self.warnings.setdefault(warning["code"], warning["message"])

    def _look_for_lost_server(self, run: ChildRun, label: str) -> None:
        if run.summary is not None and not run.summary["episodes"]["failed"]:
            return
        for name in self.server.refusing():
            when = "before" if run.summary is None else "during"
            self.server_lost = f"The server went away {when} {label}: {name} no longer accepts connections."

    def _hosts(self) -> list[str]:
        hosts = split_list(self.settings.hosts)
        if not hosts and self.arguments.value_of("--hosts") is not None:
            raise SetupError(EMPTY_HOST.replace("--host", "--hosts"))
        if not hosts and self.host:
            hosts = [self.host]
        hosts = hosts or sorted({user_class.host for user_class in self.classes if user_class.host})
        if hosts and self._options.fixture:
            raise SetupError("--fixture is for the bundled server, which runs only when there is no host: drop one")
        return hosts

    def _open_server(self, users: int) -> Server:
        hosts, protocol, fixture = self._hosts(), None, None
        changes = {"fixture": self._options.fixture or self.settings.fixture, "hosts": ",".join(hosts) or None}
        settings = self.settings.model_copy(update=changes)
        if not hosts and not settings.server_command:
            played = [(protocol_named(user.protocol), user.fixture) for user in self.classes]
            if len({command_for(settings, None, each, users, options) for each, options in played}) > 1:
                raise SetupError(f"these users need different bundled servers, and {self.command} asks about one")
            protocol, fixture = played[0]
        ca_pem = self.arguments.files.ca_pem
        return open_server(settings, self.host, protocol=protocol, users=users, fixture=fixture, ca_pem=ca_pem)
