"""The options of `envusers tune`, and the settings that they ask it to try."""

import itertools
import math
import re
import shlex
from collections.abc import Iterator
from typing import Annotated

from envusers.core.errors import SetupError, did_you_mean
from envusers.core.options import ONE_OR_MORE, REQUIRED, option, split_list
from envusers.launch.spec import RunSpec
from envusers.servers.commands import filled_in, placeholders, split_command
from envusers.studies.options import Number, StudyOptions, TimeLimit, time_limit_option

Choice = dict[str, str]
"""A value for each name of --vary."""

_OPTIONS = ("env-runner", "env-workers", "replicas")
_MOST_CHOICES = 256


class TuneOptions(StudyOptions):
    vary: Annotated[list[str], ONE_OR_MORE] = option(
        [], "NAME=A,B,C", "Values to try for a {NAME} in --server-command, or for env-runner, env-workers or replicas."
    )
    sessions: Number = option(REQUIRED, "N", "The sessions that the env must carry at once.", "-u")
    time_limit: TimeLimit | None = time_limit_option(3600)

    def values(self) -> dict[str, list[str]]:
        pairs = (text.partition("=") for text in self.vary)
        return {name.strip(): list(dict.fromkeys(split_list(values))) for name, _, values in pairs}

    def choices(self) -> list[Choice]:
        values = self.values()
        return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]

    def conflicts(self) -> Iterator[str]:
        values = self.values()
        if not values:
            yield "say what to try, as in --vary workers=1,2,4"
        for name in (name for name, listed in values.items() if not (listed and re.fullmatch(r"[\w-]+", name))):
            yield f"--vary {name!r} is not NAME=A,B,C, as in workers=1,2,4"
        if len(values) < len(self.vary):
            yield "--vary has one name twice: give all its values at once"
        if (count := math.prod(map(len, values.values()))) > _MOST_CHOICES:
            yield f"--vary makes {count:,} combinations, and the most is {_MOST_CHOICES}: try fewer values"


def changes_for(spec: RunSpec, choice: Choice) -> dict[str, str]:
    """The settings that make the spec use these values. Raises SetupError."""
    holder = "server_command" if spec.settings.server_command else "fixture"
    text = getattr(spec.settings, holder) or ""
    in_text, changes = placeholders(text) - {"port"}, {}
    for name, value in choice.items():
        if name in in_text:
            continue
        if name.replace("_", "-") not in _OPTIONS:
            hint = did_you_mean(name, [*in_text, *_OPTIONS]) or f": put {{{name}}} in --server-command"
            raise SetupError(f"--vary {name} names nothing that can be varied{hint}")
        changes[name.replace("-", "_")] = value
    if "replicas" in changes and not spec.settings.server_command and (spec.host or spec.settings.hosts):
        raise SetupError("--vary replicas needs --server-command, so that envusers can start them")
    if missing := in_text - choice.keys():
        raise SetupError(f"the command has {{{min(missing)}}}: give its values with --vary {min(missing)}=A,B")
    if in_text:
        try:
            changes[holder] = _joined(filled_in(split_command(text), choice))
        except ValueError as error:
            raise SetupError(f"--{holder.replace('_', '-')}: {error}") from None
    return changes


def _joined(words: list[str]) -> str:
    """Like `shlex.join`, but `{port}` alone needs no quotes."""
    plain = [word.replace("{port}", "1") for word in words]
    return " ".join(word if shlex.quote(it) == it else shlex.quote(word) for word, it in zip(words, plain, strict=True))
