import jsonschema
import pytest
from envusers.server_fixture.shop_tools import TOOLS
from interop.http_clients import VERIFY, NemoGym


def solving(server):
    session = NemoGym(server)
    assert session.reset().json == {}
    assert session.call("add_to_cart", product_id=1).status == 200
    return session


def test_the_reward_depends_on_the_calls_that_came_with_the_cookie(start_in_thread):
    server = start_in_thread("--env nemo_gym")
    solver, idler, forgetful = solving(server), NemoGym(server), solving(server)
    idler.reset()
    forgetful.headers["Cookie"] += "damaged"
    assert forgetful.call("get_cart").json["items"] == []
    solver.reset()
    assert [session.verify().json["reward"] for session in (solver, idler, forgetful, solver)] == [1, 0, 0, 0]
    assert (server.stats()["sessions_opened"], server.stats()["total_sessions"]) == (4, 1)


def test_bad_calls_and_bodies(start_in_thread):
    server = start_in_thread("--env nemo-gym --max-sessions 1")
    session = solving(server)
    replies = [session.call("nope"), session.call("add_to_cart"), session.call("check_coupon", code="expired")]
    assert [reply.status for reply in replies] == [404, 422, 409]
    assert replies[1].json["detail"][0]["loc"] == ["body", "product_id"]
    assert (server.stats()["served"]["tool_call"], server.stats()["agent_errors"]) == (4, 3)
    call = {"type": "function_call", "call_id": "c", "name": "get_cart", "arguments": {}}
    assert session.send("/verify", VERIFY | {"response": VERIFY["response"] | {"output": [call]}}).status == 422
    assert (session.send("/seed_session").status, NemoGym(server).reset().status) == (405, 503)


@pytest.mark.parametrize(("when", "still_open"), [("verify", [0, 0]), ("close", [1, 0]), ("never", [1, 1])])
def test_when_a_session_is_freed(start_in_thread, when, still_open):
    server = start_in_thread(f"--env nemo-gym --free-session-on {when}")
    session = solving(server)
    seen = [(end().status, server.stats()["total_sessions"]) for end in (session.verify, session.close)]
    assert seen == [(200, count) for count in still_open]


def test_a_crash_is_a_json_string_without_a_cookie_and_a_failed_seed_keeps_nothing(start_in_thread):
    server = start_in_thread("--env nemo-gym --reset-error-rate 1 --error-rate 1")
    session = NemoGym(server)
    seed, still_open, call = session.reset(), server.stats()["total_sessions"], session.call("get_cart")
    assert {(reply.status, reply.json) for reply in (seed, call)} == {(500, "RuntimeError('injected fault')")}
    assert (still_open, session.headers) == (0, {})


def test_a_call_whose_reply_is_dropped_has_run(start_in_thread):
    session = NemoGym(start_in_thread("--env nemo-gym --disconnect-rate 1"))
    session.reset()
    with pytest.raises(ConnectionError):
        session.call("add_to_cart", product_id=1)
    assert session.verify().json["reward"] == 1


def test_a_masked_verification(start_in_thread):
    server = start_in_thread("--env nemo-gym --masked-verify-rate 1 --failure-kind session_lost --reply-size 100")
    session = solving(server)
    assert len(session.call("list_notes").json["padding"]) == 100
    verified = session.verify().json
    assert (verified["reward"], verified["mask_sample"], verified["failure_kind"]) == (0, True, "session_lost")


def test_openapi_describes_every_tool(start_in_thread):
    document = NemoGym(start_in_thread("--env nemo-gym")).send("/openapi.json").json
    assert {path[1:] for path in document["paths"]} == {*TOOLS, "seed_session", "close_session", "verify"}
    assert "requestBody" not in document["paths"]["/get_cart"]["post"]
    schema = document["paths"]["/checkout"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    assert [validator.is_valid({"address": {"street": "", "country": code}}) for code in ("JP", "XX")] == [True, False]
