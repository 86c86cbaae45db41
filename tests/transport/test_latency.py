"""Latency is the server's, whatever the generator is doing."""

import json

import pytest
from mock_server import PING, MockServer, frame
from running import FAST, turns
from servers import serve

BLOCKED = """
    import time

    import envusers
    import gevent
    from envusers.transport import clock as link

    def block():
        end = time.perf_counter() + 1
        while time.perf_counter() < end:
            pass

    class Agent(envusers.{user}):
        @envusers.task
        def act(self):
            gevent.spawn(block)
            {before}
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
    locustfile = cli.write("blocked.py", BLOCKED.format(user=user, before=""))
    with MockServer({"slow": {"turn": ping_then_large_reply}}) as server:
        options = ("--hosts", server.hosts, "--ws-engine", engine, "--max-lag-ms", 250)
        run = cli.run(locustfile, *FAST, *turns(1), *options)
    calls, step = run.summary["ops"]["tool_call"], run.summary["rl_steps"][0]
    assert calls["clock"] == "kernel"
    assert 100 <= calls["ms"]["max"] < calls["generator_delay_ms"]["max"]
    assert calls["ms"]["max"] + calls["generator_delay_ms"]["max"] >= 1000
    assert step["env_cost_s"] < step["split_s"]["generator"]
    assert run.code == 3
    assert "--processes" in run.summary["reasons"][0]


def test_a_reply_that_came_in_time_is_no_timeout_however_late_it_is_read(cli):
    locustfile = cli.write("blocked.py", BLOCKED.format(user="OpenEnvUser", before=""))
    with serve() as server:
        assert cli.run(locustfile, "--host", server.url, *FAST, *turns(1), "--client-timeout", 0.8).code == 0


@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_a_step_of_the_wall_clock_falls_back_on_the_timer(cli, step_s):
    shifted = f"gevent.spawn(setattr, link, 'time_ns', lambda: time.time_ns() + {step_s} * 10**9)"
    source = BLOCKED.format(user="OpenEnvUser", before=shifted).replace("gevent.spawn(block)", "pass")
    run = cli.run(cli.write("stepped.py", source), *FAST, *turns(1), "--fixture", "--tool-delay 0.1")
    calls = run.summary["ops"]["tool_call"]
    assert (run.code, calls["clock"]) == (0, "timer")
    assert 100 <= calls["ms"]["max"] < 60_000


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
