"""The options that every study has, and the options of `envusers run` that it passes on to its runs."""

import argparse
import copy
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from envusers.analysis.thresholds import parse_thresholds
from envusers.core.errors import SetupError
from envusers.core.options import Options, flag, option
from envusers.core.settings import Settings
from envusers.core.units import parse_quantity
from envusers.inputs.option_files import read_files
from envusers.launch.command import LOCUSTFILES, find_locustfile, respell
from envusers.launch.configuration import configured_options


def _as_seconds(value: object) -> object:
    return parse_quantity(value, "s") if isinstance(value, str) else value


Number = Annotated[int, Field(ge=1, le=10**7)]
TimeLimit = Annotated[float, BeforeValidator(_as_seconds), Field(gt=0, le=10**7)]

SHAPE_OPTIONS = (
    *("--shape", "--rl-steps", "--train-time", "--hold", "--keep", "--abort-style", "--episodes", "--arrival-rate"),
    *("--run-time", "--stop-after-turns", "--reuse-sessions", "--group-size", "--linger"),
)
"""The options that decide when episodes start and end. A study sets these itself."""

EMPTY_HOST = "--host is empty: give the server's address, or leave it out to use the bundled server"

_ALWAYS_CONTROLLED = {
    **dict.fromkeys(("--web", "--autostart", "--master", "--worker"), "its runs are headless; --processes works"),
    "--locustfile": "name the locustfile first, with no option before it",
}
_FROM_CONFIGURATION = ", which a LOCUST_ variable or a configuration file sets,"
_LONG_OF_SHORT = {"-u": "--users", "-t": "--run-time", "-f": "--locustfile"}


def time_limit_option(default: int | None) -> Any:
    return option(
        default, "SECONDS", "End the study after this long, as in 90 or 15m, and report what is known by then."
    )


class StudyOptions(Options):
    """An option of a study takes the place of the option of `envusers run` with the same name."""

    host: str | None = option(None, "URL", "The server. With none, the bundled one is started.", "-H")
    fixture: str | None = option(None, "ARGS", "Options for the bundled server; see `envusers serve -h`.")
    out: str | None = option(None, "DIR", "Where the results go (runs/<time>-<command>).")
    strict: bool = option(False, None, "Fail if there is any warning.")
    time_limit: TimeLimit | None = time_limit_option(None)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        if isinstance(host := options.get("host"), str) and not host.strip():
            raise SetupError(EMPTY_HOST)
        return super().from_options(options)

    def directory(self) -> str | None:
        """Where the results go. None stands for a new folder in `runs`."""
        return self.out


class RunArguments:
    """The options of `envusers run` that the user gave to a study. Raises SetupError if one is wrong or not allowed."""

    def __init__(self, command: str, words: Sequence[str], controlled: Mapping[str, str]) -> None:
        # openenv-scaling calls --hosts --urls.
        self.words = respell([re.sub(r"^--urls(?==|$)", "--hosts", word) for word in words])
        self._command = command
        self._given = {_option_name(word) for word in self.words}
        self._configured = configured_options(self.words)
        refused = {**_ALWAYS_CONTROLLED, **controlled}
        # Every run of a study is given its own locustfile and number of users, which override the configured ones.
        set_options = {
            *self._given,
            *filter(self._configured.get, self._configured.keys() - {"--locustfile", "--users"}),
        }
        if mistakes := [
            f"{name}{'' if name in self._given else _FROM_CONFIGURATION} cannot go with {command}: {why}"
            for name, why in refused.items()
            if name in set_options
        ]:
            raise SetupError("; ".join(mistakes))
        self.settings = self._read_settings()
        parse_thresholds(self.settings.threshold)
        self.files = read_files(self.settings)
        self.notes = list(itertools.chain(*self.files.notes.values()))
        if logs := self.files.rollouts:
            self.notes.append("The calls of --replay really run on the server, shell commands included.")
            self.notes += logs.summary.left_out()

    def changed(self, more_words: Sequence[str], *, keep_thresholds: bool) -> Self:
        """Return a copy with further options, which reads no file again."""
        changed = copy.copy(self)
        changed.words = [*self.words, *more_words]
        changed._given = self._given | {_option_name(word) for word in more_words}
        if not keep_thresholds:
            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument("--threshold")
            changed.words = parser.parse_known_args(changed.words)[1]
        changed.settings = changed._read_settings()
        return changed

    def gave(self, *options: str) -> bool:
        """Whether the user set any of these long options, as an argument or in Locust's configuration."""
        return any(option in self._given or self._configured.get(option) for option in options)

    def value_of(self, option: str) -> str | None:
        """The value of a long option, from the arguments or else from Locust's variables and configuration files."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(option, dest="value", nargs="?", default=self._configured.get(option))
        value = parser.parse_known_args(self.words)[0].value
        return ",".join(value) if isinstance(value, list) else value

    @property
    def configured_locustfile(self) -> str | None:
        """The repository's own configuration names the default file for plain `locust`, and that does not count."""
        name = self.value_of("--locustfile")
        return name if name and Path(name).resolve() != Path(find_locustfile(LOCUSTFILES[0])).resolve() else None

    @property
    def processes(self) -> int:
        given = self.value_of("--processes") or "1"
        return max(1, int(given)) if given.isdecimal() else os.cpu_count() or 1

    def unless_given(self, option: str, value: object) -> list[object]:
        """The study's own default for an option, or nothing if the user has set it."""
        return [] if self.gave(option) else [option, value]

    @property
    def late_locustfile(self) -> str | None:
        """A word that names a locustfile, and stands among the options without being the value of one."""
        for before, word in itertools.pairwise(["", *self._parser().parse_known_args(self.words)[1]]):
            stands_alone = not word.startswith("-") and (not before.startswith("-") or "=" in before)
            if stands_alone and (word in LOCUSTFILES or word.endswith(".py")):
                return word
        return None

    def _parser(self) -> argparse.ArgumentParser:
        command = f"envusers {self._command}"
        parser = argparse.ArgumentParser(
            command, f"{command} [NAME|FILE] [options]", add_help=False, allow_abbrev=False
        )
        Settings.add_to(parser)
        return parser

    def _read_settings(self) -> Settings:
        """Unknown options are left for Locust, which checks them in the first run."""
        options = vars(self._parser().parse_known_args(self.words)[0])
        for name in Settings.model_fields:
            if flag(name) not in self._given:
                options[name] = self._configured.get(flag(name)) or options[name]
        return Settings.from_options(options)


def _option_name(word: str) -> str:
    return word.partition("=")[0] if word.startswith("--") else _LONG_OF_SHORT.get(word[:2], "")
