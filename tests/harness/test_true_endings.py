"""No fault of the server, ending of a locustfile or way of stopping gives a false pass or loses the results."""

import os
import random
import signal

import pytest
from running import FAST, turns
from servers import serve

LOCUSTFILE = """
    import os, sys, threading
    import gevent
    import numpy
    from locust import events
    from locust.exception import StopTest, StopUser
    from envusers import OpenEnvUser, task

    class Player(OpenEnvUser):
        @task
        def play(self):
            try:
                self.env.act()
            finally:
                if self.episode.index >= 5:
                    runner = self.environment.runner
                    {ending}
"""
# Each ending has the verdict that it gives on a healthy server.
ENDINGS = {
    "pass": "pass",
    "self.episode.reward = numpy.float32(0.5); self.episode.measure('m', numpy.mean([1, 2]))": "pass",
    "runner.quit()": "pass",
    "runner.stop()": "pass",
    "events.request.add_listener(lambda **_: runner.quit())": "pass",
    "events.quitting.add_listener(lambda environment: setattr(environment, 'process_exit_code', 0))": "pass",
    "raise StopUser": "invalid",
    "raise StopTest": "invalid",
    "sys.exit()": "invalid",
    "gevent.spawn(lambda: sys.exit(0)).join()": "invalid",
    "events.test_stopping.add_listener(lambda **_: sys.exit(0))": "invalid",
    "events.test_stop.add_listener(lambda **_: sys.exit(0))": "pass",
    "gevent.spawn(lambda: 1 / 0).join()": "fail",
    "self._episode_runner.run._outbox._sender.kill(ZeroDivisionError)": "invalid",
    "os._exit(0)": "invalid",
    "thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()": "fail",
}
FAULTS = ["", "--error-rate 0.2", "--error-rate 1", "--disconnect-rate 0.2", "--malformed-rate 0.2"]
STOPS = ["episodes", "time", signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
EXIT_CODES = {"pass": 0, "fail": 1, "invalid": 3}


def cases(rounds):
    """In each round every ending meets one fault, one stop and one number of workers, drawn from a fixed seed."""
    rng = random.Random(13)
    for _ in range(rounds):
        for ending in ENDINGS:
            yield ending, rng.choice(["", *FAULTS]), rng.choice(STOPS), rng.random() < 0.15


@pytest.mark.parametrize(
    ("ending", "fault", "stop", "distributed"), list(cases(int(os.environ.get("ENVUSERS_TEST_ROUNDS", 1))))
)
def test_every_ending_has_whole_results_and_a_true_exit_code(cli, ending, fault, stop, distributed):
    locustfile = cli.write("player.py", LOCUSTFILE.format(ending=ending))
    limit = {"episodes": ("--episodes", 20), "time": ("-t", 1)}.get(stop, ("-t", 120))
    workers = ("--processes", 2) * distributed
    with serve(*fault.split(), "--tool-delay", 0.005) as server:
        run = cli.start(locustfile, "--host", server.url, "-u", 4, *FAST, *turns(2), *limit, *workers)
        if isinstance(stop, signal.Signals):
            run.wait_for_row(lambda row: row["episodes"]["started"] > 9 or (run.out / "summary.json").exists())
            if not (run.out / "summary.json").exists():
                run.send(stop)
        run.wait(timeout_s=50, traceback=True)
        served = server.stats()["served"]
    summary, episodes = run.summary, run.episodes
    assert run.code == EXIT_CODES[summary["verdict"]]
    assert (run.out / "report.html").exists()
    assert summary["episodes"]["started"] == len(episodes)
    assert summary["ops"]["tool_call"]["count"] == served["tool_call"]
    if any(calls["failed"] for calls in summary["ops"].values()):
        assert run.code != 0
    elif not distributed:
        assert summary["verdict"] == ENDINGS[ending]


@pytest.mark.parametrize("task", ["async def play(self): self.env.act()", "def play(self): yield self.env.act()"])
def test_a_task_whose_code_would_never_run_is_refused(cli, task):
    source = f"from envusers import OpenEnvUser, task\nclass Player(OpenEnvUser):\n    @task\n    {task}\n"
    run = cli.run(cli.write("player.py", source))
    assert run.code == 2
    assert "play" in run.output


@pytest.mark.parametrize("leave", ["sys.exit()", "os._exit(0)"])
def test_a_locustfile_that_exits_with_0_before_the_run_is_no_pass(cli, leave):
    run = cli.run(cli.write("player.py", f"import os, sys\n{leave}\n"))
    assert run.code == 2
    assert "before the run began" in run.output


def test_an_outage_fails_the_run_whatever_the_failure_ratio(cli):
    with serve() as server:
        run = cli.start("--host", server.url, "-u", 4, "-t", 120, *FAST, "--threshold", "episodes.fail_ratio<50%")
        run.wait_for_row(lambda row: row["episodes"]["ok"] > 100)
        server.process.kill()
        run.wait_for_row(lambda row: row["episodes"]["failed"])
        run.send(signal.SIGHUP)
        run.wait()
    summary = run.summary
    assert (run.code, summary["thresholds"][0]["passed"]) == (1, True)
    assert f"from {summary['outages'][0]['from_s']:,.1f} s into the run to its end" in summary["reasons"][0]
    assert "stopped_early" in [warning["code"] for warning in summary["warnings"]]


@pytest.mark.parametrize(("waiver", "code", "badge"), [((), 1, "FAIL"), (("--waive", "exit_code_set"), 0, "PASS")])
def test_an_exit_code_that_a_listener_sets_is_the_verdict_everywhere(cli, waiver, code, badge):
    ending = "events.quitting.add_listener(lambda environment: setattr(environment, 'process_exit_code', 1))"
    run = cli.run(cli.write("player.py", LOCUSTFILE.format(ending=ending)), "-u", 6, *FAST, *turns(1), *waiver)
    assert (run.code, run.summary["verdict"]) == (code, badge.lower())
    assert [each["code"] for each in run.summary["findings"]] == ["exit_code_set"]
    assert f"Verdict: {badge}" in run.output and f'"badge">{badge}' in (run.out / "report.html").read_text()
