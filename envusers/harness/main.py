"""The process of `envusers run`. It is Locust, with a default locustfile and our exit code for a failed start."""

import argparse
import gc
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from envusers.core.errors import ExitCode, SetupError, did_you_mean

# Loading makes many objects and no garbage, and at the default threshold a fifth of its time goes on collections.
gc.set_threshold(50_000)

# While it patches, gevent asks for its plugins 26 times, and each question would read every installed package.
_find_entry_points = metadata.entry_points
metadata.entry_points = _find_entry_points().select
try:
    import locust.main
finally:
    metadata.entry_points = _find_entry_points

from envusers.core.options import flag  # noqa: E402
from envusers.core.text import one_line  # noqa: E402
from envusers.harness import parent  # noqa: E402
from envusers.harness.cluster import protect_cluster  # noqa: E402
from envusers.harness.default_locustfile import with_locustfile  # noqa: E402
from envusers.harness.locust_internals import after_parsing  # noqa: E402
from envusers.harness.short_output import shorten_output  # noqa: E402
from envusers.harness.supervision import guard_os_exit  # noqa: E402
from envusers.harness.without_env_users import watch_for_missing_env_users  # noqa: E402
from envusers.launch.limits import automatic_processes  # noqa: E402


def main(arguments: list[str]) -> None:
    """Run Locust. Whatever stops it before its `init` event exits with 2, where Locust would give 1."""
    started, played = [], []
    locust.events.test_start.add_listener(lambda **_: played.append(True))
    locust.events.init.add_listener(lambda **_: started.append(True))
    locust.events.init_command_line_parser.add_listener(add_arguments)
    locust.events.init_command_line_parser.add_listener(raise_mistakes)
    locust.events.init_command_line_parser.add_listener(lambda parser: after_parsing(parser, _choose_processes))
    protect_cluster()
    guard_os_exit(lambda: not played)
    try:
        # The first word is the name in Locust's error messages.
        sys.argv = ["locust", *with_locustfile(arguments)]
        watch_for_missing_env_users()
        shorten_output()
        locust.main.main()
    except SystemExit as stop:
        if stop.code and not started:
            if isinstance(stop.code, str):
                parent.refuse(start_error(stop))
        elif not (stop.code or played) and _is_from_the_locustfile(stop):
            parent.refuse(start_error(stop))
        else:
            raise
        sys.exit(ExitCode.CANNOT_START)
    except Exception as error:
        if started:
            raise
        parent.refuse(start_error(error))
        sys.exit(ExitCode.CANNOT_START)


def add_arguments(parser: Any) -> None:
    """Add what `envusers run` takes and plain `locust` does not."""
    parser.add_argument("--verbose", action="store_true", include_in_web_ui=False, help="Print every table and line.")
    # ConfigArgParse would search all options for subcommands once for each option, which is a fifth of a run's start.
    parser._find_subcommand_index = lambda *_, **__: None
    next(action for action in parser._actions if action.dest == "processes").type = number_or_auto


def raise_mistakes(parser: Any, own: Sequence[str] = ()) -> None:
    """Make the parser raise SetupError. `own` names further options that may be suggested for a misspelt one."""

    def error(message: str) -> NoReturn:
        before, _, words = message.partition("unrecognized arguments: ")
        if not before:
            known = [*(name for action in parser._actions for name in action.option_strings), *map(flag, own)]
            message = f"unknown option {(option := words.split()[0].partition('=')[0])}{did_you_mean(option, known)}"
        raise SetupError(one_line(message, 600))

    parser.error = error


def number_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _choose_processes(options: argparse.Namespace) -> None:
    if options.processes == "auto":
        unknown = 1 if options.headless else None
        count = automatic_processes(unknown if options.num_users is None else options.num_users)
        options.processes = count if count > 1 else None


def _is_from_the_locustfile(stop: SystemExit) -> bool:
    """Locust and its parser exit with 0 too, as after --list or --version."""
    frame = [*traceback.walk_tb(stop.__traceback__)][-1][0]
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] not in ("locust", "argparse", "gevent")


def start_error(error: BaseException) -> SetupError:
    """Put an error of the start into one line, which names the line of the locustfile at which it arose."""
    if isinstance(error, SystemExit):
        said = error.code if isinstance(error.code, str) else None
        return SetupError(said or "the locustfile called sys.exit() or os._exit() before the run began")
    text = str(error) if isinstance(error, SetupError | SyntaxError) else f"{type(error).__name__}: {error}"
    # Only the locustfile and the modules that it imports run at the top level of a module here.
    loading = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    if loading:
        return SetupError(f"{loading[0].filename} cannot be loaded: line {loading[0].lineno} raised {text}")
    return SetupError(f"the locustfile has a syntax error: {text}" if isinstance(error, SyntaxError) else text)


if __name__ == "__main__":
    main(sys.argv[1:])
