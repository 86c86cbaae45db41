"""What the clients of ORS, NeMo Gym and SWE-ReX send, and what they make of each reply."""

import base64
import contextlib
import json
import random

import pytest
from protocols.scripted_http import scripted, stream, target_for
from running import FAST, turns
from servers import serve

from envusers.core.errors import EnvFailure
from envusers.core.settings import Settings
from envusers.protocols.lone_session import lone_session
from envusers.protocols.nemo_gym import NEMO_GYM
from envusers.protocols.ors import ORS
from envusers.protocols.swe_rex import HARMLESS_COMMANDS, SWE_REX
from envusers.workload.actions import ToolPicker
from envusers.workload.schema_values import generate
from envusers.workload.tools import Tool

FAULTS = [
    word for name in ("error", "hang", "disconnect", "malformed", "reset-error") for word in (f"--{name}-rate", 0.04)
]
ADDITION = {"post": {"requestBody": {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/A"}}}}}}
HEALTHY = {
    "/list_environments": (200, ["e", "other"]),
    "/e/splits": (200, [{"name": "easy", "type": "train"}, {"name": "held", "type": "test"}]),
    "/e/num_tasks": (200, {"num_tasks": 2}),
    "/create_session": (200, {"sid": "s1", "output": ""}),
    "/e/prompt": (200, []),
    "/other/prompt": (200, []),
    "/openapi.json": (
        200,
        {
            "paths": {"/add": ADDITION, "/verify": ADDITION, "/{path}": ADDITION, "/close_session": ADDITION},
            "components": {
                "schemas": {
                    "A": {"properties": {"n": {"$ref": "#/components/schemas/B"}}, "required": ["n"]},
                    "B": {"const": 7},
                    "Unused": {},
                }
            },
        },
    ),
    "/seed_session": (200, {}, {"Set-Cookie": "session=1"}),
    "/verify": (200, {"reward": 1}),
    "/is_alive": (200, {"is_alive": True}),
    "/run_in_session": (200, {"output": "", "exit_code": 0}),
}


@contextlib.contextmanager
def episode(protocol, replies=None, **settings):
    """Yield a connected session and the list of its requests."""
    replies = {**HEALTHY, **(replies or {})}
    with scripted(lambda request: replies.get(request.path, (200, {}))) as server:
        target = target_for(server.url, **settings)
        target.facts = protocol.client.inspect(target)
        server.requests.clear()
        with lone_session(protocol.client, target, 10) as session:
            yield session, server.requests


def raised(name, message=""):
    return 511, {"swerexception": {"class_path": f"module.{name}", "message": message}}


def result(**output):
    return stream(("end", json.dumps({"ok": True, "output": {"blocks": [], "finished": False, **output}})))


@pytest.mark.parametrize(
    ("protocol", "route", "reply", "expected"),
    [
        (ORS, "/e/call", result(reward=None), "ok"),
        (ORS, "/e/call", result(reward=float("nan")), "protocol"),
        (ORS, "/e/call", stream(("end", '{"ok": false, "error": "no such tool"}')), "bad_call"),
        (ORS, "/e/call", result(blocks=[{"text": '{"error": "locked"}'}]), "error_field"),
        (ORS, "/e/call", stream(("task_id", "t"), ("error", "KeyError: 'k'")), "crash"),
        (ORS, "/e/call", stream(("task_id", "t"), ("chunk", "{")), "disconnected"),
        (ORS, "/e/call", (200, {"ok": True}), "protocol"),
        (ORS, "/e/call", (404, {"detail": "Active environment not found"}), "session_lost"),
        (ORS, "/e/prompt", (410, {}), "session_lost"),
        (ORS, "/e/prompt", (503, {}, {"X-Backend-State": "starting"}), "capacity"),
        (ORS, "/create", (400, {"detail": "Invalid split"}), "reset_failed"),
        (NEMO_GYM, "/bash", (200, b"plain text"), "ok"),
        (NEMO_GYM, "/bash", (422, {"detail": []}), "bad_call"),
        (NEMO_GYM, "/bash", (404, {"detail": "Not Found"}), "suspects_call"),
        (NEMO_GYM, "/bash", (404, {"detail": "No such item"}), "refusal"),
        (NEMO_GYM, "/bash", (200, {"success": False}), "no_success"),
        (NEMO_GYM, "/bash", (200, {"output": "Error executing tool 'bash': [Errno 24]"}), "error_field"),
        (NEMO_GYM, "/bash", (500, "RuntimeError('boom')"), "crash"),
        (NEMO_GYM, "/bash", (429, {}), "capacity"),
        (NEMO_GYM, "/bash", (400, {"detail": "Session not initialized. Call seed_session first."}), "session_lost"),
        (NEMO_GYM, "/seed_session", (422, {}), "reset_failed"),
        (NEMO_GYM, "/verify", (422, {}), "user_error"),
        (NEMO_GYM, "/verify", (200, {}), "protocol"),
        (NEMO_GYM, "/verify", (200, {"reward": 0, "mask_sample": True}), "server_error"),
        (NEMO_GYM, "/verify", (200, {"reward": 1, "failure_kind": "user:gave_up"}), "ok"),
        (
            NEMO_GYM,
            "/verify",
            (200, {"reward": 0, "failure_kind": "session_lost", "mask_sample": True}),
            "session_lost",
        ),
        (SWE_REX, "/run_in_session", (200, {"output": "", "exit_code": 1}), "agent"),
        (SWE_REX, "/run_in_session", (200, {"output": "", "exit_code": None}), "capacity"),
        (SWE_REX, "/run_in_session", raised("BashIncorrectSyntaxError"), "agent"),
        (SWE_REX, "/run_in_session", raised("EOF"), "session_lost"),
        (SWE_REX, "/run_in_session", raised("RuntimeError", "shell not initialized"), "session_lost"),
        (SWE_REX, "/run_in_session", raised("RuntimeError", "boom"), "server_error"),
        (SWE_REX, "/create_session", raised("TIMEOUT"), "capacity"),
        (SWE_REX, "/create_session", raised("ValueError", "filedescriptor out of range in select()"), "capacity"),
    ],
)
def test_each_reply_is_put_down_to_its_cause_and_the_session_is_closed(protocol, route, reply, expected):
    with episode(protocol, {route: reply}) as (session, requests):
        client = session.client
        try:
            session.call(client.reset, {})
            seen = "agent" if session.call(client.call_tool, "bash", {"command": "ls"}).agent_error else "ok"
            if protocol is NEMO_GYM:
                session.call(client.verify_episode, {})
        except EnvFailure as failure:
            seen = getattr(failure, "mark", failure.kind)
    assert seen == expected
    closing = {"ors": ["/delete", "/delete_session"], "nemo_gym": ["/close_session"], "swe_rex": ["/close_session"]}
    ends = [request.path for request in requests if request.path.startswith(("/delete", "/close"))]
    was_verified = requests[-1].path == "/verify" and (route != "/verify" or "reward" in reply[1])
    assert ends == ([] if route == "/seed_session" or was_verified else closing[protocol.key])


@pytest.mark.parametrize(
    ("row", "sent"),
    [
        ({}, {"env_name": "e", "split": "easy", "index": 0}),
        ({"split": "held", "index": 5}, {"env_name": "e", "split": "held", "index": 5}),
        ({"env_name": "other", "task_spec": {"a": 1}}, {"env_name": "other", "task_spec": {"a": 1}}),
        ({"toolset_name": "cli"}, {"env_name": "e", "split": "easy", "index": 0, "toolset_name": "cli"}),
        ({"index": 1, "question": "q"}, {"env_name": "e", "task_spec": {"index": 1, "question": "q"}}),
    ],
)
def test_an_ors_row_names_a_task_or_is_one(row, sent):
    with episode(ORS) as (session, requests):
        session.call(session.client.reset, row)
    assert requests[1].json == sent
    assert session.client.target.facts["reset_data"] == [{"split": "easy", "index": 0}, {"split": "easy", "index": 1}]
    assert {request.headers["X-Session-ID"] for request in requests[1:]} == {"s1"}


def test_the_terminal_tool_of_ors_gets_the_last_message_unless_the_episode_has_finished():
    listing = (200, {"tools": [], "terminal_tool": {"name": "grade", "arg": "answer"}})
    with episode(ORS, {"/e/task_tools": listing, "/e/call": result(reward=1, finished=True)}) as (session, requests):
        session.call(session.client.reset, {})
        assert (session.call(session.client.list_tools), session.client.has_verifier) == ([], True)
        rewards = [session.call(session.client.verify_episode, {"final_answer": "4"}).reward for _ in range(2)]
    calls = [request.json for request in requests if request.path == "/e/call"]
    assert (rewards, calls) == ([1, None], [{"name": "grade", "input": {"answer": "4"}}])


def test_ors_secrets_go_into_the_header_and_leave_the_body_if_the_server_forbids_them():
    def answer(request):
        is_refused = request.path == "/create" and "secrets" in request.json
        return (422, {"detail": [{"loc": ["body", "secrets"]}]}) if is_refused else HEALTHY.get(request.path, (200, {}))

    with scripted(answer) as server:
        target = target_for(server.url)
        target.facts = ORS.client.inspect(target)
        for _ in range(2):
            with lone_session(ORS.client, target, 10) as session:
                session.call(session.client.reset, {"secrets": {"key": "s"}})
    creates = [request for request in server.requests if request.path == "/create"]
    assert ["secrets" in request.json for request in creates] == [True, False, False]
    assert json.loads(base64.b64decode(creates[-1].headers["X-Secrets"])) == {"key": {"value": "s"}}
    assert creates[-1].headers["User-Agent"].startswith("envusers/")


def test_a_one_off_command_of_swe_rex_leaves_the_shell_alone():
    with episode(SWE_REX, {"/execute": (200, {"stdout": "no", "stderr": "", "exit_code": 1})}) as (session, requests):
        session.call(session.client.reset, {})
        reply = session.call(session.client.step, {"command": "exit 1", "shell": True})
    assert [request.path for request in requests] == ["/create_session", "/execute", "/close_session"]
    assert (requests[0].json["startup_timeout"], reply.observation) == (10, {"output": "no", "exit_code": 1})


def test_the_pieces_of_an_ors_result_keep_their_spaces():
    pieces = stream(
        ("chunk", '{"ok": true, "output": {"blocks": ["a '), ("end", ' b"], "finished": true, "reward": 1}}')
    )
    with episode(ORS, {"/e/call": pieces}) as (session, _):
        session.call(session.client.reset, {})
        assert session.call(session.client.call_tool, "t", {})[:3] == ({"blocks": ["a  b"], "metadata": None}, 1, True)


def test_a_nemo_gym_route_is_a_tool_only_if_the_task_or_the_user_names_it():
    with episode(NEMO_GYM) as (session, _):
        session.call(session.client.reset, {"responses_create_params": {"tools": [{"name": "own"}, {"type": "web"}]}})
        assert session.client.list_tools() == [Tool("own", {})]
        session.call(session.client.reset, {})
        assert session.client.list_tools() == []
    with episode(NEMO_GYM, tool_weights="add=1,*=1") as (session, _):
        session.call(session.client.reset, {})
        [tool] = session.client.list_tools()
    assert (tool.name, generate(tool.input_schema, random.Random(0))) == ("add", {"n": 7})
    assert "Unused" not in str(tool)


def test_nemo_gym_verifies_the_row_with_the_whole_trajectory():
    replies = {"/add": (200, {"sum": 1}), "/nope": (404, b"missing"), "/openapi.json": (404, {})}
    with episode(NEMO_GYM, replies) as (session, requests):
        session.call(session.client.reset, {"expected": 1})
        session.call(session.client.call_tool, "add", {"n": 1})
        with pytest.raises(EnvFailure):
            session.call(session.client.call_tool, "nope", {})
        assert session.call(session.client.verify_episode, {"final_answer": "one"}).reward == 1
    body = requests[-1].json
    *calls, answer = body.pop("response")["output"]
    assert body == requests[0].json == {"responses_create_params": {"input": "hi"}, "expected": 1}
    assert [call.get("arguments") or call["output"] for call in calls] == ['{"n": 1}', '{"sum": 1}', "{}", "missing"]
    assert [call["call_id"] for call in calls] == ["call_0", "call_0", "call_2", "call_2"]
    assert answer["content"][0]["text"] == "one"
    assert [request.headers["Cookie"] for request in requests] == [None, *["session=1"] * 3]


def test_swe_rex_generates_only_harmless_commands_and_always_sends_a_timeout():
    with episode(SWE_REX) as (session, requests):
        session.call(session.client.reset, {"session": "default"})
        [tool] = session.client.list_tools()
        session.call(session.client.step, {"command": "ls", "timeout": None, "session": "default"})
        with pytest.raises(EnvFailure, match="user_error"):
            session.call(session.client.call_tool, "editor", {"command": "view"})
    picker, rng = ToolPicker([tool], Settings(), 0), random.Random(0)
    commands = {picker.pick(rng, False)[1]["command"] for _ in range(200)}
    assert commands | {generate(tool.input_schema, rng, text="marker")["command"]} == set(HARMLESS_COMMANDS)
    assert requests[1].json["timeout"] == 30
    [name] = {request.json["session"] for request in requests}
    assert name != "default"
    assert len({request.port for request in requests}) == len({r.headers["X-Request-ID"] for r in requests}) == 3


@pytest.mark.parametrize("protocol", [ORS, NEMO_GYM, SWE_REX], ids=lambda protocol: protocol.key)
def test_a_bundled_server_is_detected_and_its_counts_equal_ours(cli, monkeypatch, protocol):
    monkeypatch.setenv("ENVUSERS_TOKEN", "the-key")
    with serve(*protocol.bundled_server(1), *FAULTS, "--auth-token", "the-key") as server:
        run = cli.run("--host", server.url, "-u", 60, *FAST, *turns(5), "--client-timeout", 2, "--seed", 1)
        stats = server.stats()
    summary, faults = run.summary, stats["faults"]
    assert f"Detected {protocol.title}" in run.output
    assert {kind: count for kind, count in summary["failures"].items() if count} == {
        "server_error": faults["error"],
        "timeout": faults["hang"],
        "disconnected": faults["disconnect"],
        "protocol": faults["malformed"],
        "reset_failed": faults["reset_error"],
    }
    counts = {op: calls["count"] for op, calls in summary["ops"].items()}
    assert (counts["tool_call"], summary["agent_errors"]) == (stats["served"]["tool_call"], stats["agent_errors"])
    assert (stats["sessions_opened"], stats["total_sessions"]) == (60, 0)
    assert counts.get("done", 0) + counts["close"] == stats["served"]["close"]
    assert counts.get("list_tools", 0) == stats["served"]["list_tools"]
    assert counts.get("ping", 0) == stats.get("pings", 0)
    if protocol is NEMO_GYM:
        assert counts["verify"] == stats["served"]["verify"] == summary["episodes"]["ok"]


def test_an_ors_session_that_is_aborted_uncleanly_is_not_deleted(cli):
    with serve("--env", "ors") as server:
        options = ("-u", 4, "--keep", 1, "--hold", "--think-max", 5, "--think-min", 0, *turns(1), "--seed", 0)
        run = cli.run("ors", "--host", server.url, *options, "--abort-style", "fin")
        assert server.stats()["total_sessions"] == run.summary["episodes"]["aborted"] > 0
