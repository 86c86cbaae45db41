# The names that the package exports. `__init__.py` reads this file, and loads each name at its first use.

from locust import tag as tag
from locust import task as task

from envusers.api.commands import capacity as capacity
from envusers.api.commands import check as check
from envusers.api.commands import integrity as integrity
from envusers.api.commands import preflight as preflight
from envusers.api.commands import run as run
from envusers.api.commands import soak as soak
from envusers.api.compare import compare as compare
from envusers.api.results import Result as Result
from envusers.api.results import RunResult as RunResult
from envusers.api.results import load_run as load_run
from envusers.core.errors import EnvFailure as EnvFailure
from envusers.core.errors import SetupError as SetupError
from envusers.core.official_client import OfficialClient as OfficialClient
from envusers.inputs.datafiles import sampled as sampled
from envusers.protocols.client import Client as Client
from envusers.protocols.descriptor import Protocol as Protocol
from envusers.protocols.descriptor import Traits as Traits
from envusers.protocols.http_client import HttpClient as HttpClient
from envusers.protocols.replies import Reply as Reply
from envusers.protocols.replies import ReportedError as ReportedError
from envusers.users.base import EnvUser as EnvUser
from envusers.users.protocols import McpUser as McpUser
from envusers.users.protocols import NemoGymUser as NemoGymUser
from envusers.users.protocols import OpenEnvHttpUser as OpenEnvHttpUser
from envusers.users.protocols import OpenEnvUser as OpenEnvUser
from envusers.users.protocols import OrsUser as OrsUser
from envusers.users.protocols import SweRexUser as SweRexUser
from envusers.users.python_env import PythonEnvUser as PythonEnvUser
from envusers.users.vector import VectorEnvUser as VectorEnvUser
from envusers.workload.think import exponential as exponential
from envusers.workload.think import lognormal as lognormal
from envusers.workload.think import uniform as uniform
from envusers.workload.tools import Tool as Tool
