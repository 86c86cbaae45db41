import socket
from collections import Counter

import pytest
from servers import wait_for

ADD = {"name": "add_to_cart", "arguments": {"product_id": 1}}
STEP = {"action": {"type": "call_tool", "tool_name": "get_cart"}}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def test_plain_routes_are_stateless(tools_server, benchmark_server, http):
    assert http(tools_server, "/reset", b"").json["observation"]["reward_type"] == "reset_ok"
    assert http(tools_server, "/step", STEP).json["observation"]["reward_type"] == "tool_call_ok"
    steps = [http(benchmark_server, "/step", {"action": {}}).json for _ in range(2)]
    assert [step["observation"]["step_count"] for step in steps] == [1, 1]
    assert http(benchmark_server, "/state").json == {"episode_id": None, "step_count": 0}
    assert http(benchmark_server, "/health").json == {"status": "healthy"}
    assert http(benchmark_server, "/metadata").json["name"] == "benchmark"


@pytest.mark.parametrize(("path", "body"), [("/reset", {"seed": -1}), ("/step", b"{"), ("/step", {}), ("/step", STEP)])
def test_a_bad_body_gets_422(benchmark_server, http, path, body):
    reply = http(benchmark_server, path, body)
    assert reply.status == 422
    assert reply.json["detail"][0]["msg"]


@pytest.mark.parametrize(("mode", "status"), [("production", 404), ("awm", 400)])
def test_modes_without_plain_routes_and_the_end_of_keep_alive(start, http, mode, status):
    server = start(f"--http-mode {mode} --keep-alive 0.05")
    assert http(server, "/reset", {}).status == http(server, "/step", STEP).status == status
    with socket.create_connection(("127.0.0.1", server.port), 4) as kept:
        kept.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
        assert b"healthy" in b"".join(iter(lambda: kept.recv(4096), b""))


def test_faults_over_http(start, http):
    server = start("--error-rate 0.4 --malformed-rate 0.3 --disconnect-rate 0.3")
    seen = Counter()
    for _ in range(20):
        try:
            reply = http(server, "/step", STEP)
        except ConnectionError:
            seen["disconnect"] += 1
        else:
            assert reply.json is None
            seen[{500: "error", 200: "malformed"}[reply.status]] += 1
    assert len(seen) == 3
    assert Counter(server.stats()["faults"]) == seen


@pytest.mark.parametrize(
    ("request_body", "code"),
    [
        (b"{", -32700),
        ([], -32600),
        (rpc("initialize"), -32601),
        (rpc("tools/call"), -32602),
        (rpc("tools/list", session_id="gone"), -32602),
        (rpc("tools/call", name="nothing"), -32603),
    ],
)
def test_rpc_errors_come_with_http_200(tools_server, http, request_body, code):
    reply = http(tools_server, "/mcp", request_body)
    assert (reply.status, reply.json["error"]["code"]) == (200, code)


def test_rpc_over_both_sockets(tools_server, benchmark_server, connect):
    bare = connect(tools_server, "/mcp")
    assert "inputSchema" in bare.ask(rpc("tools/list"))["result"]["tools"][0]
    assert [bare.ask(rpc("tools/call", **ADD))["result"]["data"]["total"] for _ in range(2)] == [4.5, 9.0]
    refusal = connect(benchmark_server).ask({"type": "mcp", "data": rpc("tools/list")})["data"]["error"]
    assert refusal["code"] == -32603
    assert "does not support MCP" in refusal["message"]


def test_a_created_session_outlives_its_sockets_until_it_is_closed(start, http, connect):
    server = start("--max-sessions 1")
    session_id = http(server, "/mcp", rpc("openenv/session/create")).json["result"]["session_id"]
    assert http(server, "/mcp", rpc("openenv/session/create")).json["error"]["code"] == -32000
    assert connect(server, "/mcp").receive()["error"]["data"] == {"active_sessions": 1, "max_sessions": 1}
    assert connect(server, "/ws?session_id=gone").receive()["data"]["code"] == "SESSION_ERROR"

    http(server, "/mcp", rpc("tools/call", session_id=session_id, **ADD))
    connect(server, f"/ws?session_id={session_id}").close()
    attached = connect(server, f"/ws?session_id={session_id}")
    assert attached.call("verify")["reward_type"] == "complete"
    assert http(server, "/mcp", rpc("openenv/session/close", session_id=session_id)).json["result"]["closing"]
    attached.close()
    wait_for(lambda: server.stats()["total_sessions"] == 0)
