"""The shapes, and the env's cost per step, against delays for which the answer is known.

A busy machine can only make things slower, so times are checked from below, and against each other.
"""

from collections import Counter

import pytest
from running import FAST, think, turns
from servers import serve, wait_for


@pytest.mark.parametrize("processes", [(), ("--processes", 2)], ids=["alone", "two-workers"])
def test_the_cost_of_a_step_is_split_along_the_episode_that_held_it(cli, processes):
    delays = "--reset-delay 0.3 --tool-delay 0.1 --verify-delay 0.15 --done-delay 0.05"
    shape = ("-u", 6, "--rl-steps", 2, "--train-time", 0.3, "--reset-concurrency", 2, "--group-size", 3, "--gpus", 8)
    run = cli.run("awm", *shape, *think(0.2), *turns(2), "--verify", "--fixture", delays, *processes)
    first, second = run.summary["rl_steps"]
    for step in (first, second):
        split = step["split_s"]
        assert step["ideal_s"] == pytest.approx(0.4)
        for part, known_s in {"queue": 0.55, "reset": 0.3, "turns": 0.2, "verify": 0.15, "done": 0.05}.items():
            assert split[part] >= known_s
        assert split["generator"] >= 0
        assert sum(split.values()) == pytest.approx(step["wall_s"] - step["ideal_s"])
        assert step["env_cost_s"] == pytest.approx(step["wall_s"] - step["ideal_s"] - split["generator"])
        last = max((e for e in run.episodes if e["step"] == step["step"]), key=lambda e: e["end_s"])
        assert last["end_s"] == run.episodes[step["held_by"]["index"]]["end_s"]
        assert step["held_by"]["slowest"]["ms"] >= 300
    assert second["start_s"] >= first["start_s"] + first["wall_s"] + 0.3
    assert Counter((e["group"], e["scenario"]) for e in run.episodes).most_common()[-1][1] == 3
    assert len({e["scenario"] for e in run.episodes}) == run.summary["groups"]["count"] == 4
    cost = run.summary["step_cost"]
    assert cost["idle_gpu_hours_per_1000_steps"] == pytest.approx(8 * cost["env_cost_mean_s"] / 3.6)


def test_failures_damage_their_groups(cli):
    data = '[{"scenario": "fine"}, {"scenario": "missing"}, {"scenario": "fine"}]'
    run = cli.run("-u", 6, "--group-size", 2, "--reset-data", data, *FAST)
    assert run.summary["groups"] == {"size": 2, "count": 3, "damaged": 1}
    listed = run.summary["failed_episodes"][0]
    assert [listed[key] for key in ("scenario", "phase", "turn", "kind")] == ["missing", "reset", 0, "reset_failed"]
    assert "not found" in listed["detail"]
    assert listed["detail"] in run.words


def test_short_groups_and_a_doubtful_column_are_noted(cli):
    locustfile = cli.write(
        "two.py",
        """
        from envusers.locustfiles.episodes import Agent

        class Other(Agent):
            pass
        """,
    )
    data = cli.write("data.csv", "scenario,price\nshop,$1.5\nbank,$2\n")
    run = cli.run(locustfile, "-u", 6, "--group-size", 2, "--reset-data", data, *FAST)
    notes = " ".join(run.summary["notes"])
    assert (run.code, run.summary["groups"]["count"]) == (0, 4)
    assert "Other plays 3 episodes a step, so its last group has 1 and not 2" in notes
    assert "--reset-data: the column 'price' is sent as text, because line 2" in notes


def test_lockstep_makes_one_call_at_a_time_over_all_workers(cli):
    with serve("--tool-delay", 0.05) as server:
        run = cli.start("--host", server.url, "-u", 4, "--shape", "lockstep", *think(0.1), *turns(3), "--processes", 2)
        in_flight = set()
        wait_for(lambda: in_flight.add(server.stats()["in_flight"]) or run.process.poll() is not None, timeout_s=60)
    [step] = run.wait().summary["rl_steps"]
    assert (in_flight, run.summary["sessions"]["peak"]) == ({0, 1}, 4)
    assert step["ideal_s"] == pytest.approx(0.3)
    assert step["wall_s"] >= step["ideal_s"] + step["split_s"]["turns"] >= 0.3 + 12 * 0.05


@pytest.mark.parametrize(
    ("style", "ending"), [("close", "close"), ("fin", "fin"), ("rst", "rst"), ("silent", "ping_timeout")]
)
def test_oversampling_aborts_the_rest_in_the_chosen_style(cli, style, ending):
    locustfile = cli.write(
        "straggle.py",
        """
        from envusers import OpenEnvUser, task

        class Agent(OpenEnvUser):
            turns = 1

            def wait_time(self):
                return 0.3 if self.episode.index < 2 else 600

            @task
            def act(self):
                self.env.act()
        """,
    )
    with serve("--ping-interval", 0.1, "--ping-timeout", 1) as server:
        options = ("--host", server.url, "--abort-style", style, "--linger", 2.5 * (style == "silent"))
        run = cli.run(locustfile, "-u", 5, "--keep", 2, "--hold", *options)
        wait_for(lambda: server.stats()["total_sessions"] == 0)
        ended = +Counter(server.stats()["ended"])
    assert run.summary["episodes"] == {"started": 5, "ok": 2, "failed": 0, "aborted": 3, "incomplete": 0}
    assert ended == Counter(close=2) + Counter({ending: 3})
    assert (run.code, run.summary["rl_steps"][0]["ideal_s"]) == (0, 0.3)


def test_an_abort_during_a_failed_episodes_close_costs_no_user(cli):
    faults = ("--fixture", "--error-rate 0.5 --done-delay 0.5", "--threshold", "episodes.fail_ratio<1")
    run = cli.run("benchmark", "-u", 20, "--keep", 2, "--rl-steps", 2, "--wait", 0, "--think", "uniform:0,0.4", *faults)
    assert (run.code, [step["episodes"] for step in run.summary["rl_steps"]]) == (0, [20, 20])


def test_reused_sessions_connect_once_and_answer_pings_between_steps(cli):
    with serve("--ping-interval", 0.1, "--ping-timeout", 1) as server:
        run = cli.run("--host", server.url, "-u", 3, "--rl-steps", 2, "--train-time", 1.5, "--reuse-sessions", *FAST)
        stats = server.stats()
    assert (run.summary["episodes"]["ok"], stats["served"]["reset"]) == (6, 6)
    assert (run.summary["ops"]["connect"]["count"], stats["sessions_opened"], stats["ended"]["close"]) == (3, 3, 3)


def test_a_reused_session_that_the_server_dropped_fails_its_next_episode(cli):
    options = ("--rl-steps", 3, "--train-time", 1, "--reuse-sessions", "--fixture", "--idle-timeout 0.5")
    run = cli.run(*options, *FAST, *turns(1))
    assert [episode["outcome"] for episode in run.episodes] == ["ok", "failed", "ok"]


def test_arrivals_beyond_the_pool_are_missed_and_wait_from_their_intended_start(cli):
    run = cli.run("-u", 1, "--arrival-rate", 1000, "--episodes", 5, *think(0.1), *turns(1))
    arrivals = run.summary["arrivals"]
    assert (arrivals["offered"], arrivals["missed"]) == (5, 4)
    assert arrivals["late_ms"]["max"] >= 350


def test_hosts_are_used_in_turn_and_reported_apart(cli):
    with serve() as good, serve("--error-rate", 1) as bad:
        run = cli.run("--hosts", f"{good.url},localhost:{bad.port}/ws/", "--episodes", 6, "-u", 2, *FAST)
    outcomes = {host: +Counter(figures["episodes"]) for host, figures in run.summary["hosts"].items()}
    assert outcomes == {good.url: {"ok": 3}, f"http://localhost:{bad.port}/ws": {"failed": 3}}
