"""The kinds of NeMo Gym server. `make scorecard` plays the real ones."""

import json

import pytest
from protocols.scripted_http import scripted
from protocols.test_ors_nemo_gym_swe_rex import episode
from running import FAST

from envusers.protocols.nemo_gym import NEMO_GYM

TYPED = {"properties": {"resources_session_id": {}}, "required": ["resources_session_id"]}
TYPED_ROW = {"task_id": {"taskset": "s", "task_id": "1"}, "task_input": {"task_data": {"a": 1}, "b": 2}}
TOOLS = {"responses_create_params": {"input": "Use \\boxed{}.", "tools": [{"name": "delete_order"}]}}


def routes(*names, **schemas):
    def post(schema):
        return {"post": {"requestBody": {"content": {"application/json": {"schema": schema}}, "required": True}}}

    paths = {f"/{name}": {"post": {}} for name in names} | {f"/{name}": post(each) for name, each in schemas.items()}
    return {"/openapi.json": (200, {"paths": paths})}


@pytest.mark.parametrize(
    ("seed", "row", "is_typed"),
    [
        (TYPED, {"a": 1, "b": 2}, True),
        ({"anyOf": [TYPED, {}]}, TYPED_ROW, True),
        ({"anyOf": [TYPED, {}]}, {"a": 1, "b": 2}, False),
        ({}, TYPED_ROW, False),
    ],
)
def test_only_a_typed_session_is_closed_after_its_verification_and_by_its_own_id(seed, row, is_typed):
    with episode(NEMO_GYM, routes(seed_session=seed, close_session=TYPED)) as (session, requests):
        session.call(session.client.reset, row)
        session.call(session.client.verify_episode, {})
    seeded, verified, *closed = (request.json for request in requests)
    assert verified.items() >= {"a": 1, "b": 2}.items() <= seeded.get("task_data", seeded).items()
    assert closed == ([{key: seeded[key] for key in ("resources_session_id", "episode_id")}] if is_typed else [])


def test_an_unverified_session_is_closed_by_its_cookie():
    with episode(NEMO_GYM, routes("seed_session", "close_session")) as (session, requests):
        session.call(session.client.reset, {})
    assert (requests[-1].path, requests[-1].json, requests[-1].headers["Cookie"]) == ("/close_session", {}, "session=1")


def test_a_gymnasium_server_is_stepped_with_texts_and_calls():
    info = {"tool_outputs": [{"call_id": "c", "output": "3"}]}
    replies = {
        **routes("reset", "step"),
        "/reset": (200, {"observation": "go", "info": {"supports_explicit_close": True}}),
        "/step": (200, {"observation": None, "reward": 0.5, "terminated": False, "truncated": False, "info": info}),
    }
    with episode(NEMO_GYM, replies) as (session, requests):
        session.call(session.client.reset, TOOLS)
        assert session.call(session.client.call_tool, "add", {}).observation["output"] == "3"
        assert session.call(session.client.verify_episode, {"final_answer": "done"}).reward == 0.5
    assert [request.path for request in requests] == ["/reset", "/step", "/step", "/close"]
    assert [request.json["response"]["output"][0]["type"] for request in requests[1:3]] == ["function_call", "message"]


def test_a_server_that_only_verifies_gets_an_answer_for_each_task_and_no_other_route_is_called(cli):
    replies = {**routes("seed_session", "verify", "shutdown"), "/verify": (200, {"reward": 1})}
    call = {"name": "delete_order", "arguments": '{"id": 7}'}
    rows = [{"question": "Use \\boxed{}.", "expected_answer": "B"}, {**TOOLS, "expected_action": call}, TOOLS, {}]
    with scripted(lambda request: replies.get(request.path, (200, {}))) as server:
        run = cli.run("nemo_gym", "--host", server.url, "--reset-data", json.dumps(rows), "--episodes", 4, *FAST)
    posts = [request for request in server.requests if request.method == "POST"]
    assert [request.path for request in posts] == ["/seed_session", "/verify"] * 4
    [known], [expected], [picked], [generated] = (request.json["response"]["output"] for request in posts[1::2])
    assert known["content"][0]["text"].endswith("\\boxed{B}") and generated["content"][0]["text"].isdecimal()
    assert (expected["arguments"], picked["name"]) == (call["arguments"], "delete_order")
    assert (run.code, set(run.summary["ops"])) == (0, {"connect", "reset", "verify"})
