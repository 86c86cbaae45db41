"""Before a load, detection finds each protocol without creating anything on the server."""

import pytest
from protocols.scripted_http import scripted, target_for
from servers import serve

from envusers.protocols.detect import Detector
from envusers.protocols.registry import protocols


def detect(url, timeout_s=30):
    found = Detector(target_for(url), timeout_s, opens_sessions=False).detect(protocols().values())
    return found and found.key


@pytest.mark.parametrize(
    ("options", "key"), [(("--env", "tools"), "openenv"), (("--env", "mcp", "--mcp-era", "handshake"), "mcp")]
)
def test_detection_opens_no_session(options, key):
    with serve(*options) as server:
        assert detect(f"127.0.0.1:{server.port}") == key
        assert server.stats()["sessions_opened"] == 0


@pytest.mark.parametrize(("routes", "key"), [(["/step"], "openenv_http"), (["/step", "/mcp"], "openenv")])
def test_an_openenv_server_without_a_websocket_is_recognised_before_a_run_too(routes, key):
    replies = {"/schema": (200, {"action": {}}), "/openapi.json": (200, {"paths": {route: {} for route in routes}})}
    with scripted(lambda request: replies.get(request.path, (404, {}))) as server:
        assert detect(server.url) == key


@pytest.mark.parametrize("answer", [(200, {}), (200, b"<html>"), (404, {}), (405, {}), (401, {}), None])
def test_a_server_that_gives_one_answer_to_everything_is_not_recognised(answer):
    with scripted(lambda _: answer) as server:
        assert detect(server.url) is None
    posts = [request.json["method"] for request in server.requests if request.method != "GET"]
    assert posts == ["server/discover"]
