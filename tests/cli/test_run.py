"""`envusers run` and bare `locust`: the plan, the summary, the exit codes and the run directory."""

import json
import os
import subprocess
import sys

import pytest
from envusers.server_fixture.main import main as serve_main
from running import FAST, ROOT, free_port, think, turns
from servers import serve

from envusers.cli.main import main
from envusers.core.errors import SetupError
from envusers.suite.experiments import load_suites


def test_bare_locust_in_the_checkout_plays_one_step_of_2000_sessions(cli):
    out = cli.folder / "out"
    options = ("--headless", "-u", 2000, "--hold", *think(0.5), *turns(2), "--out", out)
    run = cli.spawn(sys.executable, "-m", "locust", *options, cwd=ROOT).wait()
    run.out = out
    summary = run.summary
    assert (run.code, summary["format"], summary["verdict"], summary["reasons"]) == (0, 1, "pass", [])
    assert summary["episodes"] == {"started": 2000, "ok": 2000, "failed": 0, "aborted": 0, "incomplete": 0}
    assert (summary["sessions"]["peak"], summary["turns"]["count"]) == (2000, 4000)
    assert summary["rl_steps"][0]["ideal_s"] == 1
    assert not [note for note in summary["notes"] if "Linux" in note]
    assert set(summary["ops"]["reset"]["ms"]) == {"min", "p50", "p90", "p95", "p99", "max", "mean"}
    assert summary["server"]["rss_peak_bytes"] >= summary["server"]["pss_peak_bytes"] > 50e6
    assert all(summary["generator"][key] > 0 for key in ("lag_p99_ms", "cpu_s", "rss_peak_bytes"))
    order = [run.output.index(text) for text in ("1 RL step of 2,000 episodes", "server PSS (MB)", "Verdict: PASS")]
    assert order == sorted(order)
    assert {path.name for path in out.iterdir()} == {
        *("run.json", "summary.json", "histograms.json", "timeseries.jsonl", "episodes.jsonl", "report.html")
    }


def test_a_local_server_is_found_by_its_port_with_all_its_workers_and_thresholds_decide(cli):
    with serve("--workers", 2, "--tool-delay", 0.05, "--session-memory", "10MB") as server:
        thresholds = ("--threshold", "tool_call.p(50)<10ms", "--threshold", "server.pss_peak>100MB")
        run = cli.run("--url", f"localhost:{server.port}/", "-u", 10, *think(1), *turns(2), *thresholds)
    assert [threshold["passed"] for threshold in run.summary["thresholds"]] == [False, True]
    assert (run.code, run.summary["episodes"]["failed"], run.rows[0]["server"]["processes"] >= 2) == (1, 0, True)
    assert all(
        word in run.output for word in ("resets 10", "in flight", "server sessions 10", "children", "CPU", "memory")
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--host", "127.0.0.1:{port}"), "Connection refused"),
        (("--threshold", "rset.p95<2s", "--processes", 2), "did you mean 'reset.p95'"),
        (("--host", ""), "--host is empty"),
        (("--usrs", 3), "envusers: unknown option --usrs; did you mean '--users'?"),
        (("--reset-stats",), "--reset-stats would clear"),
        (("--reset-data", "missing.csv"), "missing.csv"),
        (("--fixture", "--nonsense"), "--nonsense"),
        (("-u", 5, "--group-size", 4), "start 8"),
        (("--server-pid", 2**31 - 1), "no such process"),
        (("--monitor-url", "127.0.0.1:{port}"), "--monitor-url"),
    ],
)
def test_a_run_that_cannot_start_says_why_in_one_line(cli, options, words):
    run = cli.run(*(str(option).format(port=free_port()) for option in options))
    [line] = [line for line in run.output.splitlines() if "/INFO/" not in line]
    assert (run.code, words in line, run.out.exists()) == (2, True, False)


def test_a_misspelt_locustfile_is_named(capsys):
    assert main(["run", "awn"]) == 2
    assert "did you mean 'awm'" in capsys.readouterr().err


def test_the_locustfile_may_follow_the_options_or_come_from_the_configuration(cli):
    cli.write("mine.py", "from locust import User\nclass Mine(User):\n    pass\n")
    cli.write("my.conf", "locustfile = mine.py")
    late, configured, unknown = [
        cli.start(*options)
        for options in (
            ("--csv", "awm", "-u", 5, "awm", "--list"),
            ("--config", "my.conf", "--list"),
            ("awm", "Nobody"),
        )
    ]
    assert "AwmAgent" in late.wait().output and "Mine" in configured.wait().output
    assert unknown.wait().code == 2


def test_the_file_limit_is_raised_and_must_suffice(cli):
    def limited(limit):
        return cli.start(
            "-u", 300, "--hold", *FAST, *turns(1), prefix=("sh", "-c", f'ulimit {limit} && exec "$@"', "sh")
        ).wait()

    assert limited("-Sn 128").summary["sessions"]["peak"] == 300
    refused = limited("-n 128")
    assert (refused.code, "ulimit -Hn" in refused.output, "--processes 5" in refused.output) == (2, True, True)


def test_a_run_never_overwrites_another(cli):
    first = cli.run(*FAST)
    before = (first.out / "summary.json").read_bytes()
    second = cli.command("run", *FAST, "--out", first.out).wait()
    assert (second.code, "never overwritten" in second.output) == (2, True)
    assert (first.out / "summary.json").read_bytes() == before
    unwritable = cli.command("run", "--out", first.out / "summary.json" / "below").wait()
    assert (unwritable.code, "cannot write" in unwritable.output) == (2, True)


def test_a_full_disk_is_a_clear_error_and_the_results_are_still_printed(cli):
    disk = cli.folder / "disk"
    disk.mkdir()
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    mounted = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k none disk && exec "$@"', "sh")
    run = cli.command("run", "--episodes", 400, "-u", 20, *FAST, *turns(1), "--out", "disk/run", prefix=mounted).wait()
    assert (run.code, "No space left on device" in run.words, "400 ok" in run.words) == (3, True, True)


def test_locusts_json_output_stays_json_and_config_files_work(cli):
    cli.write("locust.conf", "think-max = 0\nmax-turns = 1\nusers = 3\nhold = true\n")
    command = [sys.executable, "-m", "envusers", "run", "--json", "--max-lag-ms", "0"]
    rows = json.loads(subprocess.run(command, cwd=cli.folder, capture_output=True, check=True).stdout)
    assert {row["name"]: row["num_requests"] for row in rows}["tool_call"] == 3


def test_without_linuxs_features_a_run_works_and_says_what_it_lacks(cli):
    cli.write(
        "sitecustomize.py",
        """
        import psutil
        from envusers.transport import kernel

        psutil.LINUX = kernel.HAS_TIMESTAMPS = False
        """,
    )
    with serve() as server:
        run = cli.run("--host", server.url, *FAST, env={"PYTHONPATH": str(cli.folder)}, cold=True)
    summary = run.summary
    assert (run.code, summary["ops"]["reset"]["clock"], summary["server"]["pss_peak_bytes"]) == (0, "timer", None)
    assert summary["server"]["rss_peak_bytes"] > 0
    assert all(words in run.words for words in ("Latency was timed by the generator", "PSS was not measured"))


def test_help_shows_our_options(cli):
    output = cli.command("run", "--help", cold=True).wait().output
    assert all(option in output for option in ("--reset-concurrency", "--scale", "--threshold", "--web"))


def test_on_windows_what_needs_posix_is_refused_with_a_remedy(cli, monkeypatch, capsys):
    suite = cli.write("a_tests.yaml", "a: {server: 'envusers serve --port {port}'}")
    monkeypatch.setattr(sys, "platform", "win32")
    assert serve_main([]) == 2
    assert "start it in WSL or on another machine" in capsys.readouterr().err
    with pytest.raises(SetupError, match="start the server yourself"):
        load_suites([str(suite)])


def test_a_configured_copy_of_the_default_locustfile_leaves_the_choice_open(cli):
    """That is what a checkout's configuration names after `pip install .`."""
    cli.write("copy_of_default.py", (ROOT / "locustfiles/episodes.py").read_text())
    cli.write("locust.conf", "locustfile = copy_of_default.py\n")
    cli.write("reward.py", "def score(answer):\n    return 1.0\n")
    run = cli.run("--env", "reward.py:score", "--reset-data", '{"answer": "4"}', "--think-max", 0)
    assert (run.code, run.summary["episodes"]["ok"]) == (0, 1)
