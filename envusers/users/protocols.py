"""The users of the protocols in which one session plays one episode."""

from envusers.protocols.mcp import McpClient
from envusers.protocols.openenv.http import OpenEnvHttpClient
from envusers.protocols.openenv.websocket import OpenEnvClient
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
