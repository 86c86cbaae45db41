"""Parsing options and playing runs in forks of the warm process."""

import json
import os
import signal

import pytest
from running import FAST
from servers import serve

from envusers.core.errors import SetupError


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOCUST_MAX_LAG_MS", "0")


def test_options_mean_what_they_do_in_a_run(warm, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("from envusers.locustfiles.awm import *")
    (tmp_path / "locust.conf").write_text("host = first\nlocustfile = mine.py\nthink-max = 3\nseed = 1\n")
    monkeypatch.setenv("LOCUST_HOLD", "0")
    monkeypatch.setenv("LOCUST_THRESHOLD", "[reset.p95<2s, step.p50<1s]")
    spec = warm.parse(["--think-mi", "2", "--seed=5", "--run-tim", "1m"])
    settings = spec.settings
    assert (spec.host, spec.locustfile, spec.run_time_s) == ("first", "mine.py", 60)
    assert (settings.think_min, settings.think_max, settings.seed, settings.hold) == (2, 3, 5, False)
    assert settings.threshold == ["reset.p95<2s", "step.p50<1s"]
    assert spec.given > {"host", "think_min", "think_max", "seed", "threshold", "run_time"}
    assert not spec.given & {"hold", "users", "stop_timeout"}
    assert "think_max" in spec.configured and "think_min" not in spec.configured


def test_a_locustfile_may_stand_after_the_options(warm):
    assert warm.parse(["--csv=x", "--verify", "awm"]).locustfile.endswith("awm.py")


@pytest.mark.parametrize(
    ("source", "words"),
    [("1 / 0", "line 1 raised ZeroDivisionError"), ("import os; os._exit(7)", "exited with 7"), ("", "no env user")],
)
def test_a_locustfile_that_cannot_be_used_is_a_setup_error(warm, tmp_path, source, words):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(SetupError, match=words):
        warm.user_classes(warm.parse(["mine.py"]))


@pytest.mark.parametrize(
    ("thinks_s", "options", "mean_s", "long_s"),
    [((30, 50), (), 40, 50), ((2, None), (), 6.25, 19.8), ((30, 50), FAST, 0, 0)],
)
def test_a_log_gives_the_turns_and_think_times_of_a_class(warm, tmp_path, thinks_s, options, mean_s, long_s):
    calls = [{"name": "add", "think_s": think_s} for think_s in thinks_s] + [{"name": "add", "same_turn": True}]
    (tmp_path / "log.jsonl").write_text(json.dumps({"calls": calls}))
    [user] = warm.user_classes(warm.parse(["--replay", "log.jsonl", *options]))
    assert (user.most_turns, user.think_mean_s, user.think_long_s) == pytest.approx((2, mean_s, long_s), rel=0.02)


@pytest.mark.parametrize("processes", [(), ("--processes", "2")])
def test_a_gated_run_waits_with_its_episodes_delivered(warm, tmp_path, processes):
    (tmp_path / "locust.conf").write_text("threshold = sessions.peak>=8\n")
    with serve() as server:
        spec = warm.parse([*FAST, "-u", "9", "--host", server.url, *processes])
        run, gates = warm.start(spec.changed(users=2, rl_steps=2, gated=True, threshold=None), tmp_path / "run"), []
        while run.poll(30):
            if run.waiting_before:
                gates.append((run.waiting_before, len(run.episodes)))
                run.release()
    played = run.wait()
    assert gates == [(1, 0), (2, 2), (3, 4)]
    assert played.summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert (played.summary["verdict"], played.summary["thresholds"], played.stopped) == ("pass", [], False)


def test_a_killed_run_names_its_signal(warm, tmp_path):
    with serve() as server:
        run = warm.start(warm.parse(["--host", server.url]), tmp_path / "run")
        os.kill(run.pid, signal.SIGKILL)
        with pytest.raises(SetupError, match="killed by signal 9"):
            run.wait()
