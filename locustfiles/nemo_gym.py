"""Episodes on a NeMo Gym resources server. --reset-data takes the env's task file as it is."""

from envusers.locustfiles import mcp_tools

from envusers import NemoGymUser


class NemoGymAgent(NemoGymUser):
    tasks = mcp_tools.McpAgent.tasks
