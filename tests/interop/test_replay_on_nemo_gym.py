from interop import real_servers
from running import FAST


def test_nemo_gyms_example_rollouts_replay_with_their_rewards(cli):
    data = real_servers.nemo_gym_counter_data()
    logs = ("--replay", data / "example_rollouts.jsonl", "--reset-data", data / "example.jsonl")
    with real_servers.nemo_gym_bundled_counter() as server:
        run = cli.run("nemo_gym", "--host", server.url, *logs, "-u", 256, "--hold", *FAST)
    summary = run.summary
    warnings = [each for each in summary["warnings"] if each["code"] != "machine_busy"]
    assert (run.code, warnings, summary["sessions"]["peak"]) == (0, [], 256)
    assert [summary["replay"][key] for key in ("compared", "mismatched", "departed")] == [256, 0, 0]
    assert summary["reward"]["max"] == 1
