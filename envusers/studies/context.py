"""What a study works with: the user's workload, the server, a time limit, and a way to play runs."""

import contextlib
import copy
import math
import shutil
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from envusers.core.errors import SetupError
from envusers.core.findings import Finding, finding
from envusers.core.options import split_list
from envusers.core.secrets import hide, secrets_in, worth_hiding
from envusers.core.text import counted, duration
from envusers.launch.handle import PlayedRun, RunHandle
from envusers.launch.locustfiles import path_of_module
from envusers.launch.spec import RunSpec, UserClass
from envusers.protocols import descriptor
from envusers.protocols.registry import DEFAULT, protocol_named
from envusers.runs.page import share_chart_library
from envusers.servers.server import Server, command_for, open_server
from envusers.transport.target import Target
from envusers.workload.tools import describe_left_out

INTERRUPTED = "it was interrupted"

_RESTART_S = 10.0
_POLL_S = 0.1
_FULL_DISK_BYTES = 2**16
_LEAST_RUN_START_S = 0.3

Watch = Callable[[RunHandle], object]
"""This is called on each event of a run, and ten times a second. It may release the run, or stop it."""
Keep = Callable[[Finding], bool]


class CutShort(Exception):
    """The study cannot go on, and reports what it has. The text says why, as a clause."""


class RunNotPlayed(CutShort):
    """A run could not start, or died without results. If it was the study's first, the study cannot start."""

    def __init__(self, error: SetupError) -> None:
        super().__init__(f"a run ended without results ({error})")
        self.error = error


class Player(Protocol):
    """This is a `WarmProcess`, except in tests."""

    def user_classes(self, spec: RunSpec) -> list[UserClass]: ...

    def start(self, spec: RunSpec, directory: Path, *, chart_library: Path | None) -> RunHandle: ...


def is_warning(found: Finding) -> bool:
    """A study stops runs on purpose, and says so itself when it was cut short."""
    return found["severity"] == "warning" and found["code"] != "stopped_early"


def is_about_server(found: Finding) -> bool:
    """Whether a finding of a run holds although the run was stopped on purpose."""
    return found["severity"] != "note" and found["code"] not in ("stopped_early", "nothing_measured")


@dataclass
class _WholeStudy:
    """What the parts of a study share. They may play in several threads."""

    directory: Path = Path()
    stop: threading.Event = field(default_factory=threading.Event)
    stop_reason: str | None = None
    handles: list[RunHandle] = field(default_factory=list)
    starts_s: list[float] = field(default_factory=list)
    classes: dict[object, list[UserClass]] = field(default_factory=dict)
    tools_left_out: set[str] = field(default_factory=set)
    server_findings: dict[str, Finding] = field(default_factory=dict)
    beside: dict[str, int] = field(default_factory=dict)
    """The sessions of each part that is playing in the background."""
    shortened: bool = False
    """Whether `short_episodes` has replaced the user's turns or think times."""
    played: bool = False
    """Whether any run has given results."""
    checkpoint: Callable[[], None] = lambda: None


class Context:
    """Whatever ends a study early lets the run under way return with `stopped` set. The next call raises CutShort."""

    server: Server

    def __init__(self, spec: RunSpec, player: Player, say: Callable[[str], None], limit_s: float | None) -> None:
        self.asked = spec
        """The spec as the user gave it."""
        self.spec = spec
        """The user's workload, pointed at the server. A study plays changed copies of it."""
        self.targets: list[Target] = []
        self.is_bundled = False
        self.directory = Path()
        self.findings: list[Finding] = []
        """The findings of the runs so far that the study has kept."""
        self.cut_short: str | None = None
        self.guard: Callable[[RunHandle], str | None] = lambda run: None
        """This is called like a `Watch` for every run. A clause that it returns cuts the study short."""
        self.expects_restarts = False
        """Set this in a study that disturbs the server on purpose."""
        self.whole = _WholeStudy()
        self._player, self._say, self._prefix = player, say, ""
        self._deadline = time.monotonic() + (limit_s or math.inf)
        self._late = f"--time-limit {limit_s or 0:g} s was reached"
        self._sent = spec.files.sent()
        self._secrets = set(secrets_in([self._sent, spec.settings.env_arguments]))

    # The server and the workload.

    @contextlib.contextmanager
    def serving(self, users: int) -> Iterator[None]:
        """Reach the server of `spec`, or start it with room for `users` until the block ends. Raises SetupError."""
        spec, host, settings = self.spec, self.spec.host, self.spec.settings
        known = protocol_named(self.classes[0].protocol) if spec.locustfile else None
        fixtures = {user.fixture for user in self.classes} if known else {None}
        if known and not (host or settings.hosts):
            hosts = sorted({user.host for user in self.classes if user.host})
            if len(hosts) == 1:
                host = hosts[0]
            else:
                settings = spec.changed(hosts=",".join(hosts)).settings
        if settings.fixture and (host or split_list(settings.hosts)):
            raise SetupError("--fixture is for the bundled server, which runs only when there is no host: drop one")
        if len({command_for(settings, host, known or DEFAULT, users, each) for each in fixtures}) > 1:
            raise SetupError("these users need different bundled servers, and a study asks about one")
        files = spec.files
        with open_server(
            settings, host, protocol=known, users=users, fixture=fixtures.pop(), ca_pem=files.ca_pem
        ) as it:
            self.server, (host, settings) = it, it.pin(settings)
            self.spec, self.targets, self.is_bundled = (
                spec.changed(host=host, settings=settings),
                it.targets,
                it.is_bundled,
            )
            self._secrets |= {secret for target in it.targets for secret in target.secrets}
            yield

    def keep_server_logs(self) -> None:
        """Write the output of a server that envusers has started to the directory."""
        self.server.keep_logs(self.directory, self._sent)

    def choose_locustfile(self) -> None:
        """If the user named no locustfile, take that of the protocol that the server speaks."""
        if self.spec.locustfile is None:
            if (found := self.server.protocol) is None:
                self.say(f"The server's protocol was not recognised, so the study tries {DEFAULT.title}.")
            elif not (self.server.is_bundled or self.spec.settings.env):
                self.say(f"The server speaks {found.title}.")
            self.spec = self.spec.changed(locustfile=path_of_module((found or DEFAULT).locustfile))

    @property
    def has_own_tasks(self) -> bool:
        """Whether the user said what an episode does, so that the study must not choose calls by itself."""
        return bool(self.asked.locustfile or self.spec.settings.replay)

    @property
    def classes(self) -> list[UserClass]:
        """The classes that play. With --replay, they have the turns and think times of the logs."""
        self.choose_locustfile()
        if (key := (self.spec.locustfile, self.spec.class_names)) not in self.whole.classes:
            self.whole.classes[key] = self._player.user_classes(self.spec)
        return self.whole.classes[key]

    @property
    def protocol(self) -> descriptor.Protocol:
        """The protocol of the classes. Raises SetupError if they have several."""
        first, *others = sorted({user.protocol for user in self.classes})
        if others:
            raise SetupError(f"a study asks about one protocol, and these users speak {' and '.join([first, *others])}")
        return protocol_named(first)

    @property
    def traits(self) -> descriptor.Traits:
        return self.protocol.traits(self.server.inspect(self.protocol.client)[0])

    @property
    def episodes_per_user(self) -> int:
        return self.spec.settings.envs_per_user if self.protocol.batched else 1

    def describe_workload(self) -> str | None:
        """Say what the user's episodes are like, if that is known without loading the locustfile now."""
        logs = self.spec.files.rollouts
        described = (
            f"{user.name}: up to {counted(user.most_turns, 'turn')}, "
            f"with a mean think time of {duration(user.think_mean_s * 1000)}"
            for user in next(reversed(self.whole.classes.values()), ())
        )
        text = "; ".join([*described, *([counted(len(logs), "logged episode")] if logs else [])])
        return f"{text} (before the study changed turns or think times)" if self.whole.shortened else text or None

    def whole_groups(self, users: int) -> int:
        """The most users, up to `users`, whose episodes make whole groups. It is at least enough for one group."""
        step = math.lcm(self.spec.settings.group_size, self.episodes_per_user) // self.episodes_per_user
        return max(step, users - users % step)

    def short_episodes(self, turns: tuple[int, int], think_s: tuple[float, float], *, always: bool = False) -> RunSpec:
        """The spec with these turns and think times, unless the user has set some or the locustfile has fewer turns.

        A logged episode keeps its turns, and also its think times if they are that short already. With `always`, the
        user's own options are overridden too if they ask for more.
        """
        classes, spec = self.classes, self.spec
        if spec.settings.replay and all(user.think_long_s <= think_s[1] for user in classes):
            return spec
        most_turns = max(user.most_turns for user in classes)
        many_turns = not spec.settings.replay and min(most_turns, spec.settings.max_turns or most_turns) > turns[1]
        if many_turns and (always or not spec.given & {"min_turns", "max_turns"}):
            spec = spec.changed(min_turns=turns[0], max_turns=turns[1])
        if not spec.settings.sets_think_time or (always and any(user.think_mean_s > think_s[1] for user in classes)):
            spec = spec.thinking(*think_s)
        self.whole.shortened |= spec is not self.spec
        return spec

    # Time.

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def run_start_s(self) -> float:
        """How long a run takes apart from its load, going by the latest runs."""
        return max([_LEAST_RUN_START_S, *self.whole.starts_s[-3:]])

    def sleep(self, seconds: float) -> None:
        """Raises CutShort if the study must end before or during the wait."""
        self.whole.checkpoint()
        self.whole.stop.wait(max(0, min(seconds, self.seconds_left)))
        self._go_on()

    def stop_everything(self, why: str) -> None:
        """Cut every part of the study short."""
        self.whole.stop_reason = self.whole.stop_reason or why
        self.whole.stop.set()

    def _must_end(self) -> str | None:
        self.cut_short = self.cut_short or self.whole.stop_reason or (self._late if self.seconds_left <= 0 else None)
        return self.cut_short

    def _go_on(self) -> None:
        if why := self._must_end():
            raise CutShort(why)

    # Runs.

    def play(
        self,
        name: str,
        spec: RunSpec,
        *,
        watch: Watch = lambda run: None,
        limit_s: float = math.inf,
        keep: Keep = is_warning,
        label: str | None = None,
    ) -> PlayedRun:
        """Play one run in the folder `name`, and stop it after `limit_s`. Raises CutShort.

        The findings of the run that `keep` accepts become the study's. `label` names the run in messages.
        """
        self._go_on()
        began, label = time.monotonic(), label or f"the run {name!r}"
        # These judge the study as a whole, and must not change the outcome of one of its runs.
        spec = spec.changed(strict=None, locustfile=spec.locustfile or self.spec.locustfile)
        try:
            library = share_chart_library(self.whole.directory)
            self.whole.handles.append(handle := self._player.start(spec, self.directory / name, chart_library=library))
            self._follow(handle, watch, began + limit_s)
            run = handle.wait()
        except SetupError as error:
            self._look_at_server(f"before {label}", may_be_gone=True)
            self._go_on()
            is_full = shutil.disk_usage(self.whole.directory).free < _FULL_DISK_BYTES
            raise RunNotPlayed(SetupError("the disk of --out is full") if is_full else error) from None
        self.whole.played = True
        if not (spec.gated or spec.settings.linger):
            self.whole.starts_s.append(time.monotonic() - began - run.summary["wall_s"])
        self.findings += [{**each, "run": name} for each in run.summary["findings"] if keep(each)]
        self._look_at_server(f"during {label}", may_be_gone=bool(run.summary["episodes"]["failed"]))
        if not self.whole.tools_left_out.issuperset(run.summary["tools_left_out"]):
            self.whole.tools_left_out.update(run.summary["tools_left_out"])
            self.say(describe_left_out(self.whole.tools_left_out))
        return run

    def _follow(self, run: RunHandle, watch: Watch, deadline: float) -> None:
        try:
            while run.poll(_POLL_S):
                self.whole.checkpoint()
                if not run.stopped:
                    watch(run)
                    self.cut_short = self.cut_short or self.guard(run)
                    if self._must_end() or time.monotonic() > deadline:
                        run.stop()
        except CutShort as cause:
            self.cut_short = self.cut_short or str(cause)
        except KeyboardInterrupt:
            self.stop_everything(INTERRUPTED)
            self._must_end()
        finally:
            run.stop()

    def _look_at_server(self, when: str, *, may_be_gone: bool) -> None:
        found = self.whole.server_findings
        if self.expects_restarts:
            return
        if gone := self.server.refusing() if may_be_gone else ():
            if self._comes_back():
                message = f"The server was restarted {when}: {gone[0]} refused connections for a few seconds."
                found.setdefault("server_restarted", finding("server_restarted", message))
            elif "server_restarted" not in found:
                message = f"The server went away {when}: {gone[0]} no longer accepts connections."
                found.setdefault("server_lost", finding("server_lost", message))
            self.stop_everything("the server went away")
        for name in () if found else self.server.replaced():
            message = f"The server was restarted before or {when}: {name} is no longer the process that it was."
            found.setdefault("server_restarted", finding("server_restarted", message))

    def _comes_back(self) -> bool:
        """Wait for a supervisor to start the server again. One that envusers has started has no supervisor."""
        deadline = time.monotonic() + (0 if self.server.is_owned else _RESTART_S)
        while self.server.refusing():
            if time.monotonic() > deadline or self.whole.stop.wait(_POLL_S):
                return False
        return True

    @property
    def server_lost(self) -> str | None:
        """A sentence that says when the server stopped listening, if it did."""
        found = self.whole.server_findings.get("server_lost")
        return found["message"] if found else None

    def part(self, name: str, *, spec: RunSpec | None = None, limit_s: float = math.inf) -> Self:
        """Return a context for one part of a larger study, in the folder `name`. Raises CutShort."""
        part = copy.copy(self)
        part.directory, part.spec, part.findings = self.directory / name, spec or self.spec, []
        part._prefix = self._prefix + "  "
        self.give_time(part, limit_s)
        if part.directory.is_file() or any(part.directory.glob("*")):
            raise SetupError(f"{str(part.directory)!r} is in use, and is never overwritten: choose another --out")
        try:
            part.directory.mkdir(exist_ok=True)
        except OSError as error:
            raise CutShort(f"{part.directory} could not be made ({error.strerror})") from None
        return part

    def give_time(self, part: "Context", limit_s: float) -> None:
        """Let a part play for this long from now on. That also lets it go on after a pause."""
        part._deadline, part._late = self._deadline, self._late
        if limit_s < self.seconds_left:
            part._deadline, part._late = time.monotonic() + limit_s, "the part's share of --time-limit was used up"

    @property
    def sessions_beside(self) -> int:
        """The sessions that parts in the background have open on the server now."""
        return sum(list(self.whole.beside.values()))

    @property
    def is_part(self) -> bool:
        return self.directory != self.whole.directory

    def say(self, line: str) -> None:
        """Show a line of progress."""
        self._say(textwrap.indent(self.without_secrets(line), self._prefix))

    def without_secrets(self, data: Any) -> Any:
        return hide(data, worth_hiding(self._secrets))
