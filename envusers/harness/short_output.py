"""Hides Locust's own tables and INFO lines under `envusers run`, unless an option asks for them.

Only `envusers run` imports this module, so plain `locust` prints what it always does.
"""

import logging
import sys
from typing import Any

import locust

_ASKING_FOR_TABLES = {"--verbose", "--print-stats", "--only-summary"}
_ASKING_FOR_INFO = {*_ASKING_FOR_TABLES, "--loglevel", "-L", "--logfile", "--master"}
_TABLES = logging.getLogger("locust.stats_logger")
_INFO = (logging.getLogger(), logging.getLogger("locust.main"), logging.getLogger("locust.runners"))


def _is_worth_showing(record: logging.LogRecord) -> bool:
    # Locust writes a few lines to the root logger, which a locustfile may use too.
    return record.levelno > logging.INFO or not record.pathname.startswith(locust.__path__[0])


def _on_init(environment: Any, **_: Any) -> None:
    """A configuration file or an environment variable may ask for the output too."""
    options = environment.parsed_options
    options.verbose = bool(options.verbose or options.print_stats)
    if options.verbose:
        _TABLES.removeFilter(_is_worth_showing)
    if options.verbose or options.logfile or options.loglevel.upper() == "DEBUG":
        for logger in _INFO:
            logger.removeFilter(_is_worth_showing)


def shorten_output() -> None:
    """Call this before Locust starts. It logs its first line before it has told anyone the options."""
    given = {argument.partition("=")[0] for argument in sys.argv}
    if not given & _ASKING_FOR_TABLES:
        _TABLES.addFilter(_is_worth_showing)
    if "--headless" in given and not given & _ASKING_FOR_INFO:
        for logger in _INFO:
            logger.addFilter(_is_worth_showing)
    locust.events.init.add_listener(_on_init)
