"""Answers that the real MCP servers never give. tests/interop/test_real_transport.py has those that they do give."""

import contextlib
import json

import pytest
from mock_server import TOOL, MockServer, http
from protocols.scripted_http import scripted, target_for
from protocols.scripted_http import stream as event_stream

from envusers.core.errors import EnvFailure
from envusers.core.settings import Settings
from envusers.protocols import jsonrpc
from envusers.protocols.lone_session import lone_session
from envusers.protocols.mcp import MCP, McpClient, StatelessClient
from envusers.transport.address import parse_address
from envusers.transport.clock import CallClock
from envusers.transport.target import Target


def ask(server, method, *arguments):
    with lone_session(StatelessClient, Target(parse_address(server.hosts), Settings()), 20) as session:
        return session.call(getattr(session.client, method), *arguments)


def unfinished(**fields):
    return lambda peer, correct: peer.reply({**correct, "result": {"resultType": "input_required", **fields}})


def raw(response):
    return lambda peer, _: peer.send(response)


def stream(text):
    return raw(http(200, text, "Content-Type: text/event-stream"))


def test_an_empty_cursor_leads_to_the_next_page():
    def pages(peer, correct):
        is_first = "cursor" not in peer.server.messages[-1][1]["params"]
        page = {"tools": [{**TOOL, "name": "first"}], "nextCursor": ""} if is_first else {"tools": [TOOL]}
        peer.reply({**correct, "result": page})

    with MockServer({"a": {"list": pages}}) as server:
        assert [tool.name for tool in ask(server, "list_tools")] == ["first", "look"]


@pytest.mark.parametrize(
    ("turn", "code", "methods"),
    [
        (unfinished(requestState="again"), "server_error", ["POST"] * 11),
        (unfinished(requestState="s", inputRequests={"q": {"method": "roots/list"}}), "input_required", ["POST"]),
        (unfinished(), "protocol", ["POST"]),
        (raw(http(307, b"", "Location: /a")), "http_307", ["POST"] * 6),
        (raw(http(308, b"", "Location: https://127.0.0.1/a")), "http_308", ["POST"]),
        (raw(http(307, b"", "Location: http://[")), "http_307", ["POST"]),
        (stream(b"data: \n\n"), "disconnected", ["POST"]),
        (stream(b"id: 1\nretry: 1\ndata: \n\n"), "http_404", ["POST", "GET"]),
    ],
    ids=["endless", "question", "no state", "loop", "other origin", "bad location", "no id", "cannot resume"],
)
def test_a_call_that_cannot_be_finished_fails_after_a_bounded_number_of_requests(monkeypatch, turn, code, methods):
    monkeypatch.setattr(jsonrpc, "_WAITS_BEFORE_REPEATS_S", [0] * len(jsonrpc._WAITS_BEFORE_REPEATS_S))
    with MockServer({"a": {"turn": turn}}) as server, pytest.raises(EnvFailure) as failure:
        ask(server, "call_tool", "look", {})
    assert (failure.value.code, [method for method, _, _ in server.requests]) == (code, methods)


def test_a_request_of_the_server_that_is_no_ping_is_refused_and_the_call_goes_on():
    def turn(peer, correct):
        question = {"jsonrpc": "2.0", "id": "q", "method": "roots/list"}
        stream("".join(f"data: {json.dumps(each)}\n\n" for each in (question, correct)).encode())(peer, correct)

    with MockServer({"a": {"turn": turn}}) as server:
        assert ask(server, "call_tool", "look", {}).agent_error is None
    answer = server.messages[-1][1]
    assert (answer["id"], answer["error"]["code"]) == ("q", -32601)


def call_listed(tool, turn):
    with MockServer({"a": {"tools": [{**TOOL, **tool}], "turn": turn}}) as server:
        target = Target(parse_address(server.hosts), Settings())
        with lone_session(StatelessClient, target, 20) as session:
            session.call(session.client.list_tools)
            return session.call(session.client.call_tool, "look", {})


@pytest.mark.parametrize(("content", "is_met"), [({"n": 1}, True), ({"n": "1"}, False), (None, False)])
def test_a_result_must_meet_the_output_schema(content, is_met):
    def turn(peer, correct):
        peer.reply({**correct, "result": {"content": [], "structuredContent": content}})

    with contextlib.nullcontext() if is_met else pytest.raises(EnvFailure, match="outputSchema"):
        reply = call_listed({"outputSchema": {"properties": {"n": {"type": "integer"}}}}, turn)
        assert reply.observation["structuredContent"] == content


@pytest.mark.parametrize(
    ("discovered", "hides_crashes"),
    [({"result": {"supportedVersions": ["2026-07-28"]}}, True), ({"error": {"code": -32602}}, False), (None, False)],
    ids=["SDK 2", "SDK 1", "no answer"],
)
def test_on_sse_the_answer_to_discover_says_whether_crashes_are_hidden(discovered, hides_crashes):
    events = [("endpoint", "/messages"), *([("message", json.dumps({"id": 1, **discovered}))] if discovered else [])]
    with scripted(lambda request: event_stream(*events) if request.method == "GET" else (202, b"")) as server:
        target = target_for(server.url, mcp_dialect="sse")
        target.facts = McpClient.inspect(target)
        assert [request.json["method"] for request in server.requests if request.body] == ["server/discover"]
    assert McpClient(target, CallClock()).hides_crashes is hides_crashes


@pytest.mark.parametrize(("dialect", "connections"), [("sse", 200), ("handshake", 100), ("stateless", 100)])
def test_a_session_on_sse_counts_as_two_connections(dialect, connections):
    target = Target(parse_address("127.0.0.1:1"), Settings())
    target.facts = {"dialect": dialect}
    assert MCP.connections_for(100, target.settings, [target]) == connections
