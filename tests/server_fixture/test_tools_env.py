import json

import jsonschema
import psutil
import pytest
from servers import wait_for

SCRIPT = {
    "search_products": {"query": "Lamp", "limit": 2},
    "list_products": {"category": "garden", "max_price": None},
    "compare_products": {"product_ids": [1, 40]},
    "add_to_cart": {"product_id": 3, "quantity": 2},
    "get_cart": {},
    "check_coupon": {"code": "spring"},
    "checkout": {"address": {"street": "1 Main St", "country": "US"}},
    "save_note": {"text": "blue, not green"},
    "list_notes": {},
}


def play(session):
    session.reset(scenario="anything", task_idx=7)
    return {name: session.call(name, **arguments) for name, arguments in SCRIPT.items()}


def test_every_listed_tool_works_and_sessions_are_deterministic_and_apart(tools_server, connect):
    session = connect(tools_server)
    replies = play(session)
    tools = session.step(type="list_tools")["observation"]["tools"]
    assert {tool["name"] for tool in tools} == set(SCRIPT)
    for tool in tools:
        jsonschema.validate(SCRIPT[tool["name"]], tool["input_schema"])
    assert {reply["reward_type"] for reply in replies.values()} == {"tool_call_ok"}
    assert json.loads(replies["list_notes"]["tool_result"]) == [{"id": 1, "text": "blue, not green"}]
    assert session.state()["step_count"] == len(SCRIPT)
    assert play(connect(tools_server)) == replies == play(session)


def test_an_episode_from_before_reset_to_after_done(tools_server, connect):
    session = connect(tools_server)
    assert session.step(type="list_tools")["observation"]["tools"] == []
    assert session.call("get_cart")["reward_type"] == "server_error"
    reset = session.reset(scenario="hr_1", task_idx=9)["observation"]
    assert (reset["reward_type"], reset["scenario"], reset["task_idx"]) == ("reset_ok", "hr_1", 9)
    assert session.call("verify")["reward_type"] == "others"
    session.call("add_to_cart", product_id=1)
    assert session.step(type="call_tool", tool_name="verify")["reward"] == 1.0
    assert session.step(type="call_tool", tool_name="done")["done"]
    assert session.call("get_cart")["reward_type"] == "episode_already_done"


@pytest.mark.parametrize("data", [{"scenario": "missing_1"}, {"task_idx": "3"}, {"task_idx": -1}, {"task_idx": True}])
def test_bad_reset_data_is_a_reset_error(tools_server, connect, data):
    assert connect(tools_server).reset(**data)["observation"]["reward_type"] == "reset_error"


@pytest.mark.parametrize(
    ("name", "arguments", "reward_type", "words"),
    [
        ("close", {}, "tool_not_found", "Unknown tool"),
        ("add_to_cart", {}, "invalid_args", "'product_id' is a required property"),
        ("add_to_cart", {"product_id": 41}, "invalid_args", "maximum"),
        ("list_products", {"category": "toys"}, "invalid_args", "not one of"),
        ("list_products", {"category": "garden", "max_price": "low"}, "invalid_args", "any of"),
        ("compare_products", {"product_ids": ["1"]}, "invalid_args", "not of type"),
        ("check_coupon", {"code": "missing"}, "tool_not_found", "Status code: 404"),
        ("check_coupon", {"code": "expired"}, "server_error", "Status code: 409"),
    ],
)
def test_agent_errors_are_observations(tools_server, connect, name, arguments, reward_type, words):
    session = connect(tools_server)
    session.reset()
    before = tools_server.stats()["agent_errors"]
    reply = session.call(name, **arguments)
    assert reply["reward_type"] == reward_type
    assert words in reply["error"]
    assert tools_server.stats()["agent_errors"] == before + 1


def test_the_published_schema_describes_the_actions(tools_server, http):
    schema = http(tools_server, "/schema").json["action"]
    jsonschema.validate({"type": "list_tools"}, schema)
    jsonschema.validate({"type": "call_tool", "tool_name": "get_cart", "arguments": {}}, schema)
    assert "properties" not in schema


def test_each_session_has_a_child_that_holds_its_memory_and_runs_its_tools(start, connect, tools_server):
    server = start("--isolation process --session-memory 30MB")
    (fork_server,) = psutil.Process(server.process.pid).children()
    victim, bystander = connect(server), connect(server)
    victim.reset()
    (child,) = fork_server.children()
    assert child.memory_info().rss > 30e6
    assert play(bystander) == play(connect(tools_server))

    child.kill()
    assert [victim.call("get_cart")["reward_type"] for _ in range(2)] == ["server_error"] * 2
    assert victim.call("done")["reward_type"] == "episode_done"
    bystander.close()
    wait_for(lambda: not fork_server.children())

    fork_server.kill()
    wait_for(lambda: victim.reset()["observation"]["reward_type"] == "reset_ok")
