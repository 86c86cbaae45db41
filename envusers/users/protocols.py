"""The users of the protocols in which one session plays one episode."""

from envusers.protocols.mcp import McpClient
from envusers.protocols.nemo_gym import NemoGymClient
from envusers.protocols.openenv.http import OpenEnvHttpClient
from envusers.protocols.openenv.websocket import OpenEnvClient
from envusers.protocols.ors import OrsClient
from envusers.protocols.swe_rex import SweRexClient
from envusers.users.base import EnvUser


class OpenEnvUser(EnvUser):
    """Plays episodes on OpenEnv's `/ws`, which Agent World Model uses too."""

    abstract = True
    client_class = OpenEnvClient


class OpenEnvHttpUser(EnvUser):
    """Plays episodes on OpenEnv's stateless `/reset`, `/step` and `/state`."""

    abstract = True
    client_class = OpenEnvHttpClient


class McpUser(EnvUser):
    """Calls the tools of an MCP server. The host is the endpoint's URL. There is no reset, reward or `step`."""

    abstract = True
    client_class = McpClient


class OrsUser(EnvUser):
    """Plays episodes on an ORS (Open Reward Standard) server. It has tools, and no `step` or `state`."""

    abstract = True
    client_class = OrsClient


class NemoGymUser(EnvUser):
    """Plays episodes on a NeMo Gym resources server. It has tools, and every episode ends with `/verify`."""

    abstract = True
    client_class = NemoGymClient


class SweRexUser(EnvUser):
    """Runs commands in a shell on a SWE-ReX server, with `step({"command": ...})` or the tool `bash`."""

    abstract = True
    client_class = SweRexClient
