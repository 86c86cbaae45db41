"""Locust's FastHttpUser makes a JSON call, or a streamed MCP call if the URL ends with /mcp. It checks each reply."""

import json
import os
from pathlib import Path

from locust import FastHttpUser, task

URL = os.environ["HTTP_URL"]
STREAMED = json.loads(Path(__file__).with_name("streamed_call.json").read_text())


class Fast(FastHttpUser):
    host = URL.removesuffix("/mcp")

    @task
    def turns(self):
        call = self.call_tool if URL.endswith("/mcp") else self.step
        for _ in range(int(os.environ["TURNS"])):
            call()

    def step(self):
        assert "observation" in self.client.post("/step", json={"action": {"wait_seconds": 0.0}}).json()

    def call_tool(self):
        text = self.client.post("/mcp", json=STREAMED["message"], headers=dict(STREAMED["headers"])).text
        assert "result" in [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data:")][-1]
