"""Lets the web form change the protocol of a process that has loaded the built-in locustfile of another."""

from importlib import import_module
from pathlib import Path
from typing import Any

from locust.env import Environment
from locust.runners import WorkerRunner
from locust.util.load_locustfile import is_user_class

from envusers.core.settings import Settings
from envusers.harness.locust_internals import filter_tasks_by_tags
from envusers.launch.locustfiles import path_of_module
from envusers.protocols.descriptor import Protocol
from envusers.protocols.python_env import PYTHON_ENV
from envusers.protocols.registry import DEFAULT, protocols
from envusers.servers.server import open_server

CHOSEN = "chosen_protocol"
"""The option with the key of the protocol in use. Locust sends it to the workers along with the other options."""


def choices() -> dict[str, Protocol]:
    """The protocols of servers. A Python env is named only on the command line."""
    return {key: each for key, each in protocols().items() if each is not PYTHON_ENV}


def loaded_protocol(environment: Environment) -> Protocol | None:
    """Return the protocol whose built-in locustfile is the only one loaded. Other locustfiles keep their classes."""
    if getattr(environment.parsed_options, "server_command", None):
        return None
    paths = [Path(path).resolve() for path in environment.parsed_locustfiles or ()]
    own = (each for each in choices().values() if paths == [Path(path_of_module(each.locustfile)).resolve()])
    return next(own, None)


def detect_protocol(host: str | None, settings: Settings, ca_pem: str | None, loaded: Protocol) -> Protocol | None:
    """Return the protocol that the host speaks, or None if that is unknown. Raises SetupError if it is unreachable.

    Some servers speak several, so a protocol that was named on the command line is tried first.
    """
    with open_server(settings, host, ca_pem=ca_pem, watch=False) as server:
        detector = server.detector()
        named = None if loaded is DEFAULT else detector.detect([loaded])
        return named or detector.detect(choices().values())


def use_protocol(environment: Environment, key: str) -> None:
    """Play the next run with the users of this protocol's locustfile."""
    module: Any = import_module(choices()[key].locustfile)
    environment.user_classes = [value for value in vars(module).values() if is_user_class(value)]
    environment.locustfile, environment.parsed_locustfiles = Path(module.__file__).name, [module.__file__]
    filter_tasks_by_tags(environment)


def follow_the_master(environment: Environment) -> None:
    """Have a worker play the protocol that was chosen in its master's form."""
    if isinstance(environment.runner, WorkerRunner) and (key := getattr(environment.parsed_options, CHOSEN, None)):
        use_protocol(environment, key)
