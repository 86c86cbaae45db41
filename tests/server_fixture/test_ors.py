import http.client
import json

import pytest
from interop.http_clients import Client, Ors
from servers import wait_for

ADDRESS = {"street": "1 Main St", "country": "US"}


def test_an_episode_earns_one_reward_and_only_delete_frees_it(start_in_thread):
    server = start_in_thread("--env ors")
    session = Ors(server)
    assert "cart" in session.reset().json[0]["text"]
    calls = [("get_cart", {}), ("add_to_cart", {"product_id": 1}), ("checkout", {"address": ADDRESS}), ("get_cart", {})]
    outputs = [session.call(name, **arguments).result["output"] for name, arguments in calls]
    assert [output["reward"] for output in outputs] == [0, 1, 0, 0]
    assert [output["finished"] for output in outputs] == [False, False, True, False]

    refused = session.call("check_coupon", code="expired").result["output"]
    assert (refused["reward"], json.loads(refused["blocks"][0]["text"])) == (None, {"detail": "Coupon has expired"})
    assert [session.call(name).result["ok"] for name in ("nope", "add_to_cart")] == [False, False]
    assert session.send("/ping", {}).status == session.send("/delete_session", {}).status == 200
    stats = server.stats()
    assert (stats["total_sessions"], stats["served"]["tool_call"], stats["agent_errors"], stats["pings"]) == (
        1,
        7,
        3,
        1,
    )
    session.close()
    assert (server.stats()["ended"]["close"], session.call("get_cart").status) == (1, 404)


def test_listing_needs_no_session_and_unknown_paths_are_redirected(start_in_thread):
    client = Client(start_in_thread("--env ors"))
    assert client.send("/list_environments").json == ["shop"]
    assert client.send("/seed_session?a=1").headers["Location"] == "/shop/seed_session?a=1"
    assert client.send("/shop/seed_session").status == 404
    assert client.send("/shop/num_tasks", {"split": "train"}).json == {"num_tasks": 16}
    schemas = {tool["name"]: tool["input_schema"] for tool in client.send("/shop/tools").json["tools"]}
    assert (schemas["get_cart"], schemas["save_note"]["required"]) == (None, ["text"])


def test_create_answers_before_its_setup_ends_or_fails(start_in_thread):
    slow = start_in_thread("--env ors --reset-delay 600 --max-sessions 1")
    session = Ors(slow)
    assert (session.create().status, Ors(slow).create().status) == (200, 503)
    waiting = session.begin("/shop/prompt")
    wait_for(lambda: slow.stats()["in_flight"])
    session.close()
    assert session.finish(waiting).status == 410

    failing = start_in_thread("--env ors --reset-error-rate 1")
    session = Ors(failing)
    assert (session.reset().status, session.send("/ping", {}).status, failing.stats()["total_sessions"]) == (
        500,
        200,
        1,
    )


def test_a_slow_long_result_comes_with_pings_and_in_pieces(start_in_thread):
    session = Ors(start_in_thread("--env ors --reply-size 9000 --tool-delay 50ms --ping-interval 10ms"))
    session.reset()
    reply = session.call("get_cart")
    assert ": ping\r\n" in reply.text
    assert [(name, len(data)) for name, data in reply.events[1:3]] == [("chunk", 4096)] * 2
    assert len(reply.result["output"]["blocks"][1]["text"]) == 9000


def test_a_dropped_call_is_resumed_without_running_twice(start_in_thread):
    server = start_in_thread("--env ors --disconnect-rate 1")
    session = Ors(server)
    session.reset()
    with pytest.raises(http.client.IncompleteRead) as cut:
        session.call("save_note", text="once")
    task_id = cut.value.partial.split()[-1].decode()
    assert session.call("save_note", task_id).result["output"]["blocks"][0]["text"] == '{"note_id":1}'
    assert session.call("save_note", "other").events == [("error", "unknown task_id")]
    assert (server.stats()["served"]["tool_call"], server.stats()["resumed_calls"]) == (1, 2)


def test_errors_broken_json_and_hangs_arrive_inside_a_200(start_in_thread):
    def started(fault):
        server = start_in_thread(f"--env ors --{fault}-rate 1 --ping-interval 10ms")
        session = Ors(server)
        session.reset()
        return server, session

    assert started("error")[1].call("get_cart").events[1] == ("error", "injected fault")
    with pytest.raises(json.JSONDecodeError):
        started("malformed")[1].call("get_cart").result  # noqa: B018
    server, session = started("hang")
    connection = session.begin("/shop/call", {"name": "get_cart", "input": {}})
    with connection.getresponse() as stream:
        assert [stream.readline() for _ in range(6)][3::2] == [b": ping\r\n"] * 2
    connection.close()
    wait_for(lambda: not server.stats()["in_flight"])


def test_a_session_expires_once_its_client_stops_pinging(start_in_thread):
    server = start_in_thread("--env ors --idle-timeout 0.3")
    pinging, silent = Ors(server), Ors(server)
    pinging.reset()
    silent.reset()
    wait_for(lambda: pinging.send("/ping", {}) and server.stats()["ended"]["ping_timeout"])
    assert (pinging.call("get_cart").status, silent.call("get_cart").status) == (200, 404)
