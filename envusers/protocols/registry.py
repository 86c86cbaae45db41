"""The list of protocols: ours, and those that other packages register under the entry point `envusers.protocols`."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from envusers.core.errors import SetupError
from envusers.core.text import one_line
from envusers.patching import without_patching
from envusers.protocols.client import Client
from envusers.protocols.descriptor import Protocol
from envusers.protocols.mcp import MCP
from envusers.protocols.nemo_gym import NEMO_GYM
from envusers.protocols.openenv.http import OPENENV_HTTP
from envusers.protocols.openenv.websocket import OPENENV
from envusers.protocols.ors import ORS
from envusers.protocols.python_env import PYTHON_ENV
from envusers.protocols.swe_rex import SWE_REX
from envusers.protocols.vector import VECTOR

ENTRY_POINT = "envusers.protocols"
BUILT_IN = (VECTOR, OPENENV, OPENENV_HTTP, ORS, NEMO_GYM, SWE_REX, MCP, PYTHON_ENV)
"""Detection tries them in this order."""
DEFAULT = OPENENV
UNREGISTERED = Protocol("custom", "a custom protocol", Client, "")


@cache
def protocols() -> dict[str, Protocol]:
    """Every protocol by its key. Raises SetupError if another package's cannot be loaded.

    Those of other packages come first, since they may build on one of ours and must be detected before it.
    """
    return {protocol.key: protocol for protocol in (*map(_load, entry_points(group=ENTRY_POINT)), *BUILT_IN)}


def protocol_named(key: str) -> Protocol:
    return protocols().get(key, UNREGISTERED)


@cache
def protocol_of(client_class: type[Client]) -> Protocol:
    """The protocol of the nearest base class that is registered."""
    # Reading the entry points takes time, and our own clients do not need them.
    known = BUILT_IN if any(client_class is each.client for each in BUILT_IN) else protocols().values()
    by_name = {_name(protocol.client): protocol for protocol in known}
    return next((by_name[name] for name in map(_name, client_class.__mro__) if name in by_name), UNREGISTERED)


def _name(client_class: type) -> tuple[str, str]:
    """Identify a client by name, because Locust imports a locustfile a second time and so defines its classes twice."""
    return client_class.__module__.rpartition(".")[2], client_class.__qualname__


def _load(entry: EntryPoint) -> Protocol:
    try:
        # The module may define a user class too, and so import Locust.
        with without_patching():
            protocol = entry.load()
        if not isinstance(protocol, Protocol):
            raise TypeError("it is not an envusers.Protocol")
    except Exception as error:
        raise SetupError(
            f"the protocol {entry.name!r} cannot be loaded from {entry.value} ({one_line(str(error))}): "
            "fix or uninstall the package that registers it"
        ) from error
    return protocol
