"""The public HttpClient, and the example of docs/new-protocol.md."""

import itertools
import json
import re
import tomllib
from collections import Counter

import pytest
from protocols.scripted_http import STREAM, scripted, stream, target_for
from running import FAST, ROOT, turns

from envusers.core.errors import EnvFailure, SetupError
from envusers.protocols import swe_rex
from envusers.protocols.http_client import HttpClient
from envusers.protocols.lone_session import lone_session

PAGE = (ROOT / "docs/new-protocol.md").read_text()


def test_every_method_body_and_query_goes_out_as_given_on_one_connection():
    def play(client):
        client.headers["X-Session"] = "a"
        assert client.get("/a b?x=1", {"q": "é&", "n": [1, 2]}) == [1, 2]
        assert client.request("HEAD", "/head").body == b""
        response = client.request("patch", "/raw", b"\xff", headers={"Content-Type": "image/png", "X-Session": "b"})
        assert (response.status, response.header("Set-Cookie"), response.text) == (200, "seen=1", "[1, 2]")
        client.cookies["mine"] = "2"
        client.request("PUT", "/list\r\nInjected: 1", [3])

    with (
        scripted(lambda _: (200, [1, 2], {"Set-Cookie": "seen=1"})) as server,
        lone_session(HttpClient, target_for(f"{server.url}/prefix?key=k"), 10) as session,
    ):
        session.call(play, session.client)
    assert [(r.method, r.path, r.body, r.headers["Content-Type"], r.headers["X-Session"]) for r in server.requests] == [
        ("GET", "/prefix/a%20b?key=k&x=1&q=%C3%A9%26&n=1&n=2", b"", None, "a"),
        ("HEAD", "/prefix/head?key=k", b"", None, "a"),
        ("PATCH", "/prefix/raw?key=k", b"\xff", "image/png", "b"),
        ("PUT", "/prefix/list%0D%0AInjected:%201?key=k", b"[3]", "application/json", "a"),
    ]
    assert [r.headers["Cookie"] for r in server.requests] == [None, "seen=1", "seen=1", "seen=1; mine=2"]
    assert len({request.port for request in server.requests}) == 1


def test_a_stream_keeps_its_spaces_skips_comments_and_fails_without_its_last_event():
    body = b": ping\r\n\r\nevent: piece\r\ndata:  a \r\ndata:b\r\n\r\ndata: plain\n\nevent: end\r\ndata: \r\n\r\n"

    def read(until):
        return [(event.name, event.data) for event in session.client.request("GET", "/").events(until)]

    with (
        scripted(lambda _: (200, body, STREAM)) as server,
        lone_session(HttpClient, target_for(server.url), 10) as session,
    ):
        assert session.call(read, ()) == [("piece", " a \nb"), ("message", "plain"), ("end", "")]
        assert session.call(read, "piece") == [("piece", " a \nb")]
        with pytest.raises(EnvFailure, match="disconnected"):
            session.call(read, ("result",))
    assert len({request.port for request in server.requests}) == 1


def test_the_token_goes_only_in_the_clients_header_and_stays_out_of_messages(monkeypatch):
    monkeypatch.setenv("ENVUSERS_TOKEN", "very-secret")
    monkeypatch.setenv("ENVUSERS_HEADERS", "Authorization: Basic for-the-gateway")
    with scripted(lambda request: (401, dict(request.headers))) as server, pytest.raises(SetupError) as raised:
        swe_rex.SweRexClient.inspect(target_for(server.url))
    [request] = server.requests
    assert (request.headers["X-API-Key"], request.headers["Authorization"]) == ("very-secret", "Basic for-the-gateway")
    assert re.search("HTTP 401.*ENVUSERS_TOKEN", str(raised.value))
    assert not re.search("very-secret|for-the-gateway", str(raised.value))


def test_a_mistake_in_read_facts_is_named():
    class Careless(HttpClient):
        def read_facts(self):
            return self.get("/about")["levels"]

    with scripted(lambda _: (200, {})) as server, pytest.raises(SetupError, match=r"Careless\.read_facts.*KeyError"):
        Careless.inspect(target_for(server.url))


class Arcade:
    """The server of the example. Game 0 is healthy, and each later one meets another fault."""

    def __init__(self):
        self.numbers, self.open, self.levels, self.moves, self.beats = (
            itertools.count(),
            set(),
            [],
            Counter(),
            Counter(),
        )

    def __call__(self, request):
        game = request.headers["X-Game"]
        if request.headers["X-Key"] != "arcade-key":
            return 401, {}
        match request.method, request.path:
            case "GET", "/about":
                return 200, {"name": "arcade", "levels": 3}
            case "POST", "/games":
                self.levels.append(request.json["level"])
                self.open.add(game := f"g{next(self.numbers)}")
                return 200, {"id": game, "board": "."}
            case "GET", "/tools":
                return 200, [{"name": "move", "parameters": {"properties": {"to": {"enum": [4]}}, "required": ["to"]}}]
            case "PUT", "/heartbeat":
                self.beats[game] += 1
                return 500 if game == "g3" else 204, b""
            case "POST", "/tools/move" if request.json == {"to": 4}:
                self.moves[game] += 1
                if self.moves[game] == 1:
                    return 422, b"taken"
                result = ("result", json.dumps({"board": "x", "over": self.moves[game] == 3}))
                return None if game == "g2" else stream(("progress", 1), ("crash", "boom") if game == "g1" else result)
            case "GET", "/score?format=text":
                return 200, b"0.5"
            case "DELETE", path:
                self.open.remove(path.removeprefix("/games/"))
                return 204, b""
        return 404, {}


def test_the_documented_protocol_is_detected_played_and_closed_after_every_failure(cli, monkeypatch):
    [source], [registration] = (re.findall(rf"^```{kind}\n(.*?)^```", PAGE, re.S | re.M) for kind in ("python", "toml"))
    [(group, entries)] = tomllib.loads(registration)["project"]["entry-points"].items()
    (cli.folder / "arcade-1.dist-info").mkdir()
    cli.write("arcade-1.dist-info/METADATA", "Name: arcade\nVersion: 1\n")
    cli.write("arcade-1.dist-info/entry_points.txt", f"[{group}]\narcade = {entries['arcade']}\n")
    cli.write("arcade.py", source)
    with scripted(arcade := Arcade()) as server:
        variables = {"PYTHONPATH": str(cli.folder), "ENVUSERS_TOKEN": "arcade-key"}
        run = cli.run("--host", server.url, "--episodes", 4, *FAST, *turns(5), env=variables, cold=True)
    assert "Detected Arcade" in run.output
    failures = [(e["failure"]["kind"], e["failure"]["phase"]) for e in run.episodes[1:]]
    assert failures == [("server_error", "tool_call"), ("disconnected", "tool_call"), ("server_error", "ping")]
    assert [run.episodes[0][key] for key in ("outcome", "turns", "reward", "agent_errors")] == ["ok", 3, 0.5, 1]
    assert (arcade.levels, arcade.open) == ([0, 1, 2, 0], set())
    ops = run.summary["ops"]
    assert ops["ping"]["count"] == arcade.beats.total() == 4
    assert ops["done"]["count"] + ops["close"]["count"] == sum(r.method == "DELETE" for r in server.requests) == 4
    assert "ping" not in run.episodes[0]["op_s"]
