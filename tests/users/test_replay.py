"""--replay and --only-episode, in real runs against the bundled server."""

import json
import shlex

import pytest
from running import FAST, ROOT
from servers import serve

from envusers.core.errors import SetupError
from envusers.core.settings import Settings
from envusers.harness.master.replay import Replay
from envusers.inputs.rollouts.store import RolloutStore
from envusers.workload.plans import PlanTemplate
from envusers.workload.think import uniform

EXAMPLE = ROOT / "examples" / "rollouts.jsonl"
ADD = {"name": "add_to_cart", "arguments": {"product_id": 1}}


def write_log(cli, *episodes):
    return cli.write("log.jsonl", "".join(json.dumps(episode) + "\n" for episode in episodes))


def test_the_example_replays_with_its_rewards_and_flags_rewards_lost_under_load(cli):
    with serve("--zero-rewards-above", 8) as server:
        options = ("--host", server.url, "--replay", EXAMPLE, "--threshold", "replay.mismatch_ratio==0", *FAST)
        light = cli.run(*options, "-u", 4, "--episodes", 16, "--processes", 2)
        served = server.stats()["served"]
        heavy = cli.run(*options, "-u", 32, "--hold")
    assert (light.code, light.summary["warnings"]) == (0, [])
    expected = {"compared": 16, "mismatched": 0, "departed": 0, "groups_compared": 4}
    assert light.summary["replay"].items() >= expected.items()
    assert [episode["replay"]["line"] for episode in light.episodes] == [*range(1, 9)] * 2
    assert (served["tool_call"], served["verify"], light.summary["turns"]["count"]) == (32, 16, 30)
    assert sum(row["refused_in_log"] for row in light.summary["errors"]) == 4
    assert "really run" in light.output
    assert (heavy.code, heavy.summary["episodes"]["ok"]) == (1, 32)
    assert [each["code"] for each in heavy.summary["warnings"]] == ["reward_differs_from_log"]
    assert heavy.summary["replay"]["groups_reranked"] > 0


def test_departures_are_named_and_the_content_of_the_log_stays_out_of_the_results(cli):
    note = {"name": "save_note", "arguments": {"text": "private words"}, "think_s": 0.01}
    refused = {"name": "check_coupon", "arguments": {"code": ["private words"]}, "refused": True, "think_s": 0}
    typed_later = {"name": "add_to_cart", "arguments": {"product_id": "2"}, "untyped": True, "think_s": 0}
    log = write_log(
        cli,
        {"reset": {"hint": "private words"}, "calls": [note, {"name": "verify", "same_turn": True}], "reward": 0},
        {"calls": [{"name": "mcp__shop__get_cart", "result": '{"total": 0, "items": []}', "think_s": 0}], "reward": 0},
        {"calls": [typed_later, {"name": "get_cart", "result": {"items": []}, "think_s": 0}], "reward": 0.5},
        {"calls": [{"name": "teleport", "think_s": 0}]},
        {"calls": [refused] * 9},
        {"calls": [{"name": "done", "think_s": 0}, ADD], "reward": 1},
        {"calls": [{"text": "An answer for the verifier.", "think_s": 0}], "reward": 0},
    )
    run = cli.run("--replay", log, "-u", 7, "--verify")
    assert [episode["replay"]["departure"] for episode in run.episodes] == [
        None,
        None,
        {"call": 2, "tool": "get_cart", "kind": "result"},
        {"call": 1, "tool": "teleport", "kind": "refused"},
        None,
        {"call": 2, "tool": "add_to_cart", "kind": "not_played"},
        None,
    ]
    assert [(each["index"], each["reward"]) for each in sorted(run.summary["replay"]["mismatches"], key=str)] == [
        (2, 1),
        (5, 0),
    ]
    assert (run.code, [each["code"] for each in run.summary["findings"]]) == (1, ["rewards_lost"])
    assert (run.episodes[0]["think_s"], run.summary["ops"]["verify"]["count"]) == (0.01, 6)
    assert run.output.index("does not list: teleport.") < run.output.index("Operation")
    assert [path.name for path in run.out.iterdir() if b"private words" in path.read_bytes()] == []


def test_max_turns_stops_a_logged_episode_whose_reward_is_then_not_compared(cli):
    log = write_log(cli, {"calls": [ADD] * 3, "reward": 5}, {"calls": [ADD], "reward": 1})
    run = cli.run("--replay", log, "-u", 2, "--max-turns", 1, *FAST)
    assert [episode["turns"] for episode in run.episodes] == [1, 1]
    assert [run.summary["replay"][key] for key in ("compared", "mismatched")] == [1, 0]
    assert "--max-turns stops a logged episode after 1 turn" in run.output


def test_vector_envs_each_play_their_own_actions(cli):
    log = write_log(cli, *({"calls": [{"action": {"action_type": "ALLOW"}}] * count} for count in (1, 3, 0, 2)))
    run = cli.run("vector", "--replay", log, "--envs-per-user", 3, "--episodes", 8, *FAST)
    assert (run.code, [episode["turns_planned"] for episode in run.episodes]) == (0, [1, 3, 0, 2] * 2)
    for episode in run.episodes:
        # This env ends some episodes early, at random.
        unplayed = episode["replay"]["departure"] or {"call": episode["turns_planned"] + 1}
        assert episode["turns"] == unplayed["call"] - 1


def test_the_printed_command_plays_one_episode_again_with_secrets_masked(cli):
    rows = ({"task_idx": n, "scenario": f"shop-sk-{n:06}", "api_key": f"sk-{n:06}"} for n in range(1500))
    data = cli.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    first = cli.run("-u", 3, "--episodes", 6, "--reset-data", data, *FAST, "--threshold", "episodes.ok==6")
    command = shlex.split(first.summary["episode_command"])[2:]
    again = cli.run(*command, "-u", 50, "-t", 60, "--threshold", "episodes.ok==6", "--only-episode", "4,2734")
    assert (again.code, [episode["index"] for episode in again.episodes]) == (0, [4, 2734])
    for key in ("turns", "reward", "agent_errors"):
        assert again.episodes[0][key] == first.episodes[4][key]
    assert again.output.count("> tool_call ") == again.summary["ops"]["tool_call"]["count"]
    assert '> reset {"task_idx": 1234, "scenario": "shop-[secret]", "api_key": "[secret]"}' in again.output
    assert "sk-00" not in again.output + (again.out / "episodes.jsonl").read_text()


def test_the_length_of_an_episode_is_estimated_from_its_log(cli):
    log = write_log(cli, {"calls": [ADD | {"think_s": 40}, ADD | {"same_turn": True}, ADD]}, {"calls": [ADD]})
    template = PlanTemplate((20, 20), uniform(3, 3), [{}], seed=1, group_size=1)
    with RolloutStore([log]) as store:
        as_logged, overridden = (Replay(store, settings, []) for settings in (Settings(), Settings(think_max=3)))
        assert [replay.think_s(template, n) for replay in (as_logged, overridden) for n in (0, 1)] == [43, 3, 6, 3]


def test_groups_of_the_run_are_filled_from_one_logged_group(cli):
    with RolloutStore([write_log(cli, *({"calls": [ADD], "group": group} for group in "abaaaab"))]) as store:
        by_size = {size: Replay(store, Settings(group_size=size), []) for size in (1, 3)}
        assert [by_size[1].episode_for(n, n)[1] for n in range(9)] == [0, 1, 2, 3, 4, 5, 6, 0, 1]
        assert [by_size[3].episode_for(n, n)[1] for n in range(10)] == [0, 1, 2, 3, 4, 0, 5, 6, 5, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay": "log", "action": "{}"}, "--action chooses others"),
        ({"join_on": "id"}, "name the log with --replay"),
        ({"only_episode": "0"}, "needs the --seed"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(SetupError, match=message):
        Settings.from_options(options)
