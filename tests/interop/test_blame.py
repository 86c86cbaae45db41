"""Crashes and deliberate refusals in the real OpenEnv and MCP servers. Our counts must equal the server's."""

import json
from collections import Counter

import pytest
from interop.mistakes import CRASHES, LOAD
from interop.test_real_servers import openenv, real
from running import FAST, turns

KINDS = [*CRASHES, *LOAD, "refuse", "refuse", "ok", 3]
"""The last one breaks the schema, so it never reaches the server's own code."""

LOCUSTFILE = """
    from envusers import {user}, task

    class Player({user}):
        @task
        def play(self):
            kind = {kinds}[self.episode.index]
            {call}
"""
TOOL_CALL = 'self.env.call_tool("play", {"kind": kind})'


@pytest.fixture
def play(cli, monkeypatch):
    events = cli.folder / "events"
    monkeypatch.setenv("ENVUSERS_EVENTS", str(events))

    def play(user, call, *options):
        events.write_text("")
        locustfile = cli.write("player.py", LOCUSTFILE.format(user=user, kinds=json.dumps(KINDS), call=call))
        run = cli.run(locustfile, "-u", 4, "--episodes", len(KINDS), *FAST, *turns(1), *options)
        planted = Counter(events.read_text().split())
        assert planted == {"crash": len(CRASHES) + len(LOAD), "refusal": 2, "ok": 1}
        summary = run.summary
        return summary["episodes"]["failed"] - planted["crash"], summary["agent_errors"] - 1, summary

    return play


def test_openenv_tools_are_blamed_exactly_on_every_route(play):
    with openenv("faulty-tools", 8) as host:
        for user, *options in (["OpenEnvUser"], ["McpUser"], ["McpUser", "--mcp-dialect", "openenv-ws"]):
            extra_failures, refusals, summary = play(user, TOOL_CALL, "--host", host, *options)
            assert (extra_failures, refusals, summary["warnings"]) == (0, 2, [])
            assert (summary["failures"]["capacity"], summary["failures"]["timeout"]) == (1, 1)


def test_openenv_steps_are_blamed_exactly_where_the_words_arrive(play):
    step = 'self.env.step({"kind": kind})'
    with openenv("faulty-steps", 8) as host:
        extra_failures, refusals, summary = play("OpenEnvUser", step, "--host", host)
        assert (extra_failures, refusals) == (0, 2)
        assert [warning["code"] for warning in summary["warnings"]] == ["blame_unclear"]
        # Over HTTP a refusal and a crash are the same 500 with no words.
        assert play("OpenEnvHttpUser", step, "--host", host)[:2] == (2, 0)


@pytest.mark.parametrize(("sdk", "expected"), [("MCP2", (0, 2)), ("MCP1", (2, 0))])
def test_the_mcp_sdk_is_blamed_exactly_or_else_as_the_user_declares(play, sdk, expected):
    with real(f"ENVUSERS_{sdk}_PYTHON", "real_mcp_server.py", "{port}", "faulty") as host:
        # The first SDK sends a deliberate refusal just as it sends a crash.
        assert play("McpUser", TOOL_CALL, "--host", f"{host}/mcp")[:2] == expected
        assert play("McpUser", TOOL_CALL, "--host", f"{host}/mcp", "--agent-error", "no such order")[:2] == (0, 2)
