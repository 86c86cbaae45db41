"""Each way of misbehaving ends in the right failure kind, or works, on every protocol."""

import json
import zlib

import pytest
from mock_server import BINARY, CLOSE, PING, TEXT, TOOL, MockServer, by_behaviour, frame, http, kinds
from running import FAST, turns
from servers import wait_for

LIMIT = 2_000_000
ACT = """
    import envusers

    class Agent(envusers.{}):
        @envusers.task
        def act(self):
            self.env.act()
"""


def raw(payload):
    return {"turn": lambda peer, _: peer.send(peer.wrap(payload))}


def rewarded(text):
    return {"turn": lambda peer, ok: peer.send(peer.wrap(json.dumps(ok).replace("1.0", text).encode()))}


def greeted(response):
    return {"handshake": lambda peer, _: peer.send(response)}


def drip(peer, correct):
    for byte in peer.wrap(json.dumps(correct).encode()):
        peer.send(bytes([byte]))
        peer.pause(1)


def half(peer, correct):
    whole = peer.wrap(json.dumps(correct).encode())
    peer.send(whole[:-20])


def half_then_drop(peer, correct):
    half(peer, correct)
    raise EOFError


def drop(peer, _):
    raise EOFError


def ping_forever(peer, _):
    while True:
        peer.send(frame(PING) * 1000)


def in_fragments(peer, correct):
    text = json.dumps(correct).encode()
    peer.send(frame(TEXT, text[:9], fin=False) + frame(PING, b"x") + frame(0, text[9:]))


def endless_fragments(peer, _):
    peer.send(frame(TEXT, b"{", fin=False))
    while True:
        peer.send(frame(0, b" " * 60_000, fin=False))


def endless_chunks(peer, _):
    peer.send(b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n")
    while True:
        peer.send(b"10000\r\n" + b" " * 2**16 + b"\r\n")


def endless_headers(peer, _):
    peer.send(b"HTTP/1.1 200 X\r\n")
    while True:
        peer.send(b"X-Filler: yes\r\n" * 1000)


def twice(peer, correct):
    peer.send(peer.wrap(json.dumps(correct).encode()) * 2)


def with_schema(schema):
    return {"tools": [{**TOOL, "name": "odd", "input_schema": schema}]}


EVERYWHERE = {
    "healthy": ({}, "ok"),
    "silent-from-the-start": ({"handshake": lambda peer, _: peer.hang()}, "timeout"),
    "silent": ({"turn": lambda peer, _: peer.hang()}, "timeout"),
    "a-byte-a-second": ({"turn": drip}, "timeout"),
    "half": ({"turn": half}, "timeout"),
    "half-then-drop": ({"turn": half_then_drop}, "disconnected"),
    "drop": ({"turn": drop}, "disconnected"),
    "empty": (raw(b""), "protocol"),
    "non-object": (raw(b"[1]"), "protocol"),
    "empty-object": (raw(b"{}"), "protocol"),
    "nested": (raw(b'{"a":' * 100_000 + b"1" + b"}" * 100_000), "protocol"),
    "invalid-utf8": (raw(b'{"a":"\xff\xfe"}'), "protocol"),
    "huge-by-its-header": ({"turn": lambda peer, _: peer.send(peer.wrap(b"{", length=2**40))}, "protocol"),
    "redirect": (greeted(http(302, b"", "Location: /healthy/ws")), "connect"),
    "401": (greeted(http(401, b"who?")), "connect"),
    "403": (greeted(http(403)), "connect"),
    "429": (greeted(http(429)), "capacity"),
    "503": (greeted(http(503, b"<html>busy</html>")), "capacity"),
}
WITH_REWARDS = {
    "nan": (rewarded("NaN"), "protocol"),
    "text-reward": (rewarded('"1"'), "protocol"),
    "null": (rewarded("null"), "ok"),
    "boolean": (rewarded("true"), "ok"),
}
WITH_TOOLS = {
    "5000-tools": ({"tools": [{**TOOL, "name": f"t{i}"} for i in range(5000)]}, "ok"),
    "recursive": (with_schema({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}}), "ok"),
    "unsatisfiable": (with_schema({"required": ["a"], "properties": {"a": {"minimum": 2, "maximum": 1}}}), "ok"),
    "schema-of-nonsense": (with_schema([7]), "ok"),
    "odd-name": ({"tools": [{**TOOL, "name": "é\r\nX-Evil: 1"}]}, "ok"),
    "nameless-tool": ({"tools": [{"name": 7}]}, "protocol"),
    "no-tools": ({"tools": []}, "user_error"),
}
ON_WEBSOCKETS = {
    "html": (greeted(http(200, b"<html>hello</html>")), "connect"),
    "not-http": (greeted(b"SSH-2.0-OpenSSH\r\n"), "connect"),
    "wrong-accept": (greeted(b"HTTP/1.1 101 X\r\nUpgrade: websocket\r\n\r\n"), "connect"),
    "endless-headers": ({"handshake": endless_headers}, "connect"),
    "ping-flood": ({"turn": ping_forever}, "timeout"),
    "pings-then-reply": ({"turn": lambda peer, ok: (peer.send(frame(PING) * 500), peer.reply(ok))}, "ok"),
    "fragments": ({"turn": in_fragments}, "ok"),
    "endless-fragments": ({"turn": endless_fragments}, "protocol"),
    "binary": ({"turn": lambda peer, ok: peer.send(frame(BINARY, json.dumps(ok).encode()))}, "protocol"),
    "bad-opcode": ({"turn": lambda peer, _: peer.send(frame(5))}, "protocol"),
    "unprompted": ({"turn": twice}, "protocol"),
    "closes-1009": ({"turn": lambda peer, _: peer.send(frame(CLOSE, b"\x03\xf1"))}, "disconnected"),
    "closes-1000": ({"turn": lambda peer, _: peer.close_normally()}, "disconnected"),
}
ON_HTTP = {
    "html": (greeted(http(200, b"<html>hello</html>")), "protocol"),
    "not-http": (greeted(b"SSH-2.0-OpenSSH\r\n"), "protocol"),
    "endless-headers": ({"turn": endless_headers}, "protocol"),
    "endless-chunks": ({"turn": endless_chunks}, "protocol"),
    "500": ({"turn": lambda peer, _: peer.send(http(500, b"Internal Server Error"))}, "server_error"),
}
OPENENV_WS = {
    **EVERYWHERE,
    **WITH_REWARDS,
    **WITH_TOOLS,
    **ON_WEBSOCKETS,
    "never-closes": ({"close": lambda peer, _: peer.hang()}, "timeout"),
}
MCP = {**EVERYWHERE, **WITH_TOOLS}
CASES = {
    "websocket-client": ("OpenEnvUser", (), OPENENV_WS),
    "websockets": ("OpenEnvUser", ("--ws-engine", "websockets"), OPENENV_WS),
    "openenv-http": ("OpenEnvHttpUser", (), {**EVERYWHERE, **WITH_REWARDS, **WITH_TOOLS, **ON_HTTP}),
    "mcp-handshake": ("McpUser", ("--mcp-dialect", "handshake"), {**MCP, **ON_HTTP}),
    "mcp-stateless": ("McpUser", ("--mcp-dialect", "stateless"), {**MCP, **ON_HTTP}),
    "mcp-openenv-ws": ("McpUser", ("--mcp-dialect", "openenv-ws"), {**MCP, **ON_WEBSOCKETS}),
    "vector": ("VectorEnvUser", ("--action", '{"action_type": "ALLOW"}'), {**EVERYWHERE, **WITH_REWARDS, **ON_HTTP}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_misbehaviour_ends_in_its_kind_with_exact_counts(cli, case):
    user, options, table = CASES[case]
    locustfile = cli.write("agent.py", ACT.format(user))
    with MockServer({name: behaviour for name, (behaviour, _) in table.items()}) as server:
        deadlines = ("--client-timeout", 3, "--connect-timeout", 3, "--max-reply-size", LIMIT)
        run = cli.run(locustfile, "--hosts", server.hosts, "-u", len(table), *FAST, *turns(2), *deadlines, *options)
    assert kinds(run) == {name: kind for name, (_, kind) in table.items()}
    assert run.code == 1
    ops = run.summary["ops"]
    received = sum(
        count for (name, moment), count in server.counts.items() if moment == "turn" and name != "unprompted"
    )
    sent = sum(ops[op]["count"] for op in ("tool_call", "step") if op in ops)
    assert sent - received == (2 if "unprompted" in table else 0)
    if "boolean" in table:
        episodes = by_behaviour(run)
        assert (episodes["boolean"]["reward"], episodes["null"]["reward"]) == (2.0, None)
    assert not any("x-evil" in headers for _, _, headers in server.requests)


def test_a_reply_that_inflates_past_the_limit_is_refused_under_a_cap_on_memory(cli):
    deflater = zlib.compressobj(wbits=-15)
    block = deflater.compress(b" " * 2**20) + deflater.flush(zlib.Z_FULL_FLUSH)
    bomb = frame(TEXT, (block * 1500)[:-4], deflated=True)
    with MockServer({"bomb": {"turn": lambda peer, _: peer.send(bomb)}, "healthy": {}}) as server:
        options = ("--ws-engine", "websockets", "--ws-compression", "--max-reply-size", "5MB")
        limited = ("sh", "-c", 'ulimit -v 1200000 && exec "$@"', "sh")
        run = cli.start("--hosts", server.hosts, "-u", 2, *FAST, *turns(1), *options, prefix=limited).wait()
    assert kinds(run) == {"bomb": "protocol", "healthy": "ok"}
    assert "--max-reply-size" in by_behaviour(run)["bomb"]["failure"]["reason"]


def test_a_message_during_think_time_fails_the_episode_there(cli):
    def chatter(peer, correct):
        peer.reply(correct)
        peer.reply({"type": "news"})

    with MockServer({"chatty": {"list": chatter}}) as server:
        run = cli.run("--hosts", server.hosts, "--think-min", 30, "--think-max", 30, "--verbose")
    assert {key: run.episodes[0]["failure"][key] for key in ("kind", "phase")} == {"kind": "protocol", "phase": "think"}
    assert "EPISODE think: protocol" in run.output


def test_a_run_that_ends_on_a_stalled_server_does_not_pass(cli):
    def stall_later(peer, correct):
        peer.reply(correct) if peer.server.counts["stalls", "turn"] < 8 else peer.hang()

    with MockServer({"stalls": {"turn": stall_later}}) as server:
        run = cli.run("--hosts", server.hosts, "-t", 5, *FAST, *turns(3))
    calls = run.summary["ops"]["tool_call"]
    assert (run.code, calls["count"], calls["unanswered"]) == (3, 8, 1)
    assert "may have stalled" in run.summary["reasons"][0]


@pytest.mark.parametrize(("allowance", "code"), [((), 3), (("--threshold", "tool_call.unanswered<=1"), 0)])
def test_oversampling_does_not_hide_a_hung_call(cli, allowance, code):
    def keep_the_other_waiting(peer, correct):
        wait_for(lambda: peer.server.counts["hangs", "turn"])
        peer.pause(5.1)
        peer.reply(correct)

    behaviours = {"hangs": {"turn": lambda peer, _: peer.hang()}, "works": {"reset": keep_the_other_waiting}}
    with MockServer(behaviours) as server:
        run = cli.run("--hosts", server.hosts, "-u", 2, "--keep", 1, *FAST, *turns(1), *allowance)
    assert (run.code, kinds(run)) == (code, {"hangs": "aborted", "works": "ok"})
    assert ("may have stalled" in run.words) == bool(code)
