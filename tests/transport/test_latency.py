"""Latency is the server's, whatever the generator is doing."""

import json

import pytest
from mock_server import PING, MockServer, frame
from running import FAST, turns

BLOCKED = """
    import time

    import envusers
    import gevent

    def block():
        end = time.perf_counter() + 1
        while time.perf_counter() < end:
            pass

    class Agent(envusers.{user}):
        @envusers.task
        def act(self):
            gevent.spawn(block)
            self.env.act()
"""


def ping_then_large_reply(peer, correct):
    if peer.websocket:
        peer.send(frame(PING))
    peer.pause(0.1)
    peer.send(peer.wrap(json.dumps(correct).encode() + b" " * 30_000))


@pytest.mark.parametrize(
    ("user", "engine"),
    [("OpenEnvUser", "websocket-client"), ("OpenEnvUser", "websockets"), ("OpenEnvHttpUser", "websockets")],
)
def test_a_blocked_generator_adds_delay_and_lag_but_no_latency(cli, user, engine):
    locustfile = cli.write("blocked.py", BLOCKED.format(user=user))
    with MockServer({"slow": {"turn": ping_then_large_reply}}) as server:
        options = ("--hosts", server.hosts, "--ws-engine", engine, "--max-lag-ms", 250)
        run = cli.run(locustfile, *FAST, *turns(1), *options)
    calls, step = run.summary["ops"]["tool_call"], run.summary["rl_steps"][0]
    assert calls["clock"] == "kernel"
    assert 100 <= calls["ms"]["max"] < calls["generator_delay_ms"]["max"]
    assert calls["ms"]["max"] + calls["generator_delay_ms"]["max"] >= 1000
    assert step["env_cost_s"] < step["split_s"]["generator"]
    assert run.code == 3
    assert "--processes" in run.summary["findings"][0]["remedy"]


@pytest.mark.parametrize("engine", ["websocket-client", "websockets"])
def test_thinking_and_barriers_answer_pings_and_sleeping_does_not(cli, engine):
    locustfile = cli.write(
        "idle.py",
        """
        import time

        from envusers import OpenEnvUser, task, uniform

        class Thinker(OpenEnvUser):
            wait_time = uniform(2.5, 2.5)

            @task
            def act(self):
                self.env.act()

        class Sleeper(Thinker):
            def on_episode_start(self):
                time.sleep(2.5)
        """,
    )
    pings = ("--fixture", "--ping-interval 0.2 --ping-timeout 1")
    run = cli.run(locustfile, "-u", 2, "--hold", *turns(1), *pings, "--ws-engine", engine)
    assert {episode["user"]: episode["outcome"] for episode in run.episodes} == {"Thinker": "ok", "Sleeper": "failed"}
    assert run.summary["failures"]["disconnected"] == 1
