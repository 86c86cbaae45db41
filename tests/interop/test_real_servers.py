"""Our users against the real `openenv` and `mcp` servers, each under an interpreter of its own."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
from running import FAST, free_port, think, turns
from servers import wait_for

SAFE = ("--exclude-tools", "crash")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def real(variable, script, *arguments):
    python, port = os.environ.get(variable) or pytest.skip(f"{variable} is not set"), free_port()
    command = [python, Path(__file__).with_name(script), *(str(part).format(port=port) for part in arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: listens(port) or process.poll() is not None, timeout_s=120)
            assert process.poll() is None, f"{command} did not start"
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def openenv(name, sessions):
    return real("ENVUSERS_OPENENV_PYTHON", "real_openenv_server.py", name, "{port}", sessions)


@pytest.fixture(scope="module")
def notes():
    with openenv("notes", 8) as host:
        yield host


@pytest.fixture(scope="module")
def race():
    with openenv("race", 8) as host:
        yield host


WAYS_IN = {
    "websocket-client": ("episodes",),
    "compressed": ("episodes", "--ws-engine", "websockets", "--ws-compression"),
    "attached": ("episodes", "--attach-session"),
    "http": ("openenv_http",),
    "mcp-post": ("mcp_tools",),
    "mcp-websocket": ("mcp_tools", "--mcp-dialect", "openenv-ws"),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_openenv_tools_work_and_every_slot_comes_back(cli, notes, way):
    run = cli.run(*WAYS_IN[way], "--host", notes, "-u", 8, "--rl-steps", 2, "--hold", *FAST, *turns(4), *SAFE)
    summary = run.summary
    assert (run.code, summary["episodes"]["ok"], summary["agent_errors"]) == (0, 16, 0)
    assert set(summary["tools"]) == {"add_note", "list_notes"}
    assert summary["server"]["rss_peak_bytes"] > 0


@pytest.mark.parametrize("way", ["websocket-client", "http", "mcp-post"])
def test_openenv_tells_a_crash_from_a_bad_call(cli, notes, way):
    bad_calls = '[{"tool_name": "nope"}, {"tool_name": "add_note", "arguments": {"text": []}}, {"tool_name": "crash"}]'
    run = cli.run(*WAYS_IN[way], "--host", notes, *FAST, *turns(3), "--action", bad_calls)
    assert (run.code, run.summary["agent_errors"], run.summary["failures"]["server_error"]) == (1, 2, 1)


@pytest.mark.parametrize("way", ["websocket-client", "attached", "mcp-websocket"])
def test_a_full_openenv_server_refuses_exactly_the_rest(cli, notes, way):
    run = cli.run(*WAYS_IN[way], "--host", notes, "-u", 11, "--hold", *FAST, *turns(1), *SAFE)
    assert (run.summary["sessions"]["peak"], run.summary["failures"]["capacity"]) == (8, 3)


def test_an_env_without_tools_is_played_with_legal_actions_to_its_end(cli, race):
    run = cli.run("--host", race, "-u", 8, *FAST, *turns(20))
    summary = run.summary
    assert (run.code, summary["agent_errors"], summary["reward"]["mean"]) == (0, 0, 1)
    assert all(3 <= episode["turns"] <= 5 for episode in run.episodes)
    assert {"list_tools", "close"}.isdisjoint(summary["ops"])


def test_illegal_and_misshapen_actions_are_agent_errors(cli, race):
    run = cli.run("--host", race, *FAST, *turns(3), "--action", '[{"length": 3}, {"width": 1}, {"length": 10}]')
    assert (run.code, run.summary["agent_errors"]) == (0, 2)


def test_a_minute_of_thinking_survives_the_default_pings_and_one_session_is_named(cli):
    with openenv("wait", 1) as host:
        run = cli.start("benchmark", "--host", host, "-u", 2, "--wait", 0.1, *think(60)).wait(timeout_s=120)
    assert (run.summary["episodes"]["ok"], run.summary["failures"]["capacity"]) == (1, 1)
    assert "OpenEnv admits one session by default" in run.output


@pytest.mark.parametrize(
    ("variable", "asked", "spoken"),
    [("MCP1", "auto", "handshake"), ("MCP2", "auto", "stateless"), ("MCP2", "handshake", "handshake")],
)
def test_the_official_mcp_server_works_in_each_era(cli, variable, asked, spoken):
    with real(f"ENVUSERS_{variable}_PYTHON", "real_mcp_server.py", "{port}") as host:
        options = ("mcp_tools", "--host", f"{host}/mcp", "--mcp-dialect", asked, *FAST)
        good = cli.run(*options, "-u", 8, *turns(5), *SAFE, "--allow-destructive")
        bad = cli.run(
            *options, *turns(3), "--action", '[{"tool_name": "nope"}, {"tool_name": "add"}, {"tool_name": "crash"}]'
        )
    assert (good.code, good.summary["agent_errors"], set(good.summary["tools"])) == (0, 0, {"add", "shout"})
    assert f"MCP dialect: {spoken}" in good.output
    assert (bad.code, bad.summary["agent_errors"], bad.summary["failures"]["server_error"]) == (1, 2, 1)
