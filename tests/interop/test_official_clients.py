"""The official clients drive the bundled server. Each runs under an interpreter named by an environment variable."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from envusers.server_fixture.shop_tools import TOOLS
from servers import serve, wait_for


def client(variable, script):
    python = os.environ.get(variable) or pytest.skip(f"{variable} is not set")

    def run(*args):
        command = [python, Path(__file__).with_name(script), *args]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout.splitlines()[-1])

    return run


@pytest.fixture
def openenv():
    return client("ENVUSERS_OPENENV_PYTHON", "official_openenv.py")


def test_openenv_client_plays_an_episode_of_tools(openenv):
    with serve() as server:
        assert openenv("tools", server.url) == {
            "task_idx": 3,
            "tools": list(TOOLS),
            "steps": [["tool_call_ok", 0.0, False], ["complete", 1.0, False], ["episode_done", 0.0, True]],
            "step_count": 1,
        }
        wait_for(lambda: server.stats()["ended"]["close"] == 1)


def test_openenv_client_steps_the_benchmark_and_meets_the_session_limit(openenv):
    with serve("--env", "benchmark", "--max-sessions", 1, "--ping-interval", 0.05) as server:
        assert openenv("benchmark", server.url) == {"reward": 0.8, "second_admitted": False}


def test_openenv_mcp_client_creates_attaches_and_closes_one_session(openenv):
    with serve() as server:
        seen = openenv("rpc", server.url)
        assert seen == {"tools": list(TOOLS), "notes": [{"id": 1, "text": "hello"}]}
        wait_for(lambda: server.stats()["total_sessions"] == 0)
        assert server.stats()["sessions_opened"] == 1


@pytest.mark.parametrize("reply", ["json", "sse"])
@pytest.mark.parametrize(
    ("major", "era", "sessions"),
    [(1, "both", 1), (1, "handshake", 1), (2, "both", 0), (2, "handshake", 1), (2, "stateless", 0)],
)
def test_mcp_client_lists_and_calls_tools(major, era, sessions, reply):
    mcp = client(f"ENVUSERS_MCP{major}_PYTHON", "official_mcp.py")
    with serve("--env", "mcp", "--mcp-era", era, "--mcp-reply", reply, "--page-size", 4) as server:
        # Only a session keeps the cart from one call to the next.
        assert mcp(server.url) == {"tools": list(TOOLS), "errors": [False, False, True], "cart_size": sessions}
        stats = server.stats()
        assert (stats["sessions_opened"], stats["total_sessions"], stats["served"]["tool_call"]) == (sessions, 0, 3)
