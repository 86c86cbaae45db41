"""`envusers init` for a server with a REST API of its own."""

import ast
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import FAST

from envusers.api.init_rest import write_rest_locustfile
from envusers.cli.main import main
from envusers.core.errors import EnvFailure, SetupError
from envusers.core.settings import Settings
from envusers.inputs.openapi import find_env_routes
from envusers.protocols.detect import Detector, explain_unknown
from envusers.protocols.http_client import HttpClient
from envusers.protocols.registry import BUILT_IN
from envusers.protocols.replies import Reply
from envusers.servers.server import open_server
from envusers.transport.address import parse_address
from envusers.transport.target import Target


def content(schema):
    return {"content": {"application/json": {"schema": schema}}}


def post(reply=None, parameters=(), **fields):
    body = {"type": "object", "properties": {k: {"type": v} for k, v in fields.items()}, "required": list(fields)}
    operation = {"parameters": list(parameters), "responses": {"200": content(reply or {})}}
    return {"post": operation | ({"requestBody": content(body)} if fields else {})}


def parameter(name, place):
    return {"name": name, "in": place, "required": True, "schema": {"type": "string"}}


IN_BODY = {
    "/create": post(),
    "/create_order": post(),
    "/reset": post(env_idx="integer", game="integer"),
    "/step": post(env_idx="integer", action="string"),
    "/end_turn": post(env_idx="integer"),
    "/close": post(env_idx="integer"),
}


def requests_of(paths, reply):
    """Play one step with the written client, and return its requests and the step's reply."""
    source = write_rest_locustfile(find_env_routes({"paths": paths}), None, [])
    sent = []

    class Recorder:
        read_reward, check_result = staticmethod(HttpClient.read_reward), staticmethod(HttpClient.check_result)

        def request(self, method, route, message=None, **options):
            sent.append((method, route, *filter(None, [message, *options.values()])))
            response = Mock(status=200, json=lambda: reply)
            response.check.return_value = response
            return response

    names = {"HttpClient": Recorder, "Reply": Reply, "EnvFailure": EnvFailure}
    exec(source.partition("class Agent")[0].replace("from envusers", "#"), names)
    client = names["RestClient"]()
    client.reset({"game": 3})
    result = client.step({"action": "go"})
    getattr(client, "close", bool)()
    return sent, result


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (
            IN_BODY,
            [
                ("POST", "/create"),
                ("POST", "/reset", {"game": 3, "env_idx": 7}),
                ("POST", "/step", {"action": "go", "env_idx": 7}),
                ("POST", "/close", {"env_idx": 7}),
            ],
        ),
        (
            {
                "/v1/games": post({"properties": {"id": {}}}, game="integer") | {"delete": {}},
                "/v1/games/{game_id}/moves": post(action="string"),
                "/v1/games/{game_id}": {"delete": {}},
            },
            [
                ("POST", "/v1/games", {"game": 3}),
                ("POST", "/v1/games/7/moves", {"action": "go"}),
                ("DELETE", "/v1/games/7"),
            ],
        ),
        (
            {
                "/reset": post(),
                "/step": post(parameters=[parameter("session_id", "query"), parameter("action", "query")]),
                "/close": post(),
                "/close_all": post(),
            },
            [("POST", "/reset"), ("POST", "/step", {"action": "go", "session_id": 7})],
        ),
        (
            {
                "/start_session": post(),
                "/take_action": post(parameters=[parameter("X-Session-Id", "header")], action="string"),
                "/session/{session_id}": {"delete": {}},
            },
            [
                ("POST", "/start_session"),
                ("POST", "/take_action", {"action": "go"}, {"X-Session-Id": "7"}),
                ("DELETE", "/session/7"),
            ],
        ),
    ],
)
def test_the_client_names_its_session_in_each_request_and_closes_no_other(paths, expected):
    sent, result = requests_of(paths, {"id": 7, "reward": 0.5, "terminated": True})
    assert (sent, result.reward, result.done) == (expected, 0.5, True)


def test_an_error_in_a_reply_with_status_200_fails_the_reset():
    with pytest.raises(EnvFailure, match="reports an error"):
        requests_of(IN_BODY, {"error": "no room"})


KEY_NAMES = "parameters name in schema requestBody content application/json properties required type $ref anyOf id"
KEYS = st.sampled_from(KEY_NAMES.split())
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["query", "#/paths", 'id"\n{x}', "object"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(VALUES, VALUES)
def test_any_document_gives_valid_python(schema, listed):
    body = content({"properties": {'a"\n{b}': schema}, "required": ['a"\n{b}']})
    operation = {"post": {"requestBody": body, "parameters": listed, "responses": {"200": content(schema)}}}
    paths = dict.fromkeys(["/{a-b}/reset", "/{a-b}/step", '/"\n/step', "/{a-b}/close"], operation)
    ast.parse(write_rest_locustfile(find_env_routes({"paths": paths}), None, []))


def test_init_calls_nothing_and_its_file_runs_as_it_is(cli, tmp_path, capsys):
    posts = []

    class Shop(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        log_message = Mock()

        def answer(self, is_known, value):
            self.send_response(200 if is_known else 404)
            self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.answer(self.path == "/openapi.json", {"paths": IN_BODY})

        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            posts.append(self.path)
            self.answer(self.path in IN_BODY, 7 if self.path == "/create" else [{}, 1, True, {}])

    with ThreadingHTTPServer(("127.0.0.1", 0), Shop) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        assert (main(["init", str(tmp_path / "shop.py"), "--host", host]), posts) == (0, [])
        run = cli.run(tmp_path / "shop.py", "-u", 1, *FAST)
        assert (run.code, run.episodes[0]["reward"], posts) == (0, 1, ["/create", "/reset", "/step", "/close"])
        target = Target(parse_address(host), Settings(), None)
        target.reach()
        detector = Detector(target, 3)
        assert detector.detect(BUILT_IN) is None
        with open_server(Settings(), host, watch=False) as it, pytest.raises(SetupError, match="envusers init --host"):
            it.protocol  # noqa: B018
        server.shutdown()
    assert "marked GUESS" in capsys.readouterr().out
    advice = " ".join(explain_unknown(detector.seen))
    assert "envusers init --host" in advice and "port and path" not in advice
