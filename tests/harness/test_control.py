"""Changing the user count from Locust's API and from a LoadTestShape."""

import json
import sys

from running import think
from servers import serve

SCRIPT = """
    import json, sys

    import gevent
    import locust
    import requests
    from locust.argument_parser import get_parser
    from locust.env import Environment

    from envusers import OpenEnvUser, task, uniform

    host = sys.argv[1]

    class Agent(OpenEnvUser):
        turns = 1
        wait_time = uniform(600, 600)

        @task
        def act(self):
            self.env.act()

    def until(condition):
        with gevent.Timeout(60):
            while not condition():
                gevent.sleep(0.01)

    def sessions(count):
        until(lambda: requests.get(host + "/stats").json()["total_sessions"] == count)
"""


def summaries(cli):
    paths = sorted(cli.folder.glob("runs/*/summary.json"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(path.read_text()) for path in paths]


def test_the_servers_sessions_follow_the_user_count_and_a_second_run_starts_clean(cli):
    steer = """
    runner = Environment(user_classes=[Agent], host=host).create_local_runner()
    for counts in ((2, 5, 1), (3,)):
        for count in counts:
            runner.start(count, spawn_rate=100)
            sessions(count)
        runner.stop()
        sessions(0)
    """
    with serve() as server:
        assert cli.spawn(sys.executable, cli.write("steer.py", SCRIPT + steer), server.url).wait().code == 0
        assert server.stats()["ended"]["close"] == 8
    assert [(s["episodes"]["started"], s["episodes"]["incomplete"]) for s in summaries(cli)] == [(5, 5), (3, 3)]


def test_a_second_start_during_a_step_is_refused_while_the_first_completes(cli):
    steer = """
    options = get_parser().parse_args(["--rl-steps", "1", "--think-min", "2", "--think-max", "2"])
    environment = Environment(user_classes=[Agent], host=host, parsed_options=options, events=locust.events)
    runner = environment.create_local_runner()
    runner.start(2, spawn_rate=100)
    sessions(2)
    runner.start(5, spawn_rate=100)
    until(lambda: runner.state == "stopped" and environment.process_exit_code is not None)
    """
    with serve() as server:
        script = cli.spawn(sys.executable, cli.write("steer.py", SCRIPT + steer), server.url).wait()
    assert "refused: users and workers cannot change while an RL step is under way" in script.output
    assert [(s["episodes"]["started"], s["episodes"]["ok"]) for s in summaries(cli)] == [(2, 2)]


def test_a_load_test_shape_steers_a_pool(cli):
    locustfile = cli.write(
        "shaped.py",
        """
        from locust import LoadTestShape
        import requests

        from envusers.locustfiles.episodes import Agent

        class UpAndDown(LoadTestShape):
            counts = [3, 1]

            def tick(self):
                if requests.get(self.runner.environment.host + "/stats").json()["total_sessions"] == self.counts[0]:
                    self.counts.pop(0)
                return (self.counts[0], 100) if self.counts else None
        """,
    )
    run = cli.run(locustfile, *think(600))
    assert (run.summary["sessions"]["peak"], run.summary["episodes"]["incomplete"]) == (3, 3)
    assert cli.run(locustfile, "--rl-steps", 2).code == 2


def test_locusts_debugger_plays_episodes(cli):
    debug = """
    Agent.host, Agent.wait_time = sys.argv.pop(), uniform(0, 0)
    Agent.on_episode_end = lambda user: user.episode.index == 1 and sys.exit(7)
    locust.run_single_user(Agent)
    """
    with serve() as server:
        script = cli.spawn(sys.executable, cli.write("debug.py", SCRIPT + debug), server.url).wait()
    assert (script.code, script.output.count("tool_call")) == (7, 2)
