"""Tool calls on an MCP server. The host is the endpoint's URL."""

from envusers import McpUser, tag, task


class McpAgent(McpUser):
    @tag("act")
    @task(2)
    def call_any_tool(self) -> None:
        self.env.act()

    @tag("read")
    @task
    def read(self) -> None:
        self.env.act(prefer_reads=True)
