"""Envs on OpenEnv's server: `openenv_envs.py PORT template|tools|scenarios`."""

import importlib
import subprocess
import sys
from pathlib import Path

import uvicorn
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from openenv.core.env_server import Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

port, name = sys.argv[1:]


class Shelf(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, books = FastMCP("shelf"), set()

        @tools.tool
        def shelve(book_id: int) -> int:
            if book_id in books:
                raise ToolError("that book is on the shelf already")
            books.add(book_id)
            return len(books)

        @tools.tool
        def list_books() -> list[int]:
            return sorted(books)

        @tools.tool
        def delete_catalogue() -> None:
            raise RuntimeError("a tool that deletes was called")

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None, **_):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **_):
        return Observation()


class Listing(Observation):
    scenarios: list | None = None
    error: str | None = None


class Scenarios(Shelf):
    """Like Agent World Model, it resets only with a scenario."""

    def reset(self, seed=None, episode_id=None, scenario=None, **_):
        return Listing(error=None if scenario == "attic" else "Parameter 'scenario' is required")

    async def step_async(self, action, timeout_s=None, **more):
        if getattr(action, "tool_name", None) == "__list_scenarios__":
            return Listing(scenarios=[{"name": "attic"}])
        return await super().step_async(action, timeout_s, **more)


if name == "template":
    subprocess.run([Path(sys.executable).with_name("openenv"), "init", "fresh_env"], check=True)
    sys.path.insert(0, "")
    source = Path("fresh_env/server/app.py")
    # The template admits one session, and its comment says to raise that.
    source.write_text(source.read_text().replace("max_concurrent_envs=1,", "max_concurrent_envs=8,"))
    app = importlib.import_module("fresh_env.server.app").app
else:
    env, observation = (Shelf, CallToolObservation) if name == "tools" else (Scenarios, Listing)
    app = create_app(env, CallToolAction, observation, max_concurrent_envs=8)
uvicorn.run(app, host="127.0.0.1", port=int(port))
