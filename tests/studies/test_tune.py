import json
import shlex

import pytest
from fake_runs import fake_context, spec_of
from running import think, turns

from envusers.core.errors import SetupError
from envusers.studies.tune import drive
from envusers.studies.tune.judge import judge
from envusers.studies.tune.options import TuneOptions, changes_for
from envusers.studies.tune.ranking import TuneTrial, leaders


def trial(name, step_s, cpu_s, memory_mb, outcome="carried"):
    steps_s, cpus_s = ([value * factor for factor in (0.99, 1, 1.01)] for value in (step_s, cpu_s))
    return TuneTrial({"v": name}, "", "", outcome, None, steps_s, cpus_s, int(memory_mb * 1e6))


def best(*trials, has_thresholds=False):
    return [each.choice["v"] for each in leaders(trials, has_thresholds=has_thresholds)]


def test_without_thresholds_the_cheapest_of_the_quickest_wins():
    waiting = trial("serial", 6.5, 0.05, 24), trial("processes", 1.8, 0.04, 58), trial("threads", 1.9, 0.06, 25)
    assert best(*waiting) == ["threads"]
    computing = trial("threads", 7.6, 2.6, 25), trial("processes", 4.2, 2.7, 58)
    assert best(*computing) == ["processes"]
    assert best(*computing, has_thresholds=True) == ["threads"]


def test_settings_within_the_noise_keep_their_order_and_a_failed_one_never_leads():
    trials = trial("4", 1, 0.1, 50, "failed"), trial("16", 1, 0.52, 101), trial("64", 1, 0.5, 100)
    assert best(*trials, trial("busy", 1, 0.9, 100)) == ["16", "64"]


def test_a_hopeless_trial_plays_again_when_the_quick_one_has_wrong_rewards(monkeypatch, tmp_path):
    def run(attempt, folder, *_):
        it = attempt.trial
        is_quick = it.choice == {"env-runner": "threads"}
        if folder.endswith("confirm"):
            it.outcome, it.confirmed_steps = ("failed", 0) if is_quick else ("carried", 3)
        elif is_quick or drive._longest_step_s(attempt.data) > 9:
            it.outcome, it.steps_s = "carried", [1 if is_quick else 9]
        else:
            it.outcome, it.stopped_at_s = "hopeless", 3

    monkeypatch.setattr(drive._Attempt, "run", run)
    options, data = TuneOptions(vary="env-runner=threads,serial", sessions=2), drive.TuneData()
    drive.drive(fake_context(tmp_path, None, spec_of(env="envs.py:Env")), options, data)
    assert judge(options, data).details["best"] == {"env-runner": "serial"}


def test_a_value_becomes_one_argument():
    spec, value = spec_of(server_command="serve --name={name} --port {port}"), "a b; rm {port}"
    changes = changes_for(spec, {"name": value, "replicas": "2"})
    assert shlex.split(changes["server_command"]) == ["serve", f"--name={value}", "--port", "{port}"]
    assert changes["replicas"] == "2"


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ([], "say what to try"),
        (["workers"], "not NAME=A,B,C"),
        (["workers=1", "workers=2"], "one name twice"),
        ([f"{name}=1,2,3,4,5,6,7" for name in "abc"], "343 combinations"),
        (["worker=1,2"], "did you mean 'workers'"),
        (["port=1,2"], "names nothing"),
        (["replicas=1,2"], "the command has {workers}"),
    ],
)
def test_mistakes_are_named_before_anything_starts(vary, message):
    with pytest.raises(SetupError, match=message):
        options = TuneOptions.from_options({"vary": vary, "sessions": 1})
        changes_for(spec_of(server_command="serve -w {workers} {port}"), options.choices()[0])


def test_a_mistake_that_shows_only_once_the_study_plays_leaves_nothing_behind(cli):
    tune = cli.run("--sessions", 2, "--vary", "env-runner=threads", command="tune")
    assert (tune.code, tune.out.exists()) == (2, False) and "name the env with --env" in tune.output


def test_the_limit_that_carries_the_sessions_is_found_and_confirmed(cli):
    command = "envusers serve --port {port} --max-sessions {limit}"
    load = ("--sessions", 4, *turns(1), *think(0))
    tune = cli.run("--server-command", command, "--vary", "limit=many,2,8", *load, command="tune")
    result = json.loads((tune.out / "tune.json").read_text())
    assert (tune.code, result["best"]) == (0, {"limit": "8"})
    assert [each["outcome"] for each in result["trials"]] == ["not started", "failed", "carried"]
    assert "envusers serve --port {port} --max-sessions 8" in tune.output
    assert "many" in result["trials"][0]["why"]
