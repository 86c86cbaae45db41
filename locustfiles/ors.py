"""Episodes on an ORS server. The tasks come from its splits, unless --reset-data names them."""

from envusers.locustfiles import mcp_tools

from envusers import OrsUser


class OrsAgent(OrsUser):
    tasks = mcp_tools.McpAgent.tasks
