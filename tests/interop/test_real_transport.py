"""Paths, streams, headers and pings, against the real MCP SDK and the real OpenEnv server."""

import contextlib
import json

import pytest
from interop.test_real_servers import openenv, real
from running import FAST, think, turns

from envusers.core.settings import Settings
from envusers.protocols.lone_session import lone_session
from envusers.protocols.mcp import McpClient
from envusers.protocols.openenv.websocket import OpenEnvClient
from envusers.transport.address import parse_address
from envusers.transport.target import Target


@pytest.fixture(scope="module")
def features():
    with real("ENVUSERS_MCP2_PYTHON", "real_mcp_features.py", "{port}") as host:
        yield host


def counts(host):
    return Target(parse_address(host), Settings()).get_json("/counts", 10)


@pytest.mark.parametrize(
    ("path", "dialect", "tool", "arguments", "least_ms"),
    [
        ("/mounted/", "handshake", "pings", {}, 0),
        ("/mounted", "handshake", "pings", {}, 0),
        ("/mounted/", "handshake", "closes_its_stream", {}, 200),
        ("/", "auto", "comes_back", {}, 50),
        ("/mounted", "auto", "nested_header", {"o": {"region": "é u"}}, 0),
        ("/zipped/", "auto", "comes_back", {}, 50),
    ],
)
def test_each_call_is_finished_as_the_sdks_client_finishes_it(features, path, dialect, tool, arguments, least_ms):
    target, before = Target(parse_address(features + path), Settings(mcp_dialect=dialect)), counts(features)
    target.facts = McpClient.inspect(target)
    with lone_session(McpClient, target, 10) as session:
        session.call(session.client.list_tools)
        for _ in range(2):
            reply = session.call(session.client.call_tool, tool, arguments)
            assert reply.observation["content"][0]["text"] == tool
            assert session.client.call_clock.end()[0] >= least_ms
    after = counts(features)
    assert after[tool] - before.get(tool, 0) == 2
    assert (after.get("gzip", 0) > before.get("gzip", 0)) == (path == "/zipped/")


def test_mcp_is_detected_at_the_root(cli, features):
    action = json.dumps({"tool_name": "comes_back"})
    run = cli.run("--host", f"http://{features}/", "-u", 2, *FAST, *turns(2), "--action", action)
    assert (run.code, run.summary["tools"]["comes_back"]["count"], run.summary["warnings"]) == (0, 4, [])


@pytest.mark.parametrize("engine", ["websocket-client", "websockets"])
def test_openenv_accepts_the_users_host_header(monkeypatch, waiting, engine):
    monkeypatch.setenv("ENVUSERS_HEADERS", "Host: env.test")
    with lone_session(OpenEnvClient, Target(parse_address(waiting), Settings(ws_engine=engine)), 10) as session:
        assert session.call(session.client.state).observation["step_count"] == 0


@pytest.fixture(scope="module")
def waiting():
    with openenv("wait", 8) as host:
        yield host


def test_a_blocked_event_loop_is_told_from_a_slow_step(cli, waiting):
    """The five runs wait side by side, because the official client needs 40 s to give up."""
    with contextlib.ExitStack() as stack:
        blocking = [
            stack.enter_context(real("ENVUSERS_OPENENV_PYTHON", "real_blocking_server.py", "{port}")) for _ in range(2)
        ]
        slow_step = ("benchmark", "--wait", 45, "--host")
        runs = {
            "blocked": cli.start(*slow_step, blocking[0]),
            "blocked, official": cli.start(*slow_step, blocking[1], "--official-client"),
            "slow": cli.start(*slow_step, waiting),
            "slow, official": cli.start(*slow_step, waiting, "--official-client", "--ws-engine", "websocket-client"),
            "thinking, official": cli.start("benchmark", *think(45), "--host", waiting, "--official-client"),
        }
        summaries = {name: run.wait(150).summary for name, run in runs.items()}
    found = {
        name: [summary["verdict"], *(row["code"] for row in (*summary["warnings"], *summary["failure_rows"]))]
        for name, summary in summaries.items()
    }
    assert found == {
        "blocked": ["pass", "client_would_fail"],
        "blocked, official": ["fail", "pong_missed"],
        "slow": ["pass"],
        "slow, official": ["pass"],
        "thinking, official": ["pass"],
    }
