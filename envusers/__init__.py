"""Load tests for the servers that host RL environments, on Locust.

Importing Locust patches the whole process for gevent, so each name below is loaded only at its first use.
The functions such as `run` never load Locust in the calling process.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from envusers.patching import import_locust

if TYPE_CHECKING:
    from locust import tag, task

    from envusers.api.commands import capacity, check, integrity, preflight, run, soak
    from envusers.api.results import Result, RunResult, load_run
    from envusers.core.errors import EnvFailure, SetupError
    from envusers.core.official_client import OfficialClient
    from envusers.inputs.datafiles import sampled
    from envusers.protocols.client import Client
    from envusers.protocols.descriptor import Protocol, Traits
    from envusers.protocols.http_client import HttpClient
    from envusers.protocols.replies import Reply, ReportedError
    from envusers.users.base import EnvUser
    from envusers.users.protocols import McpUser, NemoGymUser, OpenEnvHttpUser, OpenEnvUser, OrsUser, SweRexUser
    from envusers.users.python_env import PythonEnvUser
    from envusers.users.vector import VectorEnvUser
    from envusers.workload.think import exponential, lognormal, uniform
    from envusers.workload.tools import Tool

__all__ = [
    "Client",
    "EnvFailure",
    "EnvUser",
    "HttpClient",
    "McpUser",
    "NemoGymUser",
    "OfficialClient",
    "OpenEnvHttpUser",
    "OpenEnvUser",
    "OrsUser",
    "Protocol",
    "PythonEnvUser",
    "Reply",
    "ReportedError",
    "Result",
    "RunResult",
    "SetupError",
    "SweRexUser",
    "Tool",
    "Traits",
    "VectorEnvUser",
    "capacity",
    "check",
    "exponential",
    "integrity",
    "load_run",
    "lognormal",
    "preflight",
    "run",
    "sampled",
    "soak",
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
    "NemoGymUser": "envusers.users.protocols",
    "OfficialClient": "envusers.core.official_client",
    "OpenEnvHttpUser": "envusers.users.protocols",
    "OpenEnvUser": "envusers.users.protocols",
    "OrsUser": "envusers.users.protocols",
    "Protocol": "envusers.protocols.descriptor",
    "PythonEnvUser": "envusers.users.python_env",
    "Reply": "envusers.protocols.replies",
    "ReportedError": "envusers.protocols.replies",
    "Result": "envusers.api.results",
    "RunResult": "envusers.api.results",
    "SetupError": "envusers.core.errors",
    "SweRexUser": "envusers.users.protocols",
    "Tool": "envusers.workload.tools",
    "Traits": "envusers.protocols.descriptor",
    "VectorEnvUser": "envusers.users.vector",
    "capacity": "envusers.api.commands",
    "check": "envusers.api.commands",
    "exponential": "envusers.workload.think",
    "integrity": "envusers.api.commands",
    "load_run": "envusers.api.results",
    "lognormal": "envusers.workload.think",
    "preflight": "envusers.api.commands",
    "run": "envusers.api.commands",
    "sampled": "envusers.inputs.datafiles",
    "soak": "envusers.api.commands",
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
