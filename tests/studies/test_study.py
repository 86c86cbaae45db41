"""What all studies share."""

import json
import signal
import subprocess
import sys

import pytest
from running import FAST, turns
from servers import serve

from envusers.core.errors import SetupError
from envusers.studies.base import Findings, conclude, run_study, study_named
from envusers.studies.launcher import Launcher
from envusers.studies.options import RunArguments, StudyOptions


def launcher_for(*words, **options):
    return Launcher("soak", StudyOptions(**options), None, RunArguments("soak", words, {"--hold": "no"}), print)


@pytest.mark.parametrize(
    ("verdict", "strict", "expected"),
    [("pass", False, "pass"), ("pass", True, "fail"), ("info", True, "fail"), ("invalid", True, "invalid")],
)
def test_the_warnings_of_runs_are_carried_up_and_strict_fails_them(verdict, strict, expected):
    outcome = conclude(Findings(verdict, "Done", [], [], {}), {"mostly_refused": "Most."}, strict=strict)
    assert (outcome["verdict"], bool(outcome["reasons"])) == (expected, expected != "pass")
    assert outcome["warnings"] == [{"code": "mostly_refused", "message": "Most."}]


def test_locusts_configuration_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    (tmp_path / "locust.conf").write_text("host = 127.0.0.1:1\nlocustfile = mine.py\nthink-max = 3\nusers = 9\n")
    launcher = launcher_for()
    assert (launcher.host, launcher.locustfile, launcher.settings.think_max) == ("127.0.0.1:1", "mine.py", 3)
    assert launcher_for(host="127.0.0.1:2").host == "127.0.0.1:2"
    (tmp_path / "locust.conf").write_text("hold = true\n")
    with pytest.raises(SetupError, match="a configuration file sets"):
        launcher_for()


@pytest.mark.parametrize(
    ("arguments", "variables"), [(["--host", ""], {}), (["--hosts", " "], {}), ([], {"LOCUST_HOST": ""})]
)
def test_an_empty_host_never_means_the_bundled_server(cli, arguments, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    study = cli.run(*arguments, command="soak")
    assert study.code == 2 and "is empty" in study.output


@pytest.mark.parametrize("words", [("--waves", 2, "awm"), ("--verify", "mine.py"), ("--csv=awm", "awm")])
def test_a_locustfile_after_the_options_is_refused_with_the_right_order(cli, words):
    study = cli.run(*words, command="soak")
    assert study.code == 2 and f"as in `envusers soak {words[-1]} ...`" in study.output


def test_a_file_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    study = study_named("check")
    with serve() as server, pytest.raises(SetupError, match="never overwritten"):
        run_study(study, study.options(host=server.url, out=str(tmp_path)))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.html", "mine")]


def test_a_study_that_cannot_start_leaves_no_directory(cli):
    study = cli.run("--no-such-option", "--sessions", 2, command="preflight")
    assert study.code == 2 and "--no-such-option" in study.output and not study.out.exists()


def test_a_closed_pipe_and_a_hangup_lose_no_result(tmp_path):
    command = [sys.executable, "-m", "envusers", "soak", "--waves", "2000", "-u", "1", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as soak:
        soak.stdout.readline()
        soak.stdout.close()
        soak.send_signal(signal.SIGHUP)
        try:
            assert (soak.wait(60), soak.stderr.read()) == (3, b"")
        finally:
            soak.kill()
    assert json.loads((tmp_path / "soak.json").read_text())["interrupted"] and (tmp_path / "report.html").exists()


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
    assert result["reasons"][0].startswith("The server went away during the trial of 10 users")
