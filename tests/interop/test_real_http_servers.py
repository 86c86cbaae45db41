"""Our users and studies against the real servers of ORS, NeMo Gym and SWE-ReX."""

import json

from interop import real_servers
from running import FAST, turns

ONLY_PLANTED = ("--exclude-tools", "crash,refuse")


def failures_of(run):
    return {kind: count for kind, count in run.summary["failures"].items() if count}


def report_of(study, name):
    return json.loads((study.out / f"{name}.json").read_text())


def test_200_ors_episodes_give_the_servers_counts_and_leave_nothing_open(cli):
    with real_servers.ors(crash_every=23, setup_crash_every=31) as server:
        run = cli.run("--host", server.url, "-u", 20, "--episodes", 200, *FAST, *turns(4), *ONLY_PLANTED)
        counts = server.counts()
    with real_servers.ors() as server:
        long_text = json.dumps({"tool_name": "echo", "arguments": {"text": "a b  " * 3000}})
        calls = f'[{long_text}, {{"tool_name": "nope"}}, {{"tool_name": "add", "arguments": {{"amount": 0}}}}]'
        mistaken = cli.run("ors", "--host", server.url, *FAST, *turns(3), "--action", calls)
    ops = run.summary["ops"]
    assert "Detected ORS" in run.output
    assert failures_of(run) == {"server_error": counts.crashes, "reset_failed": counts.setup_crashes}
    assert (ops["reset"]["count"], ops["tool_call"]["count"]) == (counts.setups, counts.calls)
    assert (counts.opened, counts.still_open, run.summary["agent_errors"]) == (200, 0, 0)
    assert (ops["ping"]["count"], ops["ping"]["failed"]) == (200, 0)
    assert (mistaken.code, mistaken.summary["agent_errors"]) == (0, 2)


def test_200_nemo_gym_episodes_give_the_servers_counts_and_leave_nothing_open(cli):
    tasks = ("--reset-data", real_servers.nemo_gym_counter_data() / "example.jsonl")
    named = ("--tool-weights", "increment_counter=1,get_counter_value=1")
    with real_servers.nemo_gym(crash_every=23, refuse_every=7, setup_crash_every=31, mask_every=11) as server:
        run = cli.run("--host", server.url, "-u", 20, "--episodes", 100, *FAST, *turns(4), *tasks)
        with_no_rows = cli.run("nemo_gym", "--host", server.url, "-u", 100, *FAST, *turns(4), *named)
        counts = server.counts()

    def total(*path):
        summaries = [run.summary, with_no_rows.summary]
        for key in path:
            summaries = [summary[key] for summary in summaries]
        return sum(summaries)

    assert "Detected NeMo Gym" in run.output
    assert total("episodes", "failed") == counts.crashes + counts.masked + counts.setup_crashes
    assert total("failures", "reset_failed") == counts.setup_crashes
    assert (total("ops", "verify", "count"), total("ops", "verify", "failed")) == (counts.verifies, counts.masked)
    assert (total("ops", "tool_call", "count"), total("agent_errors")) == (counts.calls, counts.refusals)
    assert (counts.setups, counts.still_open) == (200, 0)
    assert with_no_rows.summary["reward"]["max"] == 1


def test_8_swe_rex_episodes_give_the_servers_counts_and_leave_nothing_open(cli, monkeypatch):
    monkeypatch.setenv("ENVUSERS_TOKEN", real_servers.SWE_REX_TOKEN)
    with real_servers.swe_rex(crash_every=9, refuse_every=4, setup_crash_every=5) as server:
        run = cli.run("--host", server.url, "-u", 2, "--episodes", 8, *FAST, *turns(3))
        counts = server.counts()
    assert "Detected SWE-ReX" in run.output
    assert failures_of(run) == {"server_error": counts.crashes, "reset_failed": counts.setup_crashes}
    assert (run.summary["ops"]["tool_call"]["count"], run.summary["agent_errors"]) == (counts.calls, counts.refusals)
    assert (counts.opened, counts.still_open) == (8, 0)


def test_nemo_gyms_own_counter_replays_its_rollouts_but_loses_state_between_workers_and_keeps_sessions(cli):
    data = real_servers.nemo_gym_counter_data()
    with real_servers.nemo_gym_bundled_counter(workers=2) as server:
        options = ("--host", server.url, "--reset-data", data / "example.jsonl", "--seed", 0)
        replay = cli.run(*options, "--replay", data / "example_rollouts.jsonl", "--episodes", 5, *FAST)
        integrity = cli.run(*options, "-u", 8, "--scripts", 2, command="integrity")
        soak = cli.run(*options, "-u", 4, "--waves", 2, "--endings", "normal", command="soak")
    assert (replay.code, replay.summary["replay"]["compared"], replay.summary["replay"]["mismatched"]) == (0, 5, 0)
    assert integrity.code == 1
    assert report_of(integrity, "integrity")["mismatch_example"]["field"] == "get_counter_value.observation.count"
    assert soak.code == 1
    assert "sessions" in [leak["resource"] for leak in report_of(soak, "soak")["leaks"]]
