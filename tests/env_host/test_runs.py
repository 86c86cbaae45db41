"""Whole runs on Python envs."""

import json
from pathlib import Path

from running import FAST, turns

ENVS = Path(__file__).with_name("sample_envs.py")


def place(comment):
    lines = ENVS.read_text().splitlines()
    return f"sample_envs.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))} in "


def messages(run):
    return {each["code"]: each["message"] for each in run.summary["findings"]}


def test_a_scorer_that_hides_its_need_of_the_main_thread_is_named_and_processes_clear_it(cli):
    rows = [{"id": n, "completion": "4", "answer": answer, "expected_reward": 1 - n} for n, answer in enumerate("45")]
    data = cli.write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    options = ("--env", f"{ENVS}:score", "--reset-data", data, "-u", 4, *FAST)
    threads, processes = cli.start(*options), cli.start(*options, "--env-runner", "processes")
    threads.wait(), processes.wait()
    assert place("score") in messages(threads)["env_needs_main_thread"]
    assert [each["line"] for each in threads.summary["replay"]["mismatches"]] == [1, 1]
    assert (processes.summary["replay"]["compared"], messages(processes), processes.code) == (4, {}, 0)


def test_a_call_that_blocks_the_loop_is_named_and_its_prints_go_to_the_log(cli):
    # Without --hold, one episode's steps may all fall on the other's connect, reset and close.
    options = ("--env-runner", "asyncio", "--action", '{"text": "sleep"}', "-u", 2, "--hold", *FAST, *turns(3))
    run = cli.run("--env", f"{ENVS}:Troubled", *options)
    assert place("sleep") in messages(run)["env_blocks_loop"]
    assert run.summary["measures"]["step_wait_ms"]["max"] > 50 and run.summary["ops"]["step"]["ms"]["max"] > 200
    assert "own output" in (run.out / "server.log").read_text() and "own output" not in run.output


def test_a_shared_generator_and_a_shared_attribute_are_named(cli):
    run = cli.run("--env", f"{ENVS}:Dice", "-u", 2, "--hold", *FAST, *turns(3))
    assert place("seed") in messages(run)["env_shares_random"]
    assert "`Dice.thrown`" in messages(run)["env_shares_state"]


def test_a_secret_of_env_kwargs_that_the_env_echoes_is_not_stored(cli):
    run = cli.run("--env", f"{ENVS}:Judged", "--env-kwargs", '{"api_key": "hunter2-42"}', *FAST)
    assert "the judge does not know [secret]" in run.output
    assert [path.name for path in run.out.iterdir() if b"hunter2-42" in path.read_bytes()] == []


def test_the_rows_that_an_env_needs_may_come_from_the_user_class(cli):
    source = "from envusers.locustfiles import python_env as base\nclass Agent(base.Agent):\n    reset_data = ROWS"
    rows = {"completion": "4", "answer": "4"}
    options = ("--env", f"{ENVS}:score", "-u", 1, *FAST)
    given = cli.start("-f", cli.write("given.py", source.replace("ROWS", repr(rows))), *options)
    missing = cli.start("-f", cli.write("missing.py", source.replace("ROWS", "None")), *options)
    given.wait(), missing.wait()
    assert (given.code, missing.code) == (0, 2), given.output
    assert "give rows with --reset-data" in missing.output
