import json
import signal
import sys
from xml.etree import ElementTree

import psutil
import pytest
from released_keys import assert_has_released_keys
from servers import alive, wait_for

from envusers.core.findings import finding
from envusers.suite.results import Attempt, ExperimentResult, as_junit, exit_code

QUICK = "users: 2, min-turns: 1, max-turns: 1, think-min: 0, think-max: 0"
SECRET = "hunter2hunter2"


def test_only_failed_experiments_repeat_and_every_attempt_is_recorded(cli, tmp_path):
    (tmp_path / "sub").mkdir()
    cli.write("sub/rows.csv", "scenario,task_idx\nshop,3\n")
    cli.write(
        "sub/flaky.py",
        """
        from pathlib import Path
        from envusers import EnvFailure, OpenEnvUser, task

        class Flaky(OpenEnvUser):
            @task
            def fail_once(self):
                self.env.act()
                if not Path("failed").exists():
                    Path("failed").touch()
                    raise EnvFailure("server_error", "<b>bad\\uffff</b> " + self.episode.reset_data["api_key"])
        """,
    )
    cli.write(
        "sub/a_tests.yaml",
        f"""
        ../../started:
          server: [envusers, serve, --port, {{port}}]
          options: {{{QUICK}, reset-data: rows.csv}}
          stop: {{timesteps_total: 20, time_total_s: 60}}
          retries: 3
        flaky:
          run: flaky.py
          options: {{{QUICK}, reset-data: {{api_key: {SECRET}}}}}
          retries: 1
        no-server:
          server: [{sys.executable}, -c, "exit('no licence')", "{{port}}"]
        """,
    )
    suite = cli.run("sub", "--junit", "ci/junit.xml", command="suite", env={"TEST_OUTPUT_JSON": "ci/results.json"})
    assert suite.code == 2
    results = json.loads((tmp_path / "ci/results.json").read_text())
    assert results["passed"] == ["../../started", "flaky"]
    assert results["failures"] == {"flaky": 1, "no-server": 1}
    assert results["trial_states"] == {"TERMINATED": 3, "ERROR": 1}
    assert results["time_taken"] > 0 and results["last_update"] > 0
    assert_has_released_keys("suite.json", results)
    started = json.loads((suite.out / "01-started/attempt-1/summary.json").read_text())
    assert started["turns"]["count"] >= 20 and started["server"]["rss_peak_bytes"]
    assert "no licence" in (suite.out / "03-no-server/attempt-1/server.log").read_text()
    junit = ElementTree.parse(tmp_path / "ci/junit.xml").getroot()
    assert (junit.get("tests"), junit.get("failures"), junit.get("errors")) == ("3", "0", "1")
    assert "<b>bad" in junit.find(".//testcase[@name='flaky']/system-out").text
    assert SECRET not in json.dumps(results) + ElementTree.tostring(junit, "unicode") + suite.output


def test_an_experiment_that_is_worse_than_its_baseline_fails(cli):
    options = QUICK.replace("users: 2", "users: 16")
    before = cli.run(cli.write("a.yaml", f"old: {{options: {{{options}}}}}"), command="suite")
    cli.write("a.yaml", f"old: {{options: {{{options}, fixture: --tool-delay 1}}}}\nnew: {{options: {{{QUICK}}}}}")
    after = cli.run("a.yaml", "--baseline", before.out, command="suite")
    findings = json.loads((after.out / "suite.json").read_text())["findings"]
    assert [(each["code"], each["run"]) for each in findings] == [
        ("slower", "01-old/attempt-1"),
        ("no_baseline", "02-new/attempt-1"),
    ]
    assert after.code == 1 and (after.out / "01-old/attempt-1/compare.html").exists()


def test_sigterm_keeps_the_results_and_ends_the_servers_whole_group(cli, tmp_path):
    cli.write(
        "serve.sh", '(trap "" TERM; exec sleep 2) & echo $! > helper; envusers serve --port $1 & echo $! > pid; wait'
    )
    cli.write(
        "a.yaml",
        f"""
        too-slow: {{options: {{{QUICK}}}, thresholds: reset.p95<0ms}}
        endless: {{server: "sh serve.sh {{port}}", options: {{run-time: 5m}}}}
        never: {{}}
        """,
    )
    suite = cli.start("a.yaml", command="suite")
    wait_for((suite.out / "02-endless/attempt-1/run.json").exists, timeout_s=60)
    pids = [int((tmp_path / name).read_text()) for name in ("pid", "helper")]
    started = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    suite.send(signal.SIGTERM)
    assert suite.wait().code == 130
    wait_for(lambda: not any(map(alive, started)))
    results = json.loads((suite.out / "suite.json").read_text())
    assert [each["verdict"] for each in results["experiments"]] == ["fail", "interrupted", "not run"]
    junit = ElementTree.parse(suite.out / "junit.xml").getroot()
    assert (junit.get("failures"), junit.get("errors")) == ("1", "2")


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [([["pass"], ["fail", "pass"]], 0), ([["fail"], ["pass"]], 1), ([["fail"], ["invalid"]], 3), ([["pass"], []], 3)],
)
def test_the_last_attempts_decide_the_exit_code(verdicts, code):
    results = [
        ExperimentResult("a", "f", [Attempt(verdict, [], "d", 0, None) for verdict in each]) for each in verdicts
    ]
    assert exit_code(results) == code


def test_any_text_stays_valid_xml():
    text = "\0\x1b]]><&\ud800\ufffe"
    root = ElementTree.fromstring(as_junit([ExperimentResult(text, text, [Attempt("fail", [text], "d", 0, None)])]))
    assert root.find(".//failure").text.strip() == "]]><&"


def test_junit_shows_the_warnings_of_a_pass():
    warnings = [finding("mostly_refused", "Look."), finding("reward_shift", "Look again.")]
    case = ElementTree.fromstring(
        as_junit([ExperimentResult("a", "f", [Attempt("pass", [], "d", 0, None, warnings, warnings)])])
    )[0][0]
    assert [child.tag for child in case] == ["properties", "system-out"]
    assert case.find(".//property[@name='verdict']").get("value") == "PASS with 2 warnings"
    assert case.findtext("system-out").startswith("d: PASS with 2 warnings. Warning (mostly_refused): Look.")
