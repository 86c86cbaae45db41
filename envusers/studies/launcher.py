"""What the commands that answer a question with several runs have in common.

parser = question_parser("soak", "Will it last?")
parser.add_argument("--waves", type=whole_number(1))
question = Question(parser, argv, controlled={"--rl-steps": "each wave is one step"})
with question.asking(users=50):
    runs.append(question.run("wave-1", "-u", 50, limit_s=60))
question.finish({"leaks": []}, "pass", "No leak", ["Nothing leaks."], sections_of)
"""

import argparse
import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson

from envusers.analysis.thresholds import parse_thresholds
from envusers.core.errors import SetupError, Verdict
from envusers.core.options import add_options, flag, split_list
from envusers.core.results import FORMAT
from envusers.core.secrets import hide, secrets_in, worth_hiding
from envusers.core.settings import Settings
from envusers.harness.master.setup import read_files
from envusers.launch.bundled_server import BundledServer, server_arguments
from envusers.launch.child import ChildRun, run_child
from envusers.launch.command import LOCUSTFILES, find_locustfile, respell
from envusers.launch.locustfile import Protocol, UserClass, user_classes
from envusers.runs.directory import REPORT, RUN, claim_directory
from envusers.runs.page import Section, write_page
from envusers.transport.address import parse_address
from envusers.transport.target import Target

SHAPE_OPTIONS = (
    *("--shape", "--rl-steps", "--train-time", "--hold", "--keep", "--abort-style", "--episodes", "--arrival-rate"),
    *("--run-time", "--stop-after-turns", "--reuse-sessions", "--group-size", "--linger"),
)
"""The options that decide when episodes start and end, for a command's `controlled`."""

_ALWAYS_CONTROLLED = {
    **dict.fromkeys(("--web", "--autostart", "--master", "--worker"), "its runs are headless; --processes works"),
    "--locustfile": "name the locustfile first, with no option before it",
}
_LONG_OF_SHORT = {"-u": "--users", "-t": "--run-time", "-f": "--locustfile"}


def question_parser(command: str, description: str, epilog: str = "") -> argparse.ArgumentParser:
    """A parser with --host, --fixture and --out. Add the command's own options, which may replace those of a run."""
    parser = argparse.ArgumentParser(
        prog=f"envusers {command}",
        usage=f"envusers {command} [NAME|FILE] [options]",
        description=description,
        epilog=f"NAME|FILE is a locustfile, or one of {', '.join(LOCUSTFILES)}. "
        f"Other options are passed on to the runs: see `envusers run --help`. {epilog}",
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    parser.add_argument("-H", "--host", metavar="URL", help="The server. With none, the bundled one is started.")
    parser.add_argument("--fixture", metavar="ARGS", help="Options for the bundled server; see `envusers serve -h`.")
    parser.add_argument("--out", metavar="DIR", help=f"Where the results go (runs/<time>-{command}).")
    return parser


class Question:
    """One command line, split and checked. Raises SetupError.

    `controlled` maps the long options that the command must set itself to the reason why a user cannot.
    """

    directory: Path
    """Set by `asking`."""

    targets: list[Target]
    """The servers, for requests beside the load. Set by `asking`."""

    def __init__(self, parser: argparse.ArgumentParser, argv: Sequence[str], controlled: Mapping[str, str]) -> None:
        self.command = parser.prog.split()[-1]
        self.name = argv[0] if argv and not argv[0].startswith("-") else None
        """NAME|FILE, if one was given."""
        self.options, self.passed = parser.parse_known_args(respell(argv[bool(self.name) :]))
        self.locustfile = find_locustfile(self.name or LOCUSTFILES[0])
        """A path. A command that chooses another may set this before it uses `classes`, `protocol` or `asking`."""
        self.interrupted = False
        self.bundled: BundledServer | None = None
        self._given = {_option_name(argument) for argument in self.passed}
        refused = {**_ALWAYS_CONTROLLED, **controlled}
        if mistakes := [
            f"{name} cannot go with {self.command}: {refused[name]}" for name in refused if self.gave(name)
        ]:
            raise SetupError("; ".join(mistakes))
        self.settings = _read_settings(parser.prog, self.passed)
        parse_thresholds(self.settings.threshold)
        self._files = read_files(self.settings)
        self._server_options: list[str] = []

    def gave(self, *options: str) -> bool:
        """Whether any of these long options is passed on, from the command line or its LOCUST_ variable."""
        return any(
            option in self._given or os.environ.get("LOCUST_" + option[2:].replace("-", "_").upper())
            for option in options
        )

    @cached_property
    def classes(self) -> list[UserClass]:
        return user_classes(self.locustfile)

    @property
    def protocol(self) -> Protocol:
        """Raises SetupError if the locustfile's users speak several."""
        protocols = sorted({user_class.protocol for user_class in self.classes})
        if len(protocols) > 1:
            raise SetupError(f"{self.command} asks about one protocol, and these users speak {' and '.join(protocols)}")
        return protocols[0]

    def short_episodes(self, turns: tuple[int, int], think_s: tuple[float, float]) -> list[object]:
        """Options for such turns and think times, unless the user has chosen some or the locustfile has fewer turns."""
        options: list[object] = []
        if not self.gave("--min-turns", "--max-turns") and any(user.most_turns > turns[1] for user in self.classes):
            options += ["--min-turns", turns[0], "--max-turns", turns[1]]
        if not self.gave("--think", "--think-min", "--think-max"):
            options += ["--think-min", think_s[0], "--think-max", think_s[1]]
        return options

    def unless_given(self, option: str, value: object) -> list[object]:
        """A default of the command's own for an option of its runs."""
        return [] if self.gave(option) else [option, value]

    def with_probe(self, name: str) -> str:
        """The locustfile, followed by the module of `envusers.users` that adapts its users to the question."""
        return f"{self.locustfile},{files('envusers.users') / f'{name}.py'}"

    @contextlib.contextmanager
    def asking(self, users: int) -> Iterator[None]:
        """Find or start the server, for at most `users` users, and claim the directory.

        Ctrl-C or SIGTERM ends the block and sets `interrupted`, so that what is known by then can be written.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
            hosts = self._hosts() or [self._start_bundled(users, stack)]
            self.targets = [Target(parse_address(host), self.settings, self._files.ca_pem) for host in hosts]
            for target in self.targets:
                target.reach()
            self.directory = claim_directory(self.options.out, self.command, f"{self.command}.json")
            for note in itertools.chain(*self._files.notes.values()):
                self.say(f"Note: {note}")
            try:
                yield
            except KeyboardInterrupt:
                self.interrupted = True
            except SetupError:
                if not any(self.directory.glob(f"*/{RUN}")):
                    # Nothing was measured, so the corrected command may use the same --out.
                    (self.directory / f"{self.command}.json").unlink()
                raise

    def _hosts(self) -> list[str]:
        hosts = split_list(self.settings.hosts)
        if not hosts and (host := self.options.host or os.environ.get("LOCUST_HOST")):
            hosts, self._server_options = [host], ["--host", host]
        hosts = hosts or sorted({user_class.host for user_class in self.classes if user_class.host})
        if hosts and self.options.fixture:
            raise SetupError("--fixture is for the bundled server, which runs only when there is no host: drop one")
        return hosts

    def _start_bundled(self, users: int, stack: contextlib.ExitStack) -> str:
        first = self.classes[0]
        if any((other.fixture_args, other.fixture) != (first.fixture_args, first.fixture) for other in self.classes):
            raise SetupError(f"these users need different bundled servers, and {self.command} asks about one")
        pool = ["--num-envs", str(users * self.settings.envs_per_user)] if first.protocol == "vector" else []
        given = self.options.fixture or self.settings.fixture
        self.bundled = BundledServer(server_arguments(first.name, first.fixture_args, pool, first.fixture, given))
        stack.callback(self.bundled.stop)
        self._server_options = ["--host", self.bundled.url, "--server-pid", str(self.bundled.pid), "--fixture="]
        return self.bundled.url

    def run(
        self,
        name: str,
        *options: object,
        locustfile: str | None = None,
        limit_s: float | None = None,
        should_stop: Callable[[], bool] | None = None,
        env: Mapping[str, str] = {},
    ) -> ChildRun:
        """One run, in the sub-directory `name`. `options` override the user's; the rest is as for `run_child`."""
        argv = [locustfile or self.locustfile, *self._server_options, *self.passed, *map(str, options)]
        return run_child(argv, self.directory / name, limit_s=limit_s, should_stop=should_stop, env=env)

    def say(self, line: str) -> None:
        """Print a line of progress."""
        print(self._without_secrets(line), flush=True)

    def finish(
        self,
        result: Mapping[str, Any],
        verdict: Verdict,
        headline: str,
        answer: Sequence[str],
        sections_of: Callable[[dict[str, Any]], Sequence[Section]],
    ) -> None:
        """Write `COMMAND.json`, and a report with the sections made of its content. Then print the answer."""
        document = self._without_secrets(
            {
                "format": FORMAT,
                "command": self.command,
                "hosts": [target.name for target in self.targets],
                "bundled_server": self.bundled is not None,
                "interrupted": self.interrupted,
                "verdict": verdict,
                "answer": list(answer),
                **result,
            }
        )
        try:
            text = orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
            (self.directory / f"{self.command}.json").write_bytes(text)
            title = f"envusers {self.command}: {', '.join(document['hosts'])}"
            write_page(self.directory / REPORT, title, verdict, headline, document["answer"], sections_of(document))
            print(f"\nResults: {self.directory / f'{self.command}.json'} and {REPORT} beside it")
        except OSError as error:
            raise SetupError(f"cannot write to {self.directory} ({error.strerror}): free some space") from None
        finally:
            print("", *document["answer"], sep="\n", flush=True)

    def _without_secrets(self, data: Any) -> Any:
        rows = [self._files.inputs.reset_rows, self._files.inputs.action_rows]
        secrets = worth_hiding([*secrets_in(rows), *(secret for target in self.targets for secret in target.secrets)])
        return hide(data, secrets)


def _option_name(argument: str) -> str:
    return argument.partition("=")[0] if argument.startswith("--") else _LONG_OF_SHORT.get(argument[:2], "")


def _read_settings(prog: str, arguments: Sequence[str]) -> Settings:
    """Options that are not ours are Locust's, and the first run judges those."""
    parser = argparse.ArgumentParser(prog=prog, usage=f"{prog} [NAME|FILE] [options]", add_help=False)
    parser.allow_abbrev = False
    add_options(parser)
    given = {_option_name(argument) for argument in arguments}
    options = vars(parser.parse_known_args(arguments)[0])
    for name in Settings.model_fields:
        if flag(name) not in given:
            options[name] = os.environ.get(f"LOCUST_{name.upper()}", options[name])
    return Settings.from_options(options)
