"""The envusers side of the HTTP comparisons."""

from envusers import McpUser, OpenEnvHttpUser, task


class JsonCaller(OpenEnvHttpUser):
    lists_tools = False

    @task
    def step(self):
        self.env.step({"wait_seconds": 0.0})


class StreamedCaller(McpUser):
    @task
    def call_tool(self):
        self.env.call_tool("get_cart", {})
