import contextlib
import json
import shlex
import socket
import threading

import pytest
from awm_like import HOSTILE, awm_like
from released_keys import assert_has_released_keys
from running import FAST, free_port
from servers import serve
from websockets.sync.server import serve as serve_websockets

from envusers.core.settings import Settings
from envusers.protocols.detect import Detector
from envusers.protocols.registry import protocols
from envusers.studies.check.idle_connection import IdleConnection, closes_too_soon
from envusers.studies.check.results import idle_tests, read_idle
from envusers.transport.address import parse_address
from envusers.transport.target import Target


def check(cli, *arguments, env=None):
    process = cli.run(*arguments, env=env, command="check")
    return process, json.loads((process.out / "check.json").read_text())


def detected(url, timeout_s=30):
    target = Target(parse_address(url), Settings())
    target.reach()
    return Detector(target, timeout_s).detect(protocols().values())


def run_suggestion(cli, command):
    _, *words = shlex.split(command)
    assert cli.command(*words, *FAST).wait().code == 0


def test_a_healthy_server_passes_and_only_unanswered_pings_end_a_session(cli):
    with serve("--ping-interval", 0.2, "--ping-timeout", 1.5) as server:
        process, result = check(cli, "--host", server.url, "--idle-max", 3)
        assert server.stats()["total_sessions"] == 0
    assert (process.code, result["protocol"], result["verdict"]) == (0, "openenv", "pass")
    assert (result["tools"]["listed"], result["tools"]["accepted"]) == (9, 9)
    assert {"connect", "reset", "list_tools", "tool_call", "done"} <= set(result["episode"]["ops"])
    assert result["idle"]["answered"]["longest_survived_s"] == 3
    assert result["idle"]["unanswered"]["longest_survived_s"] < result["idle"]["unanswered"]["shortest_fatal_s"] <= 3
    assert 0 < result["idle"]["unanswered"]["longest_ping_wait_s"] < result["idle"]["unanswered"]["shortest_fatal_s"]
    assert "is known to be safe" in process.output and "bundled" not in process.output
    assert "Idle gaps" in (process.out / "report.html").read_text()
    assert_has_released_keys("check.json", result)


def test_a_server_with_one_session_is_named_and_the_suggestion_fits_it(cli):
    with serve("--env", "benchmark", "--max-sessions", 1) as server:
        process, result = check(cli, "--host", server.url)
        assert process.code == 0 and "admits only one session" in process.output
        assert "Actions were generated from a schema" in process.output
        run_suggestion(cli, result["next_command"])


def test_a_server_that_closes_idle_connections_before_its_client_does_is_warned_of(cli):
    process, result = check(
        cli,
        "--idle-max",
        1,
        "--fixture",
        "--env ors --auth-token abc123xyz --keep-alive 0.3",
        env={"ENVUSERS_TOKEN": "abc123xyz"},
    )
    found = result["idle_connection"]
    assert (process.code, [each["code"] for each in result["warnings"]]) == (0, ["idle_connections_dropped"])
    assert found["closed_after_s"] >= 0.25 and found["client_reuses_for_s"] == 15


def test_a_connection_that_stays_open_or_outlasts_the_clients_pool_is_not_warned_of():
    with serve() as server:
        target = Target(parse_address(server.url), Settings())
        target.reach()
        with contextlib.closing(IdleConnection(target, 30, 0.2)) as connection:
            connection.watch_to_the_end()
    assert (connection.answered, connection.closed_after_s) == (True, None)
    for closed_s, reused_s in ((None, 15), (0, 15), (30, 15), (4.98, 5), (1, None)):
        assert not closes_too_soon({"closed_after_s": closed_s, "client_reuses_for_s": reused_s})


def test_a_broken_server_fails(cli):
    process, result = check(cli, "--fixture", "--env mcp --error-rate 1")
    assert (process.code, result["protocol"], result["next_command"]) == (1, "mcp", None)
    assert result["tools"]["tried"][0]["result"] == "failed"


def test_a_dead_server_cannot_start(cli):
    assert cli.run("--host", f"127.0.0.1:{free_port()}", command="check").code == 2


def test_a_silent_server_fails_with_what_was_seen(cli):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        process, result = check(cli, "--host", f"127.0.0.1:{silent.getsockname()[1]}", "--connect-timeout", 0.1)
    assert (process.code, result["protocol"]) == (1, None)
    assert "WebSocket /ws: no answer" in process.output


@pytest.mark.parametrize(("env", "protocol"), [("benchmark", "openenv"), ("mcp", "mcp"), ("vector", "vector")])
def test_detection_changes_nothing(env, protocol):
    with serve("--env", env, "--mcp-era", "handshake") as server:
        assert detected(server.url.removesuffix("/mcp")).key == protocol
        stats = server.stats()
    assert not any(stats["served"].get(op) for op in ("step", "tool_call")) and not stats.get("reset_all")


@pytest.mark.parametrize(("ws_status", "protocol"), [(403, "openenv_http"), (404, "openenv_http"), (502, "openenv")])
def test_a_broken_socket_is_not_taken_for_a_server_without_one(ws_status, protocol):
    def respond(connection, request):
        return connection.respond(*{"/schema": (200, '{"action": {}}')}.get(request.path, (ws_status, "")))

    with serve_websockets(print, "127.0.0.1", 0, process_request=respond) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert detected(f"127.0.0.1:{server.socket.getsockname()[1]}").key == protocol


def test_a_server_that_needs_a_scenario_is_given_one(cli):
    called = set()
    with awm_like(called) as url:
        process, result = check(cli, "--host", url, "--exclude-tools", "a-b")
        assert process.code == 0 and result["reset_data"]["task_idx"] == 0
        assert result["tools"]["accepted"] == len(HOSTILE) - 2 and "a-b" not in called
        run_suggestion(cli, result["next_command"])


def test_an_idle_gap_that_never_began_or_was_cut_short_proves_nothing():
    failure = {"reason": "closed", "detail": ""}
    records = [
        {"index": 0, "outcome": "ok", "info": {"survived": True}},
        {"index": 1, "outcome": "failed", "failure": failure},
        {"index": 2, "outcome": "incomplete", "info": {"survived": False}},
        {"index": 3, "outcome": "failed", "info": {"survived": False}, "failure": failure},
    ]
    (found,) = read_idle(idle_tests(60, pings=False), records).values()
    assert [rung["survived"] for rung in found["rungs"]] == [True, None, None, False, None]
    assert (found["longest_survived_s"], found["shortest_fatal_s"]) == (5, 45)
