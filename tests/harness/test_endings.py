"""However a run ends, its summary is whole, its totals are the server's, and nothing is left running."""

import os
import signal

import psutil
import pytest
from running import FAST, free_port, think, turns
from servers import alive, serve, wait_for

TWO_WORKERS = ("--processes", 2)


def family(run):
    return psutil.Process(run.pid).children(recursive=True)


def workers(run):
    master = psutil.Process(run.pid)
    return [child for child in master.children() if child.cmdline() == master.cmdline()]


@pytest.mark.parametrize(
    ("number", "options", "whole_group"),
    [
        (signal.SIGINT, (), False),
        (signal.SIGTERM, ("--ws-engine", "websockets"), False),
        (signal.SIGINT, TWO_WORKERS, True),
        (signal.SIGTERM, TWO_WORKERS, True),
        (signal.SIGINT, TWO_WORKERS, False),
    ],
)
def test_totals_equal_the_servers_own_after_a_signal(cli, number, options, whole_group):
    with serve("--tool-delay", 0.02) as server:
        load = ("--host", server.url, "-u", 30, "-t", 120, *FAST)
        run = cli.start(*load, "--verbose", "--csv", "stats", *options, cold=whole_group)
        run.wait_for_row(lambda row: row["episodes"]["ok"] > 30)
        processes = family(run)
        (run.send_to_group if whole_group else run.send)(number)
        run.wait()
        wait_for(lambda: not any(map(alive, processes)) and server.stats()["total_sessions"] == 0)
        stats = server.stats()
    summary = run.summary
    assert (run.code, summary["verdict"]) == (0, "pass")
    for op in ("reset", "list_tools", "tool_call", "state", "done", "close"):
        assert summary["ops"][op]["count"] == stats["served"][op]
    assert stats["ended"]["close"] == stats["sessions_opened"]
    assert summary["episodes"]["started"] == len(run.episodes)
    assert 0 < summary["episodes"]["incomplete"] <= 30
    [locust_row] = [
        line.split()
        for line in run.output.splitlines()
        if line.startswith("WS") and "(0.00%)" in line and "tool_call" in line
    ]
    assert int(locust_row[2]) == stats["served"]["tool_call"]
    assert run.output.count("Verdict: PASS") == 1


@pytest.mark.parametrize(
    ("number", "options"), [(signal.SIGINT, ()), (signal.SIGKILL, ()), (signal.SIGKILL, TWO_WORKERS)]
)
def test_no_server_or_child_outlives_the_run(cli, number, options):
    run = cli.start("-u", 4, *think(60), "--fixture", "--isolation process", *options, cold=True)
    run.wait_for_row(lambda row: (row["server"].get("children") or 0) >= 5)
    processes = family(run)
    run.send(number)
    run.wait()
    wait_for(lambda: not any(map(alive, processes)))


def test_a_killed_session_child_fails_its_episode(cli):
    with serve("--isolation", "process") as server:
        run = cli.start("--host", server.url, "-u", 3, *think(0.1), *turns(10**6))
        run.wait_for_row(lambda row: row["sessions"] == 3)
        next(
            child for child in psutil.Process(server.process.pid).children(recursive=True) if not child.children()
        ).kill()
        run.wait_for_row(lambda row: row["episodes"]["failed"])
        run.send(signal.SIGINT)
        run.wait()
    assert (run.code, run.summary["failures"]["server_error"], run.summary["episodes"]["incomplete"]) == (1, 1, 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_worker_that_is_lost_mid_step_makes_the_run_invalid(cli, number):
    run = cli.start("-u", 8, "--rl-steps", 50, *think(1), *turns(4), *TWO_WORKERS, cold=number == signal.SIGKILL)
    run.wait_for_row(lambda row: row["sessions"] == 8)
    processes = family(run)
    workers(run)[0].send_signal(number)
    run.wait()
    episodes = run.summary["episodes"]
    assert (run.code, episodes["incomplete"], episodes["failed"]) == (3, 4, 0)
    assert episodes["started"] == episodes["ok"] + 4 == len(run.episodes)
    assert "was lost" in run.summary["reasons"][0]
    wait_for(lambda: not any(map(alive, processes)))


def test_the_master_exits_when_its_last_worker_dies(cli):
    run = cli.start("-u", 2, "--episodes", 10, *think(60), "--processes", 1)
    run.wait_for_row(lambda row: row["sessions"] == 2)
    workers(run)[0].kill()
    assert (run.wait().code, run.summary["episodes"]["incomplete"]) == (3, 2)


def test_a_server_killed_mid_step_fails_every_episode_at_once(cli):
    with serve() as server:
        run = cli.start("--host", server.url, "-u", 8, *think(600), *TWO_WORKERS)
        wait_for(lambda: server.stats()["served"]["list_tools"] == 8, timeout_s=60)
        server.process.kill()
        run.wait()
    assert (run.code, run.summary["failures"]["disconnected"]) == (1, 8)


@pytest.mark.parametrize(("name", "env"), [("episodes", "tools"), ("mcp_tools", "mcp")])
def test_a_pool_backs_off_from_a_dead_server_and_finds_it_again_after_a_restart(cli, name, env):
    with serve("--env", env, "--port", free_port()) as server:
        options = ("--host", server.url, "--mcp-dialect", "handshake")
        run = cli.start(name, *options, "-u", 2, "-t", 120, *think(0.05), *turns(2))
        run.wait_for_row(lambda row: row["episodes"]["ok"])
        server.process.kill()
    run.wait_for_row(lambda row: row["episodes"]["failed"] >= 12)
    dead = run.rows[-1]
    with serve("--env", env, "--port", server.port):
        run.wait_for_row(lambda row: row["episodes"]["ok"] > dead["episodes"]["ok"])
        run.send(signal.SIGTERM)
        run.wait()
    starts = [e["start_s"] for e in run.episodes if e["failure"] and e["failure"]["kind"] == "connect"]
    # Two users, each pausing at least 25 ms, then 50, and so on up to half a second.
    assert len(starts) <= 2 * (6 + (max(starts) - min(starts)) / 0.5)
    assert run.code == 1


def test_stopping_is_bounded_when_the_server_no_longer_answers(cli):
    with serve() as server:
        run = cli.start("--host", server.url, "-u", 3, *think(0.05), *turns(10**6))
        run.wait_for_row(lambda row: row["turns"])
        os.kill(server.process.pid, signal.SIGSTOP)
        run.send(signal.SIGINT)
        run.wait(timeout_s=30)
        server.process.kill()
    assert run.summary["episodes"]["incomplete"] == 3


def test_stop_timeout_lets_the_turn_under_way_finish(cli):
    run = cli.run("benchmark", "--wait", 4, "-t", 1, "--stop-timeout", 30, *turns(5))
    steps = run.summary["ops"]["step"]
    assert (steps["count"], steps["unanswered"], run.summary["episodes"]["incomplete"]) == (1, 0, 1)


def test_a_repeated_signal_ends_a_run_whose_user_will_not_stop(cli):
    locustfile = cli.write(
        "stuck.py",
        """
        from envusers.harness import signals
        from envusers.locustfiles import episodes
        import gevent

        signals._IGNORE_REPEATS_S /= 50

        class Stuck(episodes.Agent):
            def on_stop(self):
                print("stopping")
                gevent.sleep(600)
        """,
    )
    run = cli.start(locustfile, *think(600), cold=True)
    run.wait_for_row(lambda row: row["sessions"])
    processes = family(run)
    run.send(signal.SIGINT)
    run.wait_for_output("stopping")
    wait_for(lambda: run.send(signal.SIGINT) or run.code is not None)
    assert run.wait().code == 130
    wait_for(lambda: not any(map(alive, processes)))


def test_locusts_csv_writer_does_not_fail_during_a_slow_exit(cli):
    source = """
        import atexit, time
        from envusers.locustfiles.benchmark import *

        # This lasts longer than the second between two writes.
        atexit.register(time.sleep, 1.2)
    """
    run = cli.run(cli.write("slow_exit.py", source), "-u", 1, *FAST, *turns(1), "--csv", "stats")
    assert run.code == 0
    assert "Aggregated" in (cli.folder / "stats_stats.csv").read_text()
