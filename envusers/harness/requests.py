"""What a fork of the warm process can be asked to do: parse options, describe user classes, or play a run."""

import argparse
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import locust
from locust.argument_parser import get_parser

from envusers.core.errors import SetupError, did_you_mean
from envusers.core.options import flag
from envusers.core.settings import Settings
from envusers.core.text import one_line
from envusers.harness import main, parent
from envusers.harness.default_locustfile import named_locustfile
from envusers.harness.locust_internals import after_parsing
from envusers.harness.master.empty_options import refuse_empty
from envusers.harness.user_classes import describe_user_class, load_user_classes
from envusers.launch.command import SPELLINGS, locust_arguments, respell
from envusers.launch.configuration import check_configuration_files
from envusers.launch.limits import automatic_processes
from envusers.launch.locustfiles import LOCUSTFILES, find_locustfile
from envusers.launch.spec import RunSpec
from envusers.launch.warm import KeywordValue


def play(spec: RunSpec, live: bool, chart_library: Path | None) -> None:
    parent.asked.spec, parent.asked.live, parent.asked.chart_library = spec, live, chart_library

    def override(options: argparse.Namespace) -> None:
        defaults = {name: keywords.get("default") for name, keywords in Settings.arguments()}
        vars(options).update(defaults | spec.settings.given())
        options.host, options.num_users, options.run_time = spec.host, spec.users, spec.run_time_s
        options.user_classes = list(spec.class_names)

    def on_parser(parser: Any) -> None:
        after_parsing(parser, override)
        if spec.probe:
            import_module(spec.probe.module).install(spec.probe.plan)

    locust.events.init_command_line_parser.add_listener(on_parser)
    main.main([*locust_arguments(spec.words), *(["-f", spec.locustfile] if spec.locustfile else [])])


def _answering(function: Callable[..., object]) -> Callable[..., NoReturn]:
    """Send the function's result or its error, and exit without running what the locustfile has left for the exit."""

    def answer(*arguments: Any) -> NoReturn:
        try:
            parent.tell("result", function(*arguments))
        except (Exception, SystemExit) as error:
            parent.refuse(main.start_error(error))
        os._exit(0)

    return answer


@_answering
def parse(words: list[str], keywords: Mapping[str, KeywordValue], own: list[str]) -> dict[str, Any]:
    """Return the fields of a `RunSpec`, with the settings as text."""

    def on_parser(parser: Any) -> None:
        parser.add_argument("--web", action="store_true")
        main.raise_mistakes(parser, own)

    import_module("envusers.harness.listeners")
    for listener in (on_parser, main.add_arguments):
        locust.events.init_command_line_parser.add_listener(listener)
    named = find_locustfile(words.pop(0)) if words and not words[0].startswith("-") else None
    words = [*respell(words), *(f"--config={value}" for name, value in keywords.items() if name == "config")]
    check_configuration_files(words)
    if named is None:
        named, words = named_locustfile(words)
    load_user_classes(named or find_locustfile(LOCUSTFILES[0]))
    parser = get_parser()
    actions = {_name_of(action): action for action in parser._actions if action.option_strings}
    words += [word for keyword, value in keywords.items() for word in _words_for(keyword, value, actions, own)]
    options = parser.parse_args(words)
    refuse_empty(options, [])
    settings = Settings.given_in(vars(options))
    # The parser converts a default that is text.
    others = (name for name, it in actions.items() if str(getattr(options, it.dest, it.default)) != str(it.default))
    sources = parser.get_source_to_settings_dict()
    return {
        "settings": settings,
        "locustfile": named,
        "class_names": options.user_classes,
        "host": options.host,
        "users": options.num_users,
        "run_time_s": options.run_time,
        "processes": automatic_processes(None) if options.processes in (-1, "auto") else options.processes or 1,
        "words": words,
        "given": [*settings, *(name for name in others if name not in Settings.model_fields)],
        "configured": [
            _name_of(action)
            for source, found in sources.items()
            if source.startswith(("environment", "config"))
            for action, _ in found.values()
            if action
        ],
    }


def _name_of(action: argparse.Action) -> str:
    return max(action.option_strings, key=lambda word: word.startswith("--")).lstrip("-").replace("-", "_")


def _words_for(keyword: str, value: KeywordValue, actions: dict[str, argparse.Action], own: list[str]) -> Iterator[str]:
    """Spell a Python keyword as arguments. One that can be repeated may be in the plural, as in `thresholds`."""
    name = SPELLINGS.get(flag(keyword), flag(keyword))[2:].replace("-", "_")
    if name not in actions and isinstance(actions.get(name.removesuffix("s")), argparse._AppendAction):
        name = name.removesuffix("s")
    if (action := actions.get(name)) is None:
        hint = did_you_mean(keyword, [*own, *actions]) or "; see docs/python.md"
        raise SetupError(f"unknown keyword {keyword!r}{hint}")
    option, items = flag(name), value if isinstance(value, list) else [str(value)]
    if action.nargs == 0:
        if value not in (True, False, "1", "0"):
            raise SetupError(f"{name} is True or False, not {one_line(value)!r}")
        yield from [option] if value in (True, "1") else []
    elif isinstance(action, argparse._AppendAction):
        yield from (f"{option}={item}" for item in items)
    elif action.nargs in ("*", "+"):
        yield from [option, *items]
    else:
        yield f"{option}={shlex.join(items) if name == 'fixture' and items is value else ','.join(items)}"


@_answering
def describe(spec: RunSpec) -> list[dict[str, Any]]:
    """Return the fields of a `UserClass` for each env user that the spec plays."""
    classes = load_user_classes(spec.locustfile or find_locustfile(LOCUSTFILES[0]))
    chosen = [each for name, each in classes.items() if name in (spec.class_names or classes)]
    if not (found := [vars(describe_user_class(each, spec)) for each in chosen if hasattr(each, "client_class")]):
        raise SetupError(f"{spec.locustfile} has no env user: subclass OpenEnvUser, or another user of envusers")
    return found
