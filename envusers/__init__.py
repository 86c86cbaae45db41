"""Load tests for the servers that host RL environments, on Locust.

Importing Locust patches the whole process for gevent, so the names below are loaded at their first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from envusers.patching import import_locust

if TYPE_CHECKING:
    from locust import tag, task

    from envusers.core.errors import EnvFailure
    from envusers.inputs.datafiles import sampled
    from envusers.protocols.client import Client
    from envusers.protocols.http_client import HttpClient
    from envusers.protocols.replies import Reply
    from envusers.users.base import EnvUser
    from envusers.users.protocols import McpUser, OpenEnvHttpUser, OpenEnvUser
    from envusers.users.vector import VectorEnvUser
    from envusers.workload.think import exponential, lognormal, uniform

__all__ = [
    "Client",
    "EnvFailure",
    "EnvUser",
    "HttpClient",
    "McpUser",
    "OpenEnvHttpUser",
    "OpenEnvUser",
    "Reply",
    "VectorEnvUser",
    "exponential",
    "lognormal",
    "sampled",
    "tag",
    "task",
    "uniform",
]

_MODULES = {
    "Client": "envusers.protocols.client",
    "EnvFailure": "envusers.core.errors",
    "EnvUser": "envusers.users.base",
    "HttpClient": "envusers.protocols.http_client",
    "McpUser": "envusers.users.protocols",
    "OpenEnvHttpUser": "envusers.users.protocols",
    "OpenEnvUser": "envusers.users.protocols",
    "Reply": "envusers.protocols.replies",
    "VectorEnvUser": "envusers.users.vector",
    "exponential": "envusers.workload.think",
    "lognormal": "envusers.workload.think",
    "sampled": "envusers.inputs.datafiles",
    "tag": "locust",
    "task": "locust",
    "uniform": "envusers.workload.think",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'envusers' has no attribute {name!r}")
    if _MODULES[name].startswith(("locust", "envusers.protocols", "envusers.users")):
        # These import `requests`, after which Locust could no longer patch the process.
        import_locust()
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
