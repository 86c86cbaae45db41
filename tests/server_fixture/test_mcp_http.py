import json

import pytest

MODERN = "2026-07-28"


@pytest.fixture
def post(http):
    def post(server, method, headers=None, **params):
        return http(server, "/mcp", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, headers=headers)

    return post


@pytest.fixture
def initialize(post):
    def initialize(server):
        reply = post(server, "initialize", protocolVersion="2025-06-18")
        return {"Mcp-Session-Id": reply.headers["Mcp-Session-Id"], "MCP-Protocol-Version": "2025-06-18"}

    return initialize


@pytest.fixture
def post_stateless(post):
    def post_stateless(server, method, version=MODERN, headers=None, **params):
        meta = {"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}}
        headers = {"MCP-Protocol-Version": version, "Mcp-Method": method, **(headers or {})}
        return post(server, method, headers, _meta=meta, **params)

    return post_stateless


def test_a_session_from_initialize_to_delete(start, http, post, initialize, post_stateless):
    server = start("--env mcp --mcp-era handshake --page-size 5 --max-sessions 1")
    assert server.url.endswith("/mcp")
    assert post_stateless(server, "server/discover").status == 400
    session = initialize(server)
    assert post(server, "initialize").status == 503
    assert http(server, "/mcp", {"jsonrpc": "2.0", "method": "notifications/initialized"}, None, session).status == 202

    first = post(server, "tools/list", session).json["result"]
    second = post(server, "tools/list", session, cursor=first["nextCursor"]).json["result"]
    assert (len(first["tools"]), len(second["tools"]), "nextCursor" in second) == (5, 4, False)
    assert not post(server, "tools/call", session, name="get_cart").json["result"]["isError"]
    assert post(server, "tools/call", session, name="add_to_cart").json["result"]["isError"]

    assert http(server, "/mcp", method="DELETE", headers=session).status == 200
    lost = post(server, "tools/list", session)
    assert (lost.status, lost.json["error"]["code"]) == (404, -32600)
    assert server.stats()["total_sessions"] == 0


def test_the_stateless_era_over_sse(start, post, post_stateless):
    server = start("--env mcp --mcp-era stateless --mcp-reply sse --error-rate 1")

    def result(reply):
        notification, answer = (json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data:"))
        assert "id" not in notification
        return answer["result"]

    assert result(post_stateless(server, "server/discover"))["supportedVersions"] == [MODERN]
    failed = result(post_stateless(server, "tools/call", headers={"Mcp-Name": "get_cart"}, name="get_cart"))
    assert failed["isError"]
    assert "Status code: 500" in failed["content"][0]["text"]
    refusals = [
        post_stateless(server, "tools/call", name="get_cart"),
        post_stateless(server, "tools/list", version="2099-01-01"),
        post(server, "initialize", protocolVersion="2025-11-25"),
    ]
    assert [reply.json["error"]["code"] for reply in refusals] == [-32020, -32022, -32022]
    assert {reply.status for reply in refusals} == {400}


def test_a_session_is_known_to_one_worker_only(start, post, initialize):
    server = start("--env mcp --workers 2")
    session = initialize(server)
    assert {post(server, "ping", session).status for _ in range(30)} == {200, 404}
