"""Drive a server with the official `openenv` client and print what came back: official_openenv.py SCENARIO URL."""

import asyncio
import json
import sys

from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient


def call(name, **arguments):
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


async def tools(url):
    async with GenericEnvClient(base_url=url) as env:
        reset = await env.reset(scenario="shop", task_idx=3)
        listed = await env.step({"type": "list_tools"})
        steps = [await env.step(action) for action in (call("add_to_cart", product_id=1), call("verify"), call("done"))]
        state = await env.state()
    return {
        "task_idx": reset.observation["task_idx"],
        "tools": [tool["name"] for tool in listed.observation["tools"]],
        "steps": [[step.observation["reward_type"], step.reward, step.done] for step in steps],
        "step_count": state["step_count"],
    }


async def benchmark(url):
    async with GenericEnvClient(base_url=url) as env, GenericEnvClient(base_url=url) as second:
        await env.reset()
        step = await env.step({"wait_seconds": 0.25})
        try:
            await second.reset()
        except Exception:
            return {"reward": step.reward, "second_admitted": False}
    return {"reward": step.reward, "second_admitted": True}


async def rpc(url):
    async with MCPToolClient(base_url=url) as env:
        await env.reset()
        names = [tool.name for tool in await env.list_tools()]
        await env.call_tool("save_note", text="hello")
        return {"tools": names, "notes": await env.call_tool("list_notes")}


if __name__ == "__main__":
    scenario = {"tools": tools, "benchmark": benchmark, "rpc": rpc}[sys.argv[1]]
    print(json.dumps(asyncio.run(scenario(sys.argv[2]))))
