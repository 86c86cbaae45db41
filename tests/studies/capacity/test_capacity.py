import contextlib
import json
import signal

import pytest
from released_keys import assert_has_released_keys
from running import FAST, WARM, think, turns

from envusers.cli.main import main
from envusers.studies.capacity.cost import session_cost
from envusers.studies.capacity.limit import diagnose
from envusers.studies.capacity.log import TrialLog
from envusers.studies.capacity.runs import Runs
from envusers.studies.capacity.search import Trial
from envusers.studies.capacity.trials import Search
from envusers.studies.context import Context

SHORT_EPISODES = (*turns(1), *FAST)
PATIENT = ("--threshold", "episodes.fail_ratio==0")


def capacity(cli, *arguments):
    process = cli.run(*arguments, command="capacity")
    return process, json.loads((process.out / "capacity.json").read_text())


@contextlib.contextmanager
def searching(out, users, server, *arguments, max_memory=None):
    """For one part of a search, without the runs around it."""
    spec = WARM.parse(["--max-turns", "1", *map(str, arguments)], {"fixture": server})
    context, log = Context(spec, WARM, print, 150), TrialLog()
    context.directory = context.whole.directory = out
    with context.serving(users):
        yield Search(Runs(context, max_memory, log)), log


def test_a_session_cap_is_found_exactly(cli):
    sizes = ("--start", 40, "--max-users", 40, "--target", 100)
    process, result = capacity(cli, *sizes, *SHORT_EPISODES, *PATIENT, "--fixture", "--max-sessions 30")
    assert (process.code, result["format"], result["max_sessions"], result["limit"]) == (0, 1, 30, "session_cap")
    assert result["confirmed"] and result["replicas"] == 4 and result["reset_rate"]["per_second"] > 0
    assert process.output.strip().endswith(result["answer"][-1])
    assert "30 sessions" in (process.out / "report.html").read_text()
    assert_has_released_keys("capacity.json", result)


def test_a_blocked_loop_is_named(cli):
    # A threshold that timing cannot move keeps the search short.
    sizes = ("--start", 2, "--max-users", 2, "--threshold", "sessions.peak<2")
    # In short episodes, the two users would do most of their waiting while they connect and reset.
    process, result = capacity(cli, *sizes, *turns(8), *FAST, "--fixture", "--wait-mode blocking --tool-delay 60ms")
    assert (process.code, result["max_sessions"], result["limit"]) == (0, 1, "blocked_loop")
    assert result["hot_lines"][0]["state"] == "blocking_loop"
    assert "server_fixture" in result["hot_lines"][0]["file"]


@pytest.mark.parametrize(
    ("server", "users", "limit"),
    [("--wait-mode thread --tool-delay 200ms", 96, "worker_pool"), ("--wait-mode cpu --tool-delay 20ms", 8, "cpu")],
)
def test_a_pool_and_a_cpu_limit_are_told_from_a_blocked_loop(server, users, limit, tmp_path):
    with searching(tmp_path, users, server) as (search, _):
        search.measure_baseline()
        seen = search.saturate(users)
    # A server that other processes leave less than a third of a core cannot show that it would fill one.
    starved = limit == "cpu" and seen.machine_cpu_percent >= 90 and seen.cpu_percent < 33
    assert diagnose(seen)[0] in ((limit, "unknown") if starved else (limit,)), seen


def test_a_healthy_server_is_given_no_limit_and_is_sized_by_its_cost(cli):
    server = ("--fixture", "--session-memory 30MB", "--replica-memory", "1GB", "--target", 1000)
    process, result = capacity(cli, "--max-users", 4, *turns(1), *think(0.3), *server)
    assert (process.code, result["max_sessions"], result["limit"], result["at_least"]) == (0, 4, "not_reached", True)
    assert f"A trial passes with no failed episode and {result['thresholds'][0]}" in process.output
    assert result["session_cost"]["memory_bytes"] == pytest.approx(30e6, rel=0.15)
    assert result["sizing"]["bounds"]["memory"]["sessions"] in range(18, 26)
    assert result["warnings"] == []


def test_cpu_time_includes_that_of_children_that_have_exited(tmp_path):
    with searching(tmp_path, 2, "--isolation process --episode-cpu 300ms", *FAST) as (search, log):
        log.trials.append(Trial(2, "pass"))
        search.search(2, 2)
    assert session_cost(log.cost)["cpu_s"] == pytest.approx(0.3, rel=0.25)


def test_no_trial_takes_the_server_past_its_memory(cli):
    server = ("--fixture", "--session-memory 20MB", "--max-memory", "100MB")
    _, result = capacity(cli, "--start", 2, "--max-users", 50, *turns(1), *think(1.2), *PATIENT, *server)
    assert result["limit"] == "memory"
    assert max(trial["users"] for trial in result["trials"]) <= 4


def test_a_trial_that_goes_past_the_memory_is_stopped(tmp_path):
    server = "--session-memory 100MB"
    with searching(tmp_path, 3, server, "--think", "uniform:600,600", max_memory=250e6) as (search, log):
        log.trials += [Trial(2, "pass")] * 2
        search.search(3, 3)
    assert [(row["users"], row["outcome"]) for row in log.rows] == [(3, "memory")]


def test_an_invalid_trial_is_never_the_servers_limit(cli):
    process, result = capacity(cli, "--max-users", 1, *turns(1), *think(0.3), "--max-lag-ms", 0.000001)
    assert (process.code, result["max_sessions"], result["limit"]) == (3, None, "generator")


def test_sigterm_leaves_what_is_known_and_no_secret(cli):
    secret = ("--reset-data", '{"scenario": "missing-hunter22", "api_key": "hunter22"}')
    process = cli.start("--max-users", 4, *SHORT_EPISODES, *secret, command="capacity")
    process.wait_for_output("envusers capacity: up to")
    process.send(signal.SIGTERM)
    assert process.wait().code == 3
    assert json.loads((process.out / "capacity.json").read_text())["interrupted"]
    assert not [path for path in process.out.rglob("*.*") if b"hunter22" in path.read_bytes()]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-u", "5"], "--users cannot go with capacity: the search chooses it"),
        (["-t5s"], "--run-time cannot go with capacity"),
        (["--threshold", "rset.p95<1s"], "did you mean 'reset.p95'"),
        (["--min-turns", "9", "--max-turns", "2"], "swap them"),
        (["--host", "127.0.0.1:1", "--fixture", "--zombies"], "--fixture is for the bundled server"),
    ],
)
def test_mistakes_are_refused_before_any_run(arguments, words, capsys, tmp_path):
    assert main(["capacity", "--max-users", "9", "--out", str(tmp_path / "out"), *arguments]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
