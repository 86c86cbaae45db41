import json

import pytest
from released_keys import assert_has_released_keys
from running import ROOT

SMALL = ("-u", 8, "--scripts", 4, "--rounds", 1, "--seed", 1, "--think-max", 0.02)


def integrity(cli, *arguments):
    process = cli.run(*arguments, *SMALL, command="integrity")
    return process, json.loads((process.out / "integrity.json").read_text())


@pytest.mark.parametrize("arguments", [(), ("benchmark", "--wait", 0.01, "--fixture", "--workers 2")])
def test_a_healthy_server_is_not_accused(cli, arguments):
    process, result = integrity(cli, *arguments)
    assert (process.code, result["format"], result["mismatches"], result["foreign_markers"]) == (0, 1, 0, 0)
    assert result["rewards_compared"] and "state.observation.episode_id" in result["varying_fields"]
    assert (result["warnings"], result["reused_episodes"], result["kept_state"]) == ([], 8, 0)


def test_shared_state_is_caught(cli):
    process, result = integrity(cli, "--tool-weights", "save_note,list_notes", "--fixture", "--shared-state")
    assert process.code == 1 and result["mismatches"] and result["foreign_markers"]
    example = result["foreign_marker_example"]
    assert example["op"] == "list_notes" and example["foreign_marker"] != example["own_marker"]
    assert result["mismatch_example"]["expected"] != result["mismatch_example"]["found"]
    assert example["foreign_marker"] in (process.out / "report.html").read_text()
    assert_has_released_keys("integrity.json", result)


def test_silent_resets_an_ignored_seed_and_kept_state_are_caught(cli):
    server = "--silent-reset-rate 0.2 --ignore-seed --reset-keeps-state"
    process, result = integrity(cli, "--tool-weights", "save_note,list_notes", "--fixture", server)
    assert process.code == 1 and result["mismatch_example"]["kind"] == "silent_reset"
    assert [each["code"] for each in result["warnings"]] == ["seed_ignored"]
    assert result["seed_example"]["field"] == "reset.observation.budget"
    assert (result["kept_state_example"]["field"], result["foreign_markers"]) == ("list_notes", 0)


def test_a_reply_that_comes_one_late_is_caught(cli):
    process, result = integrity(cli, "--client-timeout", 1.5, "--fixture", "--late-reply-rate 1")
    assert process.code == 1 and result["mismatch_example"]["kind"] == "late_reply"


def test_failed_episodes_are_no_pass(cli):
    process, result = integrity(cli, "mcp_tools", "--fixture", "--error-rate 1")
    assert (process.code, result["mismatches"]) == (1, 0) and result["failed_episodes"]


def test_nothing_to_compare_is_no_pass(cli):
    process, result = integrity(cli, "--max-turns", 0)
    assert (process.code, result["values_compared"]) == (3, 0) and "Nothing could be compared" in process.output


def test_a_vector_pool_is_refused_with_the_reason(cli):
    process = cli.run("vector", "-u", 2, command="integrity")
    assert process.code == 2 and "its reset takes no seed" in process.output


def test_rewards_lost_under_load_are_told_from_those_lost_alone_too(cli):
    judged = cli.write("judged.jsonl", '{"calls": [{"name": "save_note", "arguments": {"text": "hush"}}], "reward": 9}')
    logs = ("--replay", ROOT / "examples" / "rollouts.jsonl", "--replay", judged)
    study = cli.run(*logs, "--fixture=--zero-rewards-above 1", "--think-max", 0, command="integrity")
    result = json.loads((study.out / "integrity.json").read_text())
    examples = result["replay"]["examples"]
    assert (study.code, result["replay"]["compared"]) == (1, 64)
    assert [each["code"] for each in result["findings"][:2]] == ["rewards_differ", "rewards_lost"]
    assert sorted(each["line"] for each in examples["differs_under_load"]) == [1, 3, 4, 5, 6, 8]
    assert [(each["file"], each["alone_reward"]) for each in examples["differs_alone_too"]] == [(str(judged), 0)]
    assert [path for path in study.out.rglob("*.*") if b"hush" in path.read_bytes()] == []
