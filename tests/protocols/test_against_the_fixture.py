"""On every protocol, our counts equal the bundled server's, fault by fault."""

import json
import signal
import urllib.request

import pytest
from running import FAST, think, turns
from servers import serve, wait_for

FAULTS = ("--error-rate", 0.04, "--hang-rate", 0.04, "--disconnect-rate", 0.04, "--malformed-rate", 0.04)
PROTOCOLS = {
    "websocket-client": ("tools", "awm", "--verify"),
    "websockets": ("tools", "episodes", "--ws-engine", "websockets", "--ws-compression", "--processes", 2),
    "attached": ("tools", "episodes", "--attach-session"),
    "benchmark": ("benchmark", "benchmark", "--wait", 0),
    "http": ("tools", "openenv_http"),
    "mcp-stateless": ("mcp", "mcp_tools"),
    "mcp-handshake": ("mcp", "mcp_tools", "--mcp-dialect", "handshake"),
    "mcp-openenv": ("tools", "mcp_tools"),
    "mcp-openenv-ws": ("tools", "mcp_tools", "--mcp-dialect", "openenv-ws"),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_failures_and_calls_equal_the_servers_own(cli, protocol):
    env, name, *options = PROTOCOLS[protocol]
    streaming = ("--mcp-reply", "sse", "--page-size", 4) if protocol == "mcp-handshake" else ()
    with serve("--env", env, *FAULTS, *streaming) as server:
        run = cli.run(name, "--host", server.url, "-u", 60, *FAST, *turns(5), "--client-timeout", 2, *options)
        wait_for(lambda: server.stats()["total_sessions"] == 0)
        stats = server.stats()
    summary, faults = run.summary, stats["faults"]
    assert run.code == 1
    assert {kind: count for kind, count in summary["failures"].items() if count} == {
        "server_error": faults["error"],
        "timeout": faults["hang"],
        "disconnected": faults["disconnect"],
        "protocol": faults["malformed"],
    }
    for op in ("tool_call", "step", "state", "verify"):
        assert summary["ops"].get(op, {"count": 0})["count"] == stats["served"][op]
    assert summary["turns"]["count"] == stats["served"]["tool_call"] + stats["served"]["step"]
    assert summary["agent_errors"] == stats["agent_errors"]
    assert summary["episodes"]["ok"] + summary["episodes"]["failed"] == len(run.episodes) == 60
    assert len(summary["failed_episodes"]) == min(20, summary["episodes"]["failed"])


def test_failed_resets_and_refused_sessions_equal_the_servers_own(cli):
    with serve("--reset-error-rate", 0.2, "--max-sessions", 20) as server:
        run = cli.run("--host", server.url, "-u", 60, "--hold", *FAST, *turns(1))
        stats = server.stats()
    failures = run.summary["failures"]
    assert failures["reset_failed"] == stats["faults"]["reset_error"]
    assert failures["capacity"] == stats["sessions_refused"]
    assert 0 < run.summary["sessions"]["peak"] == run.summary["episodes"]["ok"] <= 20


def test_a_server_that_admits_one_session_is_named(cli):
    run = cli.run("-u", 2, "--hold", *FAST, "--fixture", "--max-sessions 1")
    assert run.code == 1
    assert "only one session (capacity). OpenEnv admits one session by default" in run.words


@pytest.mark.parametrize(("mode", "words"), [("production", "OPENENV_MODE=production"), ("awm", "use /ws")])
def test_http_routes_that_are_off_are_explained(cli, mode, words):
    run = cli.run("openenv_http", "--fixture", f"--http-mode {mode}")
    assert run.code == 1
    assert words in str(run.summary["findings"])
    assert "stateless" in run.summary["notes"][0]


def test_http_422_is_an_agent_error_and_a_connection_closed_while_thinking_is_no_failure(cli):
    actions = '[{"wait_seconds": 0}, {"wait_seconds": "soon"}]'
    run = cli.run(
        "openenv_http", "--action", actions, *think(0.6), *turns(2), "--fixture", "--env benchmark --keep-alive 0.1"
    )
    assert (run.code, run.summary["agent_errors"], run.summary["ops"]["step"]["count"]) == (0, 1, 2)


def test_the_handshake_era_is_detected_and_a_new_connection_per_call_exposes_missing_stickiness(cli):
    with serve("--env", "mcp", "--mcp-era", "handshake", "--workers", 2) as server:
        options = ("mcp_tools", "--host", server.url, "-u", 10, *FAST, *turns(5))
        sticky, spread = cli.run(*options), cli.run(*options, "--new-connection-per-call")
    assert (sticky.code, spread.code) == (0, 1)
    assert "handshake (detected)" in sticky.words
    assert spread.summary["failures"]["session_lost"] == spread.summary["episodes"]["failed"]


@pytest.mark.parametrize("protocol", ["attached", "mcp-handshake", "mcp-openenv"])
def test_a_session_that_we_created_is_closed_on_ctrl_c(cli, protocol):
    env, name, *options = PROTOCOLS[protocol]
    with serve("--env", env) as server:
        run = cli.start(name, "--host", server.url, "-u", 5, *think(60), *options)
        wait_for(lambda: server.stats()["served"]["list_tools"] == 5, timeout_s=60)
        run.send(signal.SIGINT)
        run.wait()
        assert server.stats()["total_sessions"] == 0
    assert run.summary["episodes"]["incomplete"] == 5


def test_vector_envs_are_disjoint_over_workers_and_counts_equal_the_servers(cli):
    locustfile = cli.write(
        "ids.py",
        """
        from envusers import VectorEnvUser, task

        class Agent(VectorEnvUser):
            @task
            def act(self):
                for env_id, episode in self.env.episodes.items():
                    episode.info.update(env=env_id, owner=self.me)
                self.env.act()

            def on_start(self):
                self.me = self.rng.random()
        """,
    )
    with serve("--env", "vector", "--num-envs", 6) as server:
        options = ("--host", server.url, "--envs-per-user", 2, *FAST)
        run = cli.run(locustfile, *options, "-u", 3, "--episodes", 60, "--processes", 2)
        stats = server.stats()
        too_many = cli.run("vector", *options, "-u", 4)
    owners = {(episode["info"]["env"], episode["info"]["owner"]) for episode in run.episodes}
    assert sorted(env for env, _ in owners) == list(range(6))
    summary = run.summary
    assert (summary["episodes"]["ok"], summary["turns"]["count"]) == (stats["env_resets"], stats["env_steps"])
    assert [summary["ops"][op]["count"] for op in ("reset", "step")] == [
        stats["served"][op] for op in ("reset", "step")
    ]
    assert (run.code, stats["env_resets"], stats["reset_all"]) == (0, 60, 0)
    assert summary["reward"]["mean"] is not None
    assert summary["server"]["queue_depth_peak"] is not None
    assert (too_many.code, "would need 8 envs" in too_many.output) == (2, True)


def test_vector_faults_equal_the_servers_own(cli):
    with serve("--env", "vector", "--num-envs", 4, *FAULTS) as server:
        load = ("-u", 2, "--envs-per-user", 2, "--episodes", 30, *FAST)
        run = cli.run("vector", "--host", server.url, *load, "--client-timeout", 1)
        stats = server.stats()
    steps = run.summary["ops"]["step"]
    assert (run.code, steps["count"]) == (1, stats["served"]["step"])
    assert steps["failed"] == sum(stats["faults"].values()) > 0
    assert run.summary["episodes"]["ok"] + run.summary["episodes"]["failed"] == 30


def test_vector_envs_oversample_and_hold_under_a_reset_limit(cli):
    shape = ("--keep", 4, "--rl-steps", 2, "--hold", "--reset-concurrency", 2)
    run = cli.run("vector", "-u", 2, "--envs-per-user", 3, *shape, "--think-min", 0, "--think-max", 0.05)
    assert run.summary["episodes"] == {"started": 12, "ok": 8, "failed": 0, "aborted": 4, "incomplete": 0}
    assert (run.summary["sessions"]["peak"], len(run.summary["rl_steps"])) == (6, 2)


def test_the_process_tree_follows_a_vector_pool_from_2_to_5_to_1(cli):
    with serve("--env", "vector", "--num-envs", 2) as server:
        run = cli.start("vector", "--host", server.url, "-t", 120, *think(0.05))
        run.wait_for_row(lambda row: row["turns"] and row["server"].get("children") is not None)
        others = run.rows[-1]["server"]["children"] - 2
        for count in (5, 1):
            body, headers = json.dumps({"count": count}).encode(), {"Content-Type": "application/json"}
            urllib.request.urlopen(urllib.request.Request(f"{server.url}/envs", body, headers, method="PUT")).close()
            run.wait_for_row(lambda row, count=count: row["server"]["children"] == others + count)
        run.send(signal.SIGTERM)
        assert run.wait().code == 0
