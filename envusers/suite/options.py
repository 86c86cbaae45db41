"""Turns an experiment's `options` into arguments of `envusers run`, and checks them as a run would."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import chdir, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import orjson

from envusers.core.errors import SetupError
from envusers.core.options import flag, split_list
from envusers.core.secrets import secrets_in
from envusers.core.settings import JSON_OPTIONS, Settings
from envusers.inputs.datafiles import read_rows, read_think_times
from envusers.launch.command import respell
from envusers.launch.locustfiles import LOCUSTFILES
from envusers.launch.warm import WarmProcess
from envusers.servers.commands import PORT
from envusers.suite.yaml_tree import Node
from envusers.transport.address import parse_address
from envusers.workload.schedule import choose_schedule
from envusers.workload.think import parse_think

OptionNodes = dict[str, Node]

_OURS = Settings.model_fields
_KNOWN = (*_OURS, "users", "host", "run_time")
"""These options are checked here. Locust is asked about the others."""
_SHORT = {"u": "users", "t": "run_time", "h": "host", "r": "spawn_rate", "f": "locustfile", "thresholds": "threshold"}
_RESERVED = {
    "out": "the suite gives each attempt a directory below its own --out",
    "locustfile": "name the locustfile under 'run'",
    "threshold": "list them under 'thresholds', beside 'options'",
    **dict.fromkeys(("web", "worker", "help", "version", "list"), "a suite's runs are headless and give a verdict"),
}
_REPEATABLE = tuple(name for name, field in _OURS.items() if field.default == [])
_TEXT_OPTIONS = (*(name for name, field in _OURS.items() if field.annotation == str | None), "host")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_RUN_TIME = re.compile(r"\d+|(?=.)(\d+h)?(\d+m)?(\d+s)?", re.ASCII)


def read_options(node: Node, what: str) -> OptionNodes:
    """Return the options by their own names, whichever spelling was used."""
    options: OptionNodes = {}
    for typed, value in node.fields(what).items():
        name = _SHORT.get(typed) or respell([flag(typed)])[0][2:].replace("-", "_")
        if name in _RESERVED:
            raise value.mistake(f"{typed!r} is not an option of an experiment: {_RESERVED[name]}")
        if not re.fullmatch(r"[a-z0-9_]+", name):
            raise value.mistake(f"{typed!r} is not an option's name: write 'name: value', with a space after the colon")
        if name in options:
            raise value.mistake(f"{flag(name)} is given twice, first at {options[name].place}: remove one")
        options[name] = value
    return options


def arguments_of(name: str, node: Node) -> list[str]:
    value = _value_of(name, node)
    if isinstance(value, bool):
        return [flag(name)] * value
    if isinstance(value, list):
        return [f"{flag(name)}={item}" for item in value] if name in _REPEATABLE else [flag(name), *value]
    return [f"{flag(name)}={value}"]


def whole(text: str) -> str:
    """Turn `1e3` into `1000`, which an option that counts can read. Any other text is returned as it is."""
    if re.fullmatch(r"\d+(\.\d*)?e\+?\d{1,2}", text, re.I | re.ASCII) and float(text).is_integer():
        return str(int(float(text)))
    return text


def _value_of(name: str, node: Node) -> bool | str | list[str]:
    """A list stands for an option that is repeated, or for the several values of one of Locust's, such as --tags."""
    option = flag(name)
    if name in _OURS and _OURS[name].annotation is bool:
        if (word := node.text(option).lower()) not in _BOOLEANS:
            raise node.mistake(f"{option} is true or false, not {word!r}")
        return _BOOLEANS[word]
    if isinstance(node.value, str):
        text = node.text(option)
        if name not in _KNOWN:
            return node.data() if isinstance(node.data(), bool) else text
        return text if name in _TEXT_OPTIONS else whole(text)
    if name in JSON_OPTIONS or (name not in _KNOWN and isinstance(node.value, dict)):
        return orjson.dumps(node.data()).decode()
    if name == "tool_weights" and isinstance(node.value, dict):
        return ",".join(f"{tool}={weight.text(option)}" for tool, weight in node.value.items())
    texts = [item.text(option) for item in node.items()]
    if name not in _KNOWN or name in _REPEATABLE:
        return texts
    if name not in _TEXT_OPTIONS:
        raise node.mistake(f"{option} needs one value; to try several, list them under 'matrix'")
    return shlex.join(texts) if name == "fixture" else ",".join(texts)


def check_options(run: Node, options: OptionNodes, folder: Path, warm: WarmProcess) -> Iterator[SetupError]:
    """Yield every mistake that can be found without a server."""
    mistakes = []
    for name, node in options.items():
        try:
            value = _value_of(name, node)
        except SetupError as error:
            mistakes.append(error)
        else:
            texts = (
                [] if name not in _KNOWN or isinstance(value, bool) else [value] if isinstance(value, str) else value
            )
            mistakes += [node.mistake(problem) for text in texts if (problem := _check_one(name, text, folder))]
    if mistakes:
        yield from mistakes
        return
    others = {name: node for name, node in options.items() if name not in _KNOWN}
    yield from _check_with_locust(run, others, folder, warm)
    try:
        _check_together({name: _value_of(name, node) for name, node in options.items()})
    except SetupError as error:
        yield next(iter(options.values())).mistake(str(error))


def secrets_in_options(options: OptionNodes) -> Iterator[str]:
    for name, node in options.items():
        yield from secrets_in({name: node.data()})
        if isinstance(node.value, str):
            with suppress(ValueError):
                yield from secrets_in(orjson.loads(node.value))
            yield from re.findall(r"[?&][^=&,]*=([^&,]+)", node.value)


@cache
def _check_one(name: str, value: str, folder: Path) -> str | None:
    try:
        with chdir(folder):
            Settings.each_by_itself({name: value})
            _check_meaning(name, value)
    except SetupError as error:
        return str(error)
    return None


def _check_meaning(name: str, text: str) -> None:
    match name:
        case "users" if not re.fullmatch(r"0*[1-9]\d{0,8}", text, re.ASCII):
            raise SetupError(f"--users {text!r} is not a count, as in 100")
        case "run_time" if not _RUN_TIME.fullmatch(text):
            raise SetupError(f"--run-time {text!r} is not a time: write whole units, as in 90s or 1m30s")
        case "host" | "hosts":
            for url in split_list(text):
                parse_address(url.replace(PORT, "1"))
        case "reset_data" | "action":
            read_rows(text, flag(name))
        case "think" if parse_think(text) is None:
            read_think_times(text)
        case "ca_file" if not Path(text).expanduser().is_file():
            raise SetupError(f"--ca-file {text!r} is not a file")
        case "replay" if not Path(text).expanduser().exists():
            raise SetupError(f"--replay {text!r} is not a file or a folder")
        case "fixture":
            # It is imported by name, because the linters do not follow the package mapping that puts it there.
            fixture = import_module("envusers.server_fixture.options")
            try:
                # The locustfile chooses the env, and the default one goes with every option.
                fixture.parse_options(shlex.split(text))
            except (fixture.StartError, ValueError) as error:
                raise SetupError(f"--fixture {text!r}: {error}") from None


def _check_together(values: Mapping[str, Any]) -> None:
    settings = Settings.from_options(values)
    schedule = choose_schedule(settings, seed=0, timed="run_time" in values, steered=False)
    schedule.check_size(int(values.get("users", 1)) * settings.envs_per_user)
    if settings.fixture and ("host" in values or settings.hosts):
        raise SetupError("--fixture is for the bundled server, which runs only with no host and no 'server': drop one")


def _check_with_locust(run: Node, others: OptionNodes, folder: Path, warm: WarmProcess) -> Iterator[SetupError]:
    """Only Locust knows its own options, those that a locustfile adds, and whether the locustfile loads."""
    name = run.text("run")
    if name in LOCUSTFILES and not others:
        return
    for option, node in others.items():
        # Locust would take it for an abbreviation, and its value would go unchecked.
        if longer := [known for known in _KNOWN if known.startswith(option)]:
            yield node.mistake(f"unknown option {flag(option)}; did you mean {flag(min(longer, key=len))!r}?")
            return
    arguments = tuple(argument for option, node in others.items() for argument in arguments_of(option, node))
    if (said := _ask_locust(name, arguments, folder, warm)) is None:
        return
    blamed = (node for option, node in others.items() if re.search(rf"{flag(option)}(?![\w-])", said))
    yield next(blamed, run).mistake(said)


@cache
def _ask_locust(name: str, arguments: tuple[str, ...], folder: Path, warm: WarmProcess) -> str | None:
    """Return the mistake, or None if Locust accepts the locustfile and the options."""
    try:
        with chdir(folder):
            warm.parse_only([name, *arguments])
    except SetupError as error:
        return str(error)
    return None
