from running import think, turns


def test_a_run_points_out_rewards_that_became_zero_and_sessions_that_dropped_together(cli):
    # Each step has 16 resets and 16 turns. Rewards are 0 from step 3 on, and the first turn of step 5 drops them all.
    faults = "--fixture=--env benchmark --zero-rewards-after 32 --drop-all-after 65"
    # A generated action would ask this env to wait for up to ten seconds.
    episodes = ("--action", '{"wait_seconds": 0}', *turns(1), *think(0.01))
    run = cli.run("episodes", faults, "-u", 16, "--group-size", 2, "--rl-steps", 5, "--hold", *episodes)
    steps = run.summary["rl_steps"]
    assert [step["groups_all_zero"] for step in steps] == [0, 0, 8, 8, None]
    assert [step["reward_mean"] > 0 for step in steps[:4]] == [True, True, False, False]
    assert run.summary["groups_all_zero"] == 16
    messages = {each["code"]: each["message"] for each in run.summary["warnings"]}
    assert "to 0 at about RL step 3," in messages["reward_shift"]
    assert messages["sessions_dropped_together"].startswith("16 sessions were lost")
