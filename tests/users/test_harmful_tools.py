"""Generated calls do no lasting harm."""

from mock_server import MockServer
from running import FAST, turns

DEEP = {"type": "string"}
for _ in range(300):
    DEEP = {"type": "object", "properties": {"a": DEEP}}


def called(server):
    calls = (message.get("params") or message.get("data") or {} for _, message in server.messages)
    return {call.get("name") or call.get("tool_name") for call in calls} - {None}


def test_harmful_tools_are_left_out_and_named_and_a_deep_schema_is_no_fault(cli):
    tools = [{"name": "note", "input_schema": DEEP}, {"name": "drop_database"}]
    with MockServer({"a": {"tools": tools}}) as server:
        run = cli.run("openenv", "--host", server.hosts, "-u", 2, *FAST, *turns(10))
    assert (run.code, called(server), run.summary["tools_left_out"]) == (0, {"note"}, ["drop_database"])
    assert "may do lasting harm: drop_database" in run.words


def test_with_no_tool_left_nothing_is_called_and_the_exit_code_is_2(cli):
    with MockServer({"a": {"tools": [{"name": "send_mail"}]}}) as server:
        run = cli.run("mcp", "--host", server.hosts, "-u", 2, *FAST)
        check = cli.run("mcp", "--host", server.hosts, command="check")
    assert (run.code, check.code, called(server)) == (2, 2, set())
    assert all("send_mail" in each.words and "--allow-destructive" in each.words for each in (run, check))
