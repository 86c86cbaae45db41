"""What all studies share, as real commands."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
from running import FAST, turns
from servers import serve, wait_for

from envusers.cli.main import main


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--host", ""], {}, "is empty"),
        (["--hosts", " "], {}, "is empty"),
        ([], {"LOCUST_HOST": ""}, "is empty"),
        (["--run-tim", 1], {}, "--run-time cannot go with check"),
        ([], {"LOCUST_HOLD": "1"}, "--hold, which a LOCUST_ variable or a file sets, cannot go"),
        (["--no-such-option"], {}, "unknown option --no-such-option"),
    ],
)
def test_a_study_that_cannot_start_says_why_and_leaves_no_directory(cli, arguments, variables, words, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    study = cli.run(*arguments, command="check")
    assert study.code == 2 and words in study.output and not study.out.exists()


def test_a_file_in_the_way_is_left_alone(tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    assert main(["check", "--out", str(tmp_path)]) == 2 and "never overwritten" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.html", "mine")]


def test_a_pipe_is_read_once_and_the_runs_share_one_chart_library(cli):
    command = f"""{sys.executable} -m envusers check --out out --reset-data <(echo '{{"scenario": "piped"}}')"""
    assert cli.spawn("bash", "-c", command).wait().code == 0
    assert json.loads((cli.folder / "out/episode/episodes.jsonl").read_text())["scenario"] == "piped"
    assert sum(path.stat().st_size for path in cli.folder.glob("out/**/*")) < 6e6


def test_a_closed_pipe_and_a_hangup_lose_no_result(tmp_path):
    command = [sys.executable, "-m", "envusers", "check", "--idle", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as study:
        study.stdout.readline()
        study.stdout.close()
        study.send_signal(signal.SIGHUP)
        try:
            assert (study.wait(60), study.stderr.read()) == (3, b"")
        finally:
            study.kill()
    assert json.loads((tmp_path / "check.json").read_text())["interrupted"] and (tmp_path / "report.html").exists()


def test_a_killed_study_keeps_what_it_found_and_leaves_no_process(cli):
    study = cli.start("--idle", command="check", prefix=["env"])
    wait_for(
        lambda: (
            (study.out / "idle/run.json").exists() and json.loads((study.out / "check.json").read_text())["sessions"]
        ),
        timeout_s=60,
    )
    tree = psutil.Process(study.pid).children(recursive=True)
    study.process.kill()
    wait_for(lambda: not any(map(is_alive, tree)), timeout_s=30)
    saved = json.loads((study.out / "check.json").read_text())
    assert (saved["verdict"], saved["episode"]["verdict"]) == ("invalid", "pass")
    assert main(["report", str(study.out)]) == 0 and "was killed" in (study.out / "report.html").read_text()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_server_that_goes_away_is_named(cli, tmp_path):
    # The server is killed in the second trial, which is the first to play a tenth episode.
    source = """
        import os, signal
        from envusers import OpenEnvUser, task
        class U(OpenEnvUser):
            @task
            def act(self):
                if self.episode.index == 9:
                    os.kill({pid}, signal.SIGKILL)
                self.env.act()
    """
    with serve() as server:
        file = cli.write("crash.py", source.format(pid=server.process.pid))
        sizes = ("--start", 5, "--max-users", 20)
        study = cli.run(file, "--host", server.url, *sizes, *turns(2), *FAST, command="capacity")
    result = json.loads((study.out / "capacity.json").read_text())
    assert (study.code, result["limit"], result["replicas"]) == (1, "crash", None)
    assert result["reasons"][0].startswith(f"The server went away during the trial of {result['trials'][1]['users']} ")
