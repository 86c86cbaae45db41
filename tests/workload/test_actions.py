import random
from collections import Counter

import pytest

from envusers.core.errors import EnvFailure
from envusers.core.settings import Settings
from envusers.protocols.replies import read_tools
from envusers.workload.actions import Actions, ToolPicker, unmatched_patterns
from envusers.workload.tools import Tool, may_do_harm

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 7, "maximum": 9}}, "required": ["n"]}
TOOLS = [Tool(name, SCHEMA) for name in ("get_cart", "buy", "edit_cart", "edit_user", "done", "verify")]


def picks(prefer_reads=False, **options):
    toolbox, rng = ToolPicker(TOOLS, Settings(**options), seed=1), random.Random(1)
    return [toolbox.pick(rng, prefer_reads) for _ in range(2000)]


def names(**options):
    return Counter(name for name, _ in picks(**options))


def test_arguments_fit_the_schema_and_vary_unless_empty_ones_are_asked_for():
    assert {arguments["n"] for _, arguments in picks()} == {7, 8, 9}
    assert not any(arguments for _, arguments in picks(empty_args=True))


def test_the_tools_that_end_an_episode_are_never_picked():
    assert set(names()) == {"get_cart", "buy", "edit_cart", "edit_user"}
    assert set(names(prefer_reads=True)) == {"get_cart"}


def test_weights_and_exclusions_override_the_choice():
    weighted = names(prefer_reads=True, tool_weights="buy=3,get_cart=1")
    assert (set(weighted), weighted["buy"]) == ({"buy", "get_cart"}, pytest.approx(1500, rel=0.05))
    assert set(names(exclude_tools="edit_*")) == {"get_cart", "buy"}
    assert set(names(tool_weights="buy=0,*=1")) == {"get_cart", "edit_cart", "edit_user"}


def test_a_misspelt_tool_is_named():
    with pytest.raises(EnvFailure) as failure:
        picks(tool_weights="get_card=1")
    assert "did you mean 'get_cart'" in failure.value.detail


def test_each_name_that_matches_no_tool_is_reported():
    settings = Settings(tool_weights="buy=1,get_card=9,edit_*=0", exclude_tools="drop_*,buy")
    assert list(unmatched_patterns(settings, {tool.name for tool in TOOLS})) == [
        "'get_card' in --tool-weights matches no tool that the server listed; did you mean 'get_cart'?",
        "'drop_*' in --exclude-tools matches no tool that the server listed.",
    ]


@pytest.mark.parametrize(
    ("options", "picked"),
    [
        ({}, {"look", "plain"}),
        ({"tool_weights": "*=1"}, {"look", "plain"}),
        ({"tool_weights": "wipe=1,plain=1"}, {"wipe", "plain"}),
        ({"allow_destructive": True}, {"wipe", "look", "plain"}),
    ],
)
def test_a_destructive_tool_is_picked_only_with_consent(options, picked):
    tools = read_tools(
        [
            {"name": "wipe", "annotations": {"destructiveHint": True}},
            {"name": "look", "annotations": {"destructiveHint": True, "readOnlyHint": True}},
            {"name": "plain", "annotations": None},
        ]
    )
    picker, rng = ToolPicker(tools, Settings(**options), seed=1), random.Random(1)
    assert {picker.pick(rng, False)[0] for _ in range(200)} == picked
    assert picker.withheld == {"wipe"} - picked


@pytest.mark.parametrize(
    ("hints", "with_episodes", "without_episodes"),
    [
        (None, False, True),
        ({"title": "Send"}, False, True),
        ({"readOnlyHint": False}, True, True),
        ({"readOnlyHint": "true"}, True, True),
        ({"destructiveHint": False, "openWorldHint": True}, True, True),
        ({"readOnlyHint": True, "openWorldHint": True}, False, False),
        ({"readOnlyHint": False, "destructiveHint": False}, False, False),
    ],
)
def test_a_tool_is_destructive_as_the_mcp_specification_says(hints, with_episodes, without_episodes):
    listed = [{"name": "send", "annotations": hints}]
    harmful = [may_do_harm(read_tools(listed, has_episodes=has)[0]) for has in (True, False)]
    assert harmful == [with_episodes, without_episodes]


@pytest.mark.parametrize(
    ("name", "description", "harmful"),
    [
        ("delete_all_records", "", True),
        ("dropDatabase", "", True),
        ("cache.purge", "", True),
        ("SHUT-DOWN", "", True),
        ("clear_all_sessions", "", True),
        ("tidy", "DANGER: irreversibly deletes production data", True),
        ("halt", "Shuts the server down.", True),
        ("tidy", "Old rows are permanently deleted.", True),
        ("list_deleted_files", "Lists the deleted files.", False),
        ("select_dropdown", "Picks from a drop-down list.", False),
        ("archive", "Moves a mail. It does not delete anything.", False),
        ("get_model", "Gives a clear description.", False),
    ],
)
def test_without_hints_the_words_of_a_tool_decide(name, description, harmful):
    assert may_do_harm(Tool(name, {}, description)) == harmful


def test_a_plain_mcp_tool_that_happens_to_be_named_done_needs_consent_too():
    tools = read_tools([{"name": "done"}], has_episodes=False)
    assert not ToolPicker(tools, Settings(), seed=1).has_done_tool
    assert ToolPicker(tools, Settings(allow_destructive=True), seed=1).has_done_tool
    assert ToolPicker([Tool("done", {}, "Destroys the env.")], Settings(), seed=1).has_done_tool


def test_a_server_with_only_destructive_tools_fails_with_the_remedy():
    with pytest.raises(EnvFailure) as failure:
        ToolPicker([Tool("wipe", {})], Settings(), seed=1).pick(random.Random(), False)
    assert "--allow-destructive" in failure.value.detail


def test_legal_moves_come_before_the_schema():
    chess = Actions({"properties": {"metadata": {}, "move": {"type": "string"}}}, Settings(), seed=1)
    assert chess.action({"legal_moves": ["e2e4"]}, random.Random()) == {"move": "e2e4"}
    assert Actions(SCHEMA, Settings(), seed=1).action({"legal_actions": []}, random.Random())["n"] in (7, 8, 9)
