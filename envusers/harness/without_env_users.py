"""Handles an `envusers run` whose locustfile has only plain Locust users. They run, but they get no verdict."""

import sys
from typing import Any, NoReturn

import locust

from envusers.core.errors import ExitCode, SetupError
from envusers.core.text import one_line

_REMEDY = "Subclass OpenEnvUser, or another user of envusers."
_OPTIONS_THAT_NEED_A_VERDICT = ("threshold", "strict", "out")


def _on_parser(parser: Any) -> None:
    """Our options are added when the locustfile imports one of our user classes."""
    if "envusers.harness.listeners" not in sys.modules:
        hint = f"The locustfile has no env user, so only Locust's own options are known. {_REMEDY}"

        def error(message: str) -> NoReturn:
            raise SetupError(f"{one_line(message, 600)} ({hint})")

        parser.error = error


def _on_init(environment: Any, **_: Any) -> None:
    from envusers.harness.worker.connection import env_user_classes  # It is slow to load, and --help needs none of it.

    options = environment.parsed_options
    if env_user_classes(environment):
        return
    if not options.worker:
        print(
            f"envusers: this run has no env user, so it can give no verdict and no report. {_REMEDY}", file=sys.stderr
        )
    if any(getattr(options, name, None) for name in _OPTIONS_THAT_NEED_A_VERDICT):
        sys.exit(ExitCode.CANNOT_START)
    options.verbose = True


def watch_for_missing_env_users() -> None:
    """Call this before `shorten_output`, so that Locust's tables are shown. They are all that such a run has."""
    locust.events.init_command_line_parser.add_listener(_on_parser)
    locust.events.init.add_listener(_on_init)
